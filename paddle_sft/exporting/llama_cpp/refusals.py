"""The architecture of llama.cpp that computes what a model does, or the field that stands in the way."""

import math
from collections.abc import Iterator
from itertools import chain

from paddle_sft.errors import InputError
from paddle_sft.exporting.llama_cpp.rope import built_in_ramp, has_keys
from paddle_sft.exporting.llama_cpp.traits import (
    CANDIDATES,
    Traits,
    attentions,
    delta_nets,
    full_attention,
    leading_dense_layers,
    period_of,
    windowed_attention,
)
from paddle_sft.models.gemma4_spec import SharingAttentionSpec
from paddle_sft.models.rope_fields import yarn_gain
from paddle_sft.models.spec import ClampedGate, DeltaNetSpec, LatentAttentionSpec, MLPSpec, ModelSpec

# A field of `config.json`, and what the architecture does that goes against it.
_Objections = Iterator[tuple[str, str]]
_ADVICE = "export to huggingface instead"
# llama.cpp never divides the chosen experts' weights by less.
_LEAST_SUM = 2**-14
_MOST_LAYERS = _MOST_EXPERTS = 512


def traits_of(spec: ModelSpec) -> Traits:
    if spec.notes or not spec.is_causal:
        field = next(iter(spec.notes), "objective")
        raise InputError(f"{field}: llama.cpp cannot sample from such a diffusion model; use `paddle-sft generate`")
    prefix, kind = "" if spec.layout.wrapper is None else "text_config.", spec.source["model_type"]
    if kind not in CANDIDATES:
        raise InputError(f"{prefix}model_type: llama.cpp does not have {kind}; {_ADVICE}")
    for traits in CANDIDATES[kind]:
        if not any(_objections(spec, traits)):
            return traits
    own = CANDIDATES[kind][0]
    field, problem = next(_objections(spec, own))
    raise InputError(f"{prefix}{field}: llama.cpp's {own.name} {problem}; {_ADVICE}")


def _objections(spec: ModelSpec, traits: Traits) -> _Objections:
    """Only the first counts, so each check may rely on those before it."""
    checks = _of_layers, _of_attention, _of_rope, _of_experts, _of_shared_keys
    return chain.from_iterable(check(spec, traits) for check in checks)


def _of_layers(spec: ModelSpec, traits: Traits) -> _Objections:
    if spec.num_layers > _MOST_LAYERS:
        yield "num_hidden_layers", f"has at most {_MOST_LAYERS} layers"
    if traits.name == "gemma2" and not spec.tied_embeddings:
        yield "tie_word_embeddings", "has no head apart from the embedding"
    nets, is_hybrid = delta_nets(spec), any(one.has_output_gate for one in attentions(spec))
    if nets or is_hybrid:
        period = period_of([not isinstance(layer.attention, DeltaNetSpec) for layer in spec.layers])
        if not (period and nets and is_hybrid):
            field = "layer_types" if spec.source.get("layer_types") else "full_attention_interval"
            yield field, "needs attention in every nth layer, and delta nets in those between"
        if nets[0].key_dim != nets[0].value_dim:
            yield "linear_value_head_dim", "needs it to equal linear_key_head_dim"
    if traits.windows == "periodic" and not period_of([not one.window for one in attentions(spec)]):
        yield "layer_types", "needs full attention in every nth layer, and a window in those between"
    without_rope = [one.rotary is None for one in attentions(spec)]
    if without_rope != [traits.name == "smollm3" and index % 4 == 3 for index in range(len(without_rope))]:
        field = "no_rope_layers" if spec.source.get("no_rope_layers") else "no_rope_layer_interval"
        yield field, "leaves rope out of every fourth layer, and no other"


def _of_attention(spec: ModelSpec, traits: Traits) -> _Objections:
    attention = full_attention(spec)
    if attention.output_bias and not traits.takes_biases:
        yield "use_bias" if "use_bias" in spec.source else "attention_bias", "has no bias on the attention's output"
    if traits.name == "gpt-oss" and not attention.output_bias:
        yield "attention_bias", "needs the attention's biases"
    if not traits.takes_biases and any(isinstance(layer.mlp, MLPSpec) and layer.mlp.bias for layer in spec.layers):
        yield "mlp_bias", "has no biases in the MLP"
    if traits.is_square and attention.heads * attention.head_dim != spec.hidden_size:
        yield "head_dim", "needs it to be hidden_size / num_attention_heads"
    # It knows the small models that have no such rank by their sizes.
    is_lite = spec.num_layers in (26, 27) or (spec.num_layers, spec.vocab_size) == (48, 128_256)
    if isinstance(attention, LatentAttentionSpec) and attention.query_rank and is_lite:
        yield "q_lora_rank", f"does not read it in a model of {spec.num_layers} layers"


