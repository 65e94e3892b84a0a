# LoRA on every linear layer of Qwen3 8B, for one GPU of 24 GB. It has not been run on the real weights.
# configs/sft/smollm2_gsm8k.yaml says where the data comes from.
model_name_or_path: Qwen/Qwen3-8B
dataset_name_or_path: data/gsm8k/train.jsonl
eval_dataset: data/gsm8k/test.jsonl
output_dir: outputs/qwen3-8b-gsm8k-lora
max_eval_samples: 200

lora: true
lora_rank: 16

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
