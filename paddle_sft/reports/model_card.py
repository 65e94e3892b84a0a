"""What a model card says, and its Markdown."""

import json
import shlex
from functools import cache
from typing import Literal

from jinja2 import Environment, PackageLoader, StrictUndefined
from pydantic import BaseModel, JsonValue

from paddle_sft.reports.tables import markdown_table, markdown_text, one_line
from paddle_sft.reports.text import shortened, shown

Library = Literal["transformers", "peft", "gguf", "paddlenlp", "paddle_sft"]

_MOST_CHARACTERS = 400
_HEADINGS = {"train": "Training", "merge": "Merging", "quantize": "Quantization", "export": "Export"}
_FLOAT_TYPES = (None, "f32", "f16", "bf16")
# A score -> the same of the model that the command started from. Training names its own `before_NAME`.
_BEFORE = {"ppl_after": "ppl_before", "bytes_after": "bytes_before"}


class Source(BaseModel):
    """A model or a data set, by its id on a hub or else by the last part of its path."""

    name: str
    # None if it is local.
    hub: str | None = None

    @property
    def hub_id(self) -> str | None:
        """Without a subset or a split. Only Hugging Face's ids mean something in a card's metadata."""
        return self.name.partition(":")[0] if self.hub == "huggingface" else None


class Step(BaseModel):
    """One command on the way from the base to the result."""

    command: Literal["train", "merge", "quantize", "export"]
    base: Source
    # The key, such as eval_dataset -> its sets.
    data: dict[str, list[Source]] = {}
    settings: dict[str, JsonValue] = {}
    scores: dict[str, int | float | str] = {}


class Card(BaseModel):
    """All of it is fit to be published. It is saved beside the card, for the cards of results made from this one."""

    # The nearest model on a hub that the result comes from, or else the first local one.
    base: Source
    is_tuned_since_base: bool
    licence: dict[str, str] = {}
    steps: list[Step]
    library: Library
    is_multimodal: bool = False
    # The names that make up the result, and the checksum of its card.
    files: list[str] = []
    seal: str = ""

    @property
    def is_quantized(self) -> bool:
        last = self.steps[-1]
        return last.command == "quantize" or last.scores.get("gguf_type") not in _FLOAT_TYPES

    @property
    def relation(self) -> str | None:
        """To the hub, "merge" is a blend of several models, so a merged adapter is a "finetune"."""
        if self.library == "peft" and self.steps[-1].base == self.base:
            return "adapter"
        if self.is_tuned_since_base:
            return "finetune"
        return "quantized" if self.is_quantized or self.library == "gguf" else None


def render_card(card: Card, name: str) -> str:
    """`name` is the result's folder, or its id on the hub."""
    values = {"card": card, "name": name, "metadata": _metadata(card), "headings": _HEADINGS}
    gguf = next((file for file in card.files if file.endswith(".gguf")), None)
    return _environment().get_template("model_card.md").render(**values, gguf=gguf)


def _metadata(card: Card) -> str:
    from huggingface_hub import ModelCardData

    trainings = [step for step in card.steps if step.command == "train"]
    sets = [source.hub_id for step in trainings for source in step.data.get("dataset_name_or_path", [])]
    stages = {str(step.settings.get("stage", "sft")): True for step in trainings}
    tags = {"paddle_sft": True, **stages, "lora": card.library == "peft", "gguf": card.library == "gguf"}
    fields = ModelCardData(
        base_model=card.base.hub_id,
        base_model_relation=card.relation if card.base.hub_id else None,
        datasets=list(dict.fromkeys(filter(None, sets))) or None,
        library_name=card.library,
        pipeline_tag="text-generation",
        tags=[tag for tag, applies in {**tags, "quantized": card.is_quantized}.items() if applies],
    )
    for name, value in card.licence.items():
        fields[name] = value
    return fields.to_yaml()


def _settings_table(step: Step) -> str:
    given = {key: ", ".join(source.name for source in sets) for key, sets in step.data.items()}
    texts = {name: _text(value) for name, value in {"base": step.base.name, **given, **step.settings}.items()}
    return markdown_table([{"setting": name, "value": text} for name, text in texts.items()], ())


def _text(value: JsonValue) -> str:
    """Numbers keep all their digits."""
    return shortened(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False), _MOST_CHARACTERS)


def _scores_table(step: Step) -> str:
    scores = step.scores
    pairs = {name: _BEFORE.get(name, f"before_{name}") for name in scores}
    pairs = {name: before for name, before in pairs.items() if before in scores}
    rows = [
        {
            "result": name.removesuffix("_after"),
            **({"before": shown(scores[pairs[name]]) if name in pairs else ""} if pairs else {}),
            "value": shown(value),
        }
        for name, value in scores.items()
        if name not in pairs.values()
    ]
    return markdown_table(rows, ("before", "value"))


@cache
def _environment() -> Environment:
    loader = PackageLoader("paddle_sft.reports")
    environment = Environment(
        loader=loader, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True, keep_trailing_newline=True
    )
    environment.filters.update(
        text=markdown_text,
        # On one line, a name cannot end its block of code.
        python=lambda text: json.dumps(one_line(text), ensure_ascii=False),
        shell=lambda text: shlex.quote(one_line(text)),
        settings_table=_settings_table,
        scores_table=_scores_table,
    )
    return environment
