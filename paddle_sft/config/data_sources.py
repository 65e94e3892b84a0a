"""The ways in which other tools name their data, as paths of ours: `PATH`, `PATH:SUBSET` or `PATH:SUBSET:SPLIT`."""

import re
from os.path import exists, expanduser, isdir, isfile, join
from pathlib import Path
from typing import Any, Literal

from pydantic import AliasChoices, BaseModel, Field, PositiveFloat

from paddle_sft.config.data_keys import Fraction
from paddle_sft.config.draft import Draft, Unless
from paddle_sft.config.hub import read_json_object
from paddle_sft.config.problems import shown, typed
from paddle_sft.config.yaml_text import nested

_MEANINGS = {
    "the subset and the splits of `dataset_name_or_path`": "dataset_config dataset_config_name dataset_train_split "
    "dataset_test_split",
    "`dataset_name_or_path`, `dataset_fractions`, `dataset_columns`, `validation_split` and `split_seed`": (
        "dataset_mixture datasets"
    ),
    "`dataset_name_or_path`, `dataset_fractions` and `eval_dataset`": "dataset_mixer dataset_splits",
    "the folder of the files that `dataset` names, or of the `dataset_info.json` that lists them": "dataset_dir",
    "`dataset_weights` under `interleave_over`; `concat` takes each row once": "mix_strategy train_dataset_prob",
}
SOURCE_KEYS = {name: meaning for meaning, names in _MEANINGS.items() for name in names.split()}

_TRAIN = "dataset_name_or_path"
# What an entry of dataset_info.json may call things, for the rows to be recognised as they are.
_USUAL_NAMES = {
    **{"prompt": "instruction text", "query": "input", "response": "output", "messages": "conversations messages"},
    **{"history": "history", "system": "system", "tools": "tools", "role_tag": "from role"},
    **{"content_tag": "value content", "user_tag": "human user", "assistant_tag": "gpt assistant"},
    **{"system_tag": "system", "observation_tag": "observation tool", "function_tag": "function_call"},
    **{"chosen": "chosen chosen_response", "rejected": "rejected rejected_response"},
}


class _Member(BaseModel, extra="forbid"):
    path: str = Field(validation_alias=AliasChoices("id", "path"))
    subset: str | None = Field(default=None, validation_alias=AliasChoices("config", "name"))
    split: str | None = None
    data_files: str | None = None
    columns: list[str] | None = None
    weight: Fraction | None = None


class _Mixture(BaseModel, extra="forbid"):
    datasets: list[_Member] = Field(min_length=1)
    test_split_size: PositiveFloat | None = None
    seed: int | None = None


class _Registered(BaseModel, extra="forbid"):
    """An entry of LLaMA-Factory's dataset_info.json."""

    file_name: str | None = None
    hf_hub_url: str | None = None
    ms_hub_url: str | None = None
    om_hub_url: str | None = None
    subset: str | None = None
    split: str | None = None
    formatting: Literal["alpaca", "sharegpt", "openai"] = "alpaca"
    ranking: bool = False
    columns: dict[str, str | None] = {}
    tags: dict[str, str] = {}


def locate_sets(draft: Draft) -> None:
    """Turns other tools' names for their data into our paths. Call it once all other keys are in the draft."""
    for name in (_TRAIN, "eval_dataset"):
        if name in draft.values:
            with draft.blaming(draft.setters[name].name):
                draft.values[name] = _looked_up(draft, _split_at_commas(draft.values[name]))
    steps = {"dataset_mixture": _mixture, "datasets": _list_of_sets, "dataset_mixer": _mixer}
    steps |= {"dataset_config": _subset, "dataset_config_name": _subset}
    steps |= {"dataset_test_split": _test_split, "dataset_train_split": _train_split}
    steps |= {"mix_strategy": _strategy, "train_dataset_prob": _probabilities, "dataset_splits": _check_splits}
    for name, step in steps.items():
        if (value := draft.value_given(name)) not in (None, "", [], {}):
            with draft.blaming(name):
                for ours, own_value in step(draft, name, nested(value)).items():
                    draft.put(ours, own_value, draft.given[name])


def _split_at_commas(value: object) -> object:
    if not (isinstance(value, str) and "," in value) or _is_pattern(value):
        return value
    return value if exists(expanduser(value).partition(":")[0]) else [part.strip() for part in value.split(",")]


