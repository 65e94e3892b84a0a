"""Ministral 8B: Mistral under another name."""

from paddle_sft.models.families import mistral


class Config(mistral.Config):
    class_name = "MinistralForCausalLM"
