"""Whether a GGUF file gives the model the tokens that we give it, and ends its answers where we do."""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from paddle_sft.config.settings import SFTConfig
from paddle_sft.data.chat.conversation import Conversation, Message
from paddle_sft.data.chat.turns import reasoning_field
from paddle_sft.data.templates.sources import chosen_source
from paddle_sft.data.templates.template import LITERAL, ChatTemplate
from paddle_sft.data.tokenizer import Tokenizer
from paddle_sft.errors import InputError
from paddle_sft.exporting.llama_cpp import probes
from paddle_sft.exporting.llama_cpp.chat_template import THINKING_SWITCH, keeps_thinking_off
from paddle_sft.exporting.llama_cpp.file_tokenizer import FileTokenizer
from paddle_sft.exporting.llama_cpp.server import LlamaServer, ServerRefusal
from paddle_sft.exporting.llama_cpp.vocabulary import definition_of, steps_of, strips_like_phi3
from paddle_sft.exporting.llama_cpp.word_patterns import is_cut_otherwise
from paddle_sft.files import Json, JsonObject

_SHOWN_TOKENS, _SHOWN_CHARACTERS = 4, 30


class TokenCheck(NamedTuple):
    prompt_tokens_match: bool
    stop_tokens_match: bool
    # How many were compared.
    prompts: int
    problems: list[str]
    notes: list[str]


def check_tokens_in_server(
    server: LlamaServer, tokenizer: Tokenizer, stop_token_ids: Collection[int], chats: Sequence[Conversation] = ()
) -> TokenCheck:
    """Of each of `chats`, the last answer is left out."""
    return _Comparison(_ServerEngine(server), tokenizer).run(stop_token_ids, chats)


def check_tokens_in_file(
    path: Path, tokenizer: Tokenizer, stop_token_ids: Collection[int], chats: Sequence[Conversation] = ()
) -> TokenCheck:
    """The same without llama.cpp, so it cannot see where llama.cpp's own Jinja differs."""
    return _Comparison(FileTokenizer(path), tokenizer).run(stop_token_ids, chats)


def chat_request(chat: Conversation) -> JsonObject:
    """The fields with which a client sends this conversation to a server."""
    request: JsonObject = {"messages": list(map(_message_fields, chat.messages))}
    if chat.tools:
        request["tools"] = chat.tools
    return {**request, "chat_template_kwargs": dict(chat.variables)} if chat.variables else request


def _message_fields(message: Message) -> JsonObject:
    fields: JsonObject = {**message.extras, "role": message.role, "content": message.content}
    if reasoning := reasoning_field(message):
        fields["reasoning_content"] = reasoning
    for call in message.calls:
        text = call.arguments if isinstance(call.arguments, str) else json.dumps(call.arguments, ensure_ascii=False)
        one = {"type": "function", "function": {"name": call.name, "arguments": text}}
        fields.setdefault("tool_calls", []).append({"id": call.id, **one} if call.id else one)
    return fields


class _Engine(Protocol):
    def prompt(self, chat: Conversation) -> str: ...
    def tokenize(self, text: str) -> list[int]: ...
    def stop_token_ids(self) -> set[int]: ...


class _ServerEngine:
    """Takes the two steps that the chat endpoint takes."""

    def __init__(self, server: LlamaServer) -> None:
        self._server = server

    def prompt(self, chat: Conversation) -> str:
        return self._server.ask("/apply-template", **chat_request(chat))["prompt"]

    def tokenize(self, text: str) -> list[int]:
        return self._server.ask("/tokenize", content=text, add_special=True, parse_special=True)["tokens"]

    def stop_token_ids(self) -> set[int]:
        return self._server.stop_token_ids()


