"""Gathering what a result's card says: its own command, and those that made the model that it started from."""

import filecmp
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import yaml

from paddle_sft.checkpoint.records import RECORD, TRAINER_STATE
from paddle_sft.checkpoint.run_folder import RUN_CONFIG, UNFINISHED
from paddle_sft.config.hub import ADAPTER_CONFIG, CARD, CARD_RECORD, read_json_object
from paddle_sft.config.settings import SFTConfig
from paddle_sft.exporting.public_names import last_part, model_named, public_data, public_scores, public_settings
from paddle_sft.files import write_json
from paddle_sft.formats.card_files import place_card
from paddle_sft.formats.model_folder import carried_files, files_of_model
from paddle_sft.models.spec import ModelSpec
from paddle_sft.reports.model_card import Card, Library, Source, Step, render_card

# The hub refuses a card with other values.
_LICENCE_FIELDS = {"license": r"[a-z0-9.+-]+", "license_name": r"[a-z0-9.-]+", "license_link": r"https?://[!-~]+"}


class Origin(NamedTuple):
    """The model that a command started from."""

    # The id or folder of its base.
    base: str
    # The base's folder, and then that of a stored adapter.
    folders: Sequence[Path]
    architecture: ModelSpec


def describe(folder: Path, command: str, config: SFTConfig, origin: Origin, scores: Mapping[str, object]) -> None:
    """Writes the card of the result in `folder`, and its record."""
    base = model_named(origin.base, config.download_hub)
    of_base = _card_of(origin.folders[0])
    steps = list(of_base.steps) if of_base else []
    for of_adapter in filter(None, map(_card_of, origin.folders[1:])):
        steps += [step for step in of_adapter.steps if step not in steps]
    if steps and command == "quantize" and config.do_train:
        # Its result repeats that of its training.
        scores = {name: value for name, value in scores.items() if name not in steps[-1].scores}
    is_tuned = command == "train" or len(origin.folders) > 1
    looks_further = of_base if base.hub is None else None
    card = Card(
        base=looks_further.base if looks_further else base,
        is_tuned_since_base=is_tuned or bool(looks_further and looks_further.is_tuned_since_base),
        licence=_licence_in(origin.folders[0]) or (of_base.licence if of_base else {}),
        steps=[*steps, _step(command, config, base, scores)],
        library=_library(folder, config, origin.architecture, scores),
        is_multimodal=origin.architecture.layout.wrapper is not None,
        files=_files(folder, origin, scores),
    )
    name = (config.push_to_hub and config.hub_model_id) or last_part(folder)
    card.seal = place_card(folder, render_card(card, name))
    write_json(folder / CARD_RECORD, card.model_dump())


def read_card(folder: Path) -> Card | None:
    """None if the folder has no record that this version can read."""
    with suppress(OSError, ValueError):
        card = Card.model_validate_json((folder / CARD_RECORD).read_bytes())
        return card if card.steps else None
    return None


def _step(command: str, config: SFTConfig, base: Source, scores: Mapping[str, object]) -> Step:
    parts = {"data": public_data(command, config), "settings": public_settings(command, config)}
    return Step.model_validate({"command": command, "base": base, **parts, "scores": public_scores(scores, config)})


def _card_of(folder: Path) -> Card | None:
    """Also for a checkpoint, and for a model that was tuned before there were cards."""
    if (card := read_card(folder)) or not (folder / TRAINER_STATE).exists():
        return card
    with suppress(OSError, ValueError, TypeError, KeyError, AttributeError, yaml.YAMLError):
        if not (folder / RECORD).exists():
            return _card_of_run(folder, read_json_object(folder / "all_results.json", optional=True))
        # The run's scores are those of its final model.
        scores = {"global_step": read_json_object(folder / RECORD)["global_step"]}
        # While a run is unfinished, the card beside it is an earlier run's.
        card = None if (folder.parent / UNFINISHED).exists() else read_card(folder.parent)
        if card and card.steps[-1].command == "train":
            card.steps[-1].scores = scores
            return card
        return _card_of_run(folder.parent, scores)
    return None


def _card_of_run(folder: Path, scores: Mapping[str, object]) -> Card:
    saved = yaml.safe_load((folder / RUN_CONFIG).read_bytes())
    # Unchecked, since the files that the settings name may be gone.
    config = SFTConfig.model_construct(**{name: saved[name] for name in SFTConfig.model_fields if name in saved})
    base = model_named(saved["model_name_or_path"], config.download_hub)
    return Card(
        base=base, is_tuned_since_base=True, steps=[_step("train", config, base, scores)], library="transformers"
    )


def _licence_in(folder: Path) -> dict[str, str]:
    from huggingface_hub import metadata_load

    with suppress(OSError, ValueError, RecursionError, yaml.YAMLError):
        stated = {name: text for name, text in (metadata_load(folder / CARD) or {}).items() if isinstance(text, str)}
        kept = {
            name: stated[name] for name, form in _LICENCE_FIELDS.items() if re.fullmatch(form, stated.get(name, ""))
        }
        if "license" in stated:
            return {"license": "other", **kept}
    return {}


def _library(folder: Path, config: SFTConfig, architecture: ModelSpec, scores: Mapping[str, object]) -> Library:
    if scores.get("file"):
        return "gguf"
    if "simplex_diffusion" in architecture.notes:
        return "paddle_sft"
    if (folder / ADAPTER_CONFIG).exists():
        return "peft"
    return "paddlenlp" if config.save_format == "paddlenlp" else "transformers"


def _files(folder: Path, origin: Origin, scores: Mapping[str, object]) -> list[str]:
    if file := scores.get("file"):
        return [Path(str(file)).name, "Modelfile"]
    # A LICENSE that did not come from the base is the user's.
    pairs = {name: (folder / name, origin.folders[0] / name) for name in carried_files(is_multimodal=True)}
    carried = [name for name, pair in pairs.items() if all(map(Path.is_file, pair)) and filecmp.cmp(*pair, False)]
    return sorted(name for name in {*files_of_model(folder), *carried} if (folder / name).is_file())
