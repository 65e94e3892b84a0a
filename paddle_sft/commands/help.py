"""The text of `--help`, made from the settings themselves."""

from typing import Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from paddle_sft.config.settings import SECTIONS

PURPOSES = {
    "train": "fine-tune a model on a data file",
    "inspect": "show what a run would train on, token for token, without loading the model",
    "eval": "judge a model by its loss, answers, tool calls or a task; of several, compare them",
    "ppl": "perplexity of one or more models on text or chat files, with intervals",
    "generate": "answer --prompt TEXT or each row of --eval_dataset; with neither, chat",
    "merge": "fold the adapter --lora_path into its base, and save a plain model",
    "quantize": "calibrate and quantize a model, with its perplexity and size before and after",
    "export": "save a model for llama.cpp, Ollama, transformers or FastDeploy, and check what was saved",
    "recipes": "list the recipes; with --output_dir, copy them and the sample data there",
    "doctor": "versions, the device, which fast paths are on, and what to fix",
    "quickstart": "fine-tune a small model on the built-in sample, and compare before and after",
}
_USAGE = "usage: paddle-sft {} [CONFIG.yaml|CONFIG.json] [--key value ...] [--json]"


def overview() -> str:
    lines = [f"  {name:<12}{purpose}" for name, purpose in PURPOSES.items()]
    return "\n".join([_USAGE.format("COMMAND"), "", *lines, "", "paddle-sft COMMAND --help lists the keys."])


def command_help(name: str) -> str:
    lines = [_USAGE.format(name), "", f"{PURPOSES[name].capitalize()}. Flags win over the file."]
    lines.append("All commands take the same keys. With --json, the result is printed as one JSON object.")
    for group in SECTIONS:
        lines += ["", f"{group.__doc__}:"]
        for key, field in group.model_fields.items():
            default = f" (default: {default_of(field)})" if default_of(field) else ""
            choices = choices_of(field.annotation)
            lines += [f"  --{key} {'|'.join(choices)}".rstrip(), f"        {field.description}{default}"]
    return "\n".join(lines)


def choices_of(annotation: object) -> list[str]:
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for inner in get_args(annotation) for choice in choices_of(inner)]


def default_of(field: FieldInfo) -> str:
    """As it would be typed."""
    values = field.default if isinstance(field.default, list) else [field.default]
    return " ".join(
        str(value).lower() if isinstance(value, bool) else str(value) for value in values if value is not None
    )
