"""From rows to examples that fit `max_length`, with a record of every row that did not come through whole."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import xxhash

from paddle_sft.config.token_keys import TokenKeys
from paddle_sft.data.chat import masks, muting, overlong
from paddle_sft.data.chat.conversation import Content, Conversation, Tokens
from paddle_sft.data.chat.formats import PAIR_NOTICE, ParsedRow, read_row
from paddle_sft.data.chat.marks import without
from paddle_sft.data.examples import Example
from paddle_sft.data.notices import RowNotices
from paddle_sft.data.rows import Row
from paddle_sft.data.templates.template import Span
from paddle_sft.data.tokenizer import Tokenizer
from paddle_sft.errors import InputError

FATES = ("truncated", "split", "dropped", "skipped")
_LEFT_OUT_NOTICE = "have messages that belong to no trained answer, which the Tulu modes leave out"
_CHUNK_ROWS, _CHUNK_SIZE = 256, 500_000


class Chunk(NamedTuple):
    """Rows that are encoded together, perhaps by a worker."""

    source: str
    # The index of the first row in its set.
    first: int
    rows: list[Row]


class Change(NamedTuple):
    """A row that did not come through whole. `fate` is one of `FATES`."""

    fate: str
    file: str
    line: int
    reason: str


@dataclass
class Outcome:
    """What became of one chunk."""

    rows: int
    examples: list[Example] = field(default_factory=list)
    # For each example, a hash of its whole row before any cut.
    digests: list[int] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)
    notices: list[RowNotices] = field(default_factory=list)


class _Encoded(NamedTuple):
    # Only its answers are trained so far.
    example: Example
    # What is marked as not to be trained. This is looked for only if prompts are trained.
    muted: np.ndarray
    notices: list[str]


class EncodedRow(NamedTuple):
    """What an objective gets for a row: `examples` that fit into `max_length`. The rest is for the record."""

    examples: list[Example]
    is_text: bool
    # Before any cut.
    wholes: list[Example]
    fate: str
    notices: list[str]


EncodeRow = Callable[[Row | ParsedRow], EncodedRow]
# An objective's `examples`, with the objective's own settings already given.
MakeExamples = Callable[[Row, EncodeRow, Tokenizer], list[Example]]


def chunks_of(source: str, rows: Iterable[Row]) -> Iterator[Chunk]:
    chunk, size = Chunk(source, 0, []), 0
    for row in rows:
        chunk.rows.append(row)
        size += row.size
        if len(chunk.rows) == _CHUNK_ROWS or size > _CHUNK_SIZE:
            yield chunk
            chunk, size = Chunk(source, chunk.first + len(chunk.rows), []), 0
    if chunk.rows:
        yield chunk


class RowEncoder:
    """Reads, renders, tokenizes and masks each row of a chunk, and fits it into `max_length`.

    It keeps no setting beside `TokenKeys`, by which the token cache is keyed. It is pickled for the workers.
    """

    def __init__(self, tokenizer: Tokenizer, config: TokenKeys, make_examples: MakeExamples, trains: bool) -> None:
        """To score a model, a preference pair may stand for its chosen answer. To train on that is likely a slip."""
        self._trains = trains
        self._tokenizer, self._config, self._make_examples = tokenizer, config.only(TokenKeys), make_examples
        self._trains_prompts = config.apply_src_loss and not config.apply_partial_tgt_loss
        self._bos, self._vocabulary = tokenizer.encode(tokenizer.text_prefix), len(tokenizer)

    def __call__(self, chunk: Chunk) -> Outcome:
        outcome, nothing = Outcome(len(chunk.rows)), np.empty(0)
        for index, row in enumerate(chunk.rows, chunk.first):
            self._add(outcome, row, Example(nothing, nothing, row.file, row.line, chunk.source, index))
        return outcome

    def _add(self, outcome: Outcome, row: Row, origin: Example) -> None:
        config, parts = self._config, list[EncodedRow]()

        def encode(part: Row | ParsedRow) -> EncodedRow:
            parts.append(self._encode_row(part, origin))
            return parts[-1]

        try:
            pieces = self._make_examples(row, encode, self._tokenizer)
        except InputError as error:
            if not config.skip_bad_rows:
                raise InputError(f"{row.place}: {error}") from None
            outcome.changes.append(Change("skipped", row.file, row.line, str(error)))
            return
        wholes = [whole for part in parts for whole in part.wholes]
        if fate := next((part.fate for part in parts if part.fate), ""):
            reason = f"the row has {max(map(len, wholes))} tokens and max_length is {config.max_length}"
            if config.overlong == "error":
                raise InputError(f"{row.place}: {reason}; raise max_length, or set overlong to truncate or drop")
            # A row that keeps some of its exchanges is not dropped, and a pair is never split.
            is_split = fate == "split" and len(parts) == 1
            fate = "split" if is_split else "truncated" if pieces else "dropped"
            outcome.changes.append(Change(fate, row.file, row.line, reason))
        outcome.examples += pieces
        outcome.digests += [xxhash.xxh3_64_intdigest(b"".join(w.ids.tobytes() for w in wholes))] * len(pieces)
        if notices := [notice for part in parts for notice in part.notices]:
            outcome.notices.append(RowNotices(row.file, row.line, list(dict.fromkeys(notices))))

    def _encode_row(self, row: Row | ParsedRow, origin: Example) -> EncodedRow:
        parsed = self._parse(row)
        origin = origin if parsed.weight == 1 else replace(origin, weight=parsed.weight)
        contents, notices = self._exchanges(parsed.content)
        wholes = [self._encode(content, origin) for content in contents]
        fitted = [self._fit(content, whole) for content, whole in zip(contents, wholes, strict=True)]
        examples = [piece for _, own in fitted for piece in own]
        return EncodedRow(
            examples,
            bool(examples) and _is_text(contents[0], examples[0]),
            [whole.example for whole in wholes],
            next((fate for fate, _ in fitted if fate), ""),
            parsed.notices + notices + [notice for whole in wholes for notice in whole.notices],
        )

    def _exchanges(self, content: Content) -> tuple[Sequence[Content], list[str]]:
        chosen = masks.chosen_turns(content, self._config)
        if not isinstance(chosen, Conversation):
            return [chosen], [masks.ONLY_OUTPUT_NOTICE] * isinstance(content, Conversation)
        parts, notices = masks.exchanges_of(chosen, self._config, self._tokenizer.template.is_tulu)
        if parts[0] is not chosen and not notices:
            kept = {(message.role, message.content) for part in parts for message in part.messages}
            notices = [_LEFT_OUT_NOTICE] * any((m.role, m.content) not in kept for m in chosen.messages)
        return parts, notices

    def _parse(self, row: Row | ParsedRow) -> ParsedRow:
        parsed = row if isinstance(row, ParsedRow) else read_row(row, self._config)
        if self._trains and PAIR_NOTICE in parsed.notices:
            raise InputError(
                "the row is a preference pair; set stage to dpo, "
                "or train on its chosen answer with prompt_field and response_field"
            )
        if isinstance(chat := parsed.content, Conversation) and not chat.answer_indices():
            if any(message.muted for message in chat.messages):
                raise InputError(
                    "the row has no answer that is not marked as context; remove such rows or set skip_bad_rows"
                )
            if isinstance(row, ParsedRow):
                raise InputError("the pair lacks one of its answers; add it, or remove the row")
            raise InputError(
                f"the row has no answer to train on or score (its fields: {', '.join(map(str, row))}); "
                "add one, or name its fields with prompt_field and response_field"
            )
        return parsed

    def _encode(self, content: Content, origin: Example) -> _Encoded:
        muted, notices = None, list[str]()
        if isinstance(content, Tokens):
            ids, trained = content.ids, content.trained
            if len(unknown := ids[(ids < 0) | (ids >= self._vocabulary)]):
                raise InputError(
                    f"the id {unknown[0]} is not among the tokenizer's {self._vocabulary}; "
                    "tokenize the data with this model's tokenizer"
                )
        elif isinstance(content, str):
            ids, _ = self._tokenizer.locate_tokens(self._tokenizer.render_text(content))
            trained = np.ones(len(ids), bool)
        else:
            chat, notices = self._tokenizer.prepare_chat(content)
            text, spans = self._render(chat, notices)
            ids, offsets = self._tokenizer.encode_chat(text)
            holes = muting.muted_spans(content, text, self._text_of, self._trains_prompts)
            trained = masks.touching(offsets, without(spans, holes) if holes else spans)
            if self._trains_prompts and any(message.muted for message in chat.messages):
                inverse = chat.with_messages([replace(message, trained=message.muted) for message in chat.messages])
                holes += self._render(inverse, [])[1]
            muted = masks.touching(offsets, holes) & ~trained if self._trains_prompts and holes else None
        example = Example(ids, trained, origin.file, origin.line, origin.source, origin.row, weight=origin.weight)
        if not np.count_nonzero(trained):
            raise InputError("the row has no token to train on; remove it")
        return _Encoded(example, np.zeros(len(ids), bool) if muted is None else muted, notices)

    def _text_of(self, chat: Conversation) -> str:
        return self._render(self._tokenizer.prepare_chat(chat)[0], [])[0]

    def _render(self, chat: Conversation, notices: list[str]) -> tuple[str, list[Span]]:
        text, answers = self._tokenizer.answers.render(chat)
        spans = []
        for answer in answers:
            solution = None
            if self._config.apply_partial_tgt_loss:
                solution = masks.solution_spans(text, answer, self._config.partial_tgt_pattern)
                notices += [] if solution else [masks.NO_SOLUTION_NOTICE]
            spans += solution or [(answer.start, answer.end)]
        return text, spans

    def _fit(self, content: Content, whole: _Encoded) -> tuple[str, list[Example]]:
        config, (example, muted, _) = self._config, whole
        if len(example) <= config.max_length:
            return "", [self._finish(example, muted)]
        if config.overlong != "truncate":
            return "dropped", []
        if _is_text(content, example):
            return "split", overlong.split_text(example, config.max_length)
        if isinstance(content, Conversation):
            origin = example
            chat = overlong.without_old_rounds(
                content, lambda c: len(self._encode(c, origin).example), config.max_length
            )
            example, muted, _ = self._encode(chat, origin) if chat != content else whole
        if len(example) > config.max_length:
            kept = overlong.kept_positions(example, config, keep_first_token=self._bos == [example.ids[0]])
            example, muted = example.select(kept), muted[kept]
        return "truncated", [self._finish(example, muted)]

    def _finish(self, example: Example, muted: np.ndarray) -> Example:
        return masks.with_prompt_loss(example, muted, self._config.copy_question) if self._trains_prompts else example


def _is_text(content: Content, example: Example) -> bool:
    return not isinstance(content, Conversation) and bool(example.trained[1:].all())
