"""Row formats. Each turns a row into a conversation, plain text or token ids, and knows no tokenizer."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

from paddle_sft.config.settings import SFTConfig
from paddle_sft.data.conversation import Content, Conversation, Message, Tokens
from paddle_sft.data.fields import Fields, as_text, from_json_text, plain_name
from paddle_sft.data.messages import parse_messages, parse_tools
from paddle_sft.data.token_rows import parse_tokens
from paddle_sft.errors import InputError

Parser = Callable[[Fields], list[Message] | Tokens | str]


def parse_row(given: Mapping[str, Any], config: SFTConfig) -> Content:
    """A conversation may lack an answer."""
    if problem := getattr(given, "problem", None):
        raise InputError(problem)
    row = Fields(given)
    if config.text_field:
        return _plain_text(config.text_field, row)
    if config.prompt_field and config.response_field:
        parsed: list[Message] | Tokens | str = _prompt_and_answer(config.prompt_field, config.response_field, row)
    else:
        parsed = _parser_for(row)(row)
    return _conversation(parsed, row) if isinstance(parsed, list) else parsed


def field_sets(config: SFTConfig) -> list[tuple[str, ...]]:
    """The plain names that make a row readable: a table's header has all of one set."""
    named = (config.text_field,) if config.text_field else (config.prompt_field, config.response_field)
    return [tuple(map(plain_name, named))] if named[0] else [names for names, _ in _FORMATS]


def _parser_for(row: Fields) -> Parser:
    if parser := _parser_of(tuple(row), frozenset(name for name, value in row.items() if value is not None)):
        return parser
    known = ", ".join("/".join(names) for names, _ in _FORMATS)
    raise InputError(
        f"the fields {row.names()} fit no known format ({known}); "
        "name yours with prompt_field and response_field, or with text_field"
    )


@lru_cache(maxsize=64)
def _parser_of(present: tuple[str, ...], filled: frozenset[str]) -> Parser | None:
    # A row whose answer is empty must not pass for plain text. One with only a prompt is good to generate from.
    tests: list[Callable[[tuple[str, ...]], bool]] = [
        lambda names: names != ("text",) and filled.issuperset(names),
        lambda names: names[0] in filled and all(name in present for name in names),
        lambda names: names[0] in filled,
        lambda names: all(name in present for name in names),
    ]
    return next((parser for fits in tests for names, parser in _FORMATS if fits(names)), None)


def _plain_text(name: str, row: Fields) -> str:
    text = row.text(name)
    if not text.strip():
        raise InputError(f'"{name}" is empty; remove the row')
    return text


def _messages(name: str, row: Fields) -> list[Message]:
    return parse_messages(name, row.require(name))


def _prompt_and_answer(prompt_name: str, answer_name: str, row: Fields) -> list[Message]:
    if isinstance(row.require(prompt_name), list):
        return [replace(message, trained=False) for message in _messages(prompt_name, row)] + _answer(answer_name, row)
    return [Message("user", row.text(prompt_name)), *_answer(answer_name, row)]


def _answer(name: str, row: Fields) -> list[Message]:
    answer = row.optional(name)
    if isinstance(answer, list):
        return _messages(name, row)
    return [] if answer is None else [Message("assistant", as_text(name, answer), True)]


def _alpaca(row: Fields) -> list[Message]:
    history = from_json_text("history", row.optional("history") or [])
    if not isinstance(history, list) or not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in history):
        raise InputError('"history" must be a list of [prompt, answer] pairs')
    messages = [message for prompt, answer in history for message in _round("history", prompt, "history", answer)]
    prompt = "\n".join(filter(None, [row.text("instruction"), row.optional_text("input")]))
    return [*messages, Message("user", prompt), *_answer("output", row)]


def _multiple_choice(row: Fields) -> list[Message]:
    choices, label = row.require("choices"), row.require("label")
    if not isinstance(choices, list) or type(label) is not int or not 0 <= label < len(choices):
        raise InputError(f'"label" must be an index into the list "choices", counted from 0, not {label!r}')
    return _prompt_and_answer("prompt", "choices", Fields({"prompt": row["prompt"], "choices": choices[label]}))


def _src_and_tgt(row: Fields) -> list[Message]:
    sides = row.require("src"), row.optional("tgt")
    prompts, answers = ([] if side is None else side if isinstance(side, list) else [side] for side in sides)
    if not prompts or (len(prompts) != len(answers) and (answers or len(prompts) > 1)):
        raise InputError(f'"src" has {len(prompts)} rounds and "tgt" has {len(answers)}; give one answer a round')
    if not answers:
        return [Message("user", as_text("src", prompts[0]))]
    return [message for src, tgt in zip(prompts, answers, strict=True) for message in _round("src", src, "tgt", tgt)]


def _round(prompt_name: str, prompt: Any, answer_name: str, answer: Any) -> list[Message]:
    return [Message("user", as_text(prompt_name, prompt)), Message("assistant", as_text(answer_name, answer), True)]


def _conversation(messages: list[Message], row: Fields) -> Conversation:
    """With what a row of any format may have beside its messages."""
    variables: dict[str, Any] = {}
    for name in ("context", "chat_template_kwargs"):
        if isinstance(row.get(name), Mapping):
            variables |= {str(key): value for key, value in row[name].items() if value is not None}
    for system in (row.optional_text("system"), Fields(variables).optional_text("system") if variables else ""):
        if system and messages[0].role != "system":
            messages = [Message("system", system), *messages]
        elif system and messages[0].content != system:
            raise InputError('"system" differs from the system message of the same row; keep one')
    variables.pop("system", None)
    return Conversation(messages, parse_tools(row), variables)


# The first format whose fields a row has is the row's format.
_FORMATS: list[tuple[tuple[str, ...], Parser]] = [
    (("input_ids",), parse_tokens),
    (("messages",), partial(_messages, "messages")),
    (("conversations",), partial(_messages, "conversations")),
    (("src", "tgt"), _src_and_tgt),
    (("instruction", "output"), _alpaca),
    (("prompt", "completion"), partial(_prompt_and_answer, "prompt", "completion")),
    (("prompt", "choices", "label"), _multiple_choice),
    (("question", "answer"), partial(_prompt_and_answer, "question", "answer")),
    (("input", "output"), partial(_prompt_and_answer, "input", "output")),
    (("text",), partial(_plain_text, "text")),
]
