"""Row formats. Each turns a row into a conversation, plain text or token ids, and knows no tokenizer."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import lru_cache, partial
from typing import NamedTuple

from paddle_sft.config.token_keys import RowKeys
from paddle_sft.data.chat import columns, marks, pairs
from paddle_sft.data.chat.content import REASONING_NAMES
from paddle_sft.data.chat.conversation import Content, Conversation, Message, Tokens
from paddle_sft.data.chat.fields import Fields, as_text, plain_name
from paddle_sft.data.chat.messages import history_of, objects_in, parse_messages, role_named
from paddle_sft.data.chat.token_rows import parse_tokens
from paddle_sft.data.chat.tool_calls import parse_tools
from paddle_sft.data.notices import unread
from paddle_sft.errors import InputError
from paddle_sft.files import Json

EMPTY_QUESTION_NOTICE = "have an empty question, or none; the answer is trained all the same"
EMPTY_ANSWER_NOTICE = "have an empty answer, which teaches the model to say nothing"
NO_WEIGHT_NOTICE = "have no value in the column that weight_field names, and get the weight 1"
WRONG_CHOICES_NOTICE = 'have wrong "choices", which are neither trained nor context; only evaluation scores them'
PAIR_NOTICE = "are preference pairs, of which only the chosen answer is used"


class ParsedRow(NamedTuple):
    # A conversation may lack an answer.
    content: Content
    weight: float
    # Among them, one for each field that was not read.
    notices: list[str]


class _Row(Fields):
    def __init__(self, given: Mapping[str, object]) -> None:
        super().__init__(given)
        self.notices: list[str] = []


Parser = Callable[[_Row], list[Message] | Tokens | str]


def parse_row(given: Mapping[str, object], config: RowKeys) -> Content:
    return read_row(given, config).content


def read_row(given: Mapping[str, object], config: RowKeys) -> ParsedRow:
    if problem := getattr(given, "problem", None):
        raise InputError(problem)
    row = _Row(given)
    if not (config.prompt_field or config.text_field) and pairs.may_be_pair(row) and not _has_own_answer(given):
        chosen = read_pair(given, config)[0]
        return chosen._replace(notices=[*chosen.notices, PAIR_NOTICE])
    weight = columns.weight_of(config.weight_field, row) if config.weight_field else 1.0
    content = _content(row, config)
    row.notices += [NO_WEIGHT_NOTICE] * (weight is None) + list(map(unread, row.unread_as_typed()))
    return ParsedRow(content, 1.0 if weight is None else weight, row.notices)


def read_pair(given: Mapping[str, object], config: RowKeys) -> tuple[ParsedRow, ParsedRow]:
    """The row with its chosen answer, and with its rejected one."""
    if problem := getattr(given, "problem", None):
        raise InputError(problem)
    row, names = Fields(given), (config.response_field, config.rejected_field)
    if config.prompt_field and all(isinstance(n, str) and pairs.is_whole_chat(row.get(plain_name(n))) for n in names):
        sides = {"chosen": row.require(str(names[0])), "rejected": row.require(str(names[1]))}
        given = {**{name: given[name] for name in row.unread_as_typed()}, **sides}
        config = config.model_copy(update={"prompt_field": None, "response_field": None})
    if not config.prompt_field:
        chosen, rejected, left_out = pairs.sides_of(given)
        first = read_row(chosen, config)
        return first._replace(notices=[*first.notices, *map(unread, left_out)]), read_row(rejected, config)
    row.require(str(config.rejected_field))
    other = config.model_copy(update={"response_field": config.rejected_field})
    first, second = read_row(given, config), read_row(given, other)
    # Neither side has read the other's field.
    of_one = set(map(unread, given)) & (set(first.notices) ^ set(second.notices))
    first, second = (side._replace(notices=[n for n in side.notices if n not in of_one]) for side in (first, second))
    return first, second


def _has_own_answer(given: Mapping[str, object]) -> bool:
    """Some data sets have a plain answer beside the pair, and can be read either way."""
    try:
        content = _content(_Row(given), RowKeys())
    except InputError:
        return False
    return not isinstance(content, Conversation) or content.messages[-1].role == "assistant"


def field_sets(config: RowKeys) -> list[tuple[str, ...]]:
    """The plain names that make a row readable: a table's header has all of one set."""
    if config.text_field:
        return [(plain_name(config.text_field),)]
    if config.prompt_field and config.response_field:
        return [
            tuple(map(plain_name, columns.columns_of(config.prompt_field) + columns.columns_of(config.response_field)))
        ]
    return [*(names for names, _ in _FORMATS), *pairs.FIELD_SETS]


