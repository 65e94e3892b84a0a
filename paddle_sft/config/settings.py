"""`SFTConfig`: every setting of every command, flat and typed."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import PrivateAttr, ValidationError

from paddle_sft.config.canonical import draft_of
from paddle_sft.config.data_keys import DataKeys, OrderKeys, PackKeys, SeedKeys, SplitKeys
from paddle_sft.config.diffusion_keys import DiffusionKeys
from paddle_sft.config.draft import Draft
from paddle_sft.config.evaluation_keys import EvaluationKeys, PerplexityKeys, SamplingKeys, TaskKeys
from paddle_sft.config.export_keys import ExportKeys
from paddle_sft.config.freeze_keys import FreezeKeys
from paddle_sft.config.keys import Clash
from paddle_sft.config.lora_keys import LoraKeys
from paddle_sft.config.model_keys import ModelKeys, ParallelKeys, PrecisionKeys
from paddle_sft.config.objective_keys import DistillationKeys, ObjectiveKeys, PreferenceKeys, RetentionKeys
from paddle_sft.config.problems import SettingError, refuse, shown, wording
from paddle_sft.config.quantization_keys import QuantizationKeys
from paddle_sft.config.token_keys import LengthKeys, MaskKeys, RowKeys, TemplateKeys, TokenKeys
from paddle_sft.config.training_keys import BatchKeys, OptimizerKeys, RuleKeys, RunKeys, ScheduleKeys, UpdateKeys
from paddle_sft.config.upload_keys import UploadKeys
from paddle_sft.errors import InputError

__all__ = ["SECTIONS", "SFTConfig", "SettingError", "config_from", "follows_from"]

# Every key is in exactly one. `--help` and docs/settings.md list them in this order.
SECTIONS = (
    *(ModelKeys, PrecisionKeys, DataKeys, RowKeys, TemplateKeys, MaskKeys, LengthKeys, OrderKeys, SeedKeys),
    *(BatchKeys, RuleKeys, ScheduleKeys, FreezeKeys, LoraKeys, RunKeys, ParallelKeys),
    *(EvaluationKeys, SamplingKeys, TaskKeys, PerplexityKeys, QuantizationKeys, ExportKeys, UploadKeys),
    *(RetentionKeys, DistillationKeys, PreferenceKeys, DiffusionKeys),
)
# Their defaults follow other keys, so a copy works them out again.
_DERIVED = ("learning_rate", "model_name_or_path")


@dataclass(frozen=True)
class _Origin:
    """Two configs with the same values are equal, wherever they were read."""

    file: Path | None = field(default=None, compare=False)


class SFTConfig(
    DiffusionKeys,
    ObjectiveKeys,
    UploadKeys,
    ExportKeys,
    QuantizationKeys,
    PerplexityKeys,
    TaskKeys,
    SamplingKeys,
    EvaluationKeys,
    ParallelKeys,
    RunKeys,
    FreezeKeys,
    LoraKeys,
    UpdateKeys,
    OptimizerKeys,
    PackKeys,
    TokenKeys,
    SplitKeys,
    ModelKeys,
):
    """The settings of a run. `paddle-sft train --help` lists the keys; bad ones raise `InputError`."""

    _origin: _Origin = PrivateAttr(_Origin())

    @property
    def keeps_16_bits(self) -> bool:
        """Whether a CPU leaves the weights that are not trained in the type of their files."""
        return bool(self.bf16 or self.load_bits)

    @property
    def adapts_small_base(self) -> bool:
        """LoRA on a 16-bit or quantized base, beside which activations are much of the memory."""
        return bool((self.lora or self.lora_path) and self.keeps_16_bits and not self.fuses_update)

    def pass_limit(self, on_cpu: bool, trains: bool = True) -> int:
        usual = super().pass_limit(on_cpu, trains)
        if not (on_cpu and trains) or self.max_tokens_per_pass:
            return usual
        if self.adapts_small_base:
            return usual // 3 if self.load_bits else 2 * usual // 3
        # Each pass rounds all trained weights to bfloat16, and its short matmuls leave more of the time to Python.
        return 3 * usual if self.bf16 and not (self.lora or self.lora_path or self.freezing_keys) else usual

    def __init__(self, /, **settings: Any) -> None:
        draft = draft_of([settings], SFTConfig.model_fields)
        self._fill(draft)
        refuse(draft.problems)
        draft.log()

    @classmethod
    def from_draft(cls, draft: Draft, file: Path | None = None) -> "SFTConfig":
        """A config of the draft's valid keys. What is wrong with the others is added to the draft's problems."""
        config = cls.__new__(cls)
        config._fill(draft)
        config._origin = _Origin(file)
        return config

    def replace(self, /, **changes: Any) -> "SFTConfig":
        """A checked copy with some keys changed."""
        draft = draft_of([self.model_dump(exclude_unset=True), changes], SFTConfig.model_fields)
        copy = SFTConfig.from_draft(draft, self.source_file)
        refuse(draft.problems)
        draft.log()
        return copy

    def for_plain_scoring(self) -> "SFTConfig":
        """Without the keys of distillation, DPO and retention, so that a loss is the rows' own cross-entropy."""
        given = self.model_fields_set & ObjectiveKeys.model_fields.keys()
        return self.replace(**{name: ObjectiveKeys.model_fields[name].default for name in given}) if given else self

    @property
    def source_file(self) -> Path | None:
        """The config file that a command read. `replace` keeps it."""
        return self._origin.file

    @property
    def trains_before_quantizing(self) -> bool:
        """`do_train` is true by default, so here it counts only if it was given."""
        return self.do_train and "do_train" in self.model_fields_set

    def _fill(self, draft: Draft) -> None:
        """Validates until every problem is found.

        pydantic stops at the first clash between keys, and looks for none while any value is bad. So the keys that it
        blames are left out, and it runs again.
        """
        values = dict(draft.values)
        while True:
            try:
                super().__init__(**values)
                break
            except ValidationError as error:
                found = _problems_of(error)
            left_out = draft.values.keys() - values.keys()
            draft.problems += [p for p, is_clash in found if not (is_clash and follows_from(p, left_out))]
            blamed = {problem.name for problem, _ in found} & values.keys()
            blamed = blamed or {name for name in values if follows_from(found[0][0], [name])} or set(values)
            values = {name: value for name, value in values.items() if name not in blamed}
        self.model_fields_set.difference_update(name for name in _DERIVED if values.get(name) is None)


