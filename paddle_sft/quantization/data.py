"""The rows that `quantize` calibrates on, and the other rows that it measures on. Nothing here imports Paddle."""

import json
import logging
import math
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

from paddle_sft.config.data_keys import PackKeys
from paddle_sft.config.evaluation_keys import PerplexityKeys
from paddle_sft.config.settings import SettingError, SFTConfig
from paddle_sft.data.examples import Example
from paddle_sft.data.tokenizer import Tokenizer
from paddle_sft.datasets.packed import PackedDataset
from paddle_sft.datasets.splits import named_paths, read_rows, split_rows
from paddle_sft.evaluation.corpus import Corpus, Examples, fingerprint_of, text_corpora
from paddle_sft.evaluation.scored import ScoredFile, is_text, scored_files
from paddle_sft.files import JsonObject
from paddle_sft.results import ChangedRows

logger = logging.getLogger(__name__)

Pack = list[Example]
# Without evaluation rows, this share of the calibration rows is held out, but no more than so many.
_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.1, 64
_SAMPLE, _SAMPLE_TOKENS = Path(__file__).parents[1] / "sample" / "train.jsonl", 1024


@dataclass(frozen=True)
class CalibrationRows:
    """Rows, windows or packs, already in the order of their use."""

    packs: list[Pack]

    def __len__(self) -> int:
        return len(self.packs)

    def examples_of(self, pack: int) -> Pack:
        return self.packs[pack]


@dataclass(frozen=True)
class QuantizationData:
    calibration: CalibrationRows
    measured: Corpus
    measured_on: str
    changed_rows: list[ChangedRows]

    def figures(self) -> JsonObject:
        sizes = [len(example) for pack in self.calibration.packs for example in pack]
        return {"measured_on": self.measured_on, "calibration_rows": len(sizes), "calibration_tokens": sum(sizes)}

    def description(self) -> str:
        calibrating = "calibrating on {calibration_rows:,} rows ({calibration_tokens:,} tokens), "
        return (calibrating * bool(self.calibration) + "measuring on {measured_on}").format(**self.figures())


def calibration_order(count: int, keys: PackKeys) -> list[int]:
    return list(range(count)) if keys.no_shuffle else np.random.RandomState(keys.order_seed).permutation(count).tolist()


def quantization_data(config: SFTConfig, tokenizer: Tokenizer, wanted_packs: int) -> QuantizationData:
    """Measures on the evaluation rows if there are any, and else on the last calibration rows. No row serves both."""
    if wanted_packs:
        config.require("dataset_name_or_path", "the data to calibrate on")
    files = _measured_files(config, tokenizer)
    if files and not wanted_packs:
        return QuantizationData(CalibrationRows([]), *_measure_of(files), _changes_in(files))
    sources, changes = _calibration_sources(config, tokenizer)
    makers = [partial(pack_at, index) for pack_at, count in sources for index in range(count)]
    makers = [makers[index] for index in calibration_order(len(makers), config)]
    if files:
        if packs := list(islice(_unmeasured(makers, files), wanted_packs)):
            return QuantizationData(CalibrationRows(packs), *_measure_of(files), changes + _changes_in(files))
        logger.warning("eval_dataset holds all calibration rows, so only some of them are held out to measure on")
    if len(makers) == 1:
        # A single pack is taken apart, so that some of its rows can be held out.
        makers = [partial(list, [example]) for example in makers[0]()]
    if len(makers) == 1 and wanted_packs:
        raise SettingError("eval_dataset", "must hold other rows to measure on, since there is one calibration row")
    wanted = config.validation_split or _HELD_OUT_SHARE
    share = math.ceil(wanted * len(makers) if wanted < 1 else wanted)
    count = min(share if config.validation_split else min(share, _MOST_HELD_OUT), max(1, len(makers) - 1))
    measured = _held_out([example for make in makers[-count:] for example in make()], config)
    packs = [make() for make in makers[:-count][:wanted_packs]]
    return QuantizationData(CalibrationRows(packs), measured, "held-out calibration rows", changes)


