"""The keys of `export`."""

from typing import Literal

from pydantic import field_validator, model_validator

from paddle_sft.config.keys import Clash, Keys, key

GgufType = Literal["f32", "f16", "bf16", "q8_0", "q4_0", "iq4_nl", "q4_k_m"]


class ExportKeys(Keys):
    """Export"""

    export_format: Literal["gguf", "huggingface", "fastdeploy"] | None = key(
        None, "what `export` writes; unset: gguf if gguf_type is given, and else huggingface"
    )
    gguf_type: GgufType | None = key(
        None, "the type of the weights in a GGUF file; unset: q8_0, or the one that holds a quantized model's integers"
    )
    llama_cpp: bool | str | None = key(
        None,
        "the folder of llama-server, in which a GGUF file is checked, or false to check it here; unset: the PATH's",
        union_mode="left_to_right",
    )

    @field_validator("export_format", "gguf_type", mode="before")
    @classmethod
    def _name_in_any_case(cls, value: object) -> object:
        return value.lower() if isinstance(value, str) else value

    @property
    def chosen_export_format(self) -> str:
        return self.export_format or ("gguf" if self.gguf_type else "huggingface")

    @model_validator(mode="after")
    def _export_keys_agree(self) -> "ExportKeys":
        if self.gguf_type and self.chosen_export_format != "gguf":
            raise Clash("gguf_type", f"is for export_format gguf, not {self.export_format}; remove one of them")
        return self
