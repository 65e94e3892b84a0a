"""Mistral Small 3 and Ministral 3: a Mistral beside a vision encoder."""

from paddle_sft.models.families.multimodal import Wrapper


class Config(Wrapper):
    class_name = "Mistral3ForConditionalGeneration"
    text_types = ("mistral", "ministral3")
