"""Gemma 3 from 4B on: its text model beside a vision encoder. Published configs leave out most of the sizes."""

from typing import ClassVar

from paddle_sft.models.families.multimodal import Wrapper


class Config(Wrapper):
    class_name = "Gemma3ForConditionalGeneration"
    text_types = ("gemma3_text",)
    text_defaults: ClassVar = {
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
    }
    unapplied = ("final_logit_softcapping",)
