"""paddle_sft's side of the benchmark."""

import json
import tempfile
from itertools import count
from pathlib import Path

import turns

from paddle_sft import PackedDataset, SFTConfig
from paddle_sft.commands.main import main
from paddle_sft.commands.process import start_paddle
from paddle_sft.data.readers import FileRows
from paddle_sft.loading.description import model_source


def train(model, steps, learning_rate, tokens=None, check="loss", **settings):
    tokens = tokens or [sum(len(row["input_ids"]) for row in step) for step in steps]
    start_paddle()
    from paddlenlp.trainer import TrainerCallback

    from paddle_sft import SFTTrainer, load_model

    class Turns(TrainerCallback):
        def on_train_begin(self, *arguments, **others):
            turns.restart_clock()

        def on_log(self, args, state, control, logs, **others):
            turns.end_turn(tokens[state.global_step - 1], logs[check])

    constant = {"learning_rate": learning_rate, "lr_scheduler_type": "constant", "no_shuffle": True, "logging_steps": 1}
    config = SFTConfig(**{"per_device_train_batch_size": len(steps[0]), **constant, **settings})
    model, tokenizer = load_model(model, config)
    rows = [row for step in steps for row in step]
    SFTTrainer(model=model, tokenizer=tokenizer, args=config, train_dataset=rows, callbacks=[Turns()]).train()


def generate(model, prompts, new_tokens, **settings):
    start_paddle()
    from paddle_sft import load_model
    from paddle_sft.data.prompts import Prompt
    from paddle_sft.evaluation.generation import sample_answers

    (model, tokenizer), config = (
        load_model(model, do_train=False, **settings),
        SFTConfig(max_new_tokens=new_tokens, per_device_eval_batch_size=len(prompts)),
    )
    while True:
        answers = [
            ids for (ids,) in sample_answers(model, tokenizer, [Prompt("", p, None, "", 0) for p in prompts], config)
        ]
        turns.end_turn(sum(map(len, answers)), answers)


def perplexity(model, windows):
    start_paddle()
    from paddle_sft import SFTTrainer, load_model

    model, tokenizer = load_model(model)
    trainer = SFTTrainer(model=model, tokenizer=tokenizer, eval_dataset=[{"input_ids": ids} for ids in windows])
    while True:
        turns.end_turn(sum(map(len, windows)), trainer.evaluate()["eval_loss"])


def prepare(model, file):
    while True:
        # A new one, which remembers no words.
        tokenizer = model_source(SFTConfig(model_name_or_path=model)).tokenizer
        turns.restart_clock()
        with tempfile.TemporaryDirectory() as cache:
            # As the commands read a file.
            rows = FileRows([Path(file)], SFTConfig())
            stat = PackedDataset(rows, tokenizer, max_length=2048, pack_cached_folder=cache).stat()
        turns.end_turn(stat["rows"], stat["tokens"])


def gptq(model, windows):
    with tempfile.TemporaryDirectory() as folder:
        for name, rows in {"quant": windows, "dev": [windows[0][:8]]}.items():
            with open(f"{folder}/{name}.jsonl", "w") as file:
                file.writelines(json.dumps({"input_ids": ids}) + "\n" for ids in rows)
        flags = (
            f"--dataset_name_or_path {folder}/quant.jsonl --eval_dataset {folder}/dev.jsonl --do_gptq --group_size 64"
        )
        for number in count():
            if main(["quantize", "--model_name_or_path", model, *flags.split(), "--output_dir", f"{folder}/{number}"]):
                return
            turns.end_turn(sum(map(len, windows)), 0)


if __name__ == "__main__":
    turns.serve(globals())
