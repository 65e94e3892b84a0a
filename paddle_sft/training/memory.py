"""What one rank will need to train, from `config.json` and the rows' lengths alone. Nothing here imports Paddle."""

import math
from typing import NamedTuple

import numpy as np

from paddle_sft.config.combinations import Degrees
from paddle_sft.config.settings import SFTConfig
from paddle_sft.datasets.packed import PackedDataset
from paddle_sft.loading.frozen import can_be_split, frozen_source
from paddle_sft.loading.source import ModelSource
from paddle_sft.models.shapes import (
    LOGITS_PER_ACCELERATOR_CHUNK,
    LOGITS_PER_CHUNK,
    input_tables,
    linear_schemes,
    linear_shapes,
    parameter_count,
    table_names,
    weight_shapes,
)
from paddle_sft.models.spec import ModelSpec
from paddle_sft.objectives.registry import objective_of
from paddle_sft.training.activations import Activations, is_lean

# Python with Paddle and PaddleNLP imported, or a GPU's context and workspaces.
_RUNTIME_BYTES = 0.6e9
# Freed tensors leave holes that later ones do not fit. The logits are a few large blocks, which leave none.
_ALLOCATOR_SLACK = 1.2


class Memory(NamedTuple):
    """Bytes."""

    runtime: int
    weights: int
    gradients: int
    optimizer: int
    activations: int


class Counts(NamedTuple):
    """How many values a model has of each kind. Listing a large mixture's weights takes seconds, so it is done once."""

    total: int
    frozen: int
    # Those that are trained: in the base, in the adapter, and among the latter whole.
    base: int
    adapter: int
    whole: int
    # Those that are held as integers, and the bytes that they take with their scales.
    packed: int
    packed_bytes: float
    share_of_layers_trained: float
    # A teacher, or a reference that is loaded.
    second: ModelSpec | None = None

    @classmethod
    def of(cls, source: ModelSource, config: SFTConfig) -> "Counts":
        architecture, second = source.architecture, frozen_source(config, source.tokenizer)
        sizes = {name: math.prod(shape) for name, shape in weight_shapes(architecture).items()}
        trained = {name: size for name, size in sizes.items() if source.trains(name)}
        in_adapter = source.adapter.whole if source.adapter and not source.trains_base else {}
        total, whole = sum(sizes.values()), sum(trained.get(name, 0) for name in in_adapter)
        return cls(
            total,
            total - sum(trained.values()),
            sum(trained.values()) - whole,
            source.adapter.trained_values(architecture) if source.adapter else 0,
            whole,
            *_packed_values_and_bytes(architecture),
            _share_of_layers_trained(source),
            second.architecture if second else None,
        )


