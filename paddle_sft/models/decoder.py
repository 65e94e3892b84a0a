"""The decoder of every family, over a flat run of tokens. `parallelize.py` divides it among ranks."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import paddle
from paddle import nn
from paddle.distributed.fleet.utils import recompute
from paddlenlp.transformers import PretrainedConfig, PretrainedModel

from paddle_sft.errors import InputError
from paddle_sft.models.gemma4_spec import Gemma4LayerSpec
from paddle_sft.models.layouts import Layout
from paddle_sft.models.modules.basic import ZEROS, Embedding, add_part
from paddle_sft.models.modules.gemma4 import Gemma4Layer
from paddle_sft.models.modules.head import Head, Targets
from paddle_sft.models.modules.layer import DecoderLayer, Memo
from paddle_sft.models.modules.rotary import rotary_angles
from paddle_sft.models.packed_linear import make_room_for_integers
from paddle_sft.models.shapes import EMBEDDING, input_modules, input_tables, output_modules
from paddle_sft.models.spec import Carried, LayerSpec, ModelSpec
from paddle_sft.parallel.device import device_kind

_LAYERS: dict[type, type[DecoderLayer]] = {LayerSpec: DecoderLayer, Gemma4LayerSpec: Gemma4Layer}
CarriedTensors = dict[Carried, paddle.Tensor]


class Scores(NamedTuple):
    # `[targets]`: the cross-entropy, and the likeliest token.
    losses: paddle.Tensor
    predictions: paddle.Tensor
    # For a mixture of experts, `[tokens, 2 * experts]`: router probabilities, then choices, averaged over the layers.
    routing: paddle.Tensor | None
    # `[targets]`: the KL from `SoftTargets`.
    divergences: paddle.Tensor | None = None


class Span(NamedTuple):
    """Positions `[n]` whose input is given as embeddings `[n, hidden_size]`, in place of their tokens'."""

    positions: paddle.Tensor
    embeddings: paddle.Tensor


