"""Gemma 3 from 4B on: its text model beside a vision encoder."""

from paddle_sft.models.families.multimodal import Wrapper


class Config(Wrapper):
    class_name = "Gemma3ForConditionalGeneration"
    text_types = ("gemma3_text",)
    unapplied = ("final_logit_softcapping",)
