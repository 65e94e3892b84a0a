"""A model folder that transformers, or PaddleNLP, loads: its files, writing it, and its fingerprint. No Paddle here."""

import hashlib
import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from paddle_sft.config.hub import ADAPTER_CONFIG, ADAPTER_WEIGHTS, SENTENCEPIECE_MODEL, TORCH_INDEX, read_json_object
from paddle_sft.errors import InputError
from paddle_sft.files import JsonObject, replacing, write_json
from paddle_sft.formats.card_files import card_files
from paddle_sft.formats.paddlenlp_config import in_its_terms
from paddle_sft.formats.paddlenlp_weights import in_its_layout
from paddle_sft.formats.tensor_writing import Tensors, Written, write_tensors
from paddle_sft.formats.torch_weights import torch_files

logger = logging.getLogger(__name__)

_INDEX = "model.safetensors.index.json"
_WEIGHTS = ("model.safetensors", _INDEX, ADAPTER_WEIGHTS)
# A folder is read as a model once one of these is there.
_MARKERS = ("config.json", ADAPTER_CONFIG)
_PROCESSORS = ("processor_config.json", *(f"{kind}preprocessor_config.json" for kind in ("", "video_", "audio_")))
# These never take the place of a file that is there, which may be the user's.
_DOCUMENTS = ("LICENSE", "LICENSE.txt", "LICENSE.md", "NOTICE", "SYSTEM_PROMPT.txt")
# Every model takes these along. We cannot write them anew, so they are never deleted.
_CARRIED = (*_PROCESSORS, "tekken.json")
_COMPANIONS = ("generation_config.json", "weight_scales.json", "act_scales.json")
_TOKENIZER = ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja")
# We write none of these, but beside a new tokenizer those of a model that is replaced would still be read.
_OLD_TOKENIZER = ("special_tokens_map.json", "added_tokens.json", "chat_template.json")
MODEL_FILES = (*_MARKERS, *_WEIGHTS, *_COMPANIONS, *_CARRIED, *_TOKENIZER, SENTENCEPIECE_MODEL)
# Beside shards, what a new model takes the place of.
REPLACED_FILES = (*_MARKERS, *_WEIGHTS, *_COMPANIONS, *_TOKENIZER, SENTENCEPIECE_MODEL, *_OLD_TOKENIZER)

_SAMPLES, _SAMPLE_BYTES = 256, 4096


def carried_files(is_multimodal: bool) -> tuple[str, ...]:
    """What is copied from a model's source. Mistral's `consolidated.safetensors` and `params.json` would be stale."""
    return (*_CARRIED, *_DOCUMENTS) if is_multimodal else _CARRIED


def holds_model(folder: Path) -> bool:
    return any((folder / name).exists() for name in (*_MARKERS, *_WEIGHTS))


def files_of_model(folder: Path, with_tokenizer: bool = True) -> list[str]:
    """The names that belong to the model or the adapter in `folder`. Any other file there is the user's."""
    if not holds_model(folder):
        return []
    shards: set[str] = set()
    with suppress(InputError, KeyError, AttributeError):
        shards = {Path(str(name)).name for name in read_json_object(folder / _INDEX)["weight_map"].values()}
    # Beside safetensors, torch's files are never read.
    with suppress(InputError):
        if not any((folder / name).exists() for name in _WEIGHTS):
            shards = {
                TORCH_INDEX,
                *(path.name for stem in ("model", "adapter_model") for path in torch_files(folder, stem)),
            }
    tokenizer = (*_TOKENIZER, SENTENCEPIECE_MODEL, *_OLD_TOKENIZER) if with_tokenizer else ()
    return [*_MARKERS, *_WEIGHTS, *shards, *_COMPANIONS, *tokenizer]


@contextmanager
def replacing_model(folder: Path, with_tokenizer: bool = True, also: Iterable[str] = ()) -> Iterator[Path]:
    """An empty folder to save a model in. It then takes the place of the one in `folder`, its card, and `also`."""
    with replacing(folder, [*files_of_model(folder, with_tokenizer), *card_files(folder), *also], _MARKERS) as scratch:
        yield scratch
        for name in (name for name in _DOCUMENTS if (folder / name).exists()):
            (scratch / name).unlink(missing_ok=True)
        if (scratch / "config.json").exists():
            _warn_of_stale_files(folder, scratch)


def _warn_of_stale_files(folder: Path, scratch: Path) -> None:
    for path in [*sorted(folder.glob("consolidated*.safetensors")), *(folder / name for name in _CARRIED)]:
        if path.exists() and not (scratch / path.name).exists():
            logger.warning(
                "%s is not part of the model that is saved beside it, but other loaders, such as vLLM, may read it; "
                "remove it if it belongs to the earlier model",
                path,
            )


def write_model(folder: Path | None, config: JsonObject, tensors: Tensors, layout: str) -> Written:
    """The weights and `config.json`. `folder` is None on the ranks that only send their parts."""
    if layout == "paddlenlp":
        config, tensors = in_its_terms(config), in_its_layout(tensors, config["model_type"])
    written = write_tensors(folder, "model", tensors, {"format": "np"} if layout == "paddlenlp" else None)
    if folder:
        write_json(folder / "config.json", config)
    return written


def write_generation_config(folder: Path, settings: JsonObject, stop_token_ids: Iterable[int]) -> None:
    # With `_from_model_config`, transformers may rebuild these settings from config.json.
    kept = {name: value for name, value in settings.items() if name != "_from_model_config"}
    write_json(folder / "generation_config.json", {**kept, "eos_token_id": sorted(stop_token_ids) or None})


def listed_stop_tokens(config: JsonObject, generation_settings: JsonObject) -> set[int]:
    listed = generation_settings.get("eos_token_id", config.get("eos_token_id"))
    return set() if listed is None else set(np.ravel(listed).tolist())


def fingerprint_of(folder: Path) -> str:
    """Tells one model from another, wherever it has moved, by `config.json` and spaced samples of the weight files."""
    digest = hashlib.sha256()
    weights = [*folder.glob("model*.safetensors"), *folder.glob("model*.pdparams")]
    for path in [*folder.glob("config.json"), *sorted(weights or folder.glob("pytorch_model*.bin"))]:
        size = path.stat().st_size
        digest.update(str(size).encode())
        with path.open("rb") as file:
            for start in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
                file.seek(start)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()
