"""A step of generation with one compiled call a layer, for a plain model on a CPU."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import paddle

from paddle_sft.inference.kv_cache import KVCache
from paddle_sft.kernels.cached_attention import attend_cached
from paddle_sft.kernels.compiled import call
from paddle_sft.kernels.matmul import few_rows_matmul
from paddle_sft.kernels.narrow import narrow_matmul, weight_fields
from paddle_sft.kernels.norm import rms_norm
from paddle_sft.kernels.rotation import rotate
from paddle_sft.kernels.swiglu import swiglu
from paddle_sft.models.modules.layer import DecoderLayer
from paddle_sft.models.modules.rotary import rotary_angles
from paddle_sft.models.packed_linear import PackedLinear, layer_in
from paddle_sft.models.parallelize import ParallelDecoder
from paddle_sft.models.spec import AttentionSpec, LayerSpec, LinearSpec, MLPSpec, ModelSpec, NormSpec, RotarySpec
from paddle_sft.models.switches import SCALED_ROPE, Implemented, switches_outside

# What this file and `decoding.c` compute beyond a plain Llama. Any other model decodes through its modules.
_IMPLEMENTED: Implemented = {
    ModelSpec: "tied_embeddings embedding_scale logit_scale",
    LayerSpec: "residual_scale",
    AttentionSpec: "score_scale window dropout qkv_bias output_bias qk_norms",
    RotarySpec: f"{SCALED_ROPE} rope_type=yarn ramp attention_factor",
    MLPSpec: "bias",
}


def can_decode_compiled(model: ParallelDecoder) -> bool:
    """The operators that it is made of must have passed their checks. It runs no hooks, and LoRA is one."""
    topology, layers = model.topology, model.sublayers(include_self=True)
    hidden = paddle.zeros([1], "float32")
    operators = rms_norm, few_rows_matmul, narrow_matmul, rotate, attend_cached, swiglu
    return (
        topology.world.size == topology.data.size
        and topology.degrees.sharding_stage < 3
        and all(operator.form_for(hidden) is operator.forms["cpu"] for operator in operators)
        and not switches_outside(replace(model.architecture, quantization=None), _IMPLEMENTED)
        and all(len({norm.epsilon for norm in _norms(spec).values()}) == 1 for spec in set(model.architecture.layers))
        and not any(layer._forward_pre_hooks or layer._forward_post_hooks for layer in layers)
    )


class _Layer(NamedTuple):
    # The C struct `Layer`, as int64. Each argument of a call costs time, so all that is fixed is in here.
    struct: paddle.Tensor
    rotary: int
    window: int | None


class CompiledDecoding:
    """Is called as the model is. It holds addresses, so no weight may be replaced while it is in use."""

    def __init__(self, model: ParallelDecoder) -> None:
        self._model = model
        self._rotaries = model.architecture.rotaries
        self._vectors: list[paddle.Tensor] = []
        self._layers = [self._prepared(layer) for layer in model.model.layers.values()]

    def _prepared(self, layer: DecoderLayer) -> _Layer:
        spec, weights = layer.spec, dict(layer.named_parameters())
        attention, mlp = spec.attention, spec.mlp
        assert isinstance(attention, AttentionSpec)
        assert isinstance(mlp, MLPSpec)
        linears = [f"{of.name}.{p.name}" for of in (attention, mlp) for p in of.parts() if isinstance(p, LinearSpec)]
        fields = [field for name in linears for field in self._linear_fields(layer_in(layer, name))]
        fields += [self._address(weights.get(f"{name}.weight")) for name in _norms(spec)]
        fields += [] if attention.qk_norms else [0, 0]
        sizes = attention.hidden_size, mlp.intermediate_size, attention.heads
        factors = np.array(
            [next(iter(_norms(spec).values())).epsilon, attention.query_scale, spec.residual_scale], np.float64
        )
        struct = paddle.to_tensor(np.array([*fields, *sizes, *factors.view(np.int64).tolist()], np.int64))
        return _Layer(struct, self._rotaries.index(attention.rotary), attention.window)

    def _linear_fields(self, linear: paddle.nn.Layer) -> list[int]:
        """The C struct `Linear`."""
        is_packed = isinstance(linear, PackedLinear)
        input_scale = (linear.input_scale or -1) if is_packed and linear.scheme.activations else 0
        weight = weight_fields(linear.packed if is_packed else linear.weight)
        return [*weight, self._address(linear.bias), int(np.float64(input_scale).view(np.int64))]

    def _address(self, vector: paddle.Tensor | None) -> int:
        """Of a bias or a norm's weight, which the C code reads in float32."""
        if vector is None:
            return 0
        self._vectors.append(vector if vector.dtype == paddle.float32 else vector.astype("float32"))
        return int(self._vectors[-1].data_ptr())

    def __call__(self, input_ids: paddle.Tensor, cache: KVCache) -> paddle.Tensor:
        """From one new token a row, `[rows]`, to the logits `[rows, vocab_size]`."""
        hidden = self._model.embed(input_ids, cache, None)
        tables = [angles for rotary in self._rotaries if (angles := rotary_angles(rotary, cache))]
        for index, (struct, rotary, window) in enumerate(self._layers):
            keys, values, mask = cache.for_step(index, window)
            tensors = hidden, struct, tables[rotary].cos, tables[rotary].sin, keys, values, mask.seen
            if call("decode_layer", *tensors, *keys.shape, mask.filled):
                raise MemoryError
        return self._model.run_head(hidden)


def _norms(spec: LayerSpec) -> dict[str, NormSpec]:
    """By name within the layer. The C code takes one epsilon for all."""
    assert isinstance(spec.attention, AttentionSpec)
    of_heads = {f"{spec.attention.name}.{norm.name}": norm for norm in spec.attention.qk_norms or ()}
    return {norm.name: norm for norm in (spec.attention_norm, spec.mlp_norm) if norm} | of_heads
