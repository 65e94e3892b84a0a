"""GPT-2 on PaddleNLP's own class, for scoring only."""

from collections.abc import Iterator
from contextlib import AbstractContextManager

import numpy as np
import paddle
from paddle import nn
from paddlenlp.transformers import GPTConfig, GPTModel

from paddle_sft.formats.tensor_files import TensorFiles, misfit
from paddle_sft.models.decoder import Scores
from paddle_sft.models.gpt2_config import Gpt2Config, read_gpt2_config
from paddle_sft.models.layouts import Segments
from paddle_sft.models.modules.head import Head

# The files' names, and PaddleNLP's. Both hold a linear layer as [inputs, outputs].
_LAYER_PARTS = {
    "ln_1": ["norm1"],
    "ln_2": ["norm2"],
    "attn.c_attn": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "attn.c_proj": ["self_attn.out_proj"],
    "mlp.c_fc": ["linear1"],
    "mlp.c_proj": ["linear2"],
}


class Gpt2:
    """Called as `Decoder` is for a loss. The head is ours, so that logits still exist only a chunk at a time."""

    def __init__(self, files: TensorFiles) -> None:
        config = read_gpt2_config(files.folder)
        self._body = _new_body(config)
        head = self._body.get_input_embeddings().weight
        parameters = dict(self._body.named_parameters())
        places = {stored: [parameters[name] for name in names] for stored, names in _names(config.n_layer)}
        if not config.tie_word_embeddings:
            head = paddle.empty_like(head)
            places["lm_head.weight"] = [head]
        _load(places, files)
        self.lm_head = Head(head)

    def __call__(
        self, input_ids: paddle.Tensor, layout: Segments, outputs_at: paddle.Tensor, targets: paddle.Tensor
    ) -> Scores:
        hidden = paddle.concat([self._body(ids.unsqueeze(0))[0] for ids in input_ids.split(list(layout.lengths))])
        losses, predictions = self.lm_head(hidden.index_select(outputs_at), targets)
        return Scores(losses, predictions, None)

    def evaluating(self) -> AbstractContextManager[None]:
        return paddle.no_grad()


def _new_body(config: Gpt2Config) -> GPTModel:
    body = GPTModel(
        GPTConfig(
            vocab_size=config.vocab_size,
            max_position_embeddings=config.n_positions,
            hidden_size=config.n_embd,
            num_hidden_layers=config.n_layer,
            num_attention_heads=config.n_head,
            intermediate_size=config.n_inner or 4 * config.n_embd,
            hidden_dropout_prob=0.0,
            attention_probs_dropout_prob=0.0,
        )
    )
    # The class ignores its own `layer_norm_eps`.
    for layer in body.sublayers():
        if isinstance(layer, nn.LayerNorm):
            layer._epsilon = config.layer_norm_epsilon
    body.eval()
    return body


def _names(layers: int) -> Iterator[tuple[str, list[str]]]:
    yield "wte.weight", ["embeddings.word_embeddings.weight"]
    yield "wpe.weight", ["embeddings.position_embeddings.weight"]
    for kind in ("weight", "bias"):
        yield f"ln_f.{kind}", [f"decoder.norm.{kind}"]
        for layer in range(layers):
            for stored, parts in _LAYER_PARTS.items():
                yield f"h.{layer}.{stored}.{kind}", [f"decoder.layers.{layer}.{part}.{kind}" for part in parts]


def _load(places: dict[str, list[paddle.Tensor]], files: TensorFiles) -> None:
    """PaddleNLP's own loader writes converted weights into the model's folder, and only warns of missing ones."""
    in_files = {name.removeprefix("transformer."): name for name in files.shapes}
    # Old files hold the causal mask, and some a copy of the tied head.
    extra = [name for name in in_files if not name.endswith((".attn.bias", ".masked_bias", "lm_head.weight"))]
    files.refuse_integers(in_files[name] for name in extra)
    if extra := sorted(set(extra) - set(places)):
        raise misfit(files.folder, f"{len(extra)} tensors have no place in the model, the first being {extra[0]}")
    for name, parts in places.items():
        shape = (*parts[0].shape[:-1], parts[0].shape[-1] * len(parts))
        if files.shapes.get(in_files.get(name, name)) != shape:
            raise misfit(files.folder, f"there is no {name} of the shape {list(shape)}")
        for part, values in zip(parts, np.split(files.read(in_files[name]), len(parts), axis=-1), strict=True):
            part.set_value(np.ascontiguousarray(values, np.float32))
