"""ERNIE 4.5's `config.json` as Baidu's own tools write it, in the terms of transformers."""

import re

from paddle_sft.errors import InputError
from paddle_sft.files import JsonObject

# How those tools run and train the model. Their converter drops these, or transformers does not read them.
_HINTS = re.compile(
    r"fuse_.*|use_(flash|fused|fast|sparse|var_len|recompute)_.*|.*recompute.*|.*_parallel_(degree|output|rank|size)"
    r"|sequence_parallel|pp_seg_method|virtual_pp_degree|max_sequence_length|micro_batch_size|model_name|ignored_index"
    r"|token_balance_.*|dpo_config|num_acc_steps|enable_(delay_scale_loss|mtp_magic_send)|weight_share_add_bias"
    r"|.*_lambda|global_aux_loss|sinkhorn_.*|moe_(capacity|group|world_size|rank|group_orthogonal_loss)"
    r"|moe_(reverse_token_drop|multimodal_dispatch_use_allgather|dense_experts_token_type_id)"
)
# Fields with the values that mean what transformers computes.
_IMPLIED: dict[str, tuple[object, ...]] = {
    "use_rmsnorm": (True,),
    "compression_ratio": (1,),
    "scale_qk_coeff": (1,),
    "moe_gate": ("topk", "top2", "topk_fused", "top2_fused"),
    "moe_gate_act": ("softmax",),
    "moe_norm_gate_logits": (True,),
    "moe_use_aux_free": (True,),
    **dict.fromkeys(
        ["add_tail_layers", "cachekv_quant", "is_quantized", "moe_group_experts", "moe_use_hard_gate"], (False,)
    ),
}
# ERNIEKit's files have this field, and its converter drops it. It fills in other defaults than transformers does.
_MARK = "use_rmsnorm"
_DEFAULTS = {"tie_word_embeddings": False, "rms_norm_eps": 1e-6, "rope_theta": 10_000}
_EXPERT_DEFAULTS = {"moe_num_shared_experts": 0, "moe_layer_start_index": 0, "moe_layer_interval": 2, "moe_k": 2}


def in_transformers_terms(source: JsonObject) -> JsonObject:
    for name, values in _IMPLIED.items():
        if source.get(name) not in (None, *values):
            problem = f"{repr(source[name])[:60]} is not implemented for {source['model_type']}, only {values[0]!r}"
            raise InputError(f"{name}: {problem}")
    if _MARK in source:
        own = _EXPERT_DEFAULTS if source["model_type"] == "ernie4_5_moe" else {}
        source = {**_DEFAULTS, **own, **source}
    fields = {name: value for name, value in source.items() if name not in _IMPLIED and not _HINTS.fullmatch(name)}
    if fields.get("architectures") == ["Ernie4_5_ForCausalLM"]:
        fields["architectures"] = ["Ernie4_5ForCausalLM"]
    if fields.get("hidden_act") == "swiglu":
        fields["hidden_act"] = "silu"
    return fields


def implied_fields(source: JsonObject) -> JsonObject:
    """To be saved, though transformers needs none. Without this one, FastDeploy silently drops the router's bias."""
    return {"moe_use_aux_free": True} if source.get("model_type") == "ernie4_5_moe" else {}