def _content(row: _Row, config: RowKeys) -> Content:
    if config.text_field:
        parsed: list[Message] | Tokens | str = _plain_text(config.text_field, row)
    elif config.prompt_field and config.response_field:
        parsed = _prompt_and_answer(config.prompt_field, config.response_field, row)
    else:
        parsed = _parser_for(row)(row)
    if not isinstance(parsed, list):
        marks.refuse_media(row, [parsed] if isinstance(parsed, str) else None)
        marks.refuse_bad_row(row, has_known_answer=False)
        return parsed
    if row.unread():
        is_known_format = not config.prompt_field
        marks.refuse_media(row, None if is_known_format else [message.content for message in parsed])
        marks.refuse_bad_row(row, is_known_format)
        parsed = marks.with_row_marks(_with_masked_roles(parsed, row), row, is_known_format)
        parsed = _with_reasoning(parsed, row) if is_known_format else parsed
    row.notices += _gaps(parsed)
    return _conversation(parsed, row)


def _parser_for(row: _Row) -> Parser:
    filled = frozenset(name for name, value in row.items() if value is not None)
    # Even plain text goes first, since a row may have the same chat in both forms.
    if "conversation" in filled and not any(names[0] in filled for names, _ in _FORMATS):
        return _rounds_or_messages
    if parser := _parser_of(tuple(row), filled):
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


def _messages(name: str, row: _Row) -> list[Message]:
    return parse_messages(name, row.require(name), row.notices)


def _prompt_and_answer(prompt: columns.Choice, answer: columns.Choice, row: _Row) -> list[Message]:
    if not columns.is_one_column(prompt, row):
        asked = [Message("user", columns.prompt_text(prompt, row))]
        row.notices += [EMPTY_QUESTION_NOTICE] * columns.is_blank(prompt, row)
    elif isinstance(row.require(name := str(prompt)), list):
        asked = [replace(message, trained=False) for message in _messages(name, row)]
    else:
        asked = [Message("user", row.text(name))]
    if columns.is_one_column(answer, row):
        return asked + _answer(str(answer), row)
    if columns.is_blank(answer, row):
        return asked
    return [*asked, Message("assistant", columns.answer_text(answer, row), True)]


def _answer(name: str, row: _Row) -> list[Message]:
    answer = row.optional(name)
    if isinstance(answer, list):
        return _messages(name, row)
    return [] if answer is None else [Message("assistant", as_text(name, answer), True)]


def _alpaca(row: _Row) -> list[Message]:
    messages = [
        message for prompt, answer in history_of(row) for message in _round("history", prompt, "history", answer)
    ]
    prompt = "\n".join(filter(None, [row.text("instruction"), row.optional_text("input")]))
    return [*messages, Message("user", prompt), *_answer("output", row)]


def _multiple_choice(row: _Row) -> list[Message]:
    choices, label = row.require("choices"), row.require("label")
    if not isinstance(choices, list) or type(label) is not int or not 0 <= label < len(choices):
        raise InputError(f'"label" must be an index into the list "choices", counted from 0, not {label!r}')
    chosen = _Row({"prompt": row.optional("prompt"), "choices": choices[label]})
    messages = _prompt_and_answer("prompt", "choices", chosen)
    row.notices += chosen.notices + [WRONG_CHOICES_NOTICE] * (len(choices) > 1)
    return messages


