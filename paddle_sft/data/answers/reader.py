"""`AnswerReader`: from the tokens that a model wrote to its text and its calls, without its reasoning."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from paddle_sft.config.settings import SFTConfig
from paddle_sft.data.answers.call_syntax import CallSyntax
from paddle_sft.data.answers.probing import (
    HEADER_END,
    call_syntax_of,
    leaves_syntax_open,
    unwritten_syntaxes,
    written_turn,
)
from paddle_sft.data.chat.conversation import Call
from paddle_sft.data.chat.turns import END_THINK, THINK
from paddle_sft.data.templates.habits import ANSWER, REASONING
from paddle_sft.data.tokenizer import Tokenizer

_MARKER = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")
# Command R+ is told to call this when it needs no tool.
_NO_TOOL = ("directly-answer", "directly_answer")


@dataclass(frozen=True)
class Reply:
    # What a user would be shown: no reasoning, and no special tokens.
    text: str
    # None if a call is begun and does not parse.
    calls: list[Call] | None


@dataclass(frozen=True)
class AnswerReader:
    # None if the template's calls cannot be read back.
    syntax: CallSyntax | None
    # What opens and what closes reasoning: the template's own markers, and the usual ones.
    reasoning_markers: tuple[tuple[str, str], ...]
    # What the template writes ahead of an answer's text (after reasoning, and without), and after it.
    leads: tuple[str, ...]
    trailer: str
    # Tried where `syntax` finds no call.
    other_syntaxes: tuple[CallSyntax, ...]

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> "AnswerReader":
        lead, _, trailer = written_turn(tokenizer, ANSWER).partition(ANSWER.content)
        # A model may reason although its training rows are written without.
        reasoning = tokenizer.configured(SFTConfig(train_reasoning=True))
        reasoned = written_turn(reasoning, replace(ANSWER, extras={"reasoning_content": REASONING}))
        opening, _, rest = reasoned.partition(REASONING)
        between = rest.partition(ANSWER.content)[0]
        markers, leads = [(THINK, END_THINK)], [lead.rpartition(END_THINK)[2]]
        if (closing := _MARKER.search(between)) and closing[0] != END_THINK:
            markers.insert(0, (opening.strip(), closing[0]))
        if closing:
            leads.insert(0, between[closing.end() :])
        others = unwritten_syntaxes() if leaves_syntax_open(tokenizer) else ()
        return cls(call_syntax_of(tokenizer), tuple(markers), tuple(map(str.strip, leads)), trailer.strip(), others)

    def read(self, tokens: Sequence[int], has_stopped: bool, prompt: str, tokenizer: Tokenizer) -> Reply:
        # Many markers are special tokens, so they are kept until the calls have been read.
        whole = tokenizer.decode(tokens)
        # DeepSeek-R1's prompt opens the reasoning, and a model tuned on rows without any never closes it.
        text = self._after_reasoning(whole.lstrip().removeprefix(self.leads[-1]), "" if has_stopped else prompt).strip()
        calls = self._calls_in(text)
        if self.leads[-1].endswith(HEADER_END):
            # gpt-oss may write several messages, and words their headers in several ways.
            text = text.rpartition(HEADER_END)[2]
        for lead in self.leads:
            text = text.removeprefix(lead)
        text = text.removesuffix(self.trailer)
        if whole != tokenizer.decode(tokens, skip_special_tokens=True):
            for token in sorted(set(tokens)):
                if not tokenizer.decode([token], skip_special_tokens=True):
                    text = text.replace(tokenizer.decode([token]), "")
        return Reply(text.strip(), calls)

    def _calls_in(self, text: str) -> list[Call] | None:
        for syntax in (self.syntax, *self.other_syntaxes) if self.syntax else ():
            if (calls := syntax.read(text)) != []:
                return calls and [call for call in calls if call.name not in _NO_TOOL]
        return []

    def _after_reasoning(self, text: str, prompt: str) -> str:
        """Reasoning that never ends leaves nothing: a call that is only thought of is no call."""
        # A closing marker may then be part of an argument.
        starts_with_call = self.syntax and self.syntax.is_marked and self.syntax.opening.match(text.lstrip())
        for opening, closing in self.reasoning_markers:
            is_open = bool(opening) and (text.lstrip().startswith(opening) or prompt.rstrip().endswith(opening))
            before, found, after = text.partition(closing)
            if is_open or (found and not starts_with_call and not (opening and opening in before)):
                return after
        return text
