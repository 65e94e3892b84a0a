"""What a model is asked to continue."""

import json
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from pathlib import Path

from paddle_sft.config.evaluation_keys import SamplingKeys
from paddle_sft.config.settings import SettingError, SFTConfig
from paddle_sft.config.token_keys import RowKeys
from paddle_sft.data.chat.conversation import Conversation, Message, Tokens
from paddle_sft.data.chat.formats import EMPTY_QUESTION_NOTICE, parse_row, read_row
from paddle_sft.data.chat.turns import joined, turns_of, written_out
from paddle_sft.data.notices import RowNotices, Tally
from paddle_sft.data.rows import Row, as_row, blaming
from paddle_sft.data.templates.template import LITERAL
from paddle_sft.data.tokenizer import Tokenizer
from paddle_sft.errors import InputError
from paddle_sft.files import Json

logger = logging.getLogger(__name__)

PromptInput = str | Sequence[Mapping[str, object]] | Mapping[str, object]


@dataclass(frozen=True)
class Prompt:
    text: str
    ids: list[int]
    # The row's own last answer, if it has one.
    reference: str | None
    file: str
    line: int
    # What its row has that the model is not shown, or is shown in another form.
    notices: tuple[str, ...] = ()
    # The reference as the model would have to give it, with its calls and reasoning apart.
    answer: Message | None = None
    has_tools: bool = False
    # How many of the row's messages it holds.
    messages: int = 0
    # Where they are asked for: the prompts of the row's earlier trained turns that have calls.
    earlier_calls: tuple["Prompt", ...] = ()


def has_prompt(row: Mapping[str, object], config: RowKeys) -> bool:
    """Whether a model can be asked to answer the row. Plain text, token ids and bad rows have no prompt."""
    try:
        content = parse_row(row, config)
    except InputError:
        return False
    return isinstance(content, Conversation) and (len(content.messages) > 1 or content.messages[0].role != "assistant")


def encode_prompts(
    prompts: Iterable[PromptInput],
    tokenizer: Tokenizer,
    config: SFTConfig,
    max_positions: int,
    with_earlier_calls: bool = False,
) -> list[Prompt]:
    """Each is a user's message, a list of messages, or a row of any format, whose last answer is then left out."""
    encoded, encoder = [], _Encoder(tokenizer.configured(config), read_tools(config), max_positions)
    for index, given in enumerate(prompts):
        is_row = not isinstance(given, str | list)
        row = as_row(given if is_row else {"prompt": given}, index)
        with blaming(row):
            # The keys that name a file's fields say nothing about a prompt that was typed.
            encoded.append(encoder.of_row(row, config if is_row else RowKeys(), with_earlier_calls))
    if unasked := encoder.unasked:
        logger.warning(f"{len(unasked):,} earlier turns with calls are not judged; the first is at {unasked[0]}")
    return encoded


def prompt_notices(prompts: Sequence[Prompt]) -> list[str]:
    """Each with its count and its first `file:line`."""
    tally = Tally()
    tally.add(RowNotices(prompt.file, prompt.line, prompt.notices) for prompt in prompts)
    return tally.lines(len(prompts))


@dataclass(frozen=True)
class _Encoder:
    tokenizer: Tokenizer
    # For rows that have none.
    tools: list[Json] | None
    max_positions: int
    # The place of each earlier call whose history cannot be a prompt, and why.
    unasked: list[str] = field(default_factory=list)

    def of_row(self, row: Row, config: RowKeys, with_earlier_calls: bool) -> Prompt:
        content, _, notices = read_row(row, config)
        notices = ["have an empty question" if notice == EMPTY_QUESTION_NOTICE else notice for notice in notices]
        if isinstance(content, str):
            return replace(self._of_text(row, self.tokenizer.render_text(content, finished=False)), notices=(*notices,))
        if isinstance(content, Tokens):
            raise InputError("the row is already tokenized, so it has no prompt to answer; give it as text")
        chat = Conversation(content.messages, content.tools or self.tools, content.variables)
        last_turn = turns_of(chat.messages)[-1] if chat.messages[-1].role == "assistant" else []
        start = len(chat.messages) - len(last_turn)
        # Under a template that writes one call a turn, the last answer may be several turns.
        turns = self.tokenizer.template.turns(chat)
        by_start = dict(zip(accumulate(map(len, turns), initial=0), map(joined, turns), strict=False))
        prompt = self._of_chat(row, chat, start, by_start.pop(start, None))
        return replace(
            prompt,
            reference=written_out(joined(last_turn)) if last_turn else None,
            notices=(*notices, *self.tokenizer.prompt_notices(_history(chat, start))),
            earlier_calls=tuple(self._at_calls(row, chat, by_start)) if with_earlier_calls else (),
        )

    def _at_calls(self, row: Row, chat: Conversation, turns: dict[int, Message]) -> Iterator[Prompt]:
        for start, turn in turns.items():
            if turn.calls and turn.trained:
                try:
                    yield self._of_chat(row, chat, start, turn)
                except InputError as error:
                    self.unasked.append(f"{row.place}: {error}")

    def _of_chat(self, row: Row, chat: Conversation, start: int, answer: Message | None) -> Prompt:
        if not start:
            raise InputError("the row has an answer but no prompt; add one")
        prompt = self._of_text(row, self.tokenizer.render_prompt(_history(chat, start)))
        reference = written_out(answer) if answer else None
        return replace(prompt, reference=reference, answer=answer, has_tools=bool(chat.tools), messages=start)

    def _of_text(self, row: Row, text: str) -> Prompt:
        ids, most = self.tokenizer.encode_chat(text)[0].tolist(), self.max_positions - 1
        if not 0 < len(ids) <= most:
            raise InputError(f"the prompt has {len(ids)} tokens; the model can continue 1 to {most}")
        return Prompt(text.replace(LITERAL, ""), ids, None, row.file, row.line)


def _history(chat: Conversation, end: int) -> Conversation:
    return chat.with_messages([replace(message, trained=False) for message in chat.messages[:end]])


def read_tools(config: SamplingKeys) -> list[Json] | None:
    """The file holds a JSON list of tools, one tool, or an object with `tools`."""
    if config.tools is None:
        return None
    try:
        given = json.loads(Path(config.tools).expanduser().read_bytes())
        row = {"prompt": "Hi", "tools": given.get("tools", given) if isinstance(given, dict) else given}
        chat = parse_row(row, RowKeys())
    except (OSError, ValueError, RecursionError) as error:
        raise SettingError(
            "tools", f"cannot read {config.tools} ({error}); give a JSON file with a list of tools"
        ) from None
    if not (isinstance(chat, Conversation) and chat.tools):
        raise SettingError("tools", f"{config.tools} holds no tool; add one, or remove the key")
    return chat.tools
