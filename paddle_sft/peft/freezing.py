"""Which weights the settings freeze, or train whole beside an adapter. Nothing here imports Paddle."""

import re
import zlib
from collections.abc import Collection, Iterator
from itertools import accumulate

from paddle_sft.config.settings import SettingError, SFTConfig
from paddle_sft.models.shapes import EMBEDDING, HEAD, constant_names, weight_shapes
from paddle_sft.models.spec import ModelSpec

_LAYER = re.compile(r"model\.layers\.(\d+)\.")


def frozen_weights(config: SFTConfig, architecture: ModelSpec) -> frozenset[str]:
    """Those that a run without an adapter leaves as they are."""
    if not (config.do_train and config.freezing_keys):
        return frozenset()
    weights, count = trainable_weights(architecture), config.freeze_trainable_layers
    trained = _named_by("trainable_modules", config, architecture)
    if count is not None:
        indices = range(architecture.num_layers)
        layers = indices[-count:] if count > 0 else indices[:-count]
        in_layers = [name for name in weights if (found := _LAYER.match(name)) and int(found[1]) in layers]
        if config.freeze_trainable_modules not in ([], ["all"]):
            in_layers = list(_named_by("freeze_trainable_modules", config, architecture, in_layers))
        trained.update(in_layers)
    elif not trained:
        trained.update(weights)
    trained -= _named_by("freeze_modules", config, architecture)
    if not trained:
        raise SettingError(config.freezing_keys[-1], "leaves no weight to train; change it, or set do_train: false")
    # An objective's own weights start untrained, so only freeze_modules holds them still.
    trained |= architecture.extra_weights.keys() - _named_by("freeze_modules", config, architecture)
    return frozenset(weights) - trained


def weights_to_save(config: SFTConfig, architecture: ModelSpec) -> list[str]:
    """Those of `lora_modules_to_save`. peft saves a module with all its weights."""
    if not (config.do_train and config.lora_modules_to_save):
        return []
    modules = {name.rpartition(".")[0] for name in _named_by("lora_modules_to_save", config, architecture)}
    return [name for name in trainable_weights(architecture) if name.rpartition(".")[0] in modules]


def fingerprint_of_choice(config: SFTConfig, architecture: ModelSpec) -> int | None:
    """Of the weights that these keys choose, however they are spelled. None if they change nothing."""
    names = sorted({*frozen_weights(config, architecture), *weights_to_save(config, architecture)})
    return zlib.crc32(" ".join(names).encode()) if names else None


def trainable_weights(architecture: ModelSpec) -> list[str]:
    constants = constant_names(architecture)
    return [name for name in weight_shapes(architecture) if name not in constants]


def _named_by(key: str, config: SFTConfig, architecture: ModelSpec, among: Collection[str] | None = None) -> set[str]:
    """A pattern names a weight if it is the end, or matches the whole, of its name or of a module's that holds it."""
    if not (patterns := getattr(config, key)):
        return set()
    holders: dict[str, list[str]] = {}
    for weight in trainable_weights(architecture) if among is None else among:
        for name in _names_over(weight, architecture):
            holders.setdefault(name, []).append(weight)
    chosen: set[str] = set()
    for pattern in patterns:
        try:
            matches = re.compile(pattern).fullmatch
        except re.error as error:
            raise SettingError(key, f"{pattern} is not a valid pattern ({error})") from None
        if not (names := [name for name in holders if name.endswith(f".{pattern}") or matches(name)]):
            ends = dict.fromkeys(name.rpartition(".")[2] for name in holders)
            known = ", ".join(end for end in ends if not end.isdigit() and end not in ("model", "weight"))
            raise SettingError(
                key,
                f"{pattern or 'an empty name'} matches no module of {'this model' if among is None else 'those layers'}"
                f"; use names among {known or 'none'}, or a pattern for whole names like model.layers.0",
            )
        chosen.update(weight for name in names for weight in holders[name])
    return chosen


def _names_over(weight: str, architecture: ModelSpec) -> Iterator[str]:
    """Its own and its modules', in our naming and in those of its files. A tied head is the embedding."""
    for own in [weight, HEAD] if weight == EMBEDDING and architecture.tied_embeddings else [weight]:
        for name in dict.fromkeys([own, *architecture.layout.module_names(own)]):
            yield from accumulate(name.split("."), "{}.{}".format)