def measuring_data(config: SFTConfig, tokenizer: Tokenizer) -> QuantizationData:
    """For a run that does not calibrate. Without any data, it measures on the text of the built-in sample."""
    if config.eval_dataset or config.dataset_name_or_path:
        return quantization_data(config, tokenizer, 0)
    rows = map(json.loads, _SAMPLE.read_text(encoding="utf-8").splitlines())
    text = "\n\n".join("\n".join(row.values()) for row in rows)
    keys = PerplexityKeys(max_tokens=config.max_tokens or _SAMPLE_TOKENS)
    (corpus,) = text_corpora(text, _SAMPLE.name, [tokenizer], min(config.max_length, _SAMPLE_TOKENS // 2), keys)
    return QuantizationData(CalibrationRows([]), corpus, "the built-in sample", [])


def _measure_of(files: list[ScoredFile]) -> tuple[Corpus, str]:
    return _joined([file.corpora[0] for file in files]), ", ".join(file.name for file in files)


def _changes_in(files: list[ScoredFile]) -> list[ChangedRows]:
    return [ChangedRows(f.name, fate, at) for f in files for fate, at in f.corpora[0].changed_rows.items() if at]


def _measured_files(config: SFTConfig, tokenizer: Tokenizer) -> list[ScoredFile]:
    paths = config.eval_dataset or {
        name: path
        for name, path in named_paths(config.dataset_name_or_path).items()
        if not is_text(path) and (config.validation_split or split_rows(path, config, "dev"))
    }
    if not paths:
        return []
    return scored_files(config.replace(dataset_name_or_path=paths, eval_dataset=None, max_samples=None), [tokenizer])


def _calibration_sources(
    config: SFTConfig, tokenizer: Tokenizer
) -> tuple[list[tuple[Callable[[int], Pack], int]], list[ChangedRows]]:
    """For each text, and for all rows together: how to get a pack, and how many there are."""
    paths, changes = named_paths(config.dataset_name_or_path), []
    sources: list[tuple[Callable[[int], Pack], int]] = []
    if texts := [path for path in paths.values() if is_text(path)]:
        whole = dict.fromkeys(["eval_dataset", "stride", "max_tokens", "validation_split"])
        for file in scored_files(config.replace(dataset_name_or_path=texts, **whole), [tokenizer]):
            windows = file.corpora[0].examples
            sources.append((partial(_window, windows), min(len(windows), config.max_samples or len(windows))))
    sets = {
        name: split_rows(path, config, "quant") or read_rows(path, config)
        for name, path in paths.items()
        if not is_text(path)
    }
    if sets:
        dataset = PackedDataset(sets, tokenizer, config)
        sources.append((dataset.examples_of, len(dataset)))
        changes = [
            ChangedRows("calibration", fate, places) for fate, places in dataset.changed_rows().items() if places
        ]
    return sources, changes


def _window(windows: Examples, index: int) -> Pack:
    return [windows[index]]


def _unmeasured(makers: Sequence[Callable[[], Pack]], files: list[ScoredFile]) -> Iterator[Pack]:
    """Without the rows that are measured on, and the windows that reach into the measured part of their own text."""
    seen = {_key(example) for file in files for example in _examples(file.corpora[0])}
    # Measured windows may be cut short or start elsewhere, so a text is compared by the start of each window.
    texts = {os.path.realpath(f.path): _stream(f.corpora[0]) for f in files if f.is_text}
    has_warned = False
    for make in makers:
        pack = make()
        kept = [e for e in pack if _key(e) not in seen and not _starts_in(texts.get(os.path.realpath(e.file)), e)]
        if len(kept) < len(pack) and not has_warned:
            first = next(example for example in pack if not any(example is other for other in kept))
            logger.warning(
                f"calibration leaves out the rows that are also measured on, such as {first.file}:{first.line}"
            )
            has_warned = True
        if kept:
            yield kept


def _key(example: Example) -> bytes:
    return example.ids.astype(np.int32).tobytes()


def _stream(corpus: Corpus) -> bytes:
    return b"".join(_key(example) for example in _examples(corpus))


def _starts_in(stream: bytes | None, window: Example) -> bool:
    return stream is not None and _key(window)[:64] in stream


def _examples(corpus: Corpus) -> list[Example]:
    return [corpus.examples[index] for index in range(len(corpus.examples))]


def _joined(corpora: list[Corpus]) -> Corpus:
    parts = ([c.scored_by_example, c.scored_by_group, c.bytes_by_group] for c in corpora)
    by_example, by_group, sizes = map(np.concatenate, zip(*parts, strict=True))
    return Corpus([e for corpus in corpora for e in _examples(corpus)], by_example, by_group, sizes, "joined")


def _held_out(examples: list[Example], config: SFTConfig) -> Corpus:
    within = int((np.cumsum([len(example) for example in examples]) <= (config.max_tokens or math.inf)).sum())
    examples = examples[: max(1, within)][: config.max_eval_samples]
    scored = np.array([example.trained.sum() for example in examples], np.int64)
    return Corpus(examples, scored, scored, np.zeros_like(scored), fingerprint_of(e.ids for e in examples))
