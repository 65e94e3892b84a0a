"""What `inspect` finds out about a prepared data set, as JSON values."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from paddle_sft.data.encoding import FATES
from paddle_sft.data.examples import Example
from paddle_sft.datasets.ordering import epoch_order
from paddle_sft.datasets.packed import PackedDataset
from paddle_sft.datasets.store import ExampleStore
from paddle_sft.files import Json
from paddle_sft.objectives.registry import objective_of

_LISTED = 20
_BINS = 10


def survey(dataset: PackedDataset, show: int) -> dict[str, Any]:
    store = dataset.examples
    order = epoch_order(store, dataset.sources, dataset.config)
    return {
        **dataset.stat(),
        "max_length": dataset.config.max_length,
        "packing": dataset.config.packing,
        "cache_hit": dataset.cache_hit,
        "examples": [
            _shown(dataset, part) | ({"side": side} if side else {})
            for index in order[:show]
            for side, part in objective_of(dataset.config).sides(store[index]).items()
        ],
        "lengths": _lengths(store.records["length"]),
        "first_packs": [store.records["length"][pack].tolist() for pack in dataset.packs[:show]],
        "sets": _sets(dataset),
        "changes": [change._asdict() for fate in FATES for change in store.changes(fate)],
        "notices": dataset.notices(),
        **_duplicates(store),
    }


def overlap(train: PackedDataset, held_out: PackedDataset) -> tuple[int, list[dict[str, str]]]:
    """How many held-out rows have the same tokens as a training row, and the places of the first few."""
    train_rows, train_digests = _row_digests(train.examples)
    rows, digests = _row_digests(held_out.examples)
    shared = np.flatnonzero(np.isin(digests, train_digests))
    twins = [(rows[index], train_rows[np.argmax(train_digests == digests[index])]) for index in shared[:_LISTED]]
    return len(shared), [{"row": held_out.examples.place(a), "same_as": train.examples.place(b)} for a, b in twins]


def _shown(dataset: PackedDataset, example: Example) -> dict[str, Json]:
    decode = dataset.tokenizer.decode
    ids, runs = example.ids.tolist(), example.trained_runs()
    text = decode(ids)
    offsets = _offsets(decode, ids, (edge for run in runs for edge in run))
    spans = [[next(offsets), next(offsets)] for _ in runs]
    return {
        "file": example.file,
        "line": example.line,
        "tokens": len(example),
        "trained_tokens": int(example.trained.sum()),
        "text": text,
        "trained_text": [decode(ids[start:end]) for start, end in runs],
        "trained_spans": spans,
    }


def _offsets(decode: Callable[[list[int]], str], ids: list[int], edges: Iterable[int]) -> Iterator[int]:
    """For each of the rising `edges`, how many characters the tokens before it make.

    A stretch decoded alone could lose its leading space, so each is decoded behind the one before it.
    """
    # The last two edges that cut no character in two, and the characters before the second.
    before, start, length = 0, 0, 0
    for edge in edges:
        text = decode(ids[before:edge])
        offset = length + len(text.rstrip("\ufffd")) - len(decode(ids[before:start]))
        yield offset
        if not text.endswith("\ufffd"):
            before, start, length = start, edge, offset


def _lengths(lengths: np.ndarray) -> dict[str, Json]:
    shortest, longest = int(lengths.min()), int(lengths.max())
    width = (longest - shortest) // _BINS + 1
    counts = np.bincount((lengths - shortest) // width).tolist()
    starts = range(shortest, longest + 1, width)
    bins = [
        {"from": start, "to": min(start + width - 1, longest), "count": n}
        for start, n in zip(starts, counts, strict=True)
    ]
    median, p95 = np.percentile(lengths, [50, 95], method="inverted_cdf").tolist()
    return {"min": shortest, "median": median, "p95": p95, "max": longest, "histogram": bins}


def _sets(dataset: PackedDataset) -> dict[str, dict[str, int]]:
    """`examples` is how many a set has, and `per_epoch` how many are trained on, repeats included."""
    source, members = dataset.examples.records["source"], dataset.packs.members
    tokens = dataset.examples.records["trained"]
    return {
        name: {
            "examples": int((source == index).sum()),
            "per_epoch": int((source[members] == index).sum()),
            "trained_tokens": int(tokens[members][source[members] == index].sum(dtype=np.int64)),
        }
        for index, name in enumerate(dataset.sources)
    }


def _duplicates(store: ExampleStore) -> dict[str, Json]:
    rows, digests = _row_digests(store)
    _, first, inverse = np.unique(digests, return_index=True, return_inverse=True)
    repeats = np.flatnonzero(first[inverse] != np.arange(len(rows)))
    listed = [{"row": store.place(rows[i]), "same_as": store.place(rows[first[inverse[i]]])} for i in repeats[:_LISTED]]
    return {"duplicate_rows": len(repeats), "duplicates": listed}


def _row_digests(store: ExampleStore) -> tuple[np.ndarray, np.ndarray]:
    rows = store.row_starts()
    return rows, store.records["digest"][rows]
