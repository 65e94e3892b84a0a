"""The parallel plan: how a model is divided among ranks, and whether the degrees allow it. No Paddle here."""

import math

from paddle_sft.config.combinations import Degrees
from paddle_sft.config.settings import SettingError
from paddle_sft.models.shapes import layer_modules
from paddle_sft.models.spec import DeltaNetSpec, ExpertsSpec, ModelSpec, NormSpec, TensorSpec, Weighted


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
    mlps = [layer.mlp for layer in architecture.layers if not isinstance(layer.mlp, ExpertsSpec)]
    mlps += [mixture.expert for mixture in architecture.mixtures]
    mixers = [layer.attention for layer in architecture.layers]
    attentions = [mixer for mixer in mixers if not isinstance(mixer, DeltaNetSpec)]
    sizes = {
        "num_attention_heads": math.gcd(*(attention.heads for attention in attentions)),
        "num_key_value_heads": math.gcd(*(attention.kv_heads for attention in attentions)),
        "linear_num_key_heads": math.gcd(*(mixer.key_heads for mixer in mixers if isinstance(mixer, DeltaNetSpec))),
        "intermediate_size": math.gcd(*(mlp.intermediate_size for mlp in mlps)),
        "hidden_size_per_layer_input": architecture.layer_inputs.norm.size if architecture.layer_inputs else 0,
    }
    common = math.gcd(*sizes.values())
    if common % degrees.tensor:
        possible = ", ".join(str(degree) for degree in range(1, common + 1) if common % degree == 0)
        *others, last = (f"{field} ({size})" for field, size in sizes.items() if size)
        raise SettingError(
            "tensor_parallel_degree",
            f"{degrees.tensor} must divide the model's {', '.join(others)} and {last}; it takes {possible}",
        )
    if degrees.pipeline > (layers := architecture.num_layers):
        raise SettingError(
            "pipeline_parallel_degree", f"{degrees.pipeline} is more than the model's {layers} layers; lower it"
        )
