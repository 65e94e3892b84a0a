# DPO with LoRA. The rows have prompt, chosen and rejected; docs/dpo.md lists the other layouts.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_name_or_path: pairs.jsonl
validation_split: 0.1
output_dir: outputs/smollm2-dpo

stage: dpo
dpo_beta: 0.1
lora: true

max_length: 1024
per_device_train_batch_size: 8
learning_rate: 5e-5
warmup_ratio: 0.1
logging_steps: 5
