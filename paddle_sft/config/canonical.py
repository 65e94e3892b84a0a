"""From settings as they were given, under any tool's names, to ours.

Most of other tools' keys only need the new name that `names.py` lists. The others have a function here, which takes the
value and gives the settings that it stands for, or raises `ValueError`.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from difflib import SequenceMatcher, get_close_matches
from pathlib import Path
from typing import Any, Literal

from pydantic import NonNegativeFloat
from pydantic.fields import FieldInfo

from paddle_sft.config.data_sources import SOURCE_KEYS, locate_sets
from paddle_sft.config.draft import Draft, Given, Unless
from paddle_sft.config.hub import read_json_object
from paddle_sft.config.keys import comma_list
from paddle_sft.config.names import ALIASES, HINTS, NO_OFFLOAD, OPPOSITES, REFUSED
from paddle_sft.config.problems import SettingError, shown, typed
from paddle_sft.config.qlora_names import check_options, from_algorithm, from_bits
from paddle_sft.config.upload_names import take_upload_names
from paddle_sft.config.yaml_text import nested

# A key that is less alike, or has more letters that differ, is more often another setting than a slip.
_LIKENESS, _MOST_OTHER_LETTERS = 0.82, 4
# False is the default of each in its own tool, where it leaves the choice to the other key.
_YIELDS_TO = {"neat_packing": "packing", "assistant_only_loss": "completion_only_loss"}
Settings = dict[str, Any]
_LOMO_MARKS = ("tag", "data_tag", "hf_learning_rate")
_NOTHING: tuple[object, ...] = (None, "", [], {})


def canonical_name(name: str) -> str:
    return ALIASES.get(name) or OPPOSITES.get(name) or name


def draft_of(layers: Sequence[Mapping[str, object]], fields: Mapping[str, FieldInfo]) -> Draft:
    """Settings come in layers, such as a file and flags. A later one wins; within one, synonyms must agree."""
    given = {name: Given(name, value, number) for number, layer in enumerate(layers) for name, value in layer.items()}
    draft = Draft(fields, given)
    for setting in given.values():
        with draft.blaming(setting.name if len(setting.name) < 80 else f"{setting.name[:76]}..."):
            _take(draft, setting.name, setting.value, setting)
    locate_sets(draft)
    take_lomos_defaults(draft)
    take_upload_names(draft)
    _take_use_swanlab(draft)
    _check_named_loss(draft)
    check_options(draft)
    return draft


def _take(draft: Draft, name: str, value: object, setter: Given) -> None:
    """`name` is the setter's own, or one that its value stands for."""
    if name in TRANSLATIONS and value not in _NOTHING:
        for inner, inner_value in TRANSLATIONS[name](value).items():
            if inner in draft.fields:
                draft.put(inner, inner_value, setter)
            else:
                _take(draft, inner, inner_value, setter)
    elif name in draft.fields:
        draft.put(name, value, setter)
    elif name in HINTS:
        draft.idle[name if name == setter.name else f"{setter.name}.{name}"] = HINTS[name]
    elif name in REFUSED:
        if not _asks_for_nothing(value, REFUSED[name].accepted):
            raise ValueError(f"{'' if name == setter.name else f'{name}: '}{REFUSED[name].reason}")
    elif name in ALIASES or name in OPPOSITES:
        other = draft.given.get(_YIELDS_TO.get(name, ""))
        if other and other.layer == setter.layer and other.value is not None and _asks_for_nothing(value, (False,)):
            draft.idle[name] = f"{other.name} decides"
        elif value is not None:
            draft.put(canonical_name(name), not typed(value, bool) if name in OPPOSITES else value, setter)
    elif name not in TRANSLATIONS and name not in SOURCE_KEYS:
        raise ValueError(f"is not a known key{_hint(name[:80].lower(), draft.fields)} (--help lists them all)")


def _hint(name: str, own_names: Iterable[str]) -> str:
    known = [*own_names, *ALIASES, *OPPOSITES, *TRANSLATIONS, *SOURCE_KEYS, *HINTS, *REFUSED]
    for close in get_close_matches(name, known, n=1, cutoff=_LIKENESS):
        shared = sum(block.size for block in SequenceMatcher(None, name, close).get_matching_blocks())
        if len(name) + len(close) - 2 * shared <= _MOST_OTHER_LETTERS:
            return f"; the nearest is {close}"
    return ""


