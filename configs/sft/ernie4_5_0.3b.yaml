# Full tuning of ERNIE 4.5 0.3B, for one small GPU or a CPU. It has not been run on the real weights.
# configs/sft/smollm2_gsm8k.yaml says where the data comes from.
model_name_or_path: baidu/ERNIE-4.5-0.3B-PT
dataset_name_or_path: data/gsm8k/train.jsonl
eval_dataset: data/gsm8k/test.jsonl
output_dir: outputs/ernie4_5-0.3b-gsm8k
max_eval_samples: 200

bf16: true
packing: true
max_length: 2048
per_device_train_batch_size: 2
learning_rate: 2e-5
lr_scheduler_type: cosine
warmup_ratio: 0.03
logging_steps: 10
save_total_limit: 2