def _is_pattern(path: str) -> bool:
    return bool(re.search(r"[*?[]", path))


def _looked_up(draft: Draft, value: Any) -> object:
    """LLaMA-Factory's names for data sets."""
    names = value if isinstance(value, list) else [value]
    is_theirs = draft.value_given("dataset_dir") or {"dataset", "template"} & draft.given.keys()
    if not (is_theirs and all(isinstance(name, str) for name in names)):
        return value
    folder = expanduser(str(draft.value_given("dataset_dir") or "data"))
    unknown = [name for name in names if not exists(expanduser(name))]
    register = read_json_object(Path(folder, "dataset_info.json"), optional=True) if unknown else {}
    found = {name: join(folder, name) for name in unknown if exists(join(folder, name))}
    found |= {name: _registered(draft, name, register[name], folder) for name in unknown if name in register}
    if not isinstance(value, list):
        return found.get(value, value)
    return {Path(name).stem: found.get(name, name) for name in names} if found and _differ(names) else value


def _differ(names: list[str]) -> bool:
    return len({Path(name).stem for name in names}) == len(names)


def _registered(draft: Draft, name: str, given: object, folder: str) -> str:
    where = f"{name} in {join(folder, 'dataset_info.json')}"
    try:
        entry: _Registered = typed(given, _Registered)
    except ValueError as error:
        raise ValueError(f"{where}: {error}") from None
    for part, column in (entry.columns | entry.tags).items():
        usual = _USUAL_NAMES.get(part, "").split() + ["prompt", "question"] * (entry.ranking and part == "prompt")
        if column and column not in usual:
            cure = "give the file's path, with prompt_field and response_field" + ", and rejected_field" * entry.ranking
            raise ValueError(f"{where} reads {part} from {shown(column)}, which is not done here; {cure}")
    if not (path := entry.hf_hub_url or (entry.file_name and join(folder, entry.file_name))):
        raise ValueError(f"{where} has no file_name or hf_hub_url; download the set, and give its path")
    return _source(draft, name, path, entry.subset, entry.split)


def _source(draft: Draft, name: str, path: str, subset: str | None = None, split: str | None = None) -> str:
    """The path with its subset and split. Where it can have none, they are dropped with a note.

    People point a borrowed config at a file of their own, and leave the old data's subset and split in it.
    """
    local, subset = expanduser(path), None if subset == "default" else subset
    is_whole = isfile(local) or _is_pattern(path)
    lacks_subset = isdir(local) and not (exists(join(local, "README.md")) or isdir(join(local, subset or "")))
    if (is_whole or lacks_subset) and subset:
        draft.notes.append(f"{name}: {path} has no subsets, so {subset} is not looked for")
        subset = None
    if is_whole and split not in (None, "train"):
        draft.notes.append(f"{name}: {path} has no splits, so all of it is read, and not only {split}")
    if split and split != "train" and not is_whole:
        return f"{path}{':' * (':' not in path[2:])}{subset or ''}:{split}"
    return f"{path}:{subset}" if subset else path


def _one_path(draft: Draft) -> str:
    path = draft.values.get(_TRAIN)
    if not isinstance(path, str | Path):
        raise ValueError("needs one data set as dataset_name; with several, write each as PATH:SUBSET:SPLIT")
    return str(path)


def _subset(draft: Draft, name: str, value: object) -> dict[str, object]:
    draft.values[_TRAIN] = _source(draft, name, _one_path(draft), subset=typed(value, str))
    return {}


def _train_split(draft: Draft, name: str, value: object) -> dict[str, object]:
    draft.values[_TRAIN] = _source(draft, name, _one_path(draft), split=typed(value, str))
    return {}


def _test_split(draft: Draft, name: str, value: object) -> dict[str, object]:
    return _held_out(draft, name, [(_one_path(draft), typed(value, str))])


