"""`config.json` as PaddleNLP writes and reads it."""

import re
from typing import Any

from paddle_sft.errors import InputError

# How PaddleNLP runs the model. They change no logit.
_HINTS = re.compile(
    r"seq_length|use_(flash|fused|fast|last_token)_.*|.*recompute.*|virtual_pp_degree|pp_.*|paddlenlp_.*"
    r"|.*(tensor|pipeline|sep|context|sequence|data|sharding|expert)_parallel.*"
    r"|immediate_clear_past_key_value|long_sequence_.*|rope_scaling_(type|factor)|ignore_index|init_class|dpo_config"
    r"|use_memory_efficient_attention|hidden_dropout_prob|attention_probs_dropout_prob"
)


def in_our_terms(source: dict[str, Any]) -> dict[str, Any]:
    """Any other `config.json` comes back as it is."""
    if not source.keys() & {"paddlenlp_version", "seq_length"}:
        return source
    if kind := source.get("rope_scaling_type"):
        if kind != "linear":
            raise InputError(f"rope_scaling_type: {kind!r} is not implemented; only linear is")
        source = {**source, "rope_scaling": {"rope_type": kind, "factor": source.get("rope_scaling_factor", 1.0)}}
    if source.get("fuse_attention_qkv") or source.get("fuse_attention_ffn"):
        raise InputError("fuse_attention_qkv, fuse_attention_ffn: load the model with both off, and save it again")
    return {name: value for name, value in source.items() if not _HINTS.fullmatch(name)}


def in_its_terms(config: dict[str, Any]) -> dict[str, Any]:
    scaling = config.get("rope_scaling") or {}
    linear = {"rope_scaling_type": "linear", "rope_scaling_factor": scaling.get("factor"), "rope_scaling": None}
    own = {"paddlenlp_version": "3.0.0b4", "dtype": config["torch_dtype"]}
    return {**config, **own, **(linear if scaling.get("rope_type") == "linear" else {})}
