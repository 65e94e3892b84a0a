"""Preference pairs, in the layouts of TRL, LLaMA-Factory and PaddleFormers. Each becomes two ordinary rows."""

from collections.abc import Mapping
from contextlib import suppress
from itertools import cycle, takewhile
from typing import Any

from paddle_sft.data.chat.fields import Fields, from_json_text, is_empty, is_missing, plain_name
from paddle_sft.data.chat.messages import history_of, objects_in, role_named
from paddle_sft.errors import InputError

_ANSWERS = [("chosen", "rejected"), ("chosen_response", "rejected_response")]
_RANKED = ("response", "sort")
_CHATS = ("messages", "conversations")
_PLAIN = {*_CHATS, "input_ids", "src", "instruction", "prompt", "completion", "question", "input", "text"}
# The names that make a table's header that of pairs.
FIELD_SETS = [*_ANSWERS, _RANKED]

Side = dict[str, Any]


def may_be_pair(row: Fields) -> bool:
    if any(first in row and not is_missing(row.get(second)) for first, second in _ANSWERS):
        return True
    return "sort" in row and "src" in row and isinstance(_nested(row.get("response")), list)


def is_whole_chat(value: object) -> bool:
    """As opposed to an answer alone."""
    answer = _answer(value)
    return _is_chat(answer) and _role(answer[0]) != "assistant"


def sides_of(given: Mapping[str, object]) -> tuple[Side, Side, list[str]]:
    """The row with its chosen answer, and with its rejected one. Each keeps the fields that are neither's.

    Those of another format would be read in the pair's place. They are left out, and their names come third.
    """
    row = Fields(given)
    if names := next((names for names in _ANSWERS if not all(is_missing(row.get(name)) for name in names)), None):
        prompt, answers = _prompt_and_answers(row, [_answer(row.require(name)) for name in names])
    elif all(name in row for name in _RANKED):
        prompt, answers = _rounds(row), _ranked(row)
    else:
        raise InputError(
            f"the fields {row.names()} hold no preference pair; give prompt, chosen and rejected, "
            "or name yours with prompt_field, response_field and rejected_field"
        )
    left_out = [name for name in row.unread_as_typed() if plain_name(name) in _PLAIN]
    rest = {name: given[name] for name in row.unread_as_typed() if name not in left_out}
    chosen, rejected = ({"text": one} if prompt is None else {"prompt": prompt, "completion": one} for one in answers)
    return {**rest, **chosen}, {**rest, **rejected}, left_out


def _prompt_and_answers(row: Fields, answers: list[Any]) -> tuple[Any, list[Any]]:
    """The prompt is None for two plain texts."""
    if all(map(is_whole_chat, answers)):
        return _split_chats(row, *answers)
    if any(map(is_whole_chat, answers)):
        raise InputError("one side of the pair is a whole chat, and the other only an answer; give both in one form")
    if name := next((name for name in ("prompt", *_CHATS, "question") if not is_empty(row.get(name))), None):
        prompt = row.require(name)
        if name not in _CHATS:
            return _nested(prompt) if _is_chat(_nested(prompt)) else prompt, answers
        chat = objects_in(name, prompt)
        if _role(last := chat[-1]) != "assistant":
            return chat, answers
        if not (chat[:-1] and any(answer == [last] or answer in last.values() for answer in answers)):
            raise InputError(f'"{name}" ends in an answer that is neither the chosen nor the rejected one; remove it')
        return chat[:-1], answers
    if "instruction" in row or "input" in row:
        question = "\n".join(filter(None, map(row.optional_text, ("instruction", "input"))))
        return _alternating("user", [*(text for one in history_of(row) for text in one), question]), answers
    if "prompt" in row or not all(isinstance(answer, str) for answer in answers):
        raise InputError('the pair has no prompt; add "prompt", or give chosen and rejected as whole chats')
    return None, answers


def _split_chats(row: Fields, chosen: list[Any], rejected: list[Any]) -> tuple[Any, list[Any]]:
    """Both sides are whole chats, and the prompt is what they have in common."""
    pairs = zip(chosen[:-1], rejected[:-1], strict=False)
    shared = [first for first, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]
    answers = [chosen[len(shared) :], rejected[len(shared) :]]
    if not shared or any(_role(answer[0]) != "assistant" for answer in answers):
        raise InputError("chosen and rejected are chats with different prompts; they may differ only in the answers")
    # Such rows often repeat their question.
    texts = [str(value).strip() for message in shared for value in message.values()]
    prompt = row.optional("prompt")
    if not (is_empty(prompt) or str(prompt).strip() in texts or _starts(shared, _nested(prompt))):
        raise InputError('"prompt" is not the start of the chats in chosen and rejected; remove it, or correct it')
    if _nested(row.get("messages")) == chosen:
        row.optional("messages")
    return shared, answers


def _starts(chat: list[Any], start: object) -> bool:
    return isinstance(start, list) and chat[: len(start)] == start


def _rounds(row: Fields) -> list[dict[str, Any]]:
    """PaddleFormers' `src` and `tgt`. Under `is_system`, their first round is the system message."""
    questions, answers = (_listed(side) for side in (row.require("src"), row.optional("tgt") or []))
    if len(answers) != len(questions) - 1:
        raise InputError(f'"src" has {len(questions)} rounds, so "tgt" must have one less; it has {len(answers)}')
    chat = _alternating("user", [text for one in zip(questions, [*answers, None], strict=True) for text in one][:-1])
    return [{**chat[0], "role": "system"}, *chat[2:]] if row.optional("is_system") in (1, "1") else chat


def _ranked(row: Fields) -> list[Any]:
    """The higher `sort` marks the chosen one."""
    responses, ranks = (_nested(row.require(name)) for name in _RANKED)
    if not (isinstance(responses, list) and len(responses) == 2 and all(map(_listed, responses))):
        raise InputError('"response" must be a list of two answers')
    is_pair = isinstance(ranks, list) and len(ranks) == 2 and all(isinstance(rank, int | float) for rank in ranks)
    if not is_pair or ranks[0] == ranks[1]:
        raise InputError('"sort" must be two different numbers, of which the higher marks the chosen answer')
    answers = [_alternating("assistant", _listed(response)) for response in responses]
    return answers if ranks[0] > ranks[1] else answers[::-1]


def _answer(value: object) -> Any:
    """Text, or a list of messages."""
    nested = _nested(value)
    listed = [nested] if isinstance(nested, Mapping) else nested
    return listed if _is_chat(listed) else value


def _alternating(first: str, texts: list[Any]) -> list[dict[str, Any]]:
    roles = cycle(["user", "assistant"] if first == "user" else ["assistant", "user"])
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]


def _listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _nested(value: object) -> Any:
    """A table keeps a list or an object as JSON text."""
    if isinstance(value, str) and value.startswith(("[", "{")):
        with suppress(InputError):
            return from_json_text("", value)
    return value


def _is_chat(value: object) -> bool:
    return isinstance(value, list) and bool(value) and all(map(_role, value))


def _role(message: object) -> str | None:
    if not isinstance(message, Mapping):
        return None
    fields = Fields(message)
    # An answer may be a JSON object that happens to have a role.
    says_something = not fields.keys().isdisjoint(("content", "value", "tool_calls", "function_call"))
    return role_named(str(fields.get("role") or fields.get("from"))) if says_something else None