def _asks_for_nothing(value: object, accepted: tuple[object, ...]) -> bool:
    if value in _NOTHING or not accepted:
        return value in _NOTHING
    if isinstance(accepted[0], str):
        return str(value).lower() in [str(word).lower() for word in accepted]
    try:
        return typed(value, type(accepted[0])) in accepted
    except ValueError:
        return False


def _method(value: object) -> Settings:
    name = typed(str(value).lower(), Literal["lora", "full", "freeze"])
    return {"lora": name == "lora", **({"freeze_trainable_layers": Unless(2)} if name == "freeze" else {})}


def _peft_type(value: object) -> Settings:
    typed(str(value).lower(), Literal["lora"])
    return {"lora": True}


def _weights_dtype(value: object) -> Settings:
    name = typed(str(value).split(".")[-1], Literal["auto", "float32", "bfloat16", "float16"])
    switch = {"bfloat16": "bf16", "float16": "fp16"}.get(name)
    return {switch: True, "fp16_opt_level": Unless("O2")} if switch else {}


def _warmup(value: object) -> Settings:
    return {"warmup_ratio" if typed(value, NonNegativeFloat) <= 1 else "warmup_steps": value}


def _warmup_steps(value: object) -> Settings:
    return {"warmup_ratio" if 0 < typed(value, NonNegativeFloat) < 1 else "warmup_steps": value}


def _adapters_decay(value: object) -> Settings:
    if typed(value, NonNegativeFloat):
        raise ValueError("is not supported; weight_decay is for the base and the adapter alike")
    return {"weight_decay": 0.0}


def _switch(**settings: object) -> Callable[[object], Settings]:
    return lambda value: settings if typed(value, bool) else {}


def _inner_keys(*known: str) -> Callable[[object], Settings]:
    def flatten(value: object) -> Settings:
        inner: Settings = typed(nested(value), dict[str, Any])
        if others := [name for name in inner if name not in known]:
            raise ValueError(f"takes only {', '.join(known)}; remove {shown(others)}")
        return inner

    return flatten


def _deepspeed(value: Any) -> Settings:
    """Batch sizes, and what is `auto`, come from the settings."""
    settings = read_json_object(Path(value).expanduser()) if _is_file_name(value) else nested(value)
    settings = typed(settings, dict[str, Any])

    def part(name: str, whole: Settings = settings) -> Settings:
        return {key: v for key, v in typed(whole.get(name) or {}, dict[str, Any]).items() if v != "auto"}

    zero = part("zero_optimization")
    if any(part(f"offload_{what}", zero).get("device", "none") != "none" for what in ("optimizer", "param")):
        raise ValueError(f"its {NO_OFFLOAD}")
    is_adam = str(part("optimizer").get("type", "adamw")).lower() in ("adam", "adamw")
    if part("scheduler") or not is_adam or part("params", part("optimizer")):
        raise ValueError("sets an optimizer or a scheduler; remove them there, and use optim and lr_scheduler_type")
    stage = typed(str(zero.get("stage", 0)), Literal["0", "1", "2", "3"])
    implied = {name: True for name in ("bf16", "fp16") if part(name).get("enabled") is True}
    for theirs, ours in (("gradient_clipping", "max_grad_norm"), ("gradient_accumulation_steps",) * 2):
        implied |= {ours: settings[theirs]} if settings.get(theirs, "auto") != "auto" else {}
    return {"sharding": None if stage == "0" else f"stage{stage}", **{n: Unless(v) for n, v in implied.items()}}


def _is_file_name(value: object) -> bool:
    if not isinstance(value, str | Path) or str(value).lstrip().startswith("{"):
        return False
    if not Path(value).expanduser().is_file():
        raise ValueError(f"there is no file {shown(str(value))}; give its path, or set sharding in place of this key")
    return True


