"""The parts of the benchmark that are about size: 16-bit and 4-bit weights, and less state. They need about 22 GB."""

import json
import math
import statistics
import sys
import tempfile
import time
from pathlib import Path

from contest import OURS, Contestant, check_agreement, hold, print_rows, start_with_all_threads
from random_model import write_random_model
from update_rules import run as run_command

from paddle_sft import SFTConfig
from paddle_sft.config.hub import DESCRIPTION_FILES, WEIGHT_FILES, model_folder
from paddle_sft.data.tokenizer import Tokenizer
from paddle_sft.workflows.inspect import inspect

LARGE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
LLAMA_3_8B = {
    "model_type": "llama",
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "rope_theta": 500_000.0,
}
# Every form of the models goes on with this, and none stops.
ENDLESS = "1, 2, 3, 4,"
QLORA = {"lora": True, "load_in_4bit": True}


class RealSize:
    """The large model has the small one's tokenizer, so both take the same `examples`."""

    def __init__(self, model: str, examples: list[dict], rounds: int) -> None:
        self.small, self.examples, self.rounds = model, examples, rounds

    def large_lora(self) -> None:
        run, own = self._steps_of_two(), {"lora": True, "bf16": True}
        # With only AVX2, torch's backward pass in bfloat16 has 0.3 GFLOP/s, which is over an hour a step.
        dtypes = ("bfloat16", "float32") if "avx512f" in Path("/proc/cpuinfo").read_text() else ("float32",)
        peers = [
            Contestant(f"peft in {dtype}", ".venv-trl", "torch_peers.py", "bare_loop", run | peer)
            for dtype in dtypes
            for peer in [{"lora": True, "dtype": dtype, "rows_per_batch": 1}]
        ]
        reports = hold([Contestant(OURS, None, "ours.py", "train", run | own), *peers], self.rounds)
        print_rows("1.7B LoRA, bf16", reports)
        print_estimate(run | own, reports)
        check_agreement(reports, 3e-2)

    def large_qlora(self) -> None:
        """The first loss is that of the base, so a step of the 16-bit run gives the one to compare with."""
        run = self._steps_of_two()
        reports = hold([Contestant(OURS, None, "ours.py", "train", run | QLORA)], self.rounds + 1, warm_up=False)
        wide = hold([Contestant(OURS, None, "ours.py", "train", run | {"lora": True, "bf16": True})], 1, warm_up=False)
        print_rows("1.7B QLoRA", reports)
        print_estimate(run | QLORA, reports)
        print(f"| | first loss | {reports[OURS][0]['check']:.4f}; in 16 bits {wide[OURS][0]['check']:.4f} | | |")

    def llama_8b(self) -> None:
        row = {"input_ids": [token for example in self.examples for token in example["input_ids"]][:512]}
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(LLAMA_3_8B))
            write_random_model(Path(folder, "config.json"), Path(folder, "model"), self.small)
            run = {"model": f"{folder}/model", "steps": [[row]], "learning_rate": 2e-5, **QLORA}
            for work, own in {"8B QLoRA with recompute": run | {"recompute": True}, "8B QLoRA": run}.items():
                reports = hold([Contestant(OURS, None, "ours.py", "train", own)], 1, warm_up=False)
                print_rows(f"{work}, one row of 512", reports)
                print_estimate(own, reports)

    def int4_generation(self) -> None:
        """From a short prompt, so that nearly all of the time goes to new tokens."""
        forms = {"int4": {"load_in_4bit": True}, "float32": {}, "16 bits": {"bf16": True}}
        for size, model in {"135M": self.small, "1.7B": large_model()}.items():
            job = {"model": model, "prompts": [Tokenizer(Path(model)).encode(ENDLESS)], "new_tokens": 32}
            reports = hold([Contestant(n, None, "ours.py", "generate", job | f) for n, f in forms.items()], self.rounds)
            if any(len(report["check"][0]) < 32 for own in reports.values() for report in own):
                sys.exit("an answer stopped early, so the speeds cannot be compared")
            print_rows(f"{size}, new tokens at batch 1", reports)
            weights = estimate({"model": model, "steps": [self.examples[:1]], **QLORA})["parts"]["weights"]
            used, rate = weights * statistics.median(report["speed"] for report in reports["int4"]), read_rate()
            print(f"| | reading memory | {rate / 1e9:.1f} GB/s; int4 uses {used / rate:.0%} | | |", flush=True)

    def adamw_8bit(self) -> None:
        """100 steps of one row, and the loss on 32 other rows."""
        with tempfile.TemporaryDirectory() as folder:
            for name, rows in {"train": self.examples[:100], "dev": self.examples[100:132]}.items():
                write_rows(Path(folder, f"{name}.jsonl"), rows)
            for optim in ("adamw", "adamw_8bit"):
                keys = f"--optim {optim} --learning_rate 1e-4 --per_device_train_batch_size 1 --save_steps 100"
                paths = "--model_name_or_path", self.small, "--dataset_name_or_path", folder
                result, peak = run_command("train", *paths, "--output_dir", f"{folder}/{optim}", *keys.split())
                state = sum(file.stat().st_size for file in Path(folder, optim).glob("checkpoint-100/optimizer*"))
                found = f"evaluation loss {result['eval_loss']:.4f}, state {state / 1e6:.0f} MB"
                print(f"| 135M, 100 steps | {optim} | {found} | {peak:.2f} | |", flush=True)

    def _steps_of_two(self) -> dict:
        steps = [self.examples[2 * n :][:2] for n in range(self.rounds + 1)]
        return {"model": large_model(), "steps": steps, "learning_rate": 2e-5}


def large_model() -> str:
    return str(model_folder(LARGE, DESCRIPTION_FILES + WEIGHT_FILES))


def write_rows(file: Path, rows: list[dict]) -> Path:
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


def estimate(run: dict) -> dict:
    """What `inspect` says of a job of `ours.train`."""
    settings = {name: value for name, value in run.items() if name not in ("model", "steps") and value is not None}
    with tempfile.TemporaryDirectory() as folder:
        rows = write_rows(Path(folder, "rows.jsonl"), [row for step in run["steps"] for row in step])
        sources = {"model_name_or_path": run["model"], "dataset_name_or_path": str(rows)}
        config = SFTConfig(**sources, per_device_train_batch_size=len(run["steps"][0]), do_train=True, **settings)
        return inspect(config)["memory"]


def print_estimate(run: dict, reports: dict[str, list[dict]]) -> None:
    estimated = estimate(run)["bytes"] / 1e9
    print(
        f"| | `inspect`'s estimate | | {estimated:.2f} | {estimated / reports[OURS][-1]['peak_gb']:.2f} of the peak |"
    )


def read_rate(size: int = 16_384) -> float:
    """Bytes a second, of the quickest way that we have to read a matrix far larger than the caches."""
    start_with_all_threads()
    import paddle

    from paddle_sft.kernels.matmul import multiply
    from paddle_sft.kernels.selection import choose_operators

    choose_operators("cpu", "float32")
    row, matrix, best = paddle.ones([1, size]), paddle.ones([size, size]), math.inf
    for _ in range(8):
        started = time.perf_counter()
        multiply(row, matrix, transpose_right=True)
        best = min(best, time.perf_counter() - started)
    return 4 * size**2 / best
