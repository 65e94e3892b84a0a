# 4-bit weights. No rounding method is named, so refined GPTQ runs. Then the scales are tuned on the KL to the float model.
# The data is WikiText-2 (Merity et al. 2016): put its validation and test text into data/wikitext2, or point the two
# keys below at your own files. For a chat model, calibrate on chat rows.
model_name_or_path: HuggingFaceTB/SmolLM2-135M
dataset_name_or_path: data/wikitext2/valid.txt
eval_dataset: data/wikitext2/test.txt
output_dir: outputs/smollm2-w4a16

quant_type: weight_only_int4
group_size: 64
symmetric: true

# Round on the first 96 windows of 512 tokens, tune on the first 192, and measure on 8,192 tokens.
max_length: 512
no_shuffle: true
per_device_train_batch_size: 1
ptq_step: 96
tune_scales: true
tune_step: 192
max_tokens: 8192
