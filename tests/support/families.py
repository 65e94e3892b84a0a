"""A tiny config for each family and switch. Settings are away from the defaults, so that a wrong switch shows."""

from tests.support import toys

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
# transformers 4 has these too.
OLD_CASES = {
    "llama": {"rope_theta": 500.0, "rms_norm_eps": 1e-2},
    "llama-tied-bfloat16": {"tie_word_embeddings": True, "num_key_value_heads": 4},
    "llama-biases-sharded": {"attention_bias": True, "mlp_bias": True, "head_dim": 12},
    "llama3-rope": {"rope_scaling": LLAMA3_ROPE, "rope_theta": 2000.0, "head_dim": 16},
    "llama-linear-rope-float16": {"rope_scaling": {"rope_type": "linear", "factor": 4.0}},
    "mistral": {"model_type": "mistral", "sliding_window": 5},
    "qwen2": {"model_type": "qwen2", "tie_word_embeddings": True},
    "qwen2-window": {"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1},
    "qwen3": {"model_type": "qwen3", "head_dim": 16},
    "mixtral-sharded": {**toys.MIXTRAL, "num_experts_per_tok": 3, "sliding_window": 9},
    "granite": {**toys.GRANITE, "tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
    "granite-defaults": {"model_type": "granite"},
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32, "beta_fast": 4, "beta_slow": 0.3}
# Rows lie on both sides of the original length, and an answer crosses it.
LONGROPE = {
    "rope_scaling": {"type": "longrope", "short_factor": [1.0, 1.3, 2.0], "long_factor": [1.5, 3.0, 9.0]},
    "original_max_position_embeddings": 14,
}
QWEN_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "router_aux_loss_coef": 0.3}
GROUPED_EXPERTS = {
    "n_routed_experts": 9,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 8,
    "n_shared_experts": 2,
    "first_k_dense_replace": 1,
    "routed_scaling_factor": 1.7,
}
LATENT = {"num_key_value_heads": 4, "kv_lora_rank": 12, "qk_nope_head_dim": 6, "qk_rope_head_dim": 4}
DELTA_NET = {
    "head_dim": 12,
    "partial_rotary_factor": 0.5,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 7,
    "linear_value_head_dim": 9,
    # A head's output can be near 0. With a small epsilon, its norm magnifies float32's rounding to more than 1e-5.
    "rms_norm_eps": 0.1,
}
WINDOW_FIRST = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
# With a small epsilon, its many norms magnify rounding until float32 is itself nearly 1e-5 off.
GEMMA4 = {"model_type": "gemma4_text", "head_dim": 6, "global_head_dim": 12, "sliding_window": 5, "rms_norm_eps": 0.25}
OPT = {"model_type": "opt", "ffn_dim": 40, "dropout": 0.0, "max_position_embeddings": 128}
CASES = {
    **OLD_CASES,
    "qwen3-yarn": {"model_type": "qwen3", "head_dim": 12, "rope_scaling": YARN, "rope_theta": 300.0},
    "mistral-by-layer": {"model_type": "mistral", "head_dim": 8, **WINDOW_FIRST},
    "ernie4_5": {"model_type": "ernie4_5", "head_dim": 10, "use_bias": True, "rope_theta": 90.0},
    "ernie4_5_moe": {
        "model_type": "ernie4_5_moe",
        "num_hidden_layers": 3,
        "moe_num_experts": 7,
        "moe_k": 3,
        "moe_intermediate_size": 8,
        "moe_layer_end_index": 1,
        "moe_norm_min": 0.5,
        "router_aux_loss_coef": 0.3,
    },
    "qwen2_moe": {
        "model_type": "qwen2_moe",
        **QWEN_EXPERTS,
        "shared_expert_intermediate_size": 24,
        "use_sliding_window": True,
        "sliding_window": 6,
        "mlp_only_layers": [1],
    },
    "qwen3_moe": {
        "model_type": "qwen3_moe",
        **QWEN_EXPERTS,
        "head_dim": 6,
        "norm_topk_prob": True,
        "decoder_sparse_step": 2,
        "use_sliding_window": True,
        "sliding_window": 7,
    },
    "smollm3": {"model_type": "smollm3", "no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 5},
    "phi3": {"model_type": "phi3", "partial_rotary_factor": 0.75, "sliding_window": 9, **LONGROPE},
    "ministral": {"model_type": "ministral", "head_dim": 6, **WINDOW_FIRST},
    "ministral3": {
        "model_type": "ministral3",
        "head_dim": 12,
        "rope_parameters": {
            **YARN,
            "original_max_position_embeddings": 10,
            "rope_theta": 200.0,
            "mscale": 1.5,
            "mscale_all_dim": 0.5,
            "llama_4_scaling_beta": 0.2,
        },
    },
    "gemma2": {
        "model_type": "gemma2",
        "head_dim": 10,
        "query_pre_attn_scalar": 7,
        "sliding_window": 5,
        "attn_logit_softcapping": 1.5,
        "final_logit_softcapping": 2.0,
    },
    "gemma3_text": {
        "model_type": "gemma3_text",
        "head_dim": 12,
        "query_pre_attn_scalar": 20,
        "sliding_window": 5,
        "sliding_window_pattern": 2,
        "rope_local_base_freq": 40.0,
        "rope_theta": 900.0,
        "rope_scaling": {"rope_type": "linear", "factor": 3.0},
    },
    "gemma4_text": {
        **GEMMA4,
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 8,
        "vocab_size_per_layer_input": toys.VOCAB,
        "final_logit_softcapping": 2.0,
    },
    "gemma4_text-experts": {
        **GEMMA4,
        "num_key_value_heads": 4,
        "num_global_key_value_heads": 2,
        "attention_k_eq_v": True,
        "attention_bias": True,
        "hidden_size_per_layer_input": 0,
        "enable_moe_block": True,
        "num_experts": 5,
        "top_k_experts": 2,
        "moe_intermediate_size": 8,
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 40.0},
            "full_attention": {"rope_type": "proportional", "rope_theta": 90.0, "partial_rotary_factor": 0.5},
        },
    },
    "opt": OPT,
    "opt-like-350m": {**OPT, "do_layer_norm_before": False, "word_embed_proj_dim": 24},
    "glm4": {"model_type": "glm4", "head_dim": 12},
    "glm4_moe": {"model_type": "glm4_moe", **GROUPED_EXPERTS, "use_qk_norm": True, "attention_bias": True},
    "olmo2": {"model_type": "olmo2", "attention_bias": True},
    "olmo3": {"model_type": "olmo3", **WINDOW_FIRST, "rope_scaling": {**YARN, "attention_factor": 1.3}},
    "deepseek_v3": {
        "model_type": "deepseek_v3",
        **GROUPED_EXPERTS,
        **LATENT,
        "q_lora_rank": 16,
        "v_head_dim": 8,
        "n_group": 3,
        "topk_group": 2,
        "rope_scaling": {**YARN, "mscale": 1.0, "mscale_all_dim": 0.7},
    },
    "deepseek_v3-plain-queries": {
        "model_type": "deepseek_v3",
        **GROUPED_EXPERTS,
        **LATENT,
        "q_lora_rank": None,
        "v_head_dim": 12,
        "n_group": 1,
        "topk_group": 1,
        "norm_topk_prob": False,
        "rope_interleave": False,
        "attention_bias": True,
    },
    "gpt_oss": {
        "model_type": "gpt_oss",
        "head_dim": 10,
        "intermediate_size": 16,
        "sliding_window": 5,
        "num_local_experts": 5,
        "num_experts_per_tok": 2,
        "router_aux_loss_coef": 0.3,
        "output_router_logits": True,
        "swiglu_limit": 1.0,
        "rope_scaling": {**YARN, "truncate": False},
        "rope_theta": 400.0,
    },
    "qwen3_next": {
        "model_type": "qwen3_next",
        **DELTA_NET,
        **QWEN_EXPERTS,
        "shared_expert_intermediate_size": 24,
        "full_attention_interval": 2,
        "mlp_only_layers": [1],
        "attention_bias": True,
    },
    "qwen3_5_text": {
        "model_type": "qwen3_5_text",
        **DELTA_NET,
        "layer_types": ["full_attention", "linear_attention"],
        "linear_conv_kernel_dim": 3,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 70.0,
            "mrope_section": [1, 1, 1],
            "mrope_interleaved": True,
        },
    },
    "qwen3_5_moe_text": {
        "model_type": "qwen3_5_moe_text",
        **DELTA_NET,
        **QWEN_EXPERTS,
        "shared_expert_intermediate_size": 8,
        "full_attention_interval": 2,
    },
}


def config_of(name):
    # transformers gives the pad token's row no gradient, and no text here has this token.
    return {**toys.LLAMA, "pad_token_id": 0, **CASES[name], "architectures": None}


def write_family(folder, name, **changes):
    """A random model of a case, with no need for transformers."""
    return toys.write_model(folder, **{**config_of(name), **changes})
