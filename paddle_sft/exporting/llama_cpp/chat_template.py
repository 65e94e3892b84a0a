"""The chat template of a GGUF file."""

from paddle_sft.data.tokenizer import Tokenizer


def file_template(tokenizer: Tokenizer) -> str:
    return tokenizer.template.saved_source
