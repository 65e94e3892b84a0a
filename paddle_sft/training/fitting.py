"""Whether a run fits the memory that is free, and which keys would make it fit. Nothing here imports Paddle."""

import subprocess
from collections.abc import Iterator
from contextlib import suppress
from itertools import combinations
from pathlib import Path

import psutil

from paddle_sft.config.combinations import Degrees
from paddle_sft.config.settings import SFTConfig
from paddle_sft.datasets.packed import PackedDataset
from paddle_sft.errors import InputError
from paddle_sft.loading.description import model_source
from paddle_sft.loading.source import ModelSource
from paddle_sft.models.splitting import check_splits
from paddle_sft.training.memory import Counts, estimate_memory

_CGROUP = Path("/sys/fs/cgroup")
# The limit, the use, and the name of the page cache within it: in cgroups version 2, and in version 1.
_CGROUP_FILES = [
    ("memory.max", "memory.current", "memory.stat", "file"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "memory/memory.stat", "total_cache"),
]
_MOST_KEYS, _MOST_WAYS = 3, 3


def free_host_memory() -> int:
    """What this process holds counts as free, since the estimate includes it."""
    free = [psutil.virtual_memory().available]
    for limit, used, stat, cache in _CGROUP_FILES:
        # No container, or one with no limit.
        with suppress(OSError, ValueError, KeyError):
            cached = int(dict(map(str.split, (_CGROUP / stat).read_text().splitlines()))[cache])
            free.append(int((_CGROUP / limit).read_text()) - int((_CGROUP / used).read_text()) + cached)
    return int(min(free) + psutil.Process().memory_info().rss)


def free_card_memory() -> int | None:
    """Of the emptiest NVIDIA card, if there is one."""
    query = ["nvidia-smi", "--query-gpu=memory.free", "--format=csv,noheader,nounits"]
    with suppress(OSError, ValueError, subprocess.SubprocessError):
        return 2**20 * max(map(int, subprocess.run(query, capture_output=True, timeout=10, check=True).stdout.split()))
    return None


def lack_of_memory(
    source: ModelSource,
    dataset: PackedDataset,
    config: SFTConfig,
    degrees: Degrees,
    on_cpu: bool,
    ranks_here: int,
    counted: Counts | None = None,
) -> str | None:
    """A warning, if the run will not fit. On a CPU, `ranks_here` share the machine's memory."""
    free = free_host_memory() // ranks_here if on_cpu else free_card_memory()
    counts: dict[tuple[str, ...], Counts] = {(): counted or Counts.of(source, config)}
    needed = sum(estimate_memory(source, dataset, config, degrees, on_cpu, counts[()]))
    if free is None or needed <= free:
        return None
    changes = dict(_changes(source, config, on_cpu))
    sources: dict[tuple[str, ...], ModelSource] = {(): source}
    ways: dict[tuple[str, ...], int] = {}
    for keys in (keys for count in range(_MOST_KEYS) for keys in combinations(changes, count + 1)):
        if len(ways) == _MOST_WAYS or any(set(way) <= set(keys) for way in ways):
            continue
        # Some keys do not go together, or with this model.
        with suppress(InputError):
            changed = config.replace(**{key: changes[key] for key in keys})
            of_model = tuple(key for key in keys if key in ("lora", "load_in_4bit"))
            if changed.load_bits and not (source.adapter or "lora" in keys):
                continue
            if of_model and of_model not in sources:
                sources[of_model] = model_source(changed, settle="never")
            check_splits(sources[of_model].architecture, degrees)
            counts[of_model] = counts.get(of_model) or Counts.of(sources[of_model], changed)
            size = sum(estimate_memory(sources[of_model], dataset, changed, degrees, on_cpu, counts[of_model]))
            if size <= free:
                ways[keys] = size
    listed = "; or with ".join(
        ", ".join(f"{key}: {str(changes[key]).lower()}" for key in keys) + f" ({size / 1e9:.1f} GB)"
        for keys, size in ways.items()
    )
    advice = f"it would fit with {listed}" if ways else "lower max_length, use a smaller model, or add machines"
    place = "this machine" if on_cpu else "the card"
    return f"this run needs about {needed / 1e9:.1f} GB, and {place} has {free / 1e9:.1f} GB free for it; {advice}"


def _changes(source: ModelSource, config: SFTConfig, on_cpu: bool) -> Iterator[tuple[str, object]]:
    """Those that change the result least come first."""
    if not config.recompute:
        yield "recompute", True
    if not config.fuses_update:
        yield "max_tokens_per_pass", max(1, config.pass_limit(on_cpu) // 4)
    if not (config.bf16 or config.fp16):
        yield "bf16", True
    if config.optim == "adamw":
        yield "optim", "adamw_8bit"
    if not source.adapter:
        yield "lora", True
    if not source.architecture.quantization:
        yield "load_in_4bit", True
