# LoRA on the attention of ERNIE 4.5 21B-A3B, for one GPU of 80 GB. It has not been run on the real weights.
# On two of 40 GB, launch it with --tensor_parallel_degree 2.
# configs/sft/smollm2_gsm8k.yaml says where the data comes from.
model_name_or_path: baidu/ERNIE-4.5-21B-A3B-PT
dataset_name_or_path: data/gsm8k/train.jsonl
eval_dataset: data/gsm8k/test.jsonl
output_dir: outputs/ernie4_5-21b-gsm8k-lora
max_eval_samples: 200

lora: true
lora_rank: 16
# Each expert sees few of the tokens, and an adapter on all of them would be nearly 50 times as large.
lora_target_modules: [q_proj, k_proj, v_proj, o_proj]

recompute: true
bf16: true
packing: true
max_length: 2048
per_device_train_batch_size: 2
learning_rate: 2e-4
lr_scheduler_type: cosine
warmup_ratio: 0.03
logging_steps: 10
save_total_limit: 2
