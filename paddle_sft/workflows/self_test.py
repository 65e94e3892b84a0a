"""`doctor --self_test`: the equivalences that the tests rely on, on this machine's own devices and ranks."""

import logging
import math
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Literal, TypedDict

import paddle

from paddle_sft.config.model_keys import ParallelKeys
from paddle_sft.config.recipes import SAMPLE
from paddle_sft.config.settings import SFTConfig
from paddle_sft.data.batch import Batch
from paddle_sft.data.readers import load_dataset
from paddle_sft.datasets.packed import PackedDataset
from paddle_sft.kernels.operator import WRONG_RESULT
from paddle_sft.kernels.selection import try_forms, why_no_bfloat16_on_cpu
from paddle_sft.loading.description import model_source
from paddle_sft.loading.load import load_model
from paddle_sft.loading.model import LanguageModel
from paddle_sft.loading.tiny import create_tiny_model
from paddle_sft.objectives.causal_lm import token_losses
from paddle_sft.parallel.device import can_multiply, device_kind
from paddle_sft.parallel.part import sum_of_squares
from paddle_sft.parallel.topology import Topology, join_ranks
from paddle_sft.training.callbacks import Progress
from paddle_sft.training.trainer import SFTTrainer

_STEPS, _ROWS = 4, 8
# Wide enough that stage 3 slices its weights.
_MLP_WIDTH = 576
# A GPU adds up in any order, and may round float32 matmuls to TF32.
_CLOSE_ON_CPU, _CLOSE_ON_ACCELERATOR, _CLOSE_IN_16_BITS = 1e-4, 2e-3, 0.02
_PRECISIONS: dict[str, dict[str, object]] = {"bfloat16": {"bf16": True}, "float16": {"fp16": True, "scale_loss": 256}}
_LORA: dict[str, object] = {"lora": True, "lora_dropout": 0.0, "train_unseen_tokens": False}

Outcome = Literal["passed", "failed", "skipped"]


class Check(TypedDict):
    check: str
    outcome: Outcome
    detail: str


class _SkipError(Exception):
    pass


def self_test(config: SFTConfig) -> list[Check]:
    """Every rank must call this. A check has failed if it has on any of them."""
    world = join_ranks(config).world
    with _quiet(), tempfile.TemporaryDirectory() as folder:
        own = [*_operator_checks(), *_Runs(config, Path(folder)).checks()]
    return [
        max(ranks, key=lambda check: check["outcome"] == "failed") for ranks in zip(*world.gather(own), strict=True)
    ]


def _half_types() -> list[str]:
    if device_kind() == "cpu":
        return [] if why_no_bfloat16_on_cpu() else ["bfloat16"]
    return list(filter(can_multiply, ("bfloat16", "float16")))


def _operator_checks() -> Iterator[Check]:
    dtypes = [] if device_kind() == "cpu" else _half_types()
    trials = {
        (op.name, kind): why for dtype in ("float32", *dtypes) for op, kind, why in try_forms(device_kind(), dtype)
    }
    for (name, dtype), problem in trials.items():
        # An operator that this build lacks does no harm: its portable form runs.
        outcome: Outcome = "passed" if problem is None else "failed" if problem == WRONG_RESULT else "skipped"
        yield Check(check=f"fast {name} in {dtype} = portable", outcome=outcome, detail=(problem or "")[:100])


