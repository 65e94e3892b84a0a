"""What each of llama.cpp's architectures can be told, and what it does whatever a file says."""

from dataclasses import dataclass, replace
from typing import Literal

from paddle_sft.models.spec import AttentionSpec, DeltaNetSpec, ExpertsSpec, ModelSpec


@dataclass(frozen=True)
class Traits:
    name: str
    # As in `RotarySpec`. Where a model pairs otherwise, the rows of its queries and keys are reordered.
    pairs_neighbours: bool = False
    # It takes a tensor that divides each frequency, which can stand for any scaling of rope.
    takes_divisors: bool = False
    takes_longrope: bool = False
    # Whether the attention's output and the MLP may have biases.
    takes_biases: bool = False
    # `periodic`: every nth layer is full, and the others have a window.
    windows: Literal["ignored", "periodic", "listed"] = "ignored"
    # The rope of a layer with a window is not scaled.
    has_plain_window_rope: bool = False
    # The queries of all heads together are as wide as the stream.
    is_square: bool = False
    # It does not fall back on the embedding.
    needs_head: bool = False
    mlp_norm: str = "ffn_norm"
    # The layers that have experts. `later`: all but the first few.
    experts: Literal["none", "all", "later", "optional"] = "none"
    # What it does with the chosen experts' weights, if a file has no say.
    renormalizes: bool | None = None
    needs_shared_expert: bool = False
    # Key head k of a delta net serves the value heads k, k + key_heads, and so on.
    tiles_value_heads: bool = False
    # With so many layers, scores are scaled by hidden_size / heads in place of head_dim. A file has no say.
    layers_of_27b: int | None = None


_LLAMA = Traits(
    "llama", pairs_neighbours=True, takes_divisors=True, takes_longrope=True, takes_biases=True, experts="optional"
)
_OLMO2 = Traits("olmo2", windows="periodic", has_plain_window_rope=True, is_square=True, needs_head=True)
_QWEN3_5 = Traits("qwen35", mlp_norm="post_attention_norm", tiles_value_heads=True)
# By `model_type`. The first that computes what the model does is taken.
CANDIDATES = {
    **dict.fromkeys(["llama", "mistral", "ministral", "mixtral"], (_LLAMA,)),
    "ministral3": (replace(_LLAMA, name="mistral3"),),
    "granite": (replace(_LLAMA, name="granite"),),
    "smollm3": (Traits("smollm3", pairs_neighbours=True), _LLAMA),
    "ernie4_5": (Traits("ernie4_5", pairs_neighbours=True), _LLAMA),
    "ernie4_5_moe": (Traits("ernie4_5-moe", pairs_neighbours=True, experts="later"),),
    "qwen2": (Traits("qwen2", is_square=True), _LLAMA),
    "qwen2_moe": (
        Traits(
            "qwen2moe", is_square=True, needs_head=True, experts="all", renormalizes=False, needs_shared_expert=True
        ),
    ),
    "qwen3": (Traits("qwen3"),),
    "qwen3_moe": (Traits("qwen3moe", experts="all", renormalizes=True),),
    "qwen3_next": (Traits("qwen3next", mlp_norm="post_attention_norm", experts="all", renormalizes=True),),
    "qwen3_5_text": (_QWEN3_5,),
    "qwen3_5_moe_text": (replace(_QWEN3_5, name="qwen35moe", experts="all"),),
    "gemma2": (Traits("gemma2", windows="periodic", layers_of_27b=46),),
    "gemma3_text": (Traits("gemma3", windows="periodic", has_plain_window_rope=True, layers_of_27b=62),),
    "gemma4_text": (
        Traits("gemma4", takes_divisors=True, windows="listed", has_plain_window_rope=True, experts="optional"),
    ),
    "glm4": (Traits("glm4", pairs_neighbours=True),),
    "glm4_moe": (Traits("glm4moe", mlp_norm="post_attention_norm", experts="later", needs_shared_expert=True),),
    "deepseek_v3": (Traits("deepseek2", pairs_neighbours=True, experts="later", needs_shared_expert=True),),
    "gpt_oss": (
        Traits(
            "gpt-oss",
            takes_biases=True,
            windows="periodic",
            needs_head=True,
            mlp_norm="post_attention_norm",
            experts="all",
        ),
    ),
    **dict.fromkeys(["olmo2", "olmo3"], (_OLMO2,)),
    "phi3": (Traits("phi3", takes_longrope=True, is_square=True),),
}


def attentions(spec: ModelSpec) -> list[AttentionSpec]:
    return [layer.attention for layer in spec.layers if isinstance(layer.attention, AttentionSpec)]


def delta_nets(spec: ModelSpec) -> list[DeltaNetSpec]:
    return [layer.attention for layer in spec.layers if isinstance(layer.attention, DeltaNetSpec)]


def full_attention(spec: ModelSpec) -> AttentionSpec:
    """The one that a file's plain keys describe: that of a layer with no window, if there is one."""
    return min(attentions(spec), key=lambda one: (one.rotary is None, one.window is not None))


def windowed_attention(spec: ModelSpec) -> AttentionSpec | None:
    return next((one for one in attentions(spec) if one.window), None)


def leading_dense_layers(spec: ModelSpec) -> int:
    return next((i for i, layer in enumerate(spec.layers) if isinstance(layer.mlp, ExpertsSpec)), spec.num_layers)


def period_of(marked: list[bool]) -> int | None:
    """n, if every nth layer is marked and no other."""
    period = [*marked, True].index(True) + 1
    return period if marked == [(index + 1) % period == 0 for index in range(len(marked))] else None
