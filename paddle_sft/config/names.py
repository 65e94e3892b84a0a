"""Other tools' keys: their names for ours, those that change no result here, and those that are refused."""

from typing import NamedTuple

ALIASES = {
    name: ours
    for ours, names in {
        "dataset_name_or_path": "data_path dataset_name task_name_or_path dataset train_dataset_path",
        "eval_dataset": "eval_dataset_path",
        "max_length": "model_max_length max_seq_length cutoff_len max_seq_len data_max_length",
        "packing": "zero_padding intokens neat_packing",
        "max_samples": "max_train_samples",
        "per_device_train_batch_size": "per_gpu_train_batch_size",
        "per_device_eval_batch_size": "per_gpu_eval_batch_size",
        "max_grad_norm": "clip_grad_norm",
        "recompute": "gradient_checkpointing",
        "evaluation_strategy": "eval_strategy",
        "eval_task": "eval_dataset_name",
        "eval_with_do_generation": "predict_with_generate",
        "chat_template": "chat_template_path template",
        "system": "default_system",
        "text_field": "dataset_text_field",
        "preprocessing_num_workers": "dataset_num_proc",
        "dataset_weights": "interleave_probs",
        "validation_split": "val_size test_split_size",
        "lazy": "streaming dataset_streaming",
        "no_shuffle": "disable_shuffling",
        "apply_src_loss": "train_on_prompt autoregressive train_on_inputs",
        "last_turn_only": "mask_history",
        "lora": "use_peft",
        "lora_rank": "lora_r",
        "lora_target_modules": "lora_target",
        "lora_modules_to_save": "additional_target",
        "trainable_modules": "freeze_extra_modules",
        "rslora": "use_rslora",
        "lora_plus_scale": "loraplus_lr_ratio",
        "lora_path": "adapter_name_or_path",
        "lora_learning_rate": "hf_learning_rate",
        "lora_lr_scheduler_type": "hf_lr_scheduler_type",
        "lora_warmup_ratio": "hf_warmup",
        "new_special_tokens": "additional_special_tokens",
        "output_dir": "export_dir",
        "run_name": "tag swanlab_run_name swanlab_experiment_name",
        "logging_dir": "swanlab_logdir",
        "dpo_beta": "beta pref_beta",
        "ref_model_name_or_path": "ref_model",
        "tensor_parallel_degree": "tensor_model_parallel_size",
        "pipeline_parallel_degree": "pipeline_model_parallel_size",
        "sharding_parallel_degree": "sharding_degree sharding_parallel_size",
    }.items()
    for name in names.split()
}

OPPOSITES = {
    "disable_pack": "packing",
    "disable_gradient_checkpointing": "recompute",
    "completion_only_loss": "apply_src_loss",
    "assistant_only_loss": "apply_src_loss",
    "shuffle_dataset": "no_shuffle",
    "random_shuffle": "no_shuffle",
}

