"""Qwen3.5 with experts: its text model beside a vision encoder."""

from paddle_sft.models.families.multimodal import Wrapper


class Config(Wrapper):
    class_name = "Qwen3_5MoeForConditionalGeneration"
    text_types = ("qwen3_5_moe_text",)
    ties = False
