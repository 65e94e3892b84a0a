"""Batched generation: with a KV cache, or for a diffusion model by denoising."""

from collections.abc import Callable, Iterable, Sequence
from itertools import product, takewhile
from typing import Any

import numpy as np
import paddle
from tqdm.auto import tqdm

from paddle_sft.config.hub import DESCRIPTION_FILES, model_folder
from paddle_sft.config.settings import SFTConfig, config_from
from paddle_sft.data.prompts import Prompt, PromptInput, encode_prompts
from paddle_sft.data.tokenizer import Tokenizer
from paddle_sft.errors import InputError
from paddle_sft.evaluation.sampling import Sampler
from paddle_sft.models.architecture import read_reward_architecture
from paddle_sft.models.compiled_decoding import CompiledDecoding, can_decode_compiled
from paddle_sft.models.decoder import Decoder
from paddle_sft.models.kv_cache import KVCache
from paddle_sft.models.objective import check_fits_objective
from paddle_sft.models.reward import RewardModel
from paddle_sft.models.shared_prefixes import SharedPrefixes
from paddle_sft.objectives.denoising import Denoiser

# Is shown a diffusion model's first answer after each step.
Watcher = Callable[[list[int]], None]


def generate(
    model: Decoder,
    tokenizer: Tokenizer,
    prompts: Iterable[PromptInput],
    config: SFTConfig | None = None,
    **settings: Any,
) -> list[str]:
    """One answer for each prompt: a user's message, a list of messages, or a row, whose own answer is left out.

    Settings come from `config`, from keywords such as `max_new_tokens=64` or `temperature=0.7`, or both.
    """
    if isinstance(prompts, str | dict):
        raise InputError("prompts: expected a list; put a single prompt in brackets")
    if settings.get("num_samples", 1) != 1:
        raise InputError("num_samples: generate gives one answer a prompt; call it again with another seed for more")
    config = config_from(config, settings)
    check_fits_objective(model.architecture, config)
    tokenizer = tokenizer.configured(config)
    encoded = encode_prompts(prompts, tokenizer, config, model.architecture.row_length(config))
    return [
        tokenizer.decode(ids, config.skip_special_tokens)
        for (ids,) in sample_answers(model, tokenizer, encoded, config)
    ]


def sample_answers(
    model: Decoder,
    tokenizer: Tokenizer,
    prompts: Sequence[Prompt],
    config: SFTConfig,
    samples: int = 1,
    watch: Watcher | None = None,
    reward: RewardModel | None = None,
) -> list[list[list[int]]]:
    """The tokens of each sample of each prompt. The data ranks share the work, and each gets all answers."""
    ranks, size = model.topology.data, config.per_device_eval_batch_size
    stops = model.stop_token_ids | tokenizer.stop_token_ids()
    # Prompts of like length share a batch, which keeps the masked part of the cache small.
    jobs = sorted(product(range(len(prompts)), range(samples)), key=lambda job: len(prompts[job[0]].ids))
    mine = jobs[ranks.rank :: ranks.size]
    batches = [mine[start : start + size] for start in range(0, len(mine), size)]
    quiet = config.disable_tqdm or len(batches) < 2 or not model.topology.is_main
    answers: dict[tuple[int, int], list[int]] = {}
    denoiser = Denoiser(model, config, reward or reward_model(config)) if model.architecture.diffusion else None
    with model.evaluating():
        for batch in tqdm(batches, desc="generate", unit="batch", leave=False, disable=quiet or None):
            ids = [prompts[index].ids for index, _ in batch]
            if denoiser:
                for spans in denoiser.predictions(
                    ids, [n for _, n in batch], max(config.num_inference_diffusion_steps)
                ):
                    found = [
                        list(takewhile(lambda token: token not in stops, s[: config.max_new_tokens])) for s in spans
                    ]
                    if watch:
                        watch(found[0])
            else:
                samplers = [Sampler(config, prompts[index].ids, sample) for index, sample in batch]
                found = _continue(model, ids, samplers, stops, config.max_new_tokens)
            answers.update(zip(batch, found, strict=True))
    answers = {job: tokens for part in ranks.gather(answers) for job, tokens in part.items()}
    return [[answers[index, sample] for sample in range(samples)] for index in range(len(prompts))]


def answer_records(prompts: Sequence[Prompt], answers: Sequence[list[str]]) -> list[dict[str, Any]]:
    """The lines of `generated_output.json`."""
    return [
        {"output": texts[0], "tgt": prompt.reference, "prompt": prompt.text, "file": prompt.file, "line": prompt.line}
        | ({"samples": texts} if len(texts) > 1 else {})
        for prompt, texts in zip(prompts, answers, strict=True)
    ]


def reward_model(config: SFTConfig) -> RewardModel | None:
    if not (config.reward_model_name_or_path and config.guidance_scale):
        return None
    folder = model_folder(config.reward_model_name_or_path, DESCRIPTION_FILES)
    return RewardModel(config.reward_model_name_or_path, read_reward_architecture(folder))


def _continue(
    model: Decoder, prompts: list[list[int]], samplers: list[Sampler], stops: set[int], max_new_tokens: int
) -> list[list[int]]:
    lengths = [len(prompt) for prompt in prompts]
    limits = [min(max_new_tokens, model.architecture.max_positions - length) for length in lengths]
    answers: list[list[int]] = [[] for _ in prompts]
    flat = SharedPrefixes([np.array(prompt, np.int64) for prompt in prompts])
    cache = KVCache(flat)
    active = list(range(len(prompts)))
    logits = model(paddle.to_tensor(flat.ids), cache, paddle.to_tensor(flat.slots[np.cumsum(lengths) - 1]))
    step = CompiledDecoding(model) if can_decode_compiled(model) else model
    while True:
        going_on = []
        for slot, (row, row_logits) in enumerate(zip(active, logits.numpy(), strict=True)):
            token = samplers[row].next_token(row_logits)
            if token not in stops:
                answers[row].append(token)
                if len(answers[row]) < limits[row]:
                    going_on.append(slot)
        if not going_on:
            return answers
        active = [active[slot] for slot in going_on]
        cache.advance(going_on)
        logits = step(paddle.to_tensor([answers[row][-1] for row in active]), cache)