# Why a key changes no result here -> the keys. The log names those that are given.
_HINTS = {
    "the fastest operators that pass a self-check run by themselves": "use_flash_attention flash_attention flash_attn "
    "flash_mask attn_implementation use_liger_kernel enable_liger_kernel use_fast_layer_norm use_fused_rms_norm "
    "use_fused_rope use_fused_linear use_fused_dropout_add use_fused_linear_cross_entropy fuse_attention_qkv "
    "fuse_attention_ffn use_quick_lora attn_impl _attn_implementation use_flash_attention_2 use_liger use_unsloth "
    "use_unsloth_gc use_fused_head_and_loss_fn loss_subbatch_sequence_length fuse_rms_norm fuse_swiglu "
    "apply_rope_fusion use_attn_mask_startend_row_indices torch_compile use_cache use_fast_tokenizer low_cpu_mem_usage "
    "torch_compile_backend torch_compile_mode torchdynamo liger_kernel_config jit_mode_eval use_ipex fp16_backend "
    "half_precision_backend torch_empty_cache_steps",
    "nothing is padded, and packs are always filled by best fit": "pad_to_multiple_of pad_to_max_length padding_free "
    "greedy_zero_padding eval_packing pad_token pad_token_id",
    "DPO runs its reference beside each pass, and makes logits only for the answers": "precompute_ref_log_probs "
    "precompute_ref_batch_size model_with_dpo_criterion use_filtered_label_loss use_logits_to_keep force_use_ref_model",
    "evaluation keeps only sums": "eval_accumulation_steps prediction_loss_only batch_eval_metrics "
    "eval_do_concat_batches eval_use_gather_object use_legacy_prediction_loop include_inputs_for_metrics "
    "include_for_metrics",
    "checkpoints are always whole safetensors files": "unified_checkpoint unified_checkpoint_config save_safetensors "
    "safe_serialization use_async_save save_sharded_model load_sharded_model save_checkpoint_format "
    "load_checkpoint_format save_to_hf convert_from_hf load_via_cpu export_size",
    "the token cache is keyed by content, and is never stale": "overwrite_cache refresh data_tag",
    "the embedding always grows to hold new tokens": "resize_vocab",
    "a checkpoint always holds the callbacks' state, and SIGTERM writes one": "restore_callback_states_from_checkpoint "
    "enable_jit_checkpoint",
    "a loss that is not finite stops the run": "logging_nan_inf_filter",
    "only models of text are trained": "freeze_vision_tower freeze_multi_modal_projector image_max_pixels "
    "image_min_pixels video_max_pixels video_min_pixels",
    "`merge` always runs on the CPU": "export_device",
    "rows are recognised by their fields": "train_dataset_type eval_dataset_type",
    "each evaluation set is scored whole, and apart": "eval_dataset_prob eval_on_each_dataset",
    "templates are always rendered by Jinja": "template_backend",
    "rows are tokenized once, before training": "dataloader_num_workers dataset_batch_size remove_unused_columns "
    "lazy_data_processing distributed_dataloader dataloader_pin_memory dataloader_persistent_workers "
    "dataloader_prefetch_factor preprocessing_batch_size dataloader_multiprocessing_context dataloader_in_order "
    "length_column_name",
    "recompute always takes whole layers": "recompute_granularity no_recompute_layers pp_recompute_interval "
    "recompute_use_reentrant refined_recompute recompute_num_layers use_reentrant use_reentrant_gc",
    "fleet's options are set to those that keep a step exact": "pipeline_parallel_config tensor_parallel_config "
    "sharding_parallel_config data_parallel_config sequence_parallel_config hybrid_parallel_topo_order "
    "sharding_comm_buffer_size_MB sharding_parallel_mesh_dimension ddp_find_unused_parameters ddp_timeout local_rank "
    "amp_master_grad release_grads flatten_param_grads ddp_backend ddp_bucket_cap_mb ddp_broadcast_buffers "
    "ddp_static_graph",
    "logs and report.html always hold the speed and the curves": "benchmark plot_loss skip_memory_metrics "
    "skip_profile_timer count_trained_tokens log_on_each_node log_level_replica "
    "include_num_input_tokens_seen include_tokens_per_second include_effective_tokens_per_second",
    "the supported families have no such dropout": "hidden_dropout_prob attention_probs_dropout_prob",
    "no code of a model's folder is ever run": "trust_remote_code",
    "it counts only with push_to_hub": "hub_strategy hub_always_push hub_model_revision push_to_hub_revision "
    "push_to_hub_model_id push_to_hub_organization",
    "it belongs to a feature that is off": "weight_blocksize weight_double_quant_block_size vera_rank lokr_dim "
    "num_prefix_tokens ssa_group_size_ratio aistudio_repo_private aistudio_repo_license expert_max_capacity "
    "expert_min_capacity pdc_download_timeout split_inputs_sequence_dim fuse_sequence_parallel_allreduce "
    "use_bnb_nested_quant bnb_4bit_quant_type bnb_4bit_quant_storage quantization_method quantization_type "
    "double_quantization overwrite_hub_revision "
    "num_samples_each_epoch ray_scope project tpu_metrics_debug fsdp_min_num_params "
    "fsdp_transformer_layer_cls_to_wrap",
}
HINTS = {name: reason for reason, names in _HINTS.items() for name in names.split()}


class Refusal(NamedTuple):
    # The values that ask for nothing, beside null.
    accepted: tuple[object, ...]
    reason: str


_OFF, _ONE = (False,), (1, -1)
_NO_SHIFT = "needs biases in the norms, which the exported Hugging Face models do not have; use smooth"
NO_FP8 = "FP8 with one scale for a whole tensor is not built; quant_type fp8 has a scale for each block"
NO_CACHE = "an 8-bit KV cache is not built, since vLLM takes no int8 cache from these files; use a8w8"
NO_DOUBLE_QUANTIZATION = "scales are not quantized in their turn; remove the key"
NO_OFFLOAD = "offloading is not supported; use recompute, sharding or optim adalomo"

