"""Gemma 4: its text model beside encoders of images and sound."""

from paddle_sft.models.families.multimodal import Wrapper


class Config(Wrapper):
    class_name = "Gemma4ForConditionalGeneration"
    text_types = ("gemma4_text",)