def _of_rope(spec: ModelSpec, traits: Traits) -> _Objections:
    field = "rope_parameters" if "rope_parameters" in spec.source else "rope_scaling"
    rotary, windowed = full_attention(spec).rotary, windowed_attention(spec)
    assert rotary
    if rotary.rope_type == "longrope":
        if not traits.takes_longrope:
            yield field, "has no longrope"
    elif rotary.ramp and not (has_keys(rotary) or traits.takes_divisors):
        if not is_nearly_built_in(spec, traits):
            yield field, "has YaRN only with beta_fast 32, beta_slow 1 and truncate true"
    elif not (has_keys(rotary) or traits.takes_divisors):
        yield field, f"has no rope of the type {rotary.rope_type}"
    if traits.name == "deepseek2" and (rotary.rope_type == "linear" or rotary.factor < 1):
        yield field, "takes any factor for YaRN's, and scales the scores by it"
    if traits.has_plain_window_rope and windowed and (local := windowed.rotary):
        if local.rope_type != "default":
            yield field, "does not scale the rope of a layer with a window"
        if traits.name == "olmo2" and local.theta != rotary.theta:
            yield "rope_theta", f"has one for all layers, and those with a window have {local.theta:g}"
        built_in_gain = yarn_gain(rotary.factor) if rotary.ramp and not traits.takes_divisors else 1
        if traits.name != "olmo2" and not math.isclose(rotary.attention_factor, built_in_gain):
            yield field, "would put the attention_factor on the layers with a window too"


def is_nearly_built_in(spec: ModelSpec, traits: Traits) -> bool:
    """gpt-oss is published with a YaRN that starts and ends between pairs, which llama.cpp rounds for everyone."""
    rotary = full_attention(spec).rotary
    if traits.name != "gpt-oss" or not (rotary and rotary.ramp) or has_keys(rotary):
        return False
    return (math.floor(rotary.ramp[0]), math.ceil(rotary.ramp[1])) == built_in_ramp(rotary)


def _of_experts(spec: ModelSpec, traits: Traits) -> _Objections:
    mixtures, source = spec.mixtures, spec.source
    if traits.experts == "all" and len(mixtures) < spec.num_layers:
        field = "mlp_only_layers" if source.get("mlp_only_layers") else "decoder_sparse_step"
        yield field if mixtures else "num_experts", "has experts in every layer"
    if traits.experts == "later" and not 0 < len(mixtures) == spec.num_layers - leading_dense_layers(spec):
        field = "moe_layer_interval" if source.get("moe_layer_interval", 1) > 1 else "moe_layer_end_index"
        field = field if mixtures else "moe_layer_start_index"
        yield "first_k_dense_replace" if traits.needs_shared_expert else field, "has experts from one layer to the last"
    for mixture in mixtures[:1]:
        router, gate = mixture.router, mixture.expert.activation
        if mixture.count > _MOST_EXPERTS:
            field = next((name for name in source if "experts" in name and source[name] == mixture.count), "experts")
            yield field, f"has at most {_MOST_EXPERTS} experts"
        if traits.renormalizes not in (None, router.renormalizes):
            yield "norm_topk_prob", f"always computes as if it were {str(traits.renormalizes).lower()}"
        if router.least_sum > _LEAST_SUM:
            yield "moe_norm_min", f"always computes as if it were {_LEAST_SUM:.1e}"
        if traits.needs_shared_expert and not mixture.shared:
            field = "n_shared_experts" if "n_shared_experts" in source else "shared_expert_intermediate_size"
            yield field, "needs a shared expert"
        if isinstance(gate, ClampedGate) and gate != ClampedGate(7.0, 1.702):
            yield "swiglu_limit" if gate.limit != 7 else "swiglu_alpha", "has a limit of 7 and an alpha of 1.702"


def _of_shared_keys(spec: ModelSpec, traits: Traits) -> _Objections:
    layers = [one for one in attentions(spec) if isinstance(one, SharingAttentionSpec)]
    if len({(one.window, one.head_dim) for one in layers}) > len({one.window for one in layers}):
        yield "per_layer_config", "has one head_dim for the layers with a window, and one for the others"
    own = sum(one.borrows_from is None for one in layers)
    if any(one.borrows_from != own - (2 if one.window else 1) for one in layers[own:]):
        yield "num_kv_shared_layers", "needs the shared layers to follow one with a window and then one without"
