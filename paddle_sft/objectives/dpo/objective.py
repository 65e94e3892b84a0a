"""DPO as an `Objective`. An example is a pair: the chosen row, and as its `tail` the rejected one. No Paddle here."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from paddle_sft.config.settings import SettingError, SFTConfig
from paddle_sft.config.token_keys import TokenKeys
from paddle_sft.data.chat.conversation import Conversation
from paddle_sft.data.chat.formats import ParsedRow, read_pair
from paddle_sft.data.chat.turns import has_reasoning, last_round
from paddle_sft.data.encoding import EncodedRow, EncodeRow
from paddle_sft.data.examples import Example
from paddle_sft.data.rows import Row
from paddle_sft.data.tokenizer import Tokenizer
from paddle_sft.errors import InputError
from paddle_sft.models.spec import ModelSpec
from paddle_sft.objectives.base import LoadFrozen, Objective

if TYPE_CHECKING:
    from paddle_sft.models.parallelize import ParallelDecoder
    from paddle_sft.objectives.criterion import Criterion

# They train prompts, drop them, or make several rows of one.
_NOT_FOR_PAIRS = (
    *("apply_src_loss", "only_output", "text_field", "eval_task"),
    *("is_tulu_pair", "is_tulu_multiturn", "is_tulu_sliding_window_multiturn"),
)


class DPO(Objective[TokenKeys]):
    name = examples_of = "dpo"
    unit, rows_per_example = "pairs", 2
    predicts_next_token = False
    frozen_key = "ref_model_name_or_path"
    example_keys = TokenKeys

    def adapted(self, architecture: ModelSpec, config: SFTConfig) -> ModelSpec:
        for name in (name for name in _NOT_FOR_PAIRS if getattr(config, name)):
            raise SettingError(name, "does not work with stage dpo, which compares two answers; remove the key")
        if config.prompt_field:
            config.require("rejected_field", "the field of the rejected answer")
        return architecture

    def examples(self, row: Row, encode: EncodeRow, tokenizer: Tokenizer, config: TokenKeys) -> list[Example]:
        sides = [encode(side) for side in _with_one_switch(read_pair(row, config), tokenizer)]
        if np.array_equal(sides[0].wholes[0].ids, sides[1].wholes[0].ids):
            raise InputError("the chosen and the rejected answer are the same; remove such rows or set skip_bad_rows")
        if not all(side.examples for side in sides):
            return []
        pair = _texts(sides, config) if sides[0].is_text else _with_one_prompt(sides, config.max_length)
        # Cutting may have left nothing to compare.
        if np.array_equal(pair[0].ids, pair[1].ids) or not all(side.trained.any() for side in pair):
            return []
        ids, trained = (np.concatenate([getattr(side, part) for side in pair]) for part in ("ids", "trained"))
        return [replace(pair[0], ids=ids, trained=trained, tail=len(pair[1]))]

    def count(self, example: Example) -> float:
        return example.weight

    def sides(self, example: Example) -> dict[str, Example]:
        chosen, rejected = np.split(np.arange(len(example)), [len(example) - example.tail])
        return {"chosen": example.select(chosen), "rejected": example.select(rejected)}

    def criterion(self, model: "ParallelDecoder", config: SFTConfig, load: LoadFrozen) -> "Criterion":
        from paddle_sft.objectives.dpo.criterion import PreferenceLoss

        return PreferenceLoss(model, load(self.frozen_key), config.dpo_beta)


def _common_start(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    return int(np.append(first[:length] == second[:length], False).argmin())


def _with_one_switch(sides: Sequence[ParsedRow], tokenizer: Tokenizer) -> Sequence[ParsedRow]:
    """Reasoning in an answer turns the template's switch on, which changes the prompt. The other side gets that too."""
    chats = [side.content for side in sides if isinstance(side.content, Conversation)]
    reasons = [any(map(has_reasoning, last_round(chat.messages))) for chat in chats]
    if len(set(reasons)) < 2:
        return sides
    variables = tokenizer.template.prepare(chats[reasons.index(True)])[0].variables
    return [
        side if has_own else side._replace(content=replace(chat, variables=variables))
        for side, chat, has_own in zip(sides, chats, reasons, strict=True)
    ]


def _texts(sides: list[EncodedRow], config: TokenKeys) -> list[Example]:
    """Of two plain texts, the prompt is what they start with. If they are too long, its start goes first."""
    wholes = [side.wholes[0] for side in sides]
    prompt, limit = _common_start(wholes[0].ids, wholes[1].ids), config.max_length
    first = prompt - min(prompt, max(limit - (max(map(len, wholes)) - prompt), config.src_length or limit // 2))
    pair = [replace(whole, trained=np.arange(len(whole)) >= prompt) for whole in wholes]
    return [side.select(np.arange(first, len(side))[:limit]) for side in pair]


def _with_one_prompt(sides: list[EncodedRow], max_length: int) -> list[Example]:
    """Each side was cut by its own length. The shorter gets the longer's prompt, so that both answer the same."""
    pair, wholes = [side.examples[0] for side in sides], [side.wholes[0] for side in sides]
    longer = int(len(wholes[1]) > len(wholes[0]))
    cut, whole, other = pair[longer], wholes[longer], wholes[1 - longer]
    prompt, kept = int(whole.trained.argmax()), int(cut.trained.argmax())
    # A template may end the two prompts differently, as where only one answer has reasoning.
    shared = min(prompt, int(other.trained.argmax()), _common_start(whole.ids, other.ids))
    if len(whole) > max_length and kept > prompt - shared:
        own = other.select(np.arange(shared - 1, len(other)))
        start = cut.select(np.arange(kept - (prompt - shared)))
        ids, trained = np.append(start.ids, own.ids[1:]), np.append(start.trained, own.trained[1:])
        pair[1 - longer] = replace(other, ids=ids[:max_length], trained=trained[:max_length])
    return pair
