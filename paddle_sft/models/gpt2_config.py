"""Reading GPT-2's `config.json`. What PaddleNLP's class would silently compute otherwise is refused."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field, ValidationError

from paddle_sft.config.settings import SettingError, SFTConfig
from paddle_sft.errors import InputError
from paddle_sft.models.config_fields import Heads, Layers, Vocabulary, Width, read_config_json

_FEW_WEIGHTS = 10_000_000
_KEYS_LEFT_OFF: dict[str, object] = {
    "lora_path": None,
    "new_special_tokens": [],
    "tensor_parallel_degree": 1,
    "pipeline_parallel_degree": 1,
    "sharding": None,
    "load_in_4bit": False,
    "load_in_8bit": False,
    "bf16": False,
    "fp16": False,
}


class Gpt2Config(BaseModel):
    """Every field that changes the logits, with the default of transformers."""

    vocab_size: Vocabulary = 50_257
    n_positions: Width = 1024
    n_embd: Width = 768
    n_layer: Layers = 12
    n_head: Heads = 12
    n_inner: Width | None = None
    # Paddle's operator takes no larger one.
    layer_norm_epsilon: float = Field(1e-5, gt=0, le=1e-3)
    tie_word_embeddings: bool = True
    activation_function: Literal["gelu_new", "gelu_pytorch_tanh", "gelu_fast"] = "gelu_new"
    scale_attn_weights: Literal[True] = True
    scale_attn_by_inverse_layer_idx: Literal[False] = False
    add_cross_attention: Literal[False] = False
    is_causal: Literal[True] = True
    pruned_heads: dict[str, list[int]] | None = Field(None, max_length=0)
    quantization_config: None = None


def is_gpt2(folder: Path) -> bool:
    return read_config_json(folder / "config.json").get("model_type") == "gpt2"


def read_gpt2_config(folder: Path) -> Gpt2Config:
    file = folder / "config.json"
    try:
        config = Gpt2Config.model_validate(read_config_json(file))
    except ValidationError as error:
        first = error.errors()[0]
        if first["type"] == "value_error":
            raise InputError(f"{file}: {first['loc'][0]}: {first['ctx']['error']}") from None
        expected = first["msg"].removeprefix("Input ")
        raise InputError(f"{file}: {first['loc'][0]}: {expected} for gpt2, got {repr(first['input'])[:60]}") from None
    if config.n_embd % config.n_head:
        raise InputError(f"{file}: n_head: {config.n_head} does not divide n_embd")
    _check_weights_can_fit(config, folder)
    return config


def _check_weights_can_fit(config: Gpt2Config, folder: Path) -> None:
    """PaddleNLP's class takes its memory before any shape is compared."""
    layer = 4 * config.n_embd + 2 * (config.n_inner or 4 * config.n_embd)
    weights = config.n_embd * (config.vocab_size + config.n_positions + config.n_layer * layer)
    files = [*folder.glob("*.safetensors"), *folder.glob("pytorch_model*.bin")]
    stored = sum(file.stat().st_size for file in files if file.is_file())
    if stored and weights > max(stored, _FEW_WEIGHTS):
        raise InputError(
            f"{folder}: vocab_size, n_positions, n_embd, n_inner and n_layer make {weights:,} weights, but the files "
            f"have {stored:,} bytes; the weights and config.json do not belong together"
        )


def check_gpt2_settings(config: SFTConfig) -> None:
    for name, off in _KEYS_LEFT_OFF.items():
        if getattr(config, name) != off:
            raise SettingError(name, "does not work with GPT-2, which runs whole and in float32; remove the key")
