"""Continuing a batch of prompts one token at a time, with a KV cache."""

from collections.abc import Sequence

import numpy as np
import paddle

from paddle_sft.inference.compiled_decoding import CompiledDecoding, can_decode_compiled
from paddle_sft.inference.kv_cache import KVCache
from paddle_sft.inference.sampling import Sampler, next_tokens
from paddle_sft.models.layouts import SharedPrefixes
from paddle_sft.models.parallelize import ParallelDecoder


def continue_prompts(
    model: ParallelDecoder, prompts: list[list[int]], samplers: Sequence[Sampler], stops: set[int], max_new_tokens: int
) -> list[list[int]]:
    """Each prompt's new tokens, without the one that stopped it."""
    lengths = [len(prompt) for prompt in prompts]
    limits = [min(max_new_tokens, model.architecture.max_positions - length) for length in lengths]
    answers: list[list[int]] = [[] for _ in prompts]
    active, longest_short = list(range(len(prompts))), model.architecture.longest_short_row
    cache, logits = _read(model, prompts)
    step = CompiledDecoding(model) if can_decode_compiled(model) else model
    while True:
        going_on = []
        tokens = next_tokens([samplers[row] for row in active], logits)
        for slot, (row, token) in enumerate(zip(active, tokens, strict=True)):
            if token not in stops:
                answers[row].append(token)
                if len(answers[row]) < limits[row]:
                    going_on.append(slot)
        if not going_on:
            return answers
        active = [active[slot] for slot in going_on]
        if any(lengths[row] + len(answers[row]) - 1 == longest_short for row in active):
            # A row has just become long, which changes the angles of all that is cached of it.
            cache, logits = _read(model, [prompts[row] + answers[row] for row in active])
        else:
            cache.advance(going_on)
            logits = step(paddle.to_tensor([answers[row][-1] for row in active]), cache)


def _read(model: ParallelDecoder, rows: list[list[int]]) -> tuple[KVCache, paddle.Tensor]:
    """A cache of the rows, and the logits of the token after each."""
    flat = SharedPrefixes([np.array(row, np.int64) for row in rows], not model.architecture.longest_short_row)
    cache, lasts = KVCache(flat), flat.slots[np.cumsum(flat.lengths) - 1]
    return cache, model(paddle.to_tensor(flat.ids), cache, paddle.to_tensor(lasts))
