"""A model's hyperparameters, as the keys of a GGUF file."""

import math

import gguf

from paddle_sft.exporting.llama_cpp.refusals import is_nearly_built_in, traits_of
from paddle_sft.exporting.llama_cpp.rope import describe_rope
from paddle_sft.exporting.llama_cpp.traits import (
    Traits,
    attentions,
    delta_nets,
    full_attention,
    leading_dense_layers,
    period_of,
    windowed_attention,
)
from paddle_sft.models.gemma4_spec import SharingAttentionSpec
from paddle_sft.models.spec import DeltaNetSpec, LatentAttentionSpec, MLPSpec, ModelSpec

# Gemma 2 is always capped there. This cap moves a score of 100 by less than float32 resolves.
_NO_CAP = 1e6


def architecture_name(spec: ModelSpec) -> str:
    """llama.cpp's. It is an `InputError` if llama.cpp would compute anything else than the model does."""
    return traits_of(spec).name


def context_length(spec: ModelSpec) -> int:
    """Of the file: the longest row on which llama.cpp computes what the model does."""
    return min([spec.max_positions, *_context_limits(spec)])


def caveats(spec: ModelSpec) -> list[str]:
    """What the user must be told about the file."""
    length, name = context_length(spec), architecture_name(spec)
    notes = []
    if length < spec.max_positions:
        reason = _context_limits(spec)[length]
        notes += [f"{reason}, so the file's context is {length:,} tokens in place of {spec.max_positions:,}"]
    if is_nearly_built_in(spec, traits_of(spec)):
        notes += [f"truncate: llama.cpp's {name} computes as if it were true, which shows more the longer a row is"]
    return notes


def _context_limits(spec: ModelSpec) -> dict[int, str]:
    traits, windowed, limits = traits_of(spec), windowed_attention(spec), {}
    if traits.windows == "ignored" and windowed and windowed.window:
        limits[windowed.window] = f"sliding_window: llama.cpp's {traits.name} has no window"
    if spec.longest_short_row:
        limits[spec.longest_short_row] = "long_factor: with a longer context, llama.cpp applies it to short rows too"
    return limits


def describe_model(writer: gguf.GGUFWriter, spec: ModelSpec) -> None:
    traits = traits_of(spec)
    assert spec.norm
    writer.add_vocab_size(spec.vocab_size)
    writer.add_context_length(context_length(spec))
    writer.add_embedding_length(spec.hidden_size)
    writer.add_block_count(spec.num_layers)
    writer.add_layer_norm_rms_eps(spec.norm.epsilon)
    _describe_attention(writer, spec, traits)
    _describe_windows(writer, spec, traits)
    _describe_mlps(writer, spec, traits)
    _describe_delta_nets(writer, spec)
    _describe_factors(writer, spec, traits)


def _one_or_each(values: list[int]) -> int | list[int]:
    return values[0] if len(set(values)) == 1 else values


def _describe_attention(writer: gguf.GGUFWriter, spec: ModelSpec, traits: Traits) -> None:
    attention = full_attention(spec)
    assert attention.rotary
    describe_rope(writer, attention, attention.rotary, traits)
    writer.add_head_count(attention.heads)
    if isinstance(attention, LatentAttentionSpec):
        # Its cache holds the narrow vector, as the one key and value of all heads.
        writer.add_head_count_kv(1)
        writer.add_key_length(attention.kv_rank + attention.rotary.head_dim)
        writer.add_value_length(attention.kv_rank)
        writer.add_key_length_mla(attention.head_dim)
        writer.add_value_length_mla(attention.value_dim)
        writer.add_q_lora_rank(attention.query_rank or 0)
        writer.add_kv_lora_rank(attention.kv_rank)
        return
    writer.add_head_count_kv(_one_or_each([one.kv_heads for one in attentions(spec)]))
    writer.add_key_length(attention.head_dim)
    writer.add_value_length(attention.head_dim)
    if sharing := [one for one in attentions(spec) if isinstance(one, SharingAttentionSpec)]:
        writer.add_shared_kv_layers(sum(one.borrows_from is not None for one in sharing))
        writer.add_embedding_length_per_layer_input(spec.layer_inputs.norm.size if spec.layer_inputs else 0)


