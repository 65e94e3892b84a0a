"""Plain chats as a Go template. Older Ollama reads no Jinja, and newer only prefers it if it has tools or reasoning."""

import re

from paddle_sft.data.chat.conversation import Conversation, Message
from paddle_sft.data.tokenizer import Tokenizer
from paddle_sft.errors import InputError
from paddle_sft.exporting.llama_cpp.vocabulary import added_bos

_MARK = "Placeholder"


def go_template(tokenizer: Tokenizer) -> str | None:
    """None unless the text around a turn depends on nothing but its role, and on whether it is the last."""
    bos = added_bos(tokenizer)

    def gaps(*roles: str) -> list[str]:
        chat = Conversation([Message(role, f"{_MARK}{place}") for place, role in enumerate(roles)])
        parts = re.split(rf"{_MARK}(\d)", tokenizer.render_prompt(chat).removeprefix(bos))
        return parts[::2] if parts[1::2] == list(map(str, range(len(roles)))) else []

    try:
        start, to_answer, to_question, end = gaps("user", "assistant", "user")
        before_system, after_system, *later = gaps("system", *["user", "assistant"] * 2, "user")
        if gaps("user") != [start, end] or later != [*[to_answer, to_question] * 2, end]:
            return None
    except (InputError, ValueError):
        return None
    actions = [
        *("if .System", _quoted(before_system), ".System", _quoted(after_system), "else", _quoted(start), "end"),
        *("range $i, $_ := .Messages", "$last := eq (len (slice $.Messages $i)) 1"),
        *('if eq .Role "user"', ".Content", "if $last", _quoted(end), "else", _quoted(to_answer), "end"),
        *('else if eq .Role "assistant"', ".Content", "if not $last", _quoted(to_question), "end", "end", "end"),
    ]
    return "".join(f"{{{{ {action} }}}}" for action in actions)


def _quoted(text: str) -> str:
    """A string of Go with no quote in it, which could end the Modelfile's own."""
    escaped = (c if c.isprintable() and c not in '"\\' else r"\n" if c == "\n" else rf"\U{ord(c):08x}" for c in text)
    return f'"{"".join(escaped)}"'
