"""Settings and scores as they may be published: with nothing that tells where on this machine a file lies."""

import os
import re
from collections.abc import Mapping
from numbers import Integral
from pathlib import Path

from pydantic import JsonValue

from paddle_sft.config.command_keys import unused_keys
from paddle_sft.config.settings import SFTConfig
from paddle_sft.config.upload_keys import UploadKeys
from paddle_sft.data.readers.kinds import kind_of
from paddle_sft.reports.model_card import Source
from paddle_sft.reports.text import is_finite, printable

_DATA_KEYS = ("dataset_name_or_path", "eval_dataset", "test_dataset", "retain_dataset")
_PATH_KEYS = (
    "lora_path",
    "chat_template",
    "tools",
    *(f"{who}_model_name_or_path" for who in ("reward", "teacher", "ref")),
)
# They say where and how a run keeps its files, and nothing about its result.
_LEFT_OUT = {
    *("model_name_or_path", "output_dir", "overwrite_output_dir", "resume_from_checkpoint", "do_train", "do_eval"),
    *("cache_dir", "pack_cached_folder", "logging_dir", "llama_cpp", "run_name", "report_to", "log_level"),
    *("disable_tqdm", "prompt", *_DATA_KEYS, *UploadKeys.model_fields),
}
# No other text of a result is shown, since it may quote rows or paths.
_WORDED_SCORES = ("quant_type", "export_format", "gguf_type", "methods", "measured_on", "checked_in", "base_weights")
_NOT_SCORES = ("format_version", "runtime", "_second", "_seconds")
# Their names quote the labels and the fields of the user's rows.
_OF_ONE_LABEL = re.compile(r"(^|_)(label_.+_f1|field_.+_(accuracy|f1))(_step|_epoch)?$")

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_IN_HUB_CACHE = re.compile(r"(?:^|/)models--([\w.-]+)/snapshots/[^/]+$", re.ASCII)
_ABSOLUTE_PATH = re.compile(r"(?<![\w/:.])(~\w*|/[^\s/]+)(?:/[^\s/]+)*/([^\s/]+)")


def last_part(path: str | Path) -> str:
    whole = Path(os.path.abspath(os.path.expanduser(path)))
    return "~" if str(whole) == os.path.expanduser("~") else printable(whole.name)


def model_named(name: str, hub: str) -> Source:
    if cached := _IN_HUB_CACHE.search(Path(name).as_posix()):
        return Source(name=cached[1].replace("--", "/"), hub="huggingface")
    is_id = _HUB_ID.fullmatch(name) and not os.path.exists(name)
    return Source(name=name, hub=hub) if is_id else Source(name=last_part(name))


def public_data(command: str, config: SFTConfig) -> dict[str, list[Source]]:
    unused = unused_keys(command, config)
    given = {key: _paths(getattr(config, key)) for key in _DATA_KEYS if key not in unused}
    return {key: [_set_named(path, config.download_hub) for path in paths] for key, paths in given.items() if paths}


def public_settings(command: str, config: SFTConfig) -> dict[str, JsonValue]:
    """Those that were changed, and that the command uses. The default rate follows the optimizer, so it is named."""
    changed = config.model_dump(exclude_defaults=True, exclude={*_LEFT_OUT, *unused_keys(command, config)})
    changed |= {"learning_rate": config.learning_rate} if command == "train" else {}
    for key in (key for key in _PATH_KEYS if os.path.exists(os.path.expanduser(changed.get(key) or ""))):
        changed[key] = last_part(changed[key])
    return {name: _without_paths(value) for name, value in changed.items()}


def public_scores(scores: Mapping[str, object], config: SFTConfig) -> dict[str, int | float | str]:
    kept: dict[str, int | float | str] = {}
    for name, value in scores.items():
        if is_finite(value) and not (name.endswith(_NOT_SCORES) or _OF_ONE_LABEL.search(name)):
            kept[printable(name)] = int(value) if isinstance(value, Integral) else float(value)
        elif name in _WORDED_SCORES and value:
            text = ", ".join(value) if isinstance(value, list) else str(value)
            # By their folders too, since a path may have spaces in it.
            for path in (path for key in _DATA_KEYS for path in _paths(getattr(config, key))):
                local = os.path.expanduser(path)
                for folder in (os.path.dirname(os.path.abspath(local)), os.path.dirname(local)):
                    text = text.replace(folder + os.sep, "") if folder.strip(os.sep) and os.path.isdir(folder) else text
            kept[name] = str(_without_paths(text))
    return kept


def _paths(sets: str | list[str] | dict[str, str] | None) -> list[str]:
    listed = list(sets.values()) if isinstance(sets, dict) else [sets] if isinstance(sets, str) else sets or []
    return [path if os.path.exists(path) else re.sub(r"^[\w.-]+=", "", path) for path in listed]


def _set_named(path: str, hub: str) -> Source:
    name, colon, subset = path.partition(":")
    if _HUB_ID.fullmatch(name) and not (Path(name).parent.exists() or kind_of(Path(name))):
        return Source(name=printable(path), hub=hub)
    is_split = colon and os.path.isdir(os.path.expanduser(name))
    return Source(name=last_part(name) + printable(colon + subset) if is_split else last_part(path))


def _without_paths(value: JsonValue) -> JsonValue:
    def shortened(found: re.Match[str]) -> str:
        return last_part(found[0]) if os.path.isdir(os.path.expanduser(found[1])) else found[0]

    if isinstance(value, dict):
        return {str(_without_paths(name)): _without_paths(inner) for name, inner in value.items()}
    if isinstance(value, list):
        return [_without_paths(inner) for inner in value]
    return _ABSOLUTE_PATH.sub(shortened, printable(value)) if isinstance(value, str) else value
