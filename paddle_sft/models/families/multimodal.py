"""A multimodal folder: a text model under `text_config` and a prefix, beside parts that are carried along."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar

from paddle_sft.errors import InputError
from paddle_sft.models.spec import ModelSpec

# Of the body and the head: as transformers has them in memory, and as it had them when the older models came out.
_PREFIXES = (("model.language_model.", "lm_head"), ("language_model.model.", "language_model.lm_head"))


class Wrapper:
    """The fields outside `text_config` describe the other parts, and change nothing that is computed from text."""

    # The only entry that `architectures` may have.
    class_name: ClassVar[str]
    # The families that it may hold. The first is the default.
    text_types: ClassVar[tuple[str, ...]]
    # Whether transformers ties the head if the outer config does not say.
    ties: ClassVar[bool] = True
    # Fields of the text model that transformers does not apply inside this class.
    unapplied: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def model(cls, source: dict[str, Any], parse_text: Callable[[dict[str, Any]], ModelSpec]) -> ModelSpec:
        given = source.get("text_config")
        if not isinstance(given, dict):
            raise InputError("text_config: must hold the settings of the text model; restore the file")
        text = {"model_type": cls.text_types[0], **given}
        if text["model_type"] not in cls.text_types:
            kind = repr(text["model_type"])[:60]
            raise InputError(f"text_config.model_type: {kind} is not one of {', '.join(cls.text_types)}")
        # Both outer fields win in transformers. Folders from before it had the first one tie as their text model does.
        if "tie_word_embeddings" in source:
            text["tie_word_embeddings"] = source["tie_word_embeddings"] or False
        if source.get("eos_token_id") is not None:
            text["eos_token_id"] = source["eos_token_id"]
        unread = {name: text.pop(name) for name in ("architectures", *cls.unapplied) if name in text}
        try:
            inner = parse_text(text)
        except InputError as error:
            raise InputError(f"text_config.{error}") from None
        namings = tuple(replace(inner.layout.namings[0], body=body, head=head) for body, head in _PREFIXES)
        wrapper = {name: value for name, value in source.items() if name not in ("text_config", "auto_map")}
        wrapper.setdefault("tie_word_embeddings", cls.ties)
        layout = replace(inner.layout, namings=namings, wrapper=wrapper)
        return replace(inner, source={**inner.source, **unread}, layout=layout)
