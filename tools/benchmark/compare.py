"""paddle_sft beside its peers, on the same model, rows, threads and allocator. `make benchmark` runs this.

DATA is GSM8K's training file. The first contestant of each table is ours, and a ratio is our speed over the peer's.
"""

import argparse
import json
import math
import statistics
import sys
import tempfile
import time
from itertools import cycle, islice, pairwise

from contest import OURS, Contestant, check_agreement, hold, print_rows, start_with_all_threads
from real_size import RealSize, print_estimate

from paddle_sft import PackedDataset, SFTConfig, load_dataset
from paddle_sft.commands.process import start_paddle
from paddle_sft.config.hub import DESCRIPTION_FILES, WEIGHT_FILES, model_folder
from paddle_sft.data.prompts import encode_prompts
from paddle_sft.loading.description import model_source
from paddle_sft.models.shapes import linear_shapes

ROWS_PER_STEP, PAIRS_PER_STEP = 8, 4
SPLITS = [{"rows_per_batch": rows} for rows in (1, 2, 4)]


class Benchmark:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.rows = options, load_dataset(options.data)
        self.model = str(model_folder(options.model, DESCRIPTION_FILES + WEIGHT_FILES))
        source = model_source(SFTConfig(model_name_or_path=self.model))
        self.architecture, self.tokenizer = source.architecture, source.tokenizer
        examples = PackedDataset(self.rows[:200], self.tokenizer, packing=False)
        self.examples = [{name: e[name].tolist() for name in ("input_ids", "labels")} for e in examples]
        self.stream = [token for example in self.examples for token in example["input_ids"]]
        self.steps = [self.examples[n * ROWS_PER_STEP :][:ROWS_PER_STEP] for n in range(options.rounds + 1)]
        self.training = {"model": self.model, "steps": self.steps, "learning_rate": 2e-5}

    def paddle(self) -> None:
        splits = [{"rows_per_batch": 2, "packed": True}, *SPLITS]
        stock = Contestant("PaddleNLP", None, "paddle_peers.py", "train", {"library": "paddlenlp"})
        formers = Contestant(
            "PaddleFormers", ".venv-paddleformers", "paddle_peers.py", "train", {"library": "paddleformers"}
        )
        self._train("full fine-tune", {}, [self._best(stock, splits), self._best(formers, SPLITS)], 1e-4)

    def torch(self) -> None:
        jobs = {"transformers, bare loop": "bare_loop", "TRL": "trl_trainer"}
        peers = [
            self._best(Contestant(name, ".venv-trl", "torch_peers.py", job, {}), SPLITS) for name, job in jobs.items()
        ]
        speed = self._train("full fine-tune", {}, peers, 1e-4)
        rate = matmul_rate()
        print(
            f"| float32 matmul | {rate / 1e9:.0f} GFLOP/s | we reach {speed * self._work_of_token() / rate:.0%} | | |"
        )

    def bfloat16(self) -> None:
        if not has_bfloat16():
            print("| full fine-tune, bfloat16 | not measured: this device has no bfloat16 | | | |")
            return
        peer = Contestant("TRL", ".venv-trl", "torch_peers.py", "trl_trainer", {"bf16": True})
        plain = Contestant(f"{OURS} in float32", None, "ours.py", "train", self.training)
        self._train("full fine-tune, bfloat16", {"bf16": True}, [self._best(peer, SPLITS)], 2e-2, plain)

    def lora(self) -> None:
        peer = Contestant("TRL with peft", ".venv-trl", "torch_peers.py", "trl_trainer", {"lora": True})
        # The two draw different first values for the adapter.
        self._train("LoRA", {"lora": True}, [self._best(peer, SPLITS)], 1e-2)

    def dpo(self) -> None:
        """The rejected answer is the next row's. The two must agree on the chosen answers' log-probability."""
        pairs = [
            {
                "prompt": [{"role": "user", "content": row["question"]}],
                "chosen": [{"role": "assistant", "content": row["answer"]}],
                "rejected": [{"role": "assistant", "content": other["answer"]}],
            }
            for row, other in pairwise(self.rows[:200])
        ]
        steps = [pairs[n * PAIRS_PER_STEP :][:PAIRS_PER_STEP] for n in range(self.options.rounds + 1)]
        tokens = [PackedDataset(step, self.tokenizer, stage="dpo").stat()["tokens"] for step in steps]
        own = {"model": self.model, "steps": steps, "learning_rate": 5e-6, "stage": "dpo", "lora": True}
        run = own | {"tokens": tokens, "check": "logps/chosen"}
        peer = self._best(Contestant("TRL with peft", ".venv-trl", "torch_peers.py", "trl_trainer", run), SPLITS)
        reports = hold([Contestant(OURS, None, "ours.py", "train", run), peer], self.options.rounds)
        print_rows("DPO with LoRA", reports)
        print_estimate(own, reports)
        # TRL also trains the newline that follows an answer's end token.
        check_agreement(reports, 2e-2)

    def generate(self) -> None:
        prompts = [prompt.ids for prompt in encode_prompts(self.rows[:16], self.tokenizer, SFTConfig(), 2048)]
        for batch in (1, 16):
            self._pair(
                f"64 new tokens, batch {batch}", "generate", "transformers", prompts=prompts[:batch], new_tokens=64
            )

    def perplexity(self) -> None:
        self._pair("perplexity", "perplexity", "transformers", windows=self._windows(4, 512))

    def prepare(self) -> None:
        with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as file:
            for number, row in enumerate(islice(cycle(self.rows), self.options.prepared_rows)):
                turns = {"user": f"{number}. {row['question']}", "assistant": row["answer"]}
                print(
                    json.dumps({"messages": [{"role": r, "content": c} for r, c in turns.items()]}),
                    file=file,
                    flush=True,
                )
            # transformers 5 splits a run of spaces before a digit differently.
            self._pair("tokenize and pack (rows/s)", "prepare", "TRL", tolerance=1e-2, warm_up=False, file=file.name)

    def gptq(self) -> None:
        self._pair(
            "GPTQ, 4 bits",
            "gptq",
            "llm-compressor",
            ".venv-llmcompressor",
            warm_up=False,
            windows=self._windows(16, 512),
        )

    def growth(self) -> None:
        """Ours alone. Each step has about 8,192 tokens."""
        rows, long_row = self.examples[:36], [{"input_ids": self._windows(1, 8192)[0]}]
        cases = {f"short rows, packs of {n:,}": (rows, {"packing": True, "max_length": n}) for n in (512, 2048, 8192)}
        cases["one row of 8,192, recompute"] = long_row, {"max_length": 8192, "recompute": True}
        for name, (step, settings) in cases.items():
            own = {**self.training, "steps": [step], **settings}
            print_rows(name, hold([Contestant(OURS, None, "ours.py", "train", own)], 1, warm_up=False))

    def _windows(self, count: int, length: int) -> list[list[int]]:
        return [self.stream[n * length :][:length] for n in range(count)]

    def _best(self, peer: Contestant, splits: list[dict]) -> Contestant:
        """Without --tune, the first, which was the fastest on a CPU."""
        tried = [peer._replace(settings={**self.training, **peer.settings, **split}) for split in splits]
        if not self.options.tune:
            return tried[0]
        speeds = [hold([one], 1)[one.name][0]["speed"] for one in tried]
        print(
            peer.name, *(f"{split}: {speed:.0f}" for split, speed in zip(splits, speeds, strict=True)), file=sys.stderr
        )
        return tried[speeds.index(max(speeds))]

    def _train(
        self, work: str, settings: dict, peers: list[Contestant], tolerance: float, *others: Contestant
    ) -> float:
        """`others` are only timed. In bfloat16 the first small updates round away, so its losses lag float32's."""
        own = self.training | settings | {"max_tokens_per_pass": self.options.max_tokens_per_pass}
        reports = hold([Contestant(OURS, None, "ours.py", "train", own), *peers, *others], self.options.rounds)
        print_rows(work, reports)
        print_estimate(own, reports)
        check_agreement({name: reports[name] for name in (OURS, *(peer.name for peer in peers))}, tolerance)
        return statistics.median(report["speed"] for report in reports[OURS])

    def _pair(self, work, job, peer, environment=".venv-trl", tolerance=1e-4, warm_up=True, **settings) -> None:
        sides = (OURS, None, "ours.py"), (peer, environment, "torch_peers.py")
        reports = hold(
            [Contestant(*side, job, {"model": self.model, **settings}) for side in sides], self.options.rounds, warm_up
        )
        print_rows(work, reports)
        check_agreement(reports, tolerance)

    def _work_of_token(self) -> float:
        """Operations of the linear layers and the head, both ways. Attention and skipped tokens do not count."""
        from paddle_sft.data.batch import Batch, slice_by_tokens
        from paddle_sft.objectives.causal_lm import tokens_of
        from paddle_sft.parallel.device import training_tokens_per_pass

        limit = training_tokens_per_pass(SFTConfig(max_tokens_per_pass=self.options.max_tokens_per_pass))
        steps = [list(PackedDataset(step, self.tokenizer, packing=False).examples) for step in self.steps[1:]]
        passes = [Batch.of([step[i] for i in members]) for step in steps for members in slice_by_tokens(step, limit)]
        body = sum(shape.inputs * shape.outputs for shape in linear_shapes(self.architecture).values())
        head = self.architecture.vocab_size * self.architecture.hidden_size
        work = sum(body * len(tokens_of(one, lean=True).ids) + head * len(one.targets) for one in passes)
        return 6 * work / sum(len(one.input_ids) for one in passes)


