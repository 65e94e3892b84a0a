"""The chat template of a GGUF file: the saved one, with what it takes for llama.cpp to write the same prompts."""

import json
import re
from contextlib import suppress

from paddle_sft.data.chat.conversation import Conversation
from paddle_sft.data.templates.habits import QUESTION, SYSTEM
from paddle_sft.data.templates.mends import unmended
from paddle_sft.data.templates.template import TemplateRefusal
from paddle_sft.data.tokenizer import Tokenizer

# llama.cpp sets `enable_thinking` whether a request does or not. If that is not the model's default, this one counts.
THINKING_SWITCH = "force_thinking"
DATE_FORMAT = "%d %b %Y"
# Ollama takes a template within 100 edits of one that it knows for that one, and loses a default system message.
_HEADER = (
    "{#- This template was written into the file by paddle_sft, and gives the prompts that the model was tuned on. "
    "Keep this comment: without it, Ollama may replace the template with a similar one of its own. -#}\n"
)
_FIELDS = (
    *("role", "content", "reasoning_content", "thinking", "name", "tool_call_id", "tool_calls"),
    *("id", "type", "function"),
)
_COPYING = (
    "{%- macro _copy(target, source) -%}\n"
    + "".join(f"{{%- if '{n}' in source -%}}{{%- set target.{n} = source.{n} -%}}{{%- endif -%}}\n" for n in _FIELDS)
    + "{%- endmacro -%}\n"
)
# llama.cpp's `select` needs a test.
_JOINING = (
    r"[last.content, m.content] | select | join('\n')",
    r"(last.content or '') + ('\n' if last.content and m.content else '') + (m.content or '')",
)
_CHANGED_COPY = re.compile(r"^ *\{%- set ([\w.]+) = dict\((?:dict\((\w+), \*\*(\w+)\)|([\w.]+)), (.*)\) -%\}$", re.M)


def file_template(tokenizer: Tokenizer) -> str:
    template, lines = tokenizer.template, []
    source, variables, tokens = template.saved_source, template.own.variables, template.own.special_tokens
    # llama.cpp always gives a BOS, an EOS and today's date, and no other token. `_unset` is undefined.
    for name in sorted(variables & tokens.keys() - {"bos_token", "eos_token"}):
        lines.append(f"{{%- set {name} = {json.dumps(tokens[name], ensure_ascii=False)} -%}}")
    if "bos_token" in variables and tokenizer.bos_token_id is None:
        given = json.dumps(tokens["bos_token"], ensure_ascii=False) if "bos_token" in tokens else "_unset"
        lines.append(f"{{%- set bos_token = {given} -%}}")
    if "date_string" in variables:
        lines.append(_unset("date_string", f"date_string == strftime_now('{DATE_FORMAT}')"))
    if keeps_thinking_off(tokenizer):
        lines.append(_unset("enable_thinking", f"enable_thinking and not {THINKING_SWITCH}"))
    # The last statement keeps the white space with which the template starts.
    return _HEADER + "".join(line + "\n" for line in lines) + "{{- '' }}" * source[:1].isspace() + _portable(source)


def keeps_thinking_off(tokenizer: Tokenizer) -> bool:
    """Whether `enable_thinking: true` would change the model's default prompt."""
    for messages in ([QUESTION], [SYSTEM, QUESTION]):
        with suppress(TemplateRefusal):
            thinking = Conversation(messages, None, {"enable_thinking": True})
            if tokenizer.render_prompt(thinking) != tokenizer.render_prompt(Conversation(messages)):
                return True
    return False


def _unset(name: str, condition: str) -> str:
    return f"{{%- if {condition} -%}}{{%- set {name} = _unset -%}}{{%- endif -%}}"


def _portable(source: str) -> str:
    """Our mends copy messages with `dict`, which only a recent llama.cpp has. An older one can fill in an object."""
    own = unmended(source)[0]
    if own == source:
        return source
    mends, start, rest = source.partition("{#- The template itself: #}")
    mends, count = _CHANGED_COPY.subn(_copied, mends.replace(*_JOINING))
    return _COPYING * bool(count) + mends + start + rest


def _copied(found: re.Match[str]) -> str:
    target, first, second, only, changes = found.groups()
    bases = [only] if only else [first, second]
    base = only or f"dict((({first} | items) | list) + (({second} | items) | list))"
    copies = "".join(f"{{{{- _copy(_new, {source}) -}}}}" for source in (*bases, f"namespace({changes})"))
    return (
        f"{{%- if dict is defined -%}}{{%- set {target} = dict({base}, {changes}) -%}}\n"
        f"{{%- else -%}}{{%- set _new = {{}} -%}}{copies}{{%- set {target} = _new -%}}{{%- endif -%}}"
    )
