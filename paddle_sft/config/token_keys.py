"""The keys that decide a row's tokens and which of them are trained. Together they are `TokenKeys`."""

import codecs
import re
from datetime import date
from typing import Literal

from pydantic import field_validator, model_validator

from paddle_sft.config.keys import Clash, Keys, key

PROMPT_SLOT = re.compile(r"\{(?:prompt|input|x)\}")
PROMPT_FORMATS = {
    "inst": "{prompt}\n\n### Response:\n",
    "no_inst": "{prompt}\n\n",
    "pure_no_inst": "{prompt}",
    "llama": "{prompt}\n",
    "alpaca": "Below is an instruction that describes a task. Write a response that appropriately completes "
    "the request.\n\n### Instruction:\n{prompt}\n\n### Response:\n",
}
# Pairs of keys in which the first leaves the second nothing to do.
_EXCLUSIVE = [
    ("only_output", "apply_src_loss"),
    ("only_output", "apply_partial_tgt_loss"),
    ("apply_partial_tgt_loss", "copy_question"),
    ("is_tulu_pair", "is_tulu_multiturn"),
    ("is_tulu_pair", "is_tulu_sliding_window_multiturn"),
    ("is_tulu_sliding_window_multiturn", "is_tulu_multiturn"),
]


class RowKeys(Keys):
    """Reading rows"""

    prompt_field: str | list[str] | None = key(
        None, "the prompt's field, a format such as `{Subject}\\n{Text}`, or a list of fields for `Name: value` lines"
    )
    response_field: str | list[str] | None = key(
        None, "the answer's field, a format, or a list of fields for a JSON object; goes with prompt_field"
    )
    rejected_field: str | None = key(None, "for DPO, the rejected answer's field; response_field is the chosen one's")
    weight_field: str | None = key(None, "the field that multiplies a row's token losses and token count")
    text_field: str | None = key(None, "train on this field as plain text")
    encoding: str | None = key(None, "the encoding of text files that are not UTF-8 or UTF-16, such as gbk or cp1252")
    sample_by: Literal["line", "paragraph", "document"] = key("line", "what one row of a .txt file is")
    skip_bad_rows: bool = key(False, "count and list the rows that cannot be used, and go on without them")

    @field_validator("encoding")
    @classmethod
    def _is_text_encoding(cls, value: str | None) -> str | None:
        try:
            "".encode(value or "utf-8")
        except LookupError:
            raise ValueError("should be the name of an encoding, such as gbk or cp1252") from None
        return value and codecs.lookup(value).name

    @model_validator(mode="after")
    def _row_keys_agree(self) -> "RowKeys":
        if (self.prompt_field is None) != (self.response_field is None):
            raise Clash(
                "prompt_field" if self.prompt_field else "response_field", "set prompt_field and response_field"
            )
        if self.rejected_field and not self.prompt_field:
            raise Clash("rejected_field", "needs prompt_field, and response_field for the chosen answer; set them too")
        if self.text_field and self.prompt_field:
            raise Clash("text_field", "cannot be set together with prompt_field; keep one")
        return self


class TemplateKeys(Keys):
    """Chat template"""

    system: str | None = key(
        None, "the system message of every row and prompt that has none; the saved template's default"
    )
    chat_template: str | None = key(
        None,
        "a Jinja file or text, a folder, `chatml`, `plain`, `tulu`, or `none` to join the strings; unset: its own",
    )
    prompt_format: str | None = key(
        None, f"in place of a chat template: {', '.join(PROMPT_FORMATS)}, or a text with {{prompt}} in it"
    )
    train_reasoning: bool = key(True, "false leaves the reasoning out of every answer")
    enable_thinking: bool | None = key(
        None, "sets the template's switch for reasoning, also as the saved template's default; unset: its own"
    )
    template_date: str | None = key(None, "the date that the template writes, such as 2025-01-31; unset: today")

    @field_validator("template_date", mode="before")
    @classmethod
    def _iso_date(cls, value: object) -> str | None:
        try:
            return None if value is None else date.fromisoformat(str(value)).isoformat()
        except ValueError:
            raise ValueError("should be a date such as 2025-01-31") from None

    @field_validator("prompt_format")
    @classmethod
    def _has_a_slot(cls, value: str | None) -> str | None:
        if value is not None and value not in PROMPT_FORMATS and not PROMPT_SLOT.search(value):
            raise ValueError(f"should be one of {', '.join(PROMPT_FORMATS)}, or a text with {{prompt}} in it")
        return value

    @model_validator(mode="after")
    def _one_template(self) -> "TemplateKeys":
        if self.prompt_format and (self.chat_template or "none").lower() != "none":
            raise Clash("prompt_format", "takes the place of chat_template; keep one")
        return self


class MaskKeys(Keys):
    """Loss mask"""

    apply_src_loss: bool = key(False, "train on the prompts and the template's text too")
    apply_partial_tgt_loss: bool = key(False, "train only on the solution in each answer; overrides apply_src_loss")
    partial_tgt_pattern: str | None = key(None, "a regular expression: the solution is what follows its last match")
    copy_question: bool = key(False, "each prompt position reproduces its own token; needs apply_src_loss")
    only_output: bool = key(False, "leave the prompt out, and train on the answer as plain text")
    last_turn_only: bool = key(False, "train only on the last answer of a conversation")
    is_tulu_pair: bool = key(False, "make a row of each exchange of a conversation, with no history")
    is_tulu_multiturn: bool = key(False, "make a row of each answer, with all its history")
    is_tulu_sliding_window_multiturn: bool = key(False, "make a row of each answer with each length of history")

    @field_validator("partial_tgt_pattern")
    @classmethod
    def _compiles(cls, value: str | None) -> str | None:
        try:
            re.compile(value or "")
        except re.error as error:
            raise ValueError(f"should be a regular expression ({error})") from None
        return value

    @model_validator(mode="after")
    def _mask_keys_agree(self) -> "MaskKeys":
        for name, other in _EXCLUSIVE:
            if getattr(self, name) and getattr(self, other):
                raise Clash(other, f"has no effect under {name}; keep one")
        for name, needed in (("copy_question", "apply_src_loss"), ("partial_tgt_pattern", "apply_partial_tgt_loss")):
            if getattr(self, name) and not getattr(self, needed):
                raise Clash(name, f"needs {needed}; set that too")
        if self.last_turn_only and self.apply_src_loss and not self.apply_partial_tgt_loss:
            raise Clash("last_turn_only", "has no effect under apply_src_loss, which trains every turn; keep one")
        return self


class LengthKeys(Keys):
    """Length"""

    max_length: int = key(2048, "the most tokens in a row, and in a pack", ge=2)
    src_length: int | None = key(
        None, "prompt tokens that an overlong row keeps before its answer is cut; unset: half of max_length", gt=0
    )
    overlong: Literal["truncate", "drop", "error"] = key("truncate", "what happens to a row past max_length")

    @model_validator(mode="after")
    def _answer_has_room(self) -> "LengthKeys":
        if self.src_length is not None and self.src_length >= self.max_length:
            raise Clash("src_length", f"leaves no room for an answer; keep it below max_length ({self.max_length})")
        return self


class TokenKeys(LengthKeys, MaskKeys, TemplateKeys, RowKeys):
    """The group of the row encoder. The token cache is keyed by all of it, so a new key here needs no other change."""

    @model_validator(mode="after")
    def _prompt_is_used(self) -> "TokenKeys":
        if self.only_output and self.prompt_format:
            raise Clash("prompt_format", "has no effect under only_output; keep one")
        return self
