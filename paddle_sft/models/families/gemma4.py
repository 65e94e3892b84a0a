"""Gemma 4: its text model beside encoders of images and sound."""

from typing import ClassVar

from paddle_sft.models.families.multimodal import Wrapper


class Config(Wrapper):
    class_name = "Gemma4ForConditionalGeneration"
    text_types = ("gemma4_text",)
    text_defaults: ClassVar = {
        "vocab_size": 262_144,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 30,
        "num_attention_heads": 8,
    }
