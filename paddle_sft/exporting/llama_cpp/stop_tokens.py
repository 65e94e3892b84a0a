"""The tokens at which llama.cpp ends an answer: those that a file names, and some that it knows by their text."""

from collections.abc import Collection, Mapping, Sequence

from gguf import Keys

from paddle_sft.errors import InputError

_KEYS = Keys.Tokenizer
_ALWAYS = {
    *("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<|return|>", "<|call|>", "<|calls|>", "<|flush|>"),
    *("<end_of_turn>", "<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "<turn|>", "<|tool_response>"),
    *("<EOT>", "_<EOT>", "[EOT]", "[EOS]", "<end_of_utterance>", "<\uff5cend▁of▁sentence\uff5c>"),
}
# These keys are meant for filling in code, but their tokens end an answer too. Without the key, such a text stands in.
_SPARE_KEYS = {
    _KEYS.FIM_PAD_ID: ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    _KEYS.FIM_REP_ID: ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    _KEYS.FIM_SEP_ID: ("<|file_sep|>",),
}
STOP_KEYS = (_KEYS.EOS_ID, _KEYS.EOT_ID, _KEYS.EOM_ID, *_SPARE_KEYS)
STOP_TEXTS = _ALWAYS.union(*_SPARE_KEYS.values())


def stop_keys(tokens: Sequence[str], eos: int, stops: Collection[int]) -> dict[str, int]:
    """The keys that make llama.cpp stop at all of `stops`. The template reads `eos`, so that one keeps its key."""
    others = sorted(set(stops) - {eos}, key=lambda number: (tokens[number] in _ALWAYS, number))
    named = [eos, *others[:2], *(number for number in others[2:] if tokens[number] not in _ALWAYS)]
    if len(named) > len(STOP_KEYS):
        raise InputError(
            f"the model has {len(named)} stop tokens that a GGUF file would have to name, and it can name "
            f"{len(STOP_KEYS)}; remove some from eos_token_id in generation_config.json"
        )
    return dict(zip(STOP_KEYS, named, strict=False))


def stops_of(ids: Mapping[str, int], keys: Mapping[str, int]) -> set[int]:
    """Where llama.cpp stops, given the id of each token and the file's keys."""
    texts = _ALWAYS.union(*(texts for key, texts in _SPARE_KEYS.items() if key not in keys))
    stops = {ids[text] for text in texts & ids.keys()} | {keys[key] for key in STOP_KEYS if key in keys}
    # gpt-oss goes on after its reasoning's end, and in Gemma 4 `</s>` is HTML.
    if "<|end|>" in ids and ({"<|return|>", "<|call|>"} <= ids.keys() or {"<|calls|>", "<|flush|>"} <= ids.keys()):
        stops.discard(ids["<|end|>"])
    if {"<|tool_response>", "</s>"} <= ids.keys():
        stops.discard(ids["</s>"])
    return stops