# The reason and the nearest thing that we have -> the keys, with their accepted values.
_REFUSED: dict[str, dict[str, tuple[object, ...]]] = {
    "is not supported; use lora, with rslora or lora_plus_scale": {
        **dict.fromkeys(
            ["pissa", "pissa_init", "use_dora", "use_mora", "vera", "lokr", "reft", "prefix_tuning", "lora_use_mixer"],
            _OFF,
        ),
        **dict.fromkeys(["lokr_path", "prefix_path", "lora_target_parameters"], ()),
        "lora_task_type": ("CAUSAL_LM",),
    },
    "is not supported; use freeze_modules": {"freeze_config": ()},
    "this optimizer is not supported; optim adamw_8bit, lomo and adalomo also save memory": dict.fromkeys(
        ["use_galore", "use_apollo", "use_badam", "use_adam_mini", "use_muon", "use_llama_pro"], _OFF
    ),
    "is not supported; remove the key": {
        **dict.fromkeys(["use_mps_device", "auto_find_batch_size", "full_determinism", "adafactor"], _OFF),
        **dict.fromkeys(["tpu_num_cores", "debug", "accelerator_config", "parallelism_config", "mp_parameters"], ()),
        **dict.fromkeys(["optim_args", "optim_target_modules", "activation_checkpointing_kwargs"], ()),
        **dict.fromkeys(["trackio_space_id", "trackio_bucket_id", "trackio_static_space_id"], ()),
        "eval_delay": (0.0,),
    },
    "is not supported; use recompute": {"activation_checkpointing": _OFF},
    "is not supported; use group_by_length or no_shuffle": {
        "sortish_sampler": _OFF,
        "train_sampling_strategy": ("random",),
    },
    "is not supported; answers are greedy or sampled, by max_new_tokens and the other keys of generation": {
        **dict.fromkeys(["generation_num_beams", "num_beams", "eval_num_beams"], (1,)),
        **dict.fromkeys(["generation_max_length", "generation_config"], ()),
    },
    "only the plain loss of DPO is built, against a reference that does not change; remove the key": {
        **dict.fromkeys(["label_smoothing", "dpo_label_smoothing", "pref_ftx", "sft_loss_ratio", "rpo_alpha"], (0.0,)),
        **dict.fromkeys(["reference_free", "sync_ref_model", "use_weighting", "normalize_logps"], _OFF),
        **dict.fromkeys(["ld_alpha", "loss_weights", "ref_model_adapters", "ref_model_quantization_bit"], ()),
        "ref_model_update_steps": (-1,),
        "f_divergence_type": ("reverse_kl",),
    },
    "is not supported; a pair is cut by max_length and src_length": dict.fromkeys(
        ["max_prompt_length", "max_prompt_len", "max_completion_length"], ()
    ),
    "is not supported; use `paddle-sft quantize` with quant_type, or `export` with gguf_type": dict.fromkeys(
        ["export_quantization_bit", "export_quantization_dataset"], ()
    ),
    "weights are always saved as safetensors; remove the key": {"export_legacy_format": _OFF},
    "is not supported; set these variables in the shell": {"env": ()},
    "is not supported; run `paddle-sft eval` with eval_task on the result": dict.fromkeys(
        ["benchmarks", "callbacks"], ()
    ),
    "the chat template alone writes a row's special tokens; remove the key, and see new_special_tokens": dict.fromkeys(
        ["add_special_tokens", "append_concat_token"], _OFF
    ),
    NO_DOUBLE_QUANTIZATION: {"weight_double_quant": _OFF},
    "is not supported; use tensor_parallel_degree, pipeline_parallel_degree or sharding": {
        **dict.fromkeys(["sequence_parallel", "use_expert_parallel", "enable_auto_parallel", "force_reshard_pp"], _OFF),
        **dict.fromkeys(["sep_parallel_degree", "context_parallel_degree", "virtual_pp_degree"], _ONE),
        **dict.fromkeys(["expert_parallel_degree", "expert_tensor_parallel_degree"], _ONE),
        "auto_parallel_resume_form_hybrid_parallel": _OFF,
        **dict.fromkeys(["expert_model_parallel_size", "context_parallel_size", "sep_parallel_size"], _ONE),
        **dict.fromkeys(["fsdp", "fsdp_config"], ()),
    },
    NO_OFFLOAD: dict.fromkeys(
        ["offload_optim", "tensorwise_offload_optimizer", "offload_recompute_inputs", "activation_offloading"], _OFF
    ),
    "a run does not change the model's positions; set rope_scaling in a copy of its config.json": {
        **dict.fromkeys(["use_long_sequence_strategies", "use_pose_convert", "use_ssa"], _OFF),
        **dict.fromkeys(["strategy_type", "strategy_name", "rope_scaling"], ()),
        "rope_scaling_factor": (1.0,),
    },
    "AI Studio is not supported; download the model and give its folder, or upload output_dir": {
        **dict.fromkeys(["from_aistudio", "save_to_aistudio", "pdc_download_ckpt"], _OFF),
        **dict.fromkeys(["aistudio_repo_id", "aistudio_token"], ()),
    },
    "it comes from the model's folder; change it in a copy of that, and give the copy as model_name_or_path": {
        **dict.fromkeys(["tokenizer_name_or_path", "router_aux_loss_coef"], ()),
        "model_revision": ("main",),
        "continue_training": (True,),
    },
    "a secret is never a setting, since settings are saved; use WANDB_API_KEY, HTTPS_PROXY or HF_TOKEN": dict.fromkeys(
        ["wandb_api_key", "wandb_http_proxy", "hf_hub_token", "hub_token", "push_to_hub_token", "ms_hub_token"], ()
    ),
    "a secret is never a setting, since settings are saved; use `swanlab login` or SWANLAB_API_KEY": {
        "swanlab_api_key": ()
    },
    "SwanLab reads this from the environment; set SWANLAB_PROJ_NAME, SWANLAB_WORKSPACE or SWANLAB_MODE there": {
        **dict.fromkeys(["swanlab_project", "swanlab_workspace"], ()),
        "swanlab_mode": ("cloud", "online"),
    },
    "Lark notices are not supported, and a secret is never a setting; remove the key": dict.fromkeys(
        ["swanlab_lark_webhook_url", "swanlab_lark_secret"], ()
    ),
    "a checkpoint is always resumed whole; to start anew from it, give it as model_name_or_path": {
        **dict.fromkeys(
            ["ignore_data_skip", "save_only_model", "ignore_load_lr_and_optim", "ignore_save_lr_and_optim"], _OFF
        ),
        **dict.fromkeys(["save_on_each_node", "save_sharding_stage1_model_include_freeze_params"], _OFF),
        **dict.fromkeys(["skip_data_intervals", "output_signal_dir"], ()),
        "ckpt_quant_stage": ("O0",),
        "ordered_save_group_size": (0,),
    },
    "is not supported; output_dir holds a Hugging Face folder and metrics.jsonl; for an engine, use `export`": {
        **dict.fromkeys(["do_export", "to_static", "autotuner_benchmark"], _OFF),
        "metrics_output_path": (),
    },
    "precision is set by bf16, fp16 and fp16_opt_level alone": {
        **dict.fromkeys(["bf16_full_eval", "fp16_full_eval"], _OFF),
        **dict.fromkeys(["amp_custom_black_list", "amp_custom_white_list"], ()),
        **dict.fromkeys(["tf32", "fp8"], _OFF),
    },
    "is not supported; use device: cpu": {"no_cuda": _OFF},
    "is not supported; use max_eval_samples and eval_steps": {"max_evaluate_steps": (-1,), "minimum_eval_times": ()},
    "is not supported; rows are recognised by their fields, or by prompt_field and response_field": {
        **dict.fromkeys(["task_name", "label_names"], ()),
        "past_index": (-1,),
    },
    "only the plain cross-entropy is supported": {
        "label_smoothing_factor": (0.0,),
        "use_dft_loss": _OFF,
    },
    "packs hold whole rows; overlong says what happens to a longer one": {
        "packing_strategy": ("bfd",),
        "truncation_mode": ("keep_start",),
    },
    "is always on, since self-conditioning has no effect without it": {"self_condition_mix_before_weights": (True,)},
    _NO_SHIFT: {"shift": _OFF, "shift_all_linears": _OFF, "shift_sampler": ("ema",), "shift_step": (32,)},
    "training through the rounding is not built; quantize, then train a LoRA adapter on the result": {"do_qat": _OFF},
    NO_FP8: {"fp8_type": ()},
    NO_CACHE: {"cachekv_quant_method": ("avg_headwise",)},
    "is not needed: give the quantized folder as model_name_or_path": {"load_quant_model": _OFF},
    "is not needed: every run reports each layer's error": {"do_quant_debug": _OFF, "test_sample": ()},
    "is not needed: smoothing takes the largest values of all smooth_step batches": {"smooth_sampler": ("none",)},
}
REFUSED = {name: Refusal(accepted, reason) for reason, keys in _REFUSED.items() for name, accepted in keys.items()}
