# QLoRA on SmolLM2 1.7B, for a laptop: the base is rounded to 4 bits as it loads.
# configs/sft/smollm2_gsm8k.yaml says where the data comes from.
model_name_or_path: HuggingFaceTB/SmolLM2-1.7B-Instruct
dataset_name_or_path: data/gsm8k/train.jsonl
eval_dataset: data/gsm8k/test.jsonl
output_dir: outputs/smollm2-1.7b-gsm8k-qlora
max_samples: 256
max_eval_samples: 50

lora: true
lora_rank: 8
load_in_4bit: true
# It keeps the embedding, which is not rounded, in 16 bits.
bf16: true

max_length: 1024
per_device_train_batch_size: 2
learning_rate: 2e-4
lr_scheduler_type: cosine
warmup_steps: 3
logging_steps: 5
