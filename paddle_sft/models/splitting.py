"""The parallel plan: how a model is divided among ranks, and whether the degrees allow it. No Paddle here."""

import math
from collections.abc import Iterator

from paddle_sft.config.combinations import Degrees
from paddle_sft.config.settings import SettingError
from paddle_sft.models.shapes import layer_modules
from paddle_sft.models.spec import (
    AttentionSpec,
    Composite,
    DeltaNetSpec,
    ExpertsSpec,
    MLPSpec,
    ModelSpec,
    NormSpec,
    TensorSpec,
    Weighted,
)


def tensor_parallel_plan(architecture: ModelSpec) -> dict[str, Weighted]:
    """The modules inside the layers' branches, by name. Tensor parallelism replaces them, split or not."""
    branches = {
        f"model.layers.{index}.{branch.name}"
        for index, layer in enumerate(architecture.layers)
        for branch in layer.parts()
        if not isinstance(branch, NormSpec | TensorSpec)
    }
    modules = layer_modules(architecture).items()
    return {name: part for name, part in modules if ".".join(name.split(".")[:4]) in branches}


def layers_of_stage(architecture: ModelSpec, stage: int, stages: int) -> range:
    """Any layers left over go to the first pipeline stages, since the last also computes the logits."""
    each, left_over = divmod(architecture.num_layers, stages)
    start = stage * each + min(stage, left_over)
    return range(start, start + each + (stage < left_over))


def check_splits(architecture: ModelSpec, degrees: Degrees) -> None:
    if architecture.quantization and (degrees.tensor > 1 or degrees.sharding_stage == 3):
        raise SettingError(
            "tensor_parallel_degree" if degrees.tensor > 1 else "sharding",
            "cannot slice the packed weights of a quantized model; use data ranks or pipeline_parallel_degree",
        )
    _check_tensor_degree(architecture, degrees.tensor)
    if degrees.pipeline > (layers := architecture.num_layers):
        raise SettingError(
            "pipeline_parallel_degree", f"{degrees.pipeline} is more than the model's {layers} layers; lower it"
        )


def _check_tensor_degree(architecture: ModelSpec, degree: int) -> None:
    sizes: dict[str, int] = {}
    for name, size in (divided for layer in architecture.layers for divided in _divided_sizes(layer)):
        sizes[name] = math.gcd(sizes.get(name, 0), size)
    if architecture.layer_inputs:
        sizes["hidden_size_per_layer_input"] = architecture.layer_inputs.norm.size
    if (common := math.gcd(*sizes.values())) % degree == 0:
        return
    in_the_way = " and ".join(f"{name} ({size})" for name, size in sizes.items() if size % degree)
    possible = ", ".join(str(divisor) for divisor in range(1, common + 1) if common % divisor == 0)
    raise SettingError(
        "tensor_parallel_degree",
        f"{degree} must divide the model's {in_the_way}; it takes {possible if common > 1 else 'only 1'}. "
        "To spread it over more ranks, use sharding stage3, "
        f"or pipeline_parallel_degree up to {architecture.num_layers}",
    )


def _divided_sizes(spec: Composite) -> Iterator[tuple[str, int]]:
    """Each count of which a tensor-parallel rank takes a share, and what a message calls it."""
    if isinstance(spec, AttentionSpec):
        yield from [("num_attention_heads", spec.heads), ("num_key_value_heads", spec.kv_heads)]
    elif isinstance(spec, DeltaNetSpec):
        yield "linear_num_key_heads", spec.key_heads
    elif isinstance(spec, MLPSpec):
        yield "intermediate_size", spec.intermediate_size
    elif isinstance(spec, ExpertsSpec):
        yield "width of an expert", spec.expert.intermediate_size
        if spec.shared:
            yield "width of the shared expert", spec.shared.intermediate_size
    else:
        yield from (size for part in spec.parts() if not isinstance(part, Weighted) for size in _divided_sizes(part))