def _describe_windows(writer: gguf.GGUFWriter, spec: ModelSpec, traits: Traits) -> None:
    windowed, is_full = windowed_attention(spec), [not one.window for one in attentions(spec)]
    if traits.windows == "ignored" or (not windowed and traits.name in ("gemma3", "olmo2")):
        return
    # The others cannot do without a window, and one as long as the context hides nothing.
    local = windowed or full_attention(spec)
    assert local.rotary
    writer.add_sliding_window(min(local.window or spec.max_positions, spec.max_positions))
    writer.add_rope_freq_base_swa(local.rotary.theta)
    if traits.windows == "listed":
        writer.add_sliding_window_pattern([not full for full in is_full])
        writer.add_key_length_swa(local.head_dim)
        writer.add_value_length_swa(local.head_dim)
        writer.add_rope_dimension_count_swa(local.rotary.head_dim)
    elif windowed and (period := period_of(is_full)):
        writer.add_sliding_window_pattern(period)


def _describe_mlps(writer: gguf.GGUFWriter, spec: ModelSpec, traits: Traits) -> None:
    dense = [layer.mlp.intermediate_size for layer in spec.layers if isinstance(layer.mlp, MLPSpec)]
    writer.add_feed_forward_length(_one_or_each(dense or [spec.mixtures[0].expert.intermediate_size]))
    if not spec.mixtures:
        return
    mixture = spec.mixtures[0]
    router, width = mixture.router, mixture.expert.intermediate_size
    writer.add_expert_count(mixture.count)
    writer.add_expert_used_count(mixture.per_token)
    writer.add_expert_feed_forward_length(width)
    if mixture.shared:
        writer.add_expert_shared_feed_forward_length(mixture.shared.intermediate_size)
    if traits.experts == "later":
        writer.add_leading_dense_block_count(leading_dense_layers(spec))
        writer.add_expert_shared_count(mixture.shared.intermediate_size // width if mixture.shared else 0)
    if traits.name == "ernie4_5-moe":
        writer.add_interleave_moe_layer_step(1)
    if router.scores == "sigmoid":
        writer.add_expert_gating_func(gguf.ExpertGatingFuncType.SIGMOID)
        writer.add_expert_weights_norm(router.renormalizes)
        writer.add_expert_weights_scale(router.factor)
    if router.groups_per_token < router.groups:
        writer.add_expert_group_count(router.groups)
        writer.add_expert_group_used_count(router.groups_per_token)


def _describe_delta_nets(writer: gguf.GGUFWriter, spec: ModelSpec) -> None:
    if not (nets := delta_nets(spec)):
        return
    net, rotary = nets[0], full_attention(spec).rotary
    period = period_of([not isinstance(layer.attention, DeltaNetSpec) for layer in spec.layers])
    assert period
    assert rotary
    writer.add_full_attention_interval(period)
    writer.add_ssm_conv_kernel(net.conv_width)
    writer.add_ssm_state_size(net.key_dim)
    writer.add_ssm_group_count(net.key_heads)
    writer.add_ssm_time_step_rank(net.value_heads)
    writer.add_ssm_inner_size(net.value_heads * net.value_dim)
    if not net.is_fused_by_head:
        # Pairs are dealt out in turn to time, height and width, which are equal in text. One left over would not turn.
        pairs = rotary.head_dim // 2
        writer.add_rope_dimension_sections([*(math.ceil((pairs - first) / 3) for first in range(3)), 0])


def _describe_factors(writer: gguf.GGUFWriter, spec: ModelSpec, traits: Traits) -> None:
    attention = full_attention(spec)
    if traits.name == "granite":
        writer.add_embedding_scale(spec.embedding_scale)
        writer.add_attention_scale(attention.query_scale)
        writer.add_residual_scale(spec.layers[0].residual_scale)
        writer.add_logit_scale(1 / spec.logit_scale)
    elif traits.name == "gemma2":
        writer.add_attn_logit_softcapping(attention.score_cap or _NO_CAP)
        writer.add_final_logit_softcapping(spec.logit_cap or _NO_CAP)
    elif traits.name in ("gemma3", "gemma4"):
        writer.add_final_logit_softcapping(spec.logit_cap or 0.0)
