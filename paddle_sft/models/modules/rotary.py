"""Rotary position embeddings."""

import numpy as np
import paddle

from paddle_sft.kernels.rotation import Angles, rotate
from paddle_sft.models.layouts import Layout
from paddle_sft.models.spec import RotarySpec


def rotary_angles(spec: RotarySpec | None, layout: Layout) -> Angles | None:
    """`[tokens, head_dim / 2]`. In float32 as in transformers: at far positions the model has learned its rounding."""
    if spec is None:
        return None
    frequencies = _frequencies(spec)
    if spec.rope_type == "longrope":
        is_long = layout.row_lengths[:, None] > spec.original_max_position_embeddings
        frequencies = frequencies / np.where(is_long, spec.long_factor, spec.short_factor)
    return Angles(layout.positions.astype(np.float32)[:, None] * frequencies.astype(np.float32), spec.attention_factor)


def _frequencies(spec: RotarySpec) -> np.ndarray:
    exponents = np.arange(0, spec.head_dim, 2, dtype=np.float32) / spec.head_dim
    frequencies = 1 / (float(spec.theta) ** exponents.astype(np.float64)).astype(np.float32)
    frequencies[len(frequencies) - spec.still_pairs :] = 0
    # Waves that turn often within the original context are kept; slow ones are stretched; those between are blended.
    if spec.rope_type == "llama3":
        turns = spec.original_max_position_embeddings * frequencies / (2 * np.pi)
        low, high = spec.low_freq_factor, spec.high_freq_factor
        kept = np.clip((turns - low) / (high - low), 0, 1) if high > low else turns >= low
    elif spec.ramp:
        low, high = spec.ramp
        kept = 1 - np.clip((np.arange(len(frequencies), dtype=np.float32) - low) / (high - low or 0.001), 0, 1)
    else:
        return frequencies / spec.factor
    return frequencies * kept + frequencies / spec.factor * (1 - kept)


def rotated(heads: paddle.Tensor, spec: RotarySpec | None, angles: Angles | None, scale: float = 1.0) -> paddle.Tensor:
    """`[tokens, heads, size]`, times `scale`. Channels may change places, in queries and keys alike."""
    if spec is None:
        return heads if scale == 1 else heads * scale
    if spec.head_dim < heads.shape[2]:
        turning, rest = heads.split([spec.head_dim, -1], axis=-1)
        turning = rotated(turning, spec, angles, scale)
        return paddle.concat([turning, rotated(rest, None, None, scale).astype(turning.dtype)], axis=-1)
    if spec.pairs_neighbours:
        heads = heads.reshape([-1, spec.head_dim // 2, 2]).transpose([0, 2, 1]).reshape(heads.shape)
    return rotate(heads, angles, scale)


def grown_with_position(query: paddle.Tensor, spec: RotarySpec | None, positions: np.ndarray) -> paddle.Tensor:
    if not (spec and spec.query_growth and positions.max() >= spec.original_max_position_embeddings):
        return query
    factors = 1 + spec.query_growth * np.log1p(positions // spec.original_max_position_embeddings)
    return query * paddle.to_tensor(factors.astype(np.float32)[:, None, None]).astype(query.dtype)
