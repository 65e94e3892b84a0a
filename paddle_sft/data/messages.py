"""Lists of messages and of tools, in OpenAI's and ShareGPT's spellings."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from paddle_sft.data.conversation import Call, Message
from paddle_sft.data.fields import Fields, as_text, from_json_text, plain_name
from paddle_sft.errors import InputError

ROLES = ("system", "user", "assistant", "tool")
_OTHER_ROLE_NAMES = {
    "developer": "system",
    "human": "user",
    **dict.fromkeys(["gpt", "bot", "model", "function_call", "tool_call"], "assistant"),
    **dict.fromkeys(["observation", "function", "function_response", "tool_response", "ipython"], "tool"),
}
_OWN_FIELDS = {"role", "from", "content", "value", "weight", "tool_calls", "function_call"}


def parse_messages(name: str, value: Any) -> list[Message]:
    with suppress(InputError):
        value = from_json_text(name, value)
    if not (value and isinstance(value, list) and all(isinstance(item, Mapping) for item in value)):
        raise InputError(f'"{name}" must be a list of objects like {{"role": "user", "content": "..."}}')
    return [_usual_message(item) or _message(Fields(item)) for item in value]


def parse_tools(row: Fields) -> list[Any] | None:
    name = "tools" if row.get("tools") or not isinstance(row.get("functions"), list) else "functions"
    tools = from_json_text(name, row.optional(name) or None)
    if not tools:
        return None
    tools = [from_json_text(name, tool) for tool in (tools if isinstance(tools, list) else [tools])]
    if not all(isinstance(tool, Mapping) for tool in tools):
        raise InputError(f'"{name}" must be a list of objects, each with a name and parameters')
    _check_is_json(name, tools)
    is_bare = ["name" in tool and "function" not in tool for tool in tools]
    return [{"type": "function", "function": t} if bare else t for t, bare in zip(tools, is_bare, strict=True)]


def _usual_message(item: Mapping[Any, Any]) -> Message | None:
    """What `_message` would give, without its search for other spellings and fields."""
    role, content = item.get("role"), item.get("content")
    is_usual = len(item) == 2 and isinstance(role, str) and role in ROLES and isinstance(content, str)
    return Message(str(role), as_text("content", content), role == "assistant") if is_usual else None


def _message(fields: Fields) -> Message:
    role_name, content_name = ("from", "value") if "from" in fields and not fields.get("role") else ("role", "content")
    typed_role = fields.text(role_name)
    role = _OTHER_ROLE_NAMES.get(plain_name(typed_role), plain_name(typed_role))
    if role not in ROLES:
        raise InputError(f'role "{typed_role}" is not one of {", ".join(ROLES)}')
    if plain_name(typed_role) in ("function_call", "tool_call"):
        calls, content = _calls(typed_role, fields.require(content_name)), ""
    else:
        calls = _calls("tool_calls", fields.optional("tool_calls") or fields.optional("function_call") or [])
        content = "" if calls and fields.get(content_name) is None else _content(content_name, fields, role)
    if calls and role != "assistant":
        raise InputError(f"a {role} message has tool calls; only the assistant can make them")
    weight = fields.optional("weight")
    if weight not in (None, 0, 1):
        raise InputError(f'"weight" must be 0 (not trained) or 1, not {weight!r}')
    extras = {name: value for name, value in fields.items() if name not in _OWN_FIELDS and value is not None}
    if extras:
        _check_is_json(", ".join(extras), extras)
    is_answer = role == "assistant"
    return Message(role, content, is_answer and weight != 0, extras, calls, muted=is_answer and weight == 0)


def _content(name: str, fields: Fields, role: str) -> str:
    content = fields.require(name)
    if role == "tool" and isinstance(content, dict | list) and not (content and all(map(_is_text_part, content))):
        return _check_is_json(name, content)
    if not isinstance(content, list):
        return as_text(name, content)
    if not all(map(_is_text_part, content)):
        raise InputError('only content parts like {"type": "text", "text": "..."} can be trained on')
    return "".join(Fields(part).text("text") for part in content)


def _is_text_part(part: Any) -> bool:
    return isinstance(part, Mapping) and plain_name(str(Fields(part).get("type"))).endswith("text")


def _calls(name: str, value: Any) -> tuple[Call, ...]:
    value = from_json_text(name, value)
    return tuple(_call(name, call) for call in (value if isinstance(value, list) else [value]))


def _call(name: str, given: Any) -> Call:
    function = Fields(given).get("function") or given if isinstance(given, Mapping) else None
    if not isinstance(function, Mapping):
        raise InputError(f'"{name}" must hold objects like {{"name": "...", "arguments": {{...}}}}')
    fields = Fields(function)
    arguments = fields.get("arguments", fields.get("parameters")) or {}
    # OpenAI keeps them as JSON text, which a template would quote a second time.
    arguments = from_json_text("arguments", arguments)
    _check_is_json("arguments", arguments)
    return Call(fields.text("name"), arguments, Fields(given).optional_text("id") or None)


def _check_is_json(name: str, value: Any) -> str:
    try:
        return as_text(name, json.dumps(value, ensure_ascii=False, default=str))
    except (TypeError, RecursionError) as error:
        raise InputError(f'"{name}" cannot be written as JSON: {error}') from None