def estimate_memory(
    source: ModelSource,
    dataset: PackedDataset,
    config: SFTConfig,
    degrees: Degrees,
    on_cpu: bool,
    counts: Counts,
) -> Memory:
    architecture, stage = source.architecture, degrees.sharding_stage
    is_16_bit = (config.bf16 or config.fp16) and not on_cpu
    trained_bytes = 2 if is_16_bit and config.fp16_opt_level == "O2" else 4
    base, adapter = counts.base, counts.adapter
    # Under stage 3, what is trained whole beside an adapter keeps the base in float32.
    weight_bytes = 2 if is_16_bit and not (base or (stage == 3 and counts.whole)) else trained_bytes
    frozen_bytes = 2 if on_cpu and config.keeps_16_bits and _has_16_bits(architecture) else weight_bytes
    # Autocast makes a 16-bit copy of each weight, which the backward pass keeps. Stage 3 casts only its slices.
    is_cast = is_16_bit and weight_bytes == 4
    cast_parts = degrees.shards if stage == 3 else architecture.num_layers if config.recompute else 1
    casts = 2 * counts.total / cast_parts if is_cast else 0
    # LOMO keeps nothing for the base, and AdaLomo next to nothing.
    kept = adapter + (0 if config.fuses_update else base)
    tokens, trained_tokens = _largest_pass(dataset, config, on_cpu)
    table = architecture.vocab_size * architecture.embedding_width
    # A KL holds the other model's logits, and a copy of its own.
    logits = trained_tokens * architecture.vocab_size
    logits *= 3 if config.teacher_model_name_or_path or config.retain_kl_weight else 1
    logits = min(logits, LOGITS_PER_CHUNK if on_cpu else LOGITS_PER_ACCELERATOR_CHUNK)
    # 16-bit logits are widened. The head's gradient waits for the embedding's, and both are whole tables.
    # A cap keeps its slopes beside them.
    passing = ((6 if is_16_bit else 4) + 4 * bool(architecture.logit_cap)) * logits
    tables = 8 * table * any(map(source.trains, table_names(architecture)))
    kept_for_backward = Activations(
        2 if is_16_bit else 4,
        degrees.tensor,
        on_cpu,
        dataset.examples.records["length"],
        on_cpu and is_lean(config, architecture),
    )
    saved = tokens * kept_for_backward.of_token(architecture, config.recompute) * counts.share_of_layers_trained
    is_one_pass = config.gradient_accumulation_steps == 1 and tokens < config.pass_limit(on_cpu)
    if is_one_pass and stage < 2 and not on_cpu:
        # No gradient exists before the backward pass, which frees the copies and the activations as it goes.
        freed = 4 * kept
        casts, saved = max(0, casts - freed), max(0, saved - max(0, freed - casts) / degrees.tensor / degrees.pipeline)
    activations = saved + tables / degrees.tensor + kept_for_backward.of_long_row(architecture)
    weights = (counts.frozen - counts.packed) * frozen_bytes + counts.packed_bytes
    weights += base * weight_bytes + adapter * trained_bytes
    if config.compares_with_start:
        weights += base * weight_bytes + (adapter if source.stored else counts.whole) * trained_bytes
    if config.max_forgetting is not None and config.fuses_update:
        # The search copies the tuned weights. Otherwise they take the place of the gradients.
        weights += base * weight_bytes + adapter * trained_bytes
    second = _bytes_of_second(counts.second, on_cpu, is_16_bit) if counts.second else 0
    if counts.second and can_be_split(counts.second, degrees):
        weights, second = weights + second, 0

    def share(total: float, sharded_from: int) -> int:
        return round(total / degrees.tensor / degrees.pipeline / (degrees.shards if stage >= sharded_from else 1))

    return Memory(
        runtime=round(_RUNTIME_BYTES),
        weights=share(weights, 3) + round(casts / degrees.tensor / degrees.pipeline + second),
        gradients=share(0 if config.fuses_update else 4 * kept, 2),
        optimizer=share(kept * (config.moment_bytes + (0 if trained_bytes == 4 else 4)), 1),
        activations=round(activations * _ALLOCATOR_SLACK + passing / degrees.tensor),
    )


def _has_16_bits(architecture: ModelSpec) -> bool:
    """The type that `config.json` names stands in for that of the files."""
    return (architecture.source.get("dtype") or architecture.source.get("torch_dtype")) in ("bfloat16", "float16")


def _bytes_of_second(architecture: ModelSpec, on_cpu: bool, is_16_bit: bool) -> float:
    packed, packed_bytes = _packed_values_and_bytes(architecture)
    value_bytes = 2 if is_16_bit or (on_cpu and _has_16_bits(architecture)) else 4
    return (parameter_count(architecture) - packed) * value_bytes + packed_bytes


def _share_of_layers_trained(source: ModelSource) -> float:
    """The backward pass ends at the lowest layer with a trained weight."""
    architecture = source.architecture
    if not source.frozen or any(map(source.trains, input_tables(architecture))):
        return 1
    names = (name for name in weight_shapes(architecture) if name.startswith("model.layers.") and source.trains(name))
    lowest = min((int(name.split(".")[2]) for name in names), default=architecture.num_layers - 1)
    return 1 - lowest / architecture.num_layers


def _largest_pass(dataset: PackedDataset, config: SFTConfig, on_cpu: bool) -> tuple[int, int]:
    """Its tokens, and about how many of them are trained."""
    packs, size, stat = dataset.pack_lengths(), min(config.per_device_train_batch_size, len(dataset)), dataset.stat()
    # Two deviations above the mean: some batch of a run is that full.
    tokens = min(size * packs.mean() + 2 * math.sqrt(size) * packs.std(), np.sort(packs)[-size:].sum())
    if not config.fuses_update:
        tokens = min(tokens, config.pass_limit(on_cpu))
    tokens = max(tokens, dataset.examples.records["length"].max())
    trained = tokens * stat["trained_tokens"] / stat["tokens"]
    return round(trained + (tokens - trained) / objective_of(config).rows_per_example), round(trained)


def _packed_values_and_bytes(architecture: ModelSpec) -> tuple[int, float]:
    values, size = 0, 0.0
    shapes = linear_shapes(architecture) if architecture.quantization else {}
    for name, scheme in linear_schemes(architecture).items():
        inputs, outputs = shapes[name].inputs, shapes[name].outputs
        values += inputs * outputs
        # A group has a float32 scale, and perhaps a zero point.
        size += outputs * (inputs * scheme.bits / 8 + (4 if scheme.symmetric else 5) * scheme.groups(inputs))
    return values, size