def has_bfloat16() -> bool:
    start_paddle()
    from paddle_sft.kernels.bfloat16 import cpu_has_bfloat16
    from paddle_sft.parallel.device import can_multiply, device_kind

    return cpu_has_bfloat16() if device_kind() == "cpu" else can_multiply("bfloat16")


def matmul_rate(size: int = 2048) -> float:
    start_with_all_threads()
    import paddle

    matrix, best = paddle.rand([size, size]), math.inf
    for _ in range(20):
        started = time.perf_counter()
        float(paddle.matmul(matrix, matrix)[0, 0])
        best = min(best, time.perf_counter() - started)
    return 2 * size**3 / best


if __name__ == "__main__":
    parts = [name for name in (*vars(Benchmark), *vars(RealSize)) if not name.startswith("_")]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--prepared-rows", type=int, default=100_000)
    parser.add_argument("--max-tokens-per-pass", type=int, help="ours, in training")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--tune", action="store_true", help="first try each peer's batch splits, and use its fastest")
    arguments = parser.parse_args()
    benchmark = Benchmark(arguments)
    real_size = RealSize(benchmark.model, benchmark.examples, arguments.rounds)
    print("| work | who | tokens/s: median (range) | peak GB | our speed over theirs |\n|---|---|---|---|---|")
    for part in arguments.only:
        getattr(real_size if part in vars(RealSize) else benchmark, part)()
