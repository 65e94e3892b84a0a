"""transformers, TRL, peft and llm-compressor."""

import tempfile

import datasets
import torch
import transformers
import turns

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def load(model, dtype="float32"):
    return transformers.AutoModelForCausalLM.from_pretrained(model, dtype=getattr(torch, dtype)).to(DEVICE)


def padded(rows, fill, side="right"):
    tensors = [torch.tensor(row) for row in rows]
    return torch.nn.utils.rnn.pad_sequence(tensors, True, fill, padding_side=side).to(DEVICE)


def lora_config():
    import peft

    return peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")


def bare_loop(model, steps, learning_rate, rows_per_batch, lora=False, dtype="float32"):
    model = load(model, dtype)
    if lora:
        import peft

        model = peft.get_peft_model(model, lora_config())
    trained_weights = [weight for weight in model.train().parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained_weights, learning_rate, weight_decay=0.0, fused=True)
    for rows in steps:
        trained, step_loss = sum(label >= 0 for row in rows for label in row["labels"]), 0.0
        for batch in (rows[start : start + rows_per_batch] for start in range(0, len(rows), rows_per_batch)):
            ids, labels = padded([row["input_ids"] for row in batch], 0), padded([row["labels"] for row in batch], -100)
            loss = model(ids, labels=labels, num_items_in_batch=trained, use_cache=False).loss
            loss.backward()
            step_loss += loss.item()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        turns.end_turn(sum(len(row["input_ids"]) for row in rows), step_loss)


def trl_config(bf16=False, kind="SFTConfig", **settings):
    import trl

    quiet = {"save_strategy": "no", "report_to": [], "disable_tqdm": True, "use_cpu": DEVICE == "cpu"}
    return getattr(trl, kind)(tempfile.gettempdir(), bf16=bf16, gradient_checkpointing=False, **quiet, **settings)


def trl_trainer(
    model, steps, learning_rate, rows_per_batch, lora=False, bf16=False, stage="sft", tokens=None, check="loss"
):
    import trl

    tokens = tokens or [sum(len(row["input_ids"]) for row in step) for step in steps]

    class Turns(transformers.TrainerCallback):
        def on_log(self, args, state, control, logs, **others):
            turns.end_turn(tokens[state.global_step - 1], logs[check])

    class InOrder(getattr(trl, f"{stage.upper()}Trainer")):
        def _get_train_sampler(self, *arguments):
            return torch.utils.data.SequentialSampler(self.train_dataset)

    schedule = {"learning_rate": learning_rate, "lr_scheduler_type": "constant", "logging_steps": 1}
    split = {
        "per_device_train_batch_size": rows_per_batch,
        "gradient_accumulation_steps": len(steps[0]) // rows_per_batch,
    }
    InOrder(
        load(model),
        args=trl_config(bf16, f"{stage.upper()}Config", **schedule, **split),
        train_dataset=datasets.Dataset.from_list([row for step in steps for row in step]),
        peft_config=lora_config() if lora else None,
        callbacks=[Turns()],
    ).train()


def generate(model, prompts, new_tokens):
    model, ids, mask = load(model), padded(prompts, 0, "left"), padded([[1] * len(p) for p in prompts], 0, "left")
    stop = model.generation_config.eos_token_id
    while True:
        rows = model.generate(ids, attention_mask=mask, max_new_tokens=new_tokens, do_sample=False)[:, ids.shape[1] :]
        answers = [row[: [*row, stop].index(stop)] for row in rows.tolist()]
        turns.end_turn(sum(map(len, answers)), answers)


@torch.inference_mode()
def perplexity(model, windows):
    model = load(model)
    while True:
        losses = [model(ids, labels=ids, use_cache=False).loss.item() for ids in padded(windows, 0).unsqueeze(1)]
        turns.end_turn(sum(map(len, windows)), sum(losses) / len(losses))


def prepare(model, file):
    import pyarrow.compute
    import trl

    model, config = load(model), trl_config(packing=True, max_length=2048, dataset_num_proc=torch.get_num_threads())
    while True:
        with tempfile.TemporaryDirectory() as cache:
            rows = datasets.load_dataset("json", data_files=file, split="train", cache_dir=cache)
            packs = trl.SFTTrainer(model, config, train_dataset=rows).train_dataset
            tokens = pyarrow.compute.sum(pyarrow.compute.list_value_length(packs.data["input_ids"])).as_py()
        turns.end_turn(len(rows), tokens)


def gptq(model, windows):
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import GPTQModifier

    weights = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 64}
    rows = datasets.Dataset.from_list([{"input_ids": ids, "attention_mask": [1] * len(ids)} for ids in windows])
    while True:
        recipe = GPTQModifier(config_groups={"all": {"targets": ["Linear"], "weights": weights}}, ignore=["lm_head"])
        sizes = {"max_seq_length": len(windows[0]), "num_calibration_samples": len(windows)}
        with tempfile.TemporaryDirectory() as folder:
            oneshot(model=load(model), dataset=rows, recipe=recipe, output_dir=folder, **sizes)
        turns.end_turn(sum(map(len, windows)), 0)


if __name__ == "__main__":
    turns.serve(globals())
