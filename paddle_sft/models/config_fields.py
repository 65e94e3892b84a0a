"""Which fields of a `config.json` change nothing, and how large the others may be."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, Field

from paddle_sft.config.hub import read_json_object
from paddle_sft.errors import InputError

MAX_FILE_BYTES = 10_000_000
MAX_VOCABULARY = 10_000_000
# Of all layers together, since each one is listed by name before any weight is read.
MAX_EXPERTS = 100_000


def at_most(limit: int) -> AfterValidator:
    def check(size: int) -> int:
        if size > limit:
            raise ValueError(f"is past the limit of {limit:,}; restore the file")
        return size

    return AfterValidator(check)


Vocabulary = Annotated[int, Field(gt=0), at_most(MAX_VOCABULARY)]
Layers = Annotated[int, Field(gt=0), at_most(2048)]
Heads = Annotated[int, Field(gt=0), at_most(4096)]
Width = Annotated[int, Field(gt=0), at_most(1_000_000)]
Positions = Annotated[int, Field(gt=0), at_most(2**32)]

# Fields that describe the file, the tokenizer or a way of decoding. No value of theirs changes the logits.
_NOTES = re.compile(
    r"_.*|.*_version|.*_token_ids?|unsloth.*|transformers\.js_config|is_llama_config|(torch_)?dtype|name_or_path"
    r"|output_(attentions|hidden_states|scores|logits|router_logits|past)|return_dict(_in_generate)?|torchscript"
    r"|model_type|architectures|auto_map|use_cache|initializer_range|pretraining_tp|gradient_checkpointing"
    r"|id2label|label2id|tokenizer_class|task_specific_params|attn_implementation|(max|min)_(sequence_)?length"
    r"|do_sample|temperature|top_[kp]|typical_p|(repetition|length|diversity)_penalty|early_stopping"
    r"|num_(beams|beam_groups|return_sequences)|(encoder_)?no_repeat_ngram_size|remove_invalid_values|bad_words_ids"
    r"|(begin_)?suppress_tokens|chunk_size_feed_forward|is_decoder|tf_legacy_loss|use_bfloat16"
    r"|(use_)?flash_att(n|ention)(_2)?|cache_implementation"
)
# Each adds something to the computation, and so is harmless when it is off. The weights show which biases there are.
_ADDITIONS = re.compile(
    r"(.*_)?bias|.*dropout.*|.*_pdrop|.*_noise|.*_softcapping|.*_loss_(coef|weight)|(use_)?alibi|use_mrope|clip_qkv"
    r"|rope_(interleaved|traditional)|(use_)?parallel_(residual|attn)|add_cross_attention|is_encoder_decoder"
    r"|tie_encoder_decoder|pruned_heads|fuse_attention_(qkv|ffn)|use_long_sequence_strategies"
    r"|num_(local_)?experts(_per_tok)?|n_shared_experts|shared_expert_intermediate_size|mlp_only_layers"
    r"|max_window_layers|layer_types|use_bidirectional_attention"
)


def read_config_json(file: Path) -> dict[str, Any]:
    if file.is_file() and file.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"{file}: the file is past the limit of {MAX_FILE_BYTES:,} bytes; restore it")
    try:
        return read_json_object(file)
    except RecursionError:
        raise InputError(f"{file}: the file is nested too deeply; restore it") from None


def refuse_unimplemented(unread: Mapping[str, Any], computed: Mapping[str, object], model_type: str) -> None:
    """`computed` has the one value that we compute of some fields. Of any other, `false` may ask for a change too."""
    problems = [
        f"{name[:60]}: {repr(value)[:60]}" for name, value in unread.items() if not _is_harmless(name, value, computed)
    ]
    if problems:
        others = f" (nor is {', '.join(problems[1:10])})" if problems[1:] else ""
        raise InputError(
            f"{problems[0]} is not implemented for {model_type}{others}; "
            "if it does not change what the model computes, remove it in a copy of the folder"
        )


def _is_harmless(name: str, value: object, computed: Mapping[str, object]) -> bool:
    if name in computed:
        return value == computed[name]
    return value is None or bool(_NOTES.fullmatch(name) or (not value and _ADDITIONS.fullmatch(name)))
