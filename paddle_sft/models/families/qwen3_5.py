"""Qwen3.5: its text model beside a vision encoder."""

from paddle_sft.models.families.multimodal import Wrapper


class Config(Wrapper):
    class_name = "Qwen3_5ForConditionalGeneration"
    text_types = ("qwen3_5_text",)
    ties = False
