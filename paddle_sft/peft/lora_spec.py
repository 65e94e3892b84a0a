"""What an adapter consists of, apart from its numbers. Nothing here imports Paddle."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from paddle_sft.config.hub import ADAPTER_CONFIG
from paddle_sft.config.settings import SettingError, SFTConfig
from paddle_sft.errors import InputError
from paddle_sft.models.config_fields import MAX_VOCABULARY
from paddle_sft.models.shapes import linear_shapes, table_names, weight_shapes
from paddle_sft.models.spec import ModelSpec
from paddle_sft.peft.expert_stacks import ExpertStack, expert_stacks
from paddle_sft.peft.freezing import weights_to_save

# The ends of the names that peft gives an adapter's own tensors.
LORA_A, LORA_B, TOKEN_ROWS = ".lora_A.weight", ".lora_B.weight", ".token_adapter.trainable_tokens_delta"
_DEFAULT_RANK = 8
_MAX_RANK, _MAX_ALPHA = 100_000, 1_000_000_000


class LowRank(NamedTuple):
    rank: int
    alpha: float

    def joined(self, count: int, rslora: bool) -> "LowRank":
        """Of `count` such updates side by side, with the same scale."""
        return LowRank(self.rank * count, self.alpha * (math.sqrt(count) if rslora else count))

    def one_of(self, count: int, rslora: bool) -> "LowRank":
        """The reverse. Rounding takes away the root's error, so that a run finds its own alpha again."""
        alpha = float(f"{self.alpha / math.sqrt(count):.15g}") if rslora and count > 1 else self.alpha / count
        return LowRank(self.rank // count, alpha)


@dataclass(frozen=True)
class AdapterSpec:
    # By the name of the linear layer.
    updates: dict[str, LowRank]
    rslora: bool = False
    dropout: float = 0.0
    # For the embedding and the head, by weight name: the tokens whose rows the adapter replaces.
    token_rows: dict[str, list[int]] = field(default_factory=dict)
    # Weights that it replaces whole, and whether it trains them: peft's `modules_to_save`, or an objective's own.
    whole: dict[str, bool] = field(default_factory=dict)
    # Those among `token_rows` that no key asked for.
    unseen_tokens: Sequence[int] = field(default=(), compare=False)

    def __post_init__(self) -> None:
        sizes: dict[str, tuple[Iterable[float], int]] = {
            "the rank (lora_rank, or r or rank_pattern": ((rank for rank, _ in self.updates.values()), _MAX_RANK),
            "alpha (lora_alpha, or alpha_pattern": ((abs(alpha) for _, alpha in self.updates.values()), _MAX_ALPHA),
            "a token's id (trainable_token_indices": (map(max, self.token_rows.values()), MAX_VOCABULARY),
        }
        for what, (values, limit) in sizes.items():
            if not all(value <= limit for value in values):
                raise InputError(f"{what} in {ADAPTER_CONFIG}) is past the limit of {limit:,}; correct it")

    def scale(self, module: str) -> float:
        rank, alpha = self.updates[module]
        return alpha / (math.sqrt(rank) if self.rslora else rank)

    def shapes(self, architecture: ModelSpec) -> dict[str, tuple[int, ...]]:
        """All tensors of its file."""
        linears, weights = linear_shapes(architecture), weight_shapes(architecture)
        shapes = {name: weights[name] for name in self.whole}
        for module, (rank, _) in self.updates.items():
            shapes[module + LORA_A] = rank, linears[module].inputs
            shapes[module + LORA_B] = linears[module].outputs, rank
        for table, tokens in self.token_rows.items():
            shapes[rows_name(table)] = len(tokens), architecture.embedding_width
        return shapes

    def adapted_parts(self, stack: ExpertStack) -> list[str] | None:
        """Those of its parts that are adapted. None unless that is done alike in all the experts."""
        parts = [part for part in stack.parts if any(linear in self.updates for linear in stack.linears([part]))]
        return parts if len({self.updates.get(linear) for linear in stack.linears(parts)}) < 2 else None

    def trains(self, name: str) -> bool:
        return is_adapter_parameter(name) or self.whole.get(name, False)

    def trained_values(self, architecture: ModelSpec) -> int:
        return sum(math.prod(shape) for name, shape in self.shapes(architecture).items() if self.trains(name))

    def with_whole(self, weights: Sequence[str]) -> "AdapterSpec":
        """Also training these weights. A table among them needs no rows of its own."""
        for module in (name.removesuffix(".weight") for name in weights):
            if module in self.updates:
                problem = f"names {module}, which the adapter has an update for; `paddle-sft merge` it first"
                raise SettingError("lora_modules_to_save", problem)
        rows = {table: tokens for table, tokens in self.token_rows.items() if table not in weights}
        return replace(self, token_rows=rows, whole={**self.whole, **dict.fromkeys(weights, True)})

    def with_tokens(self, tokens: Sequence[int], architecture: ModelSpec) -> "AdapterSpec":
        """Also training these tokens' rows."""
        tables = [table for table in table_names(architecture) if tokens and not self.whole.get(table)]
        more = {table: list(dict.fromkeys([*self.token_rows.get(table, []), *tokens])) for table in tables}
        return replace(self, token_rows={**self.token_rows, **more})


def is_adapter_parameter(name: str) -> bool:
    return name.endswith((LORA_A, LORA_B, TOKEN_ROWS))


def rows_name(table: str) -> str:
    return table.removesuffix(".weight") + TOKEN_ROWS


def new_adapter(config: SFTConfig, architecture: ModelSpec) -> AdapterSpec:
    rank = config.lora_rank or _DEFAULT_RANK
    update = LowRank(rank, config.lora_alpha or (4 if config.rslora else 2 * rank))
    modules = _adapted(config, architecture)
    adapter = AdapterSpec(dict.fromkeys(modules, update), bool(config.rslora), config.lora_dropout or 0.0)
    for stack in [] if architecture.layout.has_per_expert_adapters else expert_stacks(architecture):
        if adapter.adapted_parts(stack) is None:
            problem = f"names only some of {stack.module}, which peft holds as one tensor; name all of them, or none"
            raise SettingError("lora_target_modules", problem)
    return adapter


def check_keys_fit(config: SFTConfig, adapter: AdapterSpec, architecture: ModelSpec) -> None:
    """An adapter that exists keeps its shape and its scale, so a key that asks for others is refused."""
    ranks, alphas = (set(values) for values in zip(*adapter.updates.values(), strict=True))
    for name, has in {"lora_rank": ranks, "lora_alpha": alphas, "rslora": {adapter.rslora}}.items():
        if (given := getattr(config, name)) is not None and has != {given}:
            found = ", ".join(str(value).lower() for value in sorted(has))
            raise SettingError(name, f"is {str(given).lower()}, but the adapter has {found}; remove the key")
    whole = {name.removesuffix(".weight") for name in adapter.whole} - adapter.updates.keys()
    if config.lora_target_modules and set(_adapted(config, architecture)) - whole != set(adapter.updates):
        found = ", ".join(short_names(map(architecture.layout.module_name, adapter.updates)))
        raise SettingError("lora_target_modules", f"names other layers than the adapter has ({found}); remove the key")


def short_names(modules: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(module.rpartition(".")[2] for module in modules))


def ends_with_name(module: str, name: str) -> bool:
    return f".{module}".endswith(f".{name}")


def _adapted(config: SFTConfig, architecture: ModelSpec) -> list[str]:
    """As in peft, a layer that is trained whole gets no update."""
    whole = set(weights_to_save(config, architecture))
    modules = [name for name in _targeted(config.lora_target_modules, architecture) if f"{name}.weight" not in whole]
    if not modules:
        raise SettingError("lora_modules_to_save", "leaves LoRA no layer; use trainable_modules, without lora")
    return modules


def _targeted(targets: Sequence[str], architecture: ModelSpec) -> list[str]:
    modules, layout, chosen = list(linear_shapes(architecture)), architecture.layout, set()
    for target in targets or ["all"]:
        matched = [m for m in modules if _is_target(m, target) or _is_target(layout.module_name(m), target)]
        matched = matched or _in_stacks(target, architecture)
        if not matched:
            names = [layout.module_name(module) for module in modules]
            raise SettingError(
                "lora_target_modules",
                f"{target} matches no linear layer inside this model's decoder layers; use all, names among "
                f"{', '.join(short_names(names))}, or a pattern for whole names like {names[0]}",
            )
        chosen.update(matched)
    return [module for module in modules if module in chosen]


def _in_stacks(target: str, architecture: ModelSpec) -> list[str]:
    """For a name that the experts have only in transformers 5, such as `experts.gate_up_proj`."""
    naming = architecture.layout.in_memory
    stacks = (stack for stack in expert_stacks(architecture) if _is_target(naming.theirs(stack.name), target))
    return [linear for stack in stacks for linear in stack.linears()]


def _is_target(module: str, target: str) -> bool:
    try:
        return target in ("all", "all-linear") or ends_with_name(module, target) or bool(re.fullmatch(target, module))
    except re.error as error:
        raise SettingError("lora_target_modules", f"{target} is not a valid pattern ({error})") from None
