"""Lists of messages, in the spellings of OpenAI, ShareGPT, Anthropic and the common fine-tuning tools."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

from paddle_sft.data.chat.content import REASONING_NAMES, Body
from paddle_sft.data.chat.conversation import Message
from paddle_sft.data.chat.fields import Fields, as_json, as_text, from_json_text, plain_name
from paddle_sft.data.chat.marks import PartlyMuted, muted, muted_ranges, refuse_media, trained_mark, without
from paddle_sft.data.notices import unread
from paddle_sft.errors import InputError
from paddle_sft.files import Json

ROLES = ("system", "user", "assistant", "tool")
TRAINED_PROMPT_NOTICE = "mark a message that is no answer as trained; it is context, unless apply_src_loss is set"
_OTHER_ROLE_NAMES = {
    "developer": "system",
    "human": "user",
    **dict.fromkeys(["gpt", "bot", "model", "function_call", "tool_call"], "assistant"),
    **dict.fromkeys(["observation", "function", "function_response", "tool_response", "ipython"], "tool"),
}
_USUAL_ROLES = {**{role: role for role in ROLES}, "human": "user", "gpt": "assistant"}
# A template would take these for the real ones.
_OWN_FIELDS = {"role", "from", "content", "value", "tool_calls", "function_call"}


def parse_messages(name: str, value: object, notices: list[str]) -> list[Message]:
    messages: list[Message] = []
    for item in objects_in(name, value):
        usual = _usual_message(item)
        messages += [usual] if usual else _messages(Fields(item), messages[-1] if messages else None, notices)
    return messages


def objects_in(name: str, value: object) -> list[Mapping[str, object]]:
    with suppress(InputError):
        value = from_json_text(name, value)
    if not (value and isinstance(value, list) and all(isinstance(item, Mapping) for item in value)):
        raise InputError(f'"{name}" must be a list of objects like {{"role": "user", "content": "..."}}')
    return value


def history_of(row: Fields) -> list[Sequence[object]]:
    history = from_json_text("history", row.optional("history") or [])
    if not isinstance(history, list) or not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in history):
        raise InputError('"history" must be a list of [prompt, answer] pairs')
    return history


def role_named(typed: str) -> str | None:
    role = _OTHER_ROLE_NAMES.get(plain_name(typed), plain_name(typed))
    return role if role in ROLES else None


def _usual_message(item: Mapping[str, object]) -> Message | None:
    """What `_messages` would give, without its search for other spellings and fields."""
    role_name, content_name = ("role", "content") if "role" in item else ("from", "value")
    typed, content = item.get(role_name), item.get(content_name)
    if len(item) == 2 and isinstance(typed, str) and isinstance(content, str) and (role := _USUAL_ROLES.get(typed)):
        return Message(role, as_text(content_name, content), role == "assistant")
    return None


def _messages(fields: Fields, before: Message | None, notices: list[str]) -> list[Message]:
    """More than one only where results of tools stand inside a message."""
    body = _body(fields, notices)
    mark = trained_mark(fields)
    # ms-swift marks only the first of several calls in a row.
    if mark is None and body.calls and not body.text.length and before and before.calls and before.muted:
        mark = False
    if (ranges := muted_ranges(fields, body.text.length)) is not None:
        whole = [(0, body.text.length)]
        body.text.muted = without(whole, without(whole, ranges + body.text.muted))
    refuse_media(fields)
    if mark and body.role != "assistant":
        notices.append(TRAINED_PROMPT_NOTICE)
    extras = _extras(fields, body)
    if body.results and not body.text.length:
        notices += [unread(name, "a message") for name in extras]
        messages = body.results
    else:
        messages = [*body.results, _message(body, extras)]
    return list(map(muted, messages)) if mark is False else messages


def _body(fields: Fields, notices: list[str]) -> Body:
    role_name, content_name = ("from", "value") if "from" in fields and not fields.get("role") else ("role", "content")
    if fields.get(content_name) is None:
        content_name = next((name for name in ("content", "value") if fields.get(name) is not None), content_name)
    typed_role = fields.text(role_name)
    if not (role := role_named(typed_role)):
        raise InputError(f'role "{typed_role}" is not one of {", ".join(ROLES)}')
    body = Body(role, notices)
    if role == "assistant":
        thoughts = [fields.text(name) for name in REASONING_NAMES if isinstance(fields.get(name), str)]
        # Servers write the same text under two names.
        for text in dict.fromkeys(thoughts):
            body.add_reasoning(text)
    if plain_name(typed_role) in ("function_call", "tool_call"):
        body.add_calls(typed_role, fields.require(content_name))
        return body
    if calls := fields.optional("tool_calls") or fields.optional("function_call"):
        body.add_calls("tool_calls", calls)
    if fields.get(content_name) is not None or not (body.calls or body.reasoning.length):
        body.add_content(content_name, fields.require(content_name))
    if body.calls and role != "assistant":
        raise InputError(f"a {role} message has tool calls; only the assistant can make them")
    return body


def _extras(fields: Fields, body: Body) -> dict[str, Json]:
    """What is left may be read by the template, so the notices about it come from there."""
    left = fields.unread()
    body.notices += [unread(name, "a message") for name in left if name in _OWN_FIELDS]
    extras = {name: fields[name] for name in left if name not in _OWN_FIELDS}
    if extras:
        as_json(", ".join(extras), extras)
    if body.reasoning.length:
        body.notices += [unread("reasoning_content", "a message")] * ("reasoning_content" in extras)
        extras["reasoning_content"] = str(body.reasoning)
    return extras


def _message(body: Body, extras: dict[str, Json]) -> Message:
    given = body.role, str(body.text), body.role == "assistant", extras, tuple(call for call, _ in body.calls)
    muted_calls = [mark is False for _, mark in body.calls]
    if not (body.text.muted or body.reasoning.muted or any(muted_calls)):
        return Message(*given)
    if all(muted_calls) and not (body.text.has_trained_text() or body.reasoning.has_trained_text()):
        return muted(Message(*given))
    if any(muted_calls):
        raise InputError("a tool call is marked as not trained, but the rest of its answer is not; mark the message")
    return PartlyMuted(*given, muted_content=tuple(body.text.muted), muted_reasoning=tuple(body.reasoning.muted))