# What the keys become, for the docs -> their names and the function.
_TRANSLATIONS: dict[str, dict[str, Callable[[object], Settings]]] = {
    "`lora`": {"peft_type": _peft_type},
    "`lora`; `freeze` sets `freeze_trainable_layers` to 2, unless that is given": {
        "finetuning_type": _method,
        "fine_tuning": _method,
    },
    "`bf16` or `fp16`, with 16-bit weights unless `fp16_opt_level` is set": {
        "torch_dtype": _weights_dtype,
        "dtype": _weights_dtype,
        "pure_bf16": _switch(bf16=True, fp16_opt_level=Unless("O2")),
    },
    "`load_in_4bit` or `load_in_8bit`": {"quantization_bit": from_bits, "weight_quantize_algo": from_algorithm},
    "`weight_decay`, if it is 0": {"hf_weight_decay": _adapters_decay},
    "`save_dtype`": {"infer_dtype": lambda value: {} if value == "auto" else {"save_dtype": value}},
    "`hub_model_id`, with `push_to_hub` unless that is given": {
        "export_hub_model_id": lambda value: {"hub_model_id": value, "push_to_hub": Unless(True)}
    },
    # `_take_use_swanlab` acts on it, once `report_to` is known.
    "`swanlab`, added to `report_to`": {"use_swanlab": _switch()},
    # `_check_named_loss` judges them, once `stage` is known.
    "nothing: they must be `nll` in SFT, and `sigmoid` in DPO": dict.fromkeys(["loss_type", "pref_loss"], lambda _: {}),
    "`device: cpu`": {"use_cpu": _switch(device="cpu")},
    "`recompute`": {"recompute_method": lambda _: {"recompute": Unless(True)}},
    "`warmup_ratio` if it is a fraction, and `warmup_steps` otherwise": {
        "warmup": _warmup,
        "warmup_steps": _warmup_steps,
    },
    "the keys inside it": {
        "lr_scheduler_kwargs": _inner_keys("min_lr", "min_lr_rate", "num_cycles", "lr_end", "power"),
        "gradient_checkpointing_kwargs": _inner_keys("use_reentrant"),
        "dataset_kwargs": _inner_keys("add_special_tokens", "append_concat_token"),
        "model_init_kwargs": _inner_keys("torch_dtype", "dtype", "attn_implementation", "trust_remote_code"),
    },
    "`sharding`, from the file's ZeRO stage; also its precision, clipping and accumulation, where the settings have "
    "none": {"deepspeed": _deepspeed},
}
TRANSLATIONS = {name: translate for keys in _TRANSLATIONS.values() for name, translate in keys.items()}
MEANINGS = {name: meaning for meaning, keys in _TRANSLATIONS.items() for name in keys}


def _take_use_swanlab(draft: Draft) -> None:
    """LLaMA-Factory's configs have it beside `report_to`, even beside `none`. Only a later `report_to` overrules it."""
    switch, setter = draft.given.get("use_swanlab"), draft.setters.get("report_to")
    if switch is None or _asks_for_nothing(switch.value, (False,)):
        return
    if setter and setter.layer > switch.layer:
        draft.idle[switch.name] = "report_to decides"
    elif isinstance(names := comma_list(draft.values.get("report_to") or []), list | tuple):
        draft.values["report_to"] = [*(name for name in names if name not in ("none", "swanlab")), "swanlab"]


def _check_named_loss(draft: Draft) -> None:
    is_dpo = str(draft.values.get("stage")).lower() == "dpo"
    built = "sigmoid" if is_dpo else "nll"
    for name in ("loss_type", "pref_loss"):
        value = draft.value_given(name)
        if name == "pref_loss" and value and not is_dpo:
            draft.idle[name] = "it belongs to stage dpo"
        elif value != [built] and not _asks_for_nothing(value, (built,)):
            other = "" if is_dpo else "; for DPO, set stage to dpo"
            draft.problems.append(SettingError(name, f"only {built} is supported in this stage{other}"))


def take_lomos_defaults(draft: Draft) -> None:
    """LOMO's configs do not name their optimizer, and their rates would ruin an AdamW run."""
    mark = next((draft.given[name] for name in _LOMO_MARKS if name in draft.given), None)
    if mark is None or draft.values.get("optim", "sgd") != "sgd":
        return
    draft.values["optim"] = "lomo"
    draft.notes.append(f"optim is lomo, since {mark.name} marks a config of LOMO's; set optim for another rule")
    if "peft_type" in draft.given and not draft.values.get("lora_path"):
        for name, value in {"lora_target_modules": "q_proj,v_proj", "lora_alpha": 16, "lora_dropout": 0.05}.items():
            draft.put(name, Unless(value), mark)