def config_from(config: SFTConfig | None, settings: Mapping[str, Any]) -> SFTConfig:
    """Public functions take a config, keyword settings, or both; the keywords win."""
    if config is not None and not isinstance(config, SFTConfig):
        raise InputError(f"expected a paddle_sft.SFTConfig, got {type(config).__name__}")
    return (config or SFTConfig()).replace(**settings)


def follows_from(problem: SettingError, names: Collection[str]) -> bool:
    """Whether the problem mentions one of these keys, so that mending that key may solve it too."""
    return any(word in names for word in re.findall(r"\w+", str(problem)))


def _problems_of(error: ValidationError) -> list[tuple[SettingError, bool]]:
    """One for each key, and whether it is a clash with other keys."""
    found: dict[str, tuple[SettingError, bool]] = {}
    for detail in error.errors(include_url=False):
        cause = detail.get("ctx", {}).get("error")
        name = cause.name if isinstance(cause, Clash) else str(detail["loc"][0])
        problem = str(cause) if isinstance(cause, Clash) else wording(detail)
        if detail["type"].startswith("string_pattern"):
            problem = f"should be {SFTConfig.model_fields[name].description}, got {shown(detail['input'])}"
        found.setdefault(name, (SettingError(name, problem), isinstance(cause, Clash)))
    return list(found.values())