def _held_out(draft: Draft, name: str, splits: list[tuple[str, str]]) -> dict[str, object]:
    values = draft.values
    is_declined = str(values.get("do_eval")).lower() in ("false", "no", "0")
    if is_declined or values.get("eval_dataset") or values.get("validation_split"):
        draft.idle[name] = "the run does not evaluate on a test split"
        return {}
    # A file has no test split, and its training rows must not pass for one.
    whole = [path for path, _ in splits if isfile(expanduser(path)) or _is_pattern(path)]
    draft.notes += [f"{name}: {path} has no split to evaluate on" for path in dict.fromkeys(whole)]
    paths = [_source(draft, name, path, split=split) for path, split in splits if path not in whole]
    return {"eval_dataset": Unless(_named(paths))} if paths else {}


def _named(paths: list[str]) -> str | dict[str, str]:
    named: dict[str, str] = {}
    for path in paths:
        folder, *parts = path.split(":")
        name = re.sub(r"[^\w-]+", "_", "_".join(filter(None, [Path(folder).stem, *parts])))
        named[f"{name}_{len(named) + 1}" if name in named else name] = path
    return named if len(named) > 1 else paths[0]


def _members(draft: Draft, name: str, members: list[_Member]) -> dict[str, object]:
    shares = {_source(draft, name, m.data_files or m.path, m.subset, m.split): m.weight or 1.0 for m in members}
    columns = {frozenset(member.columns or ()) for member in members}
    if len(columns) > 1:
        raise ValueError("names other columns for one set than for another; give all the same")
    found: dict[str, object] = {_TRAIN: _named(list(shares)), "dataset_columns": sorted(columns.pop()) or None}
    found["dataset_fractions"] = list(shares.values()) if min(shares.values()) < 1 else None
    # A flag that names other data takes the place of the whole mixture.
    is_replaced = _TRAIN in draft.setters and draft.setters[_TRAIN].layer > draft.given[name].layer
    return {} if is_replaced else {ours: value for ours, value in found.items() if value}


def _mixture(draft: Draft, name: str, value: object) -> dict[str, object]:
    mixture: _Mixture = typed(value, _Mixture)
    split = None if draft.values.get("eval_dataset") else mixture.test_split_size
    drawn = {"validation_split": split, "split_seed": mixture.seed}
    return _members(draft, name, mixture.datasets) | {ours: v for ours, v in drawn.items() if v is not None}


def _list_of_sets(draft: Draft, name: str, value: object) -> dict[str, object]:
    return _members(draft, name, typed(value, list[_Member]))


def _mixer(draft: Draft, name: str, value: object) -> dict[str, object]:
    """The fractions are of the training splits. Test splits are evaluated whole."""
    shares = typed(value, dict[str, Fraction])
    splits = typed(draft.value_given("dataset_splits") or ["train"], list[str] | str)
    splits = [splits] if isinstance(splits, str) else splits
    tests = [split for split in splits if "train" not in split]
    if len(tests) == len(splits) or any("test" not in split for split in tests):
        raise ValueError("needs dataset_splits that each have train or test in their name, and one with train")
    members = [
        _Member(path=path, split=split, weight=share)
        for path, share in shares.items()
        for split in splits
        if split not in tests
    ]
    held_out = [(path, split) for path in shares for split in tests]
    return _members(draft, name, members) | (_held_out(draft, "dataset_splits", held_out) if held_out else {})


def _check_splits(draft: Draft, name: str, value: object) -> dict[str, object]:
    if not draft.value_given("dataset_mixer"):
        raise ValueError("goes with dataset_mixer; otherwise write a path as PATH:SUBSET:SPLIT")
    return {}


def _strategy(draft: Draft, name: str, value: object) -> dict[str, object]:
    if typed(value, Literal["concat", "interleave_over"]) == "concat":
        if draft.values.get("dataset_weights"):
            raise ValueError(f"concat takes each row once, which {draft.setters['dataset_weights'].name} does not")
        return {}
    paths = draft.values.get(_TRAIN)
    return {"dataset_weights": Unless([1.0] * len(paths))} if isinstance(paths, list | dict) else {}


def _probabilities(draft: Draft, name: str, value: object) -> dict[str, object]:
    shares = typed(value if isinstance(value, list) else str(value).split(","), list[PositiveFloat])
    if len(shares) > 1 and draft.value_given("mix_strategy") not in (None, "concat"):
        return {"dataset_weights": shares}
    draft.idle[name] = "each row is taken once, unless mix_strategy interleaves several sets"
    return {}
