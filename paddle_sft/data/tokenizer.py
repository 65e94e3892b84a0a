"""`Tokenizer`: a model's tokenizer together with its chat template."""

import copy
import json
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers

from paddle_sft.config.hub import SENTENCEPIECE_MODEL
from paddle_sft.config.settings import SettingError, SFTConfig
from paddle_sft.data.chat.conversation import Conversation, Message
from paddle_sft.data.chat.fields import Fields
from paddle_sft.data.chat.messages import parse_messages
from paddle_sft.data.chat.tool_calls import parse_tools
from paddle_sft.data.templates.adapting import AdaptedTemplate, Defaults
from paddle_sft.data.templates.habits import ANSWER, QUESTION, SYSTEM
from paddle_sft.data.templates.omissions import OmissionFinder
from paddle_sft.data.templates.sources import chosen_source, names_own_template, prompt_format_source, source_in
from paddle_sft.data.templates.spans import AnswerFinder
from paddle_sft.data.templates.template import LITERAL, Span, TemplateRefusal
from paddle_sft.data.text_tokenizer import TextTokenizer, refuse_options
from paddle_sft.data.tokenizer_sources import settings_to_save
from paddle_sft.data.word_cache import Located, WordCache, can_cut_into_words, locate_tokens
from paddle_sft.errors import InputError
from paddle_sft.files import Json, write_bytes, write_json, write_text

Encoded = tuple[list[int], list[Span]]
_OPEN_CALL_NOTICE = "have a tool call that the chat template does not end with a token, so the model may not stop there"