class _Comparison:
    def __init__(self, engine: _Engine, tokenizer: Tokenizer) -> None:
        template, self._notes = tokenizer.template, list[str]()
        if template.writes_date:
            self._notes.append("the chat template writes the date, which in llama.cpp is that of the request")
            today = SFTConfig(template_date=date.today().isoformat(), train_reasoning=template.trains_reasoning)
            tokenizer = tokenizer.configured(today)
        self._engine, self._tokenizer, self._count = engine, tokenizer, 0
        self._saved = ChatTemplate(template.saved_source, template.own.special_tokens, now=tokenizer.template.own.now)
        definition = definition_of(tokenizer)
        self._added = {token["id"]: token for token in definition["added_tokens"]}
        self._composes = '"NFC"' in json.dumps(definition["normalizer"])
        self._cuts = steps_of(definition["pre_tokenizer"], "pretokenizers")
        self._stripped = _stripped_space(list(self._added.values()))
        if keeps_thinking_off(tokenizer):
            self._notes.append(
                "reasoning is off by default, as it is here; "
                f'a request turns it on with "chat_template_kwargs": {{"{THINKING_SWITCH}": true}}'
            )

    def run(self, stop_token_ids: Collection[int], chats: Sequence[Conversation]) -> TokenCheck:
        problems = [*self._chat_problems(chats), *self._text_problems()]
        stop_problems = self._stop_problems({*stop_token_ids, *self._tokenizer.stop_token_ids()}, chats)
        return TokenCheck(not problems, not stop_problems, self._count, problems + stop_problems, self._notes)

    def _chat_problems(self, chats: Sequence[Conversation]) -> list[str]:
        asked = {name: chat for name, chat in probes.CHATS.items() if self._is_written(chat)}
        left_out, rewritten = Counter[str](), 0
        if not asked:
            self._notes.append("the template writes none of the built-in chats, so only your own are compared")
        for number, chat in enumerate(map(_unanswered, chats), 1):
            if reason := self._why_not_comparable(chat):
                left_out[reason] += 1
                continue
            plain = _as_llama_cpp_keeps_it(chat)
            if repr(plain) != repr(chat) and self._chat_problem(chat):
                chat, rewritten = plain, rewritten + 1
            asked[f"your conversation {number}"] = chat
        if rewritten:
            self._notes.append(
                f"in {rewritten} of your conversations, llama.cpp rewrites the tools or the calls: it keeps only a "
                "tool's name, description and parameters, in that order, and 6 digits of a fraction"
            )
        self._notes += [f"{count} of your conversations are not compared: {why}" for why, count in left_out.items()]
        self._count = len(asked) + len(probes.TEXTS)
        return [f"{name}: {problem}" for name, chat in asked.items() if (problem := self._chat_problem(chat))]

    def _is_written(self, chat: Conversation) -> bool:
        """Whether the saved template writes it as we do, which it does not without a mend that the chat needs."""
        try:
            ours = self._tokenizer.render_prompt(chat).replace(LITERAL, "")
            return ours == self._saved.render(chat, for_generation=True)
        except InputError:
            return False

    def _why_not_comparable(self, chat: Conversation) -> str | None:
        """What no file can mend, and what is no fault of the file's."""
        if not chat.messages:
            return "they have no prompt"
        if not self._is_written(chat):
            return "the model's template cannot write all that they hold, and the model was not tuned on such rows"
        text = self._tokenizer.render_prompt(chat)
        if LITERAL in text:
            return "they hold the text of a special token, which llama.cpp reads as that token"
        if self._composes and not unicodedata.is_normalized("NFC", text):
            return "they are not in Unicode's form NFC, and llama.cpp does not normalize"
        if is_cut_otherwise(self._cuts, text):
            return "they have combining marks or capitals outside ASCII, at which llama.cpp cuts words otherwise"
        if any(message.content != message.content.strip() for message in chat.messages) and self._stripped.search(text):
            return "they have white space beside a special token, which llama.cpp keeps and the tokenizer drops"
        return None

    def _chat_problem(self, chat: Conversation) -> str | None:
        text = self._tokenizer.render_prompt(chat)
        if chat.variables.get("enable_thinking"):
            chat = replace(chat, variables={**chat.variables, THINKING_SWITCH: True})
        try:
            theirs = self._engine.prompt(chat)
        except (InputError, ServerRefusal) as error:
            return f"the file's template fails ({error})"
        if not (difference := self._difference(text, theirs)):
            return None
        text, theirs = (one.removeprefix(self._tokenizer.bos_token or "") for one in (text, theirs))
        if text == theirs:
            return difference
        at = _first_difference(text, theirs)
        before, after = slice(max(0, at - _SHOWN_CHARACTERS), at), slice(at, at + _SHOWN_CHARACTERS)
        return f"after {text[before]!r}, the file's template writes {theirs[after]!r} and ours {text[after]!r}"

    def _text_problems(self) -> list[str]:
        tokenizer, problems = self._tokenizer, []
        for name, text in probes.TEXTS.items():
            if difference := self._difference(tokenizer.render_text(text, finished=False), text):
                problems.append(f"the plain {name} text: {difference}")
        if tokenizer.template.source == chosen_source("plain", bool(tokenizer.text_prefix)):
            return problems
        # One flag says how both a text and a chat start, and a model with a template is made for chats.
        self._notes += [f"outside a chat, tokens differ, as in {problem}" for problem in problems[:1]]
        return []

    def _difference(self, our_text: str, their_text: str) -> str | None:
        ours, theirs = self._tokenizer.encode_chat(our_text)[0].tolist(), self._engine.tokenize(their_text)
        if ours == theirs:
            return None
        at = _first_difference(ours, theirs)
        shown = [self._names(ids[at : at + _SHOWN_TOKENS]) or "nothing" for ids in (theirs, ours)]
        return f"from token {at}, the file gives {shown[0]} and we give {shown[1]}"

    def _stop_problems(self, ours: set[int], chats: Sequence[Conversation]) -> list[str]:
        theirs, problems = self._engine.stop_token_ids(), []
        # A config may list an id that the tokenizer lacks.
        if missing := sorted(n for n in ours - theirs if 0 <= n < len(self._tokenizer)):
            problems.append(f"stop tokens: the file does not stop at {self._names(missing)}")
        extra = theirs - ours
        answers = [message.content for chat in chats for message in chat.messages if message.role == "assistant"]
        held = {number for text in answers for number in self._tokenizer.encode(text)}
        if harmful := sorted(n for n in extra if n in held or n not in self._added):
            problems.append(f"stop tokens: the file also stops at {self._names(harmful)}, which an answer may hold")
        if harmless := sorted(extra.difference(harmful)):
            self._notes.append(f"llama.cpp also stops at {self._names(harmless)}")
        return problems

    def _names(self, ids: Sequence[int]) -> str:
        return ", ".join(f"{self._tokenizer.convert_ids_to_tokens(number)!r} ({number})" for number in ids)