def _src_and_tgt(row: _Row) -> list[Message]:
    sides = row.require("src"), row.optional("tgt")
    prompts, answers = ([] if side is None else side if isinstance(side, list) else [side] for side in sides)
    if not prompts or (len(prompts) != len(answers) and (answers or len(prompts) > 1)):
        raise InputError(f'"src" has {len(prompts)} rounds and "tgt" has {len(answers)}; give one answer a round')
    if not answers:
        return [Message("user", as_text("src", prompts[0]))]
    return [message for src, tgt in zip(prompts, answers, strict=True) for message in _round("src", src, "tgt", tgt)]


def _rounds_or_messages(row: _Row) -> list[Message]:
    """xtuner's `conversation` has an object for each round. Others keep messages under the same name."""
    rounds = list(map(Fields, objects_in("conversation", row.require("conversation"))))
    if "output" not in rounds[0]:
        return _messages("conversation", row)
    messages = []
    for one in rounds:
        system = one.optional_text("system")
        question, answer = _round("input", one.optional_text("input"), "output", one.require("output"))
        messages += [Message("system", system)] * bool(system)
        messages += [question, marks.muted(answer) if marks.trained_mark(one) is False else answer]
        marks.refuse_media(one)
        row.notices += [unread(typed, "a round") for typed in one.unread_as_typed()]
    return messages


def _round(prompt_name: str, prompt: object, answer_name: str, answer: object) -> list[Message]:
    return [Message("user", as_text(prompt_name, prompt)), Message("assistant", as_text(answer_name, answer), True)]


def _with_masked_roles(messages: list[Message], row: _Row) -> list[Message]:
    """NeMo's `mask` names the speakers who are not trained."""
    roles = set(map(role_named, row["mask"].split(","))) if isinstance(row.get("mask"), str) else {None}
    if None in roles:
        return messages
    row.optional("mask")
    return [marks.muted(message) if message.role in roles else message for message in messages]


def _with_reasoning(messages: list[Message], row: _Row) -> list[Message]:
    """A table has the reasoning in a column beside the answer."""
    name, last = next((name for name in row.unread() if name in REASONING_NAMES), ""), messages[-1]
    has_own = "reasoning_content" in last.extras or "</think>" in last.content
    if not isinstance(row.get(name), str) or not name or last.role != "assistant" or has_own:
        return messages
    row.notices.append(f'have the field "{name}", which is taken as the reasoning of the last answer')
    return [*messages[:-1], replace(last, extras={**last.extras, "reasoning_content": row.text(name)})]


def _gaps(messages: list[Message]) -> list[str]:
    first_turn = next((message for message in messages if message.role != "system"), messages[0])
    notices = [EMPTY_QUESTION_NOTICE] * (first_turn.role == "assistant" and first_turn.trained)
    for index, message in enumerate(messages):
        if not message.content or message.content.isspace():
            notices += [EMPTY_QUESTION_NOTICE] * (message.role == "user")
            goes_on = any(after.role == "assistant" for after in messages[index + 1 : index + 2])
            says_more = goes_on or message.calls or "reasoning_content" in message.extras
            notices += [EMPTY_ANSWER_NOTICE] * (message.trained and not says_more)
    return notices


def _conversation(messages: list[Message], row: _Row) -> Conversation:
    """With what a row of any format may have beside its messages."""
    variables: dict[str, Json] = {}
    for name in ("context", "chat_template_kwargs"):
        if name in row and isinstance(row[name], Mapping):
            given = {str(key): value for key, value in row.require(name).items() if value is not None}
            row.notices += [unread(key, "context") for key in given if variables.get(key, given[key]) != given[key]]
            variables |= given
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