class Decoder(PretrainedModel):
    """A whole language model, with the parameter names of Hugging Face's files."""

    config_class = PretrainedConfig
    base_model_prefix = "model"

    def __init__(self, architecture: ModelSpec) -> None:
        source = {name: value for name, value in architecture.source.items() if name != "quantization_config"}
        super().__init__(PretrainedConfig(**source))
        self.architecture, layers = architecture, architecture.layers
        # Gradient checkpointing. PaddleNLP's Trainer sets it by this name when `recompute` is on.
        self.enable_recompute = False
        self.neftune_alpha = 0.0
        # It gives each pass its `Memo.seed`, and has the same state on all tensor-parallel ranks.
        self.pass_seeds = np.random.default_rng(0)
        self.has_dropout = any(layer.attention.dropout or layer.residual_dropout for layer in layers)
        self._mixtures = len(architecture.mixtures)
        self._rotaries = architecture.rotaries
        self._rotary_of = {str(i): self._rotaries.index(layer.attention.rotary) for i, layer in enumerate(layers)}

        self.model = body = nn.Layer()
        tables = input_tables(architecture)
        for name, table in tables.items():
            body.add_sublayer(name.split(".")[1], Embedding(*table))
        for part in input_modules(architecture).values():
            add_part(body, part)
        for name, shape in architecture.extra_weights.items():
            extra = body.add_sublayer(name.removeprefix("model.").removesuffix(".weight"), nn.Layer())
            extra.weight = extra.create_parameter(shape, default_initializer=ZEROS)
        body.layers = nn.LayerDict({str(i): _LAYERS[type(layer)](layer, i) for i, layer in enumerate(layers)})
        for part in output_modules(architecture).values():
            add_part(body, part)
        head = body.embed_tokens if architecture.tied_embeddings else Embedding(*tables[EMBEDDING])
        self.lm_head = Head(head.weight, architecture.logit_cap)
        if architecture.quantization:
            make_room_for_integers(self, architecture.quantization)

    def init_weights(self) -> None:
        """Weights always come from files."""

    def forward(
        self,
        input_ids: paddle.Tensor,
        layout: Layout,
        outputs_at: paddle.Tensor | None = None,
        targets: Targets | None = None,
        span: Span | None = None,
        stops_at_head: bool = False,
    ) -> paddle.Tensor | Scores:
        """The logits `[n, vocab_size]` of `input_ids` `[tokens]`, at the positions `outputs_at` `[n]` (default: all).

        Given `targets` `[n]`, it returns `Scores`. With `stops_at_head`, the head's input `[n, hidden_size]`.
        """
        hidden = self.embed(input_ids, layout, span)
        hidden, routing = self.run_layers(hidden, layout, self.layer_inputs(input_ids, hidden))
        return self.run_head(hidden, routing, outputs_at, targets, stops_at_head)

    def embed(self, input_ids: paddle.Tensor, layout: Layout, span: Span | None) -> paddle.Tensor:
        hidden, scale = self.model.embed_tokens(input_ids), self.architecture.embedding_scale
        if self.neftune_alpha and self.training:
            hidden = hidden + self.neftune_noise(layout.positions).astype(hidden.dtype)
        if span is not None:
            is_context = paddle.ones([len(hidden), 1], hidden.dtype).index_fill(span.positions, 0, 0.0)
            hidden = paddle.index_add(hidden * is_context, span.positions, 0, span.embeddings.astype(hidden.dtype))
        if self.architecture.projected_width:
            hidden = self.model.project_in(hidden).astype(hidden.dtype)
        if (first := self.architecture.first_position_row) is not None:
            if (length := layout.positions.max() + 1) > (limit := self.architecture.max_positions):
                raise InputError(f"model: a row of {length} tokens is past its {limit} positions; shorten it")
            hidden = hidden + self.model.embed_positions(paddle.to_tensor(layout.positions + first))
        return _times(hidden, scale)

    def layer_inputs(self, input_ids: paddle.Tensor, embedded: paddle.Tensor) -> CarriedTensors:
        """Each layer's own input, in a model that has them."""
        if not (spec := self.architecture.layer_inputs):
            return {}
        body, shape = self.model, [len(input_ids), -1, spec.norm.size]
        projected = body.per_layer_model_projection(embedded) * self.architecture.hidden_size**-0.5
        looked_up = _times(body.embed_tokens_per_layer(input_ids), spec.norm.size**0.5).reshape(shape)
        normed = body.per_layer_projection_norm(projected.reshape(shape)).astype(looked_up.dtype)
        inputs = ((looked_up + normed) * 0.5**0.5).flatten(1).split(self.architecture.num_layers, axis=1)
        return {spec.of_layer(index): own for index, own in enumerate(inputs)}

    def neftune_noise(self, positions: np.ndarray) -> paddle.Tensor:
        """Uniform within alpha / sqrt(length * width), by each row's own length, so that packing does not change it."""
        width = self.architecture.embedding_width
        lengths = np.diff(np.flatnonzero(positions == 0), append=len(positions))
        bounds = np.repeat(self.neftune_alpha / np.sqrt(lengths * width), lengths).astype(np.float32)
        return paddle.uniform([len(positions), width], "float32", -1.0, 1.0) * paddle.to_tensor(bounds).unsqueeze(1)

    def run_layers(
        self, hidden: paddle.Tensor, layout: Layout, carried: CarriedTensors, routing: paddle.Tensor | None = None
    ) -> tuple[paddle.Tensor, paddle.Tensor | None]:
        """The residual stream `[tokens, hidden_size]` after the layers, and `routing` with their share added.

        What they give to later layers is added to `carried`.
        """
        tables = [rotary_angles(rotary, layout) for rotary in self._rotaries]
        recomputes = self.enable_recompute and self.training and paddle.is_grad_enabled()
        seed = int(self.pass_seeds.integers(2**31))
        for index, layer in self.model.layers.items():
            if recomputes and hidden.stop_gradient and not all(weight.stop_gradient for weight in layer.parameters()):
                # The lowest trained layer. Recomputed, it gets a backward pass only if its input asks for a gradient.
                hidden = hidden.detach()
                hidden.stop_gradient = False
            inputs = hidden, layout, tables[self._rotary_of[index]], Memo(seed), *map(carried.get, layer.spec.takes)
            hidden = recompute(layer, *inputs) if recomputes and not hidden.stop_gradient else layer(*inputs)
            if isinstance(hidden, tuple):
                hidden, *others = hidden
                carried.update({given: others.pop(0) for given in layer.spec.gives})
                for share in (statistics / self._mixtures for statistics in others):
                    routing = share if routing is None else routing + share
        return hidden, routing

    def run_head(
        self,
        hidden: paddle.Tensor,
        routing: paddle.Tensor | None = None,
        outputs_at: paddle.Tensor | None = None,
        targets: Targets | None = None,
        stops_at_head: bool = False,
    ) -> paddle.Tensor | Scores:
        hidden = hidden if outputs_at is None else hidden.index_select(outputs_at)
        if self.architecture.norm:
            hidden = self.model.norm(hidden)
        if self.architecture.projected_width:
            hidden = self.model.project_out(hidden).astype(hidden.dtype)
        # The head is linear, and its input is much narrower than the logits.
        if (scale := self.architecture.logit_scale) != 1:
            hidden = hidden * scale
        if stops_at_head:
            return hidden
        if targets is None:
            return self.lm_head(hidden)
        losses, predictions, *divergences = self.lm_head(hidden, targets)
        return Scores(losses, predictions, routing, *divergences)

    @property
    def activation_dtype(self) -> paddle.dtype:
        """Without autocast. On a CPU, the weights' types have no bearing on it."""
        return paddle.float32 if device_kind() == "cpu" else self.parameters()[0].dtype

    @property
    def tied_weight(self) -> paddle.Tensor | None:
        """What is trained of a weight that is both embedding and head, if this model holds one."""
        holds_it = self.architecture.tied_embeddings and hasattr(self.model, "embed_tokens")
        parameters = self.model.embed_tokens.parameters() if holds_it else []
        return next((parameter for parameter in parameters if not parameter.stop_gradient), None)

    @property
    def may_skip_tokens(self) -> bool:
        """Not where each token draws noise of its own, counts towards the auxiliary loss, or sets the angles."""
        is_noisy = self.training and (self.neftune_alpha or self.has_dropout)
        return not (is_noisy or self._mixtures or self.architecture.longest_short_row)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """No dropout and no gradients. The mode is restored afterwards."""
        was_training = self.training
        self.eval()
        try:
            with paddle.no_grad():
                yield
        finally:
            if was_training:
                self.train()


def _times(embeddings: paddle.Tensor, scale: float) -> paddle.Tensor:
    # A 16-bit model has learned with the rounded factor.
    return embeddings if scale == 1 else embeddings * paddle.full([1], scale, embeddings.dtype)
