"""Allow-lists for code that computes a model by itself, and so would take an unknown switch for Llama's arithmetic."""

from collections.abc import Iterator, Mapping
from dataclasses import MISSING, fields, is_dataclass

from paddle_sft.config.settings import SettingError
from paddle_sft.models.spec import AttentionSpec, LayerSpec, MLPSpec, ModelSpec, NormSpec, RotarySpec

# For each class of spec, the fields that may leave their defaults. A string is listed with its value: `field=value`.
Implemented = Mapping[type, str]

_LLAMA: Implemented = {
    ModelSpec: "vocab_size hidden_size max_positions layers norm source",
    LayerSpec: "attention_norm attention mlp_norm mlp",
    AttentionSpec: "hidden_size heads kv_heads head_dim rotary",
    RotarySpec: "head_dim theta",
    MLPSpec: "hidden_size intermediate_size names",
    NormSpec: "size epsilon",
}
SCALED_ROPE = (
    "rope_type=linear rope_type=llama3 factor low_freq_factor high_freq_factor original_max_position_embeddings"
)
# PaddleNLP's classes crash on anything else, or silently give other logits.
_IN_PADDLENLP: dict[str, Implemented] = {
    "llama": {ModelSpec: "tied_embeddings", AttentionSpec: "dropout", RotarySpec: SCALED_ROPE},
    "mistral": {AttentionSpec: "dropout window"},
    "qwen2": {ModelSpec: "tied_embeddings", AttentionSpec: "dropout window qkv_bias"},
}


def switches_outside(spec: ModelSpec | LayerSpec, implemented: Implemented) -> list[str]:
    """What `spec` uses beyond a plain Llama and `implemented`. A new class, field or value is in no list yet."""
    return list(dict.fromkeys(_outside(spec, implemented)))


def _outside(spec: object, implemented: Implemented) -> Iterator[str]:
    if isinstance(spec, tuple):
        for part in dict.fromkeys(spec):
            yield from _outside(part, implemented)
    elif is_dataclass(spec):
        kind = type(spec)
        if kind not in _LLAMA and kind not in implemented:
            yield kind.__name__
            return
        if isinstance(spec, AttentionSpec) and spec.rotary and spec.rotary.head_dim < spec.head_dim:
            yield "partial_rotary_factor"
        allowed = f"{_LLAMA.get(kind, '')} {implemented.get(kind, '')}".split()
        for field in fields(spec):
            value = getattr(spec, field.name)
            default = field.default_factory() if callable(field.default_factory) else field.default
            if value is None and default is MISSING:
                yield f"no {field.name}"
            elif field.name not in ("name", "layout") and value != default:
                switch = f"{field.name}={value}" if isinstance(value, str) else field.name
                yield from _outside(value, implemented) if switch in allowed else [switch]


def check_paddlenlp_computes(architecture: ModelSpec) -> None:
    """Refuses `save_format: paddlenlp` for a model that PaddleNLP's class of its family would compute otherwise."""
    family = architecture.source["model_type"]
    attentions = [layer.attention for layer in architecture.layers if isinstance(layer.attention, AttentionSpec)]
    lacks = {
        f"the family {family}": family not in _IN_PADDLENLP,
        # It ignores a window, which is right only if no row can be longer.
        "a sliding window": any(a.window and a.window < architecture.max_positions for a in attentions),
        "biases": any(a.output_bias for a in attentions),
        "this head_dim": any(a.head_dim * a.heads != a.hidden_size for a in attentions),
        **dict.fromkeys(switches_outside(architecture, _IN_PADDLENLP.get(family, {})), True),
    }
    for feature in (feature for feature, applies in lacks.items() if applies):
        raise SettingError("save_format", f"PaddleNLP does not compute {feature} as this model needs; remove the key")