class _Runs:
    """Short runs of a tiny random model, in each of which a step sees the same rows."""

    def __init__(self, config: SFTConfig, folder: Path) -> None:
        self._folder, self._topology = folder / "model", join_ranks(config)
        self._rows = load_dataset(SAMPLE)[:_ROWS]
        create_tiny_model(self._folder, (text for row in self._rows for text in row.values()), config.seed, _MLP_WIDTH)
        given = config.model_dump(include={*ParallelKeys.model_fields, "device"}, exclude_unset=True)
        size = math.ceil(_ROWS / self._topology.data.size)
        steps = {"max_steps": _STEPS, "per_device_train_batch_size": size, "learning_rate": 3e-3, "adam_epsilon": 1e-4}
        self._config = SFTConfig(**given, **steps, logging_steps=1, chat_template="plain", disable_tqdm=True)
        self._close = _CLOSE_ON_CPU if device_kind() == "cpu" else _CLOSE_ON_ACCELERATOR
        self._plain = cache(self._train)

    def checks(self) -> Iterator[Check]:
        has_o2 = device_kind() != "cpu" and self._topology.degrees.sharding_stage < 2
        for dtype in _half_types():
            for level in ("O1", "O2") if has_o2 else ("O1",):
                run = partial(self._losses, **_PRECISIONS[dtype], fp16_opt_level=level)
                yield self._compared(f"{dtype} under {level} = float32", run, _CLOSE_IN_16_BITS)
        yield self._compared("packed = unpacked", lambda: self._train(packing=True, max_length=512), self._close)
        on_ranks = f"{self._topology.world.size} ranks = one plain pass"
        yield self._compared(on_ranks, self._one_pass, self._close)
        yield self._compared(f"LoRA on {on_ranks}", partial(self._one_pass, **_LORA), self._close, **_LORA)
        for dtype in _half_types()[:1]:
            run = partial(self._losses, **_PRECISIONS[dtype], **_LORA)
            yield self._compared(f"LoRA in {dtype} = float32", run, _CLOSE_IN_16_BITS, **_LORA)
        yield self._compared("resumed = unbroken", self._resumed, self._close)

    def _compared(
        self, name: str, measure: Callable[..., list[float | None]], limit: float, **settings: object
    ) -> Check:
        """With a float32 run that has `settings`."""
        try:
            pairs = zip(measure(), self._plain(**settings), strict=False)
            gaps = [abs(found - expected) for found, expected in pairs if found is not None and expected is not None]
        except _SkipError as reason:
            return Check(check=name, outcome="skipped", detail=str(reason))
        except Exception as error:  # Whatever goes wrong on this machine belongs in the table.
            return Check(
                check=name, outcome="failed", detail=f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
            )
        outcome: Outcome = "passed" if all(gap <= limit for gap in gaps) else "failed"
        return Check(check=name, outcome=outcome, detail=f"differs by {max(gaps):.1e}, of {limit:g} allowed")

    def _train(self, resume: Path | None = None, **settings: object) -> list[float | None]:
        """Each step's loss, and then the first step's gradient norm."""
        config = self._config.replace(**settings)
        model, tokenizer = load_model(self._folder, config)
        trainer = SFTTrainer(model=model, tokenizer=tokenizer, args=config, train_dataset=self._rows)
        trainer.remove_callback(Progress)
        trainer.train(resume)
        steps = [logs for logs in trainer.state.log_history if "loss" in logs]
        return [*(logs["loss"] for logs in steps), steps[0]["grad_norm"]]

    def _losses(self, **settings: object) -> list[float | None]:
        return self._train(None, **settings)[:_STEPS]

    def _one_pass(self, **settings: object) -> list[float | None]:
        """The first step, by a whole model on this rank alone."""
        source = model_source(self._config.replace(model_name_or_path=self._folder, **settings))
        model = LanguageModel.from_pretrained(self._folder, "float32", Topology(), source)
        examples = PackedDataset(self._rows, source.tokenizer, self._config).examples
        loss = token_losses(model, Batch.of(list(examples))).losses.mean()
        loss.backward()
        squares = [sum_of_squares(weight.grad) for weight in model.parameters() if not weight.stop_gradient]
        norm = math.sqrt(float(paddle.add_n(squares)))
        return [float(loss), *[None] * (_STEPS - 1), norm]

    def _resumed(self) -> list[float | None]:
        topology = self._topology
        shared = Path(topology.on_main(tempfile.mkdtemp))
        try:
            if not all(topology.world.gather(shared.is_dir())):
                raise _SkipError("the ranks share no temporary folder; set TMPDIR to one")
            self._train(output_dir=shared, save_steps=_STEPS // 2)
            return self._train(shared / f"checkpoint-{_STEPS // 2}")
        finally:
            topology.on_main(lambda: shutil.rmtree(shared))


@contextmanager
def _quiet() -> Iterator[None]:
    """The runs' own notices would bury the table."""
    logger = logging.getLogger("paddle_sft")
    before = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(before)