class Tokenizer(TextTokenizer):
    """What `load_model` returns beside the model: it turns texts and conversations into token ids."""

    def __init__(self, folder: Path, new_special_tokens: Sequence[str] = ()) -> None:
        super().__init__(folder, new_special_tokens)
        added = self._backend.get_added_tokens_decoder().values()
        self._specials = {token.content for token in added if token.special} | {self.eos_token}
        # Some tokenizers do not flag their end-of-turn token as special.
        self._tags = self._specials | {token.content for token in added if re.fullmatch("<.+>", token.content)}
        self._encoders = _Encoders(self._backend, self._tags)
        self._own_source = source_in(folder)
        source = self._own_source or chosen_source("plain", bool(self.text_prefix))
        self._use_template(AdaptedTemplate(source, self._special_tokens, self._tags, str(folder)))

    @property
    def chat_template(self) -> str:
        """The template's Jinja text. It can be set to whatever the key `chat_template` takes."""
        return self.template.given

    @chat_template.setter
    def chat_template(self, choice: str) -> None:
        old = self.template
        self._use_template(
            self.with_template(choice).template.configured(old.defaults, old.trains_reasoning, old.own.now)
        )

    def apply_chat_template(
        self,
        conversation: str | Sequence[Json],
        tokenize: bool = True,
        *,
        add_generation_prompt: bool | None = None,
        tools: Sequence[Json] | None = None,
        return_dict: bool = True,
        padding: bool | str = False,
        truncation: bool | str | None = None,
        max_length: int | None = None,
        return_tensors: str | None = None,
        return_attention_mask: bool | None = None,
        **variables: Json,
    ) -> Any:
        """The text that training renders for a conversation, or with `tokenize` its ids, in the form that a call gives.

        A conversation is a user's message, a list of messages, or PaddleNLP's list of `[question, answer]` rounds.
        A list of lists of messages is a batch. Unless `add_generation_prompt` says otherwise, a conversation that
        does not end in an answer gets the generation prompt. `variables` such as `enable_thinking` go to the template.
        """
        refuse_options("apply_chat_template", {n: v for n, v in variables.items() if n not in self._variable_names()})
        first = conversation[0] if conversation and isinstance(conversation, Sequence) else None
        is_batch = isinstance(first, list) and bool(first) and isinstance(first[0], Mapping)
        schemas = parse_tools(Fields({"tools": tools}))
        chats = [
            Conversation(_messages_of(c), schemas, variables) for c in (conversation if is_batch else [conversation])
        ]
        texts = [self._render(chat, add_generation_prompt) for chat in chats]
        if not tokenize:
            texts = [text.replace(LITERAL, "") for text in texts]
            return texts if is_batch else texts[0]
        limit = self._truncation_limit(truncation, max_length, padding)
        rows = [self._truncated(self.encode_chat(text)[0].tolist(), limit) for text in texts]
        encoded = self.pad(
            {"input_ids": rows if is_batch or return_tensors else rows[0]},
            padding,
            max_length,
            return_attention_mask=return_attention_mask,
            return_tensors=return_tensors,
        )
        return encoded if return_dict else encoded["input_ids"]

    def locate_tokens(self, text: str) -> Located:
        """Token ids `[tokens]`, and the characters that each covers `[tokens, 2]`. It is made for many short texts."""
        words = self._encoders.words
        return words.locate_tokens(text) if words else locate_tokens(self._backend, text)

    def encode_with_offsets(self, texts: Sequence[str]) -> list[Encoded]:
        encodings = self._backend.encode_batch(texts, add_special_tokens=False)
        return [(encoding.ids, encoding.offsets) for encoding in encodings]

    def encode_chat(self, text: str) -> Located:
        """As `locate_tokens`, for a rendered conversation, in which a user's special tokens stay ordinary text."""
        return locate_tokens(self._encoders.literal, text) if LITERAL in text else self.locate_tokens(text)

    def with_template(self, choice: str | None) -> "Tokenizer":
        """A copy that uses the template that a `chat_template` setting names."""
        if choice is None:
            return self
        if not names_own_template(choice):
            return self._with_source(chosen_source(choice, bool(self.text_prefix)))
        if not self._own_source:
            raise SettingError(
                "chat_template",
                f"{choice} stands for the model's own template, and this model has none; "
                "give the folder of its instruct model, a Jinja file, chatml or plain",
            )
        return self._with_source(self._own_source)

    def configured(self, config: SFTConfig) -> "Tokenizer":
        """A copy with the template of these settings, and with their defaults for it."""
        if config.prompt_format:
            chosen = self._with_source(prompt_format_source(config.prompt_format, bool(self.text_prefix)))
        else:
            chosen = self.with_template(config.chat_template)
        now = datetime.fromisoformat(config.template_date) if config.template_date else None
        template = chosen.template.configured(
            Defaults(config.system, config.enable_thinking), config.train_reasoning, now
        )
        if config.do_train and config.chat_template:
            chosen._check_markers()
        return chosen._with_adapted(template.saved_for(None) if config.do_train else template)

    def trained_on(self, notices: Iterable[str] | None) -> "Tokenizer":
        """A copy that saves its template with the mends that rows with these notices need. None stands for any rows."""
        return self._with_adapted(self.template.saved_for(notices))

    def agrees_with(self, other: "Tokenizer") -> bool:
        """Whether one has all tokens of the other, under the same ids."""
        fewer, more = sorted((one._backend.get_vocab() for one in (self, other)), key=len)
        return fewer.items() <= more.items()

    def identity(self) -> Json:
        """All that decides which ids a row gets."""
        return [
            self._definition,
            self._special_tokens,
            self.text_prefix,
            # A program may have set these.
            [self.eos_token, self.eos_token_id, self.pad_token_id],
            self.template.identity(),
            tokenizers.__version__,
        ]

    def render_text(self, text: str, *, finished: bool = True) -> str:
        """Plain text with exactly one BOS, if the model uses one, and one EOS."""
        ending = self.eos_token if finished else ""
        if finished and text.rstrip().endswith(self.eos_token):
            text, ending = text.rstrip(), ""
        return self.text_prefix + text.removeprefix(self.text_prefix) + ending

    def prepare_chat(self, chat: Conversation) -> tuple[Conversation, list[str]]:
        """The conversation, ready for `answers.render`, and a notice for each thing that is moved or lost."""
        self._check_markers()
        chat, notices = self.template.prepare(chat)
        chat = self._protected(chat)
        if any(message.calls for message in chat.messages) and not self.answers.ends_calls:
            notices.append(_OPEN_CALL_NOTICE)
        return chat, notices + self._omissions.notices(chat)

    def render_prompt(self, chat: Conversation) -> str:
        """The text that a model goes on from, for `encode_chat`."""
        return self._render(chat, add_generation_prompt=True)

    def prompt_notices(self, chat: Conversation) -> list[str]:
        """A notice for each thing that `render_prompt` moves or loses."""
        chat, notices = self.template.prepare(chat)
        with suppress(TemplateRefusal):  # A template may write an unanswered chat only with its generation prompt.
            notices += self._omissions.notices(self._protected(chat))
        return notices

    def _render(self, chat: Conversation, add_generation_prompt: bool | None) -> str:
        chat, last = self._protected(self.template.prepare(chat)[0]), chat.messages[-1]
        if add_generation_prompt is None:
            add_generation_prompt = last.role != "assistant"
        if last.trained and not add_generation_prompt:
            return self.answers.render(chat)[0]
        return self.template.render(chat, for_generation=add_generation_prompt)

    def _variable_names(self) -> set[str]:
        """Those that a caller may set. The template gets the others from us."""
        return {*self.template.own.variables, "enable_thinking"} - {"messages", *self._special_tokens}

    def _check_markers(self) -> None:
        if missing := self.template.habits.missing_markers:
            raise InputError(
                f"the chat template writes {' '.join(missing)}, which the tokenizer lacks, so no answer could end; "
                f"add them with --new_special_tokens {shlex.quote(','.join(missing))}, or set chat_template to plain"
            )

    def _protected(self, chat: Conversation) -> Conversation:
        """Marks the text of special tokens in all but the answers, so that it is encoded as ordinary text."""
        if any(LITERAL in message.content for message in chat.messages):
            raise InputError("the row holds U+FDD2, which is not a character; remove it")
        messages = list(chat.messages)
        for index, message in enumerate(messages):
            if self.template.is_verbatim:
                if message.role == "assistant" and message.content.endswith(self.eos_token):
                    messages[index] = replace(message, content=message.content.removesuffix(self.eos_token))
            elif message.role != "assistant" and self._special_text.search(message.content):
                messages[index] = replace(message, content=self._as_literal(message.content))
        has_special = chat.tools and not self.template.is_verbatim and self._special_text.search(repr(chat.tools))
        return Conversation(messages, self._as_literal(chat.tools) if has_special else chat.tools, chat.variables)

    def _as_literal(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._special_text.sub(lambda found: found[0][0] + LITERAL + found[0][1:], value)
        if isinstance(value, dict):
            return {name: self._as_literal(item) for name, item in value.items()}
        return list(map(self._as_literal, value)) if isinstance(value, list) else value

    def stop_token_ids(self) -> set[int]:
        """EOS, and the tokens with which the template ends an answer or a call."""
        return {self.eos_token_id, *map(self._backend.token_to_id, self.answers.stop_tokens)} - {None}

    def template_token_ids(self) -> list[int]:
        """The added tokens that the template writes around messages, reasoning and calls."""
        habits = self.template.habits
        texts = [habits.text(*system, QUESTION, ANSWER, QUESTION, asks=True) for system in ([], [SYSTEM])]
        written = self.encode("".join(texts) + habits.text(QUESTION, ANSWER) + self.answers.end_of_turn)
        added = self._backend.get_added_tokens_decoder()
        named = [number for number, token in added.items() if token.special or token.content.startswith(("<", "["))]
        return sorted(added.keys() & written | {n for n in named if added[n].content in self.template.source})

    def save_pretrained(self, folder: str | Path) -> None:
        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        write_text(folder / "tokenizer.json", self._definition)
        if self._sentencepiece:
            write_bytes(folder / SENTENCEPIECE_MODEL, self._sentencepiece)
        settings = settings_to_save(self._settings, self._backend, bool(self._sentencepiece))
        source = self.template.saved_source
        # Both places, since older readers know only the first and newer ones prefer the second.
        write_json(folder / "tokenizer_config.json", {**settings, "chat_template": source})
        write_text(folder / "chat_template.jinja", source)

    def _with_source(self, source: str) -> "Tokenizer":
        if source == self.template.given:
            return self
        return self._with_adapted(AdaptedTemplate(source, self._special_tokens, self._tags, "chat_template"))

    def _with_adapted(self, template: AdaptedTemplate) -> "Tokenizer":
        if template is self.template:
            return self
        other = copy.copy(self)
        other._use_template(template)
        return other

    def _use_template(self, template: AdaptedTemplate) -> None:
        self.template, self.answers, self._omissions = template, AnswerFinder(template), OmissionFinder(template)
        self.__dict__.pop("_special_text", None)

    @cached_property
    def _special_text(self) -> re.Pattern[str]:
        protected = {token for token in (*self._specials, self.answers.end_of_turn) if len(token) > 1}
        return re.compile("|".join(map(re.escape, sorted(protected, key=len, reverse=True))) or "(?!)")


class _Encoders:
    """Two variants of the backend. They take a while to build, so the copies of a tokenizer share them."""

    def __init__(self, backend: tokenizers.Tokenizer, tags: set[str]) -> None:
        self._backend, self._tags = backend, tags

    @cached_property
    def words(self) -> WordCache | None:
        return WordCache(self._backend) if can_cut_into_words(json.loads(self._backend.to_str())) else None

    @cached_property
    def literal(self) -> tokenizers.Tokenizer:
        """A backend that reads a special token as ordinary text if the `LITERAL` mark stands inside it.

        Special tokens are matched before the text is normalized. The mark spoils that match, and a normalizer then
        removes the mark.
        """
        definition = json.loads(self._backend.to_str())
        for token in definition["added_tokens"]:
            token["normalized"] &= token["content"] not in self._tags
        # BPE never merges its way to a special token. Other models would look its text up, so it stays there.
        if definition["model"]["type"] == "BPE":
            unmark = {"type": "Replace", "pattern": {"String": LITERAL}, "content": ""}
            definition["normalizer"] = {
                "type": "Sequence",
                "normalizers": [unmark, *filter(None, [definition["normalizer"]])],
            }
        return tokenizers.Tokenizer.from_str(json.dumps(definition))


def _messages_of(given: Json) -> list[Message]:
    rounds = [[given]] if isinstance(given, str) else given
    if isinstance(rounds, list) and all(isinstance(one, list | tuple) and 0 < len(one) <= 2 for one in rounds):
        roles = ("user", "assistant")
        given = [{"role": role, "content": text} for one in rounds for role, text in zip(roles, one, strict=False)]
    return parse_messages("conversation", given, [])