def _first_difference(ours: Sequence[object], theirs: Sequence[object]) -> int:
    places = (place for place, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b)
    return next(places, min(len(ours), len(theirs)))


def _unanswered(chat: Conversation) -> Conversation:
    messages = [replace(message, trained=False) for message in chat.messages]
    while messages and messages[-1].role == "assistant":
        messages.pop()
    return chat.with_messages(messages)


def _as_llama_cpp_keeps_it(chat: Conversation) -> Conversation:
    def whole(value: Json) -> Any:
        return json.loads(json.dumps(value), parse_float=lambda text: round(float(text)))

    fields = {"name": "", "description": "", "parameters": {}}
    tools: list[Json] = [
        {"type": "function", "function": {name: tool["function"].get(name, unset) for name, unset in fields.items()}}
        for tool in whole(chat.tools or [])
    ]
    messages = [
        replace(message, calls=tuple(replace(call, arguments=whole(call.arguments)) for call in message.calls))
        for message in chat.messages
    ]
    return Conversation(messages, tools or chat.tools, chat.variables)


def _stripped_space(added: list[JsonObject]) -> re.Pattern[str]:
    """Finds white space that an added token swallows here, and not in llama.cpp."""
    before = [r"\s" + re.escape(token["content"]) for token in added if token["lstrip"]]
    after = [re.escape(token["content"]) + r"\s" for token in added if token["rstrip"]]
    return re.compile("|".join(before if strips_like_phi3(added) else before + after) or "(?!)")
