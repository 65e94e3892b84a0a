"""What FastDeploy's loader asks of a folder in the Hugging Face layout. These rules come from reading its source."""

import re
from collections.abc import Iterator
from dataclasses import replace
from fnmatch import translate
from functools import partial
from pathlib import Path
from typing import NamedTuple

from paddle_sft.config.hub import SENTENCEPIECE_MODEL, read_json_object
from paddle_sft.errors import InputError
from paddle_sft.files import JsonObject, replacing, write_json
from paddle_sft.formats.ernie_config import implied_fields
from paddle_sft.formats.tensor_files import TensorFiles
from paddle_sft.formats.tensor_writing import LazyTensor
from paddle_sft.loading.description import read_spec
from paddle_sft.models.families import FAMILIES, WRAPPERS
from paddle_sft.models.model_files import open_model
from paddle_sft.models.quantizable import linears_and_float_layers
from paddle_sft.models.shapes import linear_shapes, weight_shapes
from paddle_sft.models.spec import AttentionSpec, ExpertsSpec, LatentAttentionSpec, ModelSpec


class _Model(NamedTuple):
    """FastDeploy's own code for a family."""

    # In place of `model`, in the names of its layers.
    prefix: str
    # What it reads of `config.json` beyond `_COMMON_FIELDS`. It has other defaults than transformers, or none.
    fields: str = ""
    can_tie: bool = False
    has_biases: bool = False
    # If so, it takes YaRN for granted. If not, it passes over `rope_scaling`.
    has_yarn: bool = False


_COMMON_FIELDS = "hidden_act num_key_value_heads max_position_embeddings rms_norm_eps rope_theta tie_word_embeddings"
_GROUPED_EXPERTS = (
    "n_routed_experts num_experts_per_tok moe_intermediate_size n_shared_experts n_group topk_group norm_topk_prob "
    "routed_scaling_factor first_k_dense_replace"
)
_LATENT_ATTENTION = "q_lora_rank kv_lora_rank qk_nope_head_dim qk_rope_head_dim v_head_dim"
_ERNIE_EXPERTS = "moe_num_experts moe_k moe_intermediate_size moe_num_shared_experts moe_layer_start_index"
_QWEN_EXPERTS = "num_experts num_experts_per_tok moe_intermediate_size decoder_sparse_step mlp_only_layers"
_MODELS = {
    "ernie4_5": _Model("ernie", "head_dim", can_tie=True),
    "ernie4_5_moe": _Model("ernie", f"head_dim {_ERNIE_EXPERTS} moe_use_aux_free", can_tie=True),
    "qwen2": _Model("qwen2", "head_dim", can_tie=True, has_biases=True),
    "qwen3": _Model("model", "head_dim", can_tie=True),
    "qwen3_moe": _Model("model", f"head_dim {_QWEN_EXPERTS}"),
    "deepseek_v3": _Model("deepseek_v3", f"{_GROUPED_EXPERTS} {_LATENT_ATTENTION} topk_method", has_yarn=True),
    "glm4_moe": _Model(
        "model", f"head_dim {_GROUPED_EXPERTS} partial_rotary_factor attention_bias use_qk_norm", has_biases=True
    ),
    "gpt_oss": _Model("model", "head_dim num_local_experts num_experts_per_tok", has_biases=True, has_yarn=True),
}
# Its one layer for several of ours.
_FUSED = {
    **dict.fromkeys(["q_proj", "k_proj", "v_proj"], "qkv_proj"),
    **dict.fromkeys(["gate_proj", "up_proj"], "up_gate_proj"),
    **dict.fromkeys(["q_a_proj", "kv_a_proj_with_mqa"], "qkv_a_proj_with_mqa"),
}


def is_listed(architecture: ModelSpec) -> bool:
    return _model_of(architecture) is not None


def fastdeploy_name(architecture: ModelSpec, layer: str) -> str:
    """Of the layer that holds a linear layer of ours, in a family that it lists."""
    path, _, last = layer.removeprefix("model").rpartition(".")
    return f"{_MODELS[_type_of(architecture)].prefix}{path}.{_FUSED.get(last, last)}"


def fastdeploy_warnings(architecture: ModelSpec) -> list[str]:
    """What FastDeploy would not run as it is run here, however the folder is written."""
    if (model := _model_of(architecture)) is None:
        return [
            f"FastDeploy does not list {_type_of(architecture)} among its models, so it may not load this folder; "
            f"it lists {', '.join(_MODELS)}"
        ]
    return [f"FastDeploy will not run this model as it was trained: {gap}" for gap in _gaps(architecture, model)]


def _gaps(architecture: ModelSpec, model: _Model) -> Iterator[str]:
    kind, attention = _type_of(architecture), architecture.layers[0].attention
    if not architecture.is_causal or architecture.extra_weights:
        yield "it only predicts the next token"
    if architecture.tied_embeddings and not model.can_tie:
        yield f"its {kind} does not tie the head to the embedding"
    if not model.has_biases and any(linear.bias for linear in linear_shapes(architecture).values()):
        yield f"its {kind} has no biases in the linear layers"
    ropes = {rotary.rope_type for rotary in architecture.rotaries if rotary}
    if ropes != {"yarn" if model.has_yarn else "default"}:
        yield f"its {kind} " + ("needs a rope_scaling of the type yarn" if model.has_yarn else "ignores rope_scaling")
    if isinstance(attention, LatentAttentionSpec) and not (attention.query_rank and attention.rotary.pairs_neighbours):
        yield f"its {kind} needs q_lora_rank and rope_interleave"
    if kind == "ernie4_5_moe":
        later = architecture.layers[_values(architecture)["moe_layer_start_index"] :]
        if not all(isinstance(layer.mlp, ExpertsSpec) for layer in later):
            yield "it gives experts to every layer from moe_layer_start_index on"


def adapt_for_fastdeploy(folder: Path, architecture: ModelSpec) -> None:
    """Spells out what transformers would take for granted, and takes stacked experts apart. transformers reads both."""
    config, written = read_json_object(folder / "config.json"), read_spec(folder)
    files = open_model(folder, written)
    if is_listed(architecture) and files.form.is_stacked and not architecture.layout.always_stacked:
        tensors = {
            name: LazyTensor(shape, files.stored_type(name) or config["torch_dtype"], partial(files.read, name))
            for name, shape in files.shapes.items()
        }
        with replacing(folder, [file.name for file in folder.glob("model*.safetensors*")], ["config.json"]) as scratch:
            replace(files.form, is_stacked=False).write(scratch, written, tensors, config["torch_dtype"], "huggingface")
    write_json(folder / "config.json", {**config, **_needed_fields(written)})


def _needed_fields(architecture: ModelSpec) -> JsonObject:
    kind = _type_of(architecture)
    # It finds a model by this alone.
    fields: JsonObject = {"architectures": [(WRAPPERS.get(kind) or FAMILIES[kind]).class_name]}
    if (model := _model_of(architecture)) is None:
        return fields
    values = _values(architecture)
    fields |= {name: values[name] for name in f"{_COMMON_FIELDS} {model.fields}".split() if values[name] is not None}
    if model.has_yarn and values["rope"]["rope_type"] == "yarn":
        given = {name: value for name, value in values["rope"].items() if name != "rope_theta" and value is not None}
        fields["rope_scaling"] = {"beta_fast": 32.0, "beta_slow": 1.0, **given, **(values["rope_scaling"] or {})}
    return fields


def _values(architecture: ModelSpec) -> JsonObject:
    """Of the family's fields, whether or not `config.json` has them."""
    family, attention = FAMILIES[_type_of(architecture)].read(architecture.source), architecture.layers[0].attention
    assert isinstance(attention, AttentionSpec)
    values = {**family.fixed, **family.model_dump(), **family.rope, **implied_fields(architecture.source)}
    derived = {"head_dim": attention.head_dim, "num_key_value_heads": attention.kv_heads, "rope": family.rope}
    return {**values, **derived, "mlp_only_layers": values.get("mlp_only_layers") or []}


def fastdeploy_problems(folder: Path) -> list[str]:
    """What the files have that its loader would refuse or misread. What `fastdeploy_warnings` says is not repeated."""
    try:
        config, architecture = read_json_object(folder / "config.json"), read_spec(folder)
        problems = [*_config_problems(config, architecture), *_text_problems(folder, architecture)]
        if not any(folder.glob("model*.safetensors")):
            return [*problems, "the weights are not in safetensors files"]
        open_model(folder, architecture)
        if is_listed(architecture) and not architecture.quantization:
            problems += _weight_problems(TensorFiles(folder, "model"), config, architecture)
    except InputError as error:
        return [str(error)]
    return problems


def _config_problems(config: JsonObject, architecture: ModelSpec) -> Iterator[str]:
    lifted = {**(config.get("text_config") or {}), **config}
    if "dtype" in lifted or "torch_dtype" not in lifted:
        yield "config.json must have torch_dtype and no dtype, which stands for Paddle's layout"
    described = lifted.get("quantization_config")
    if described is not None and not (described.get("quant_method") == "fp8" and described.get("weight_block_size")):
        yield "config.json: the only quantization_config that is read is fp8 with a weight_block_size"
    for name, value in _needed_fields(architecture).items():
        # Without these two, it assumes what transformers does.
        is_implied = name not in lifted and (
            value == [] or (name == "head_dim" and value * config["num_attention_heads"] == architecture.hidden_size)
        )
        if lifted.get(name) != value and not is_implied:
            yield f"config.json: {name} must be given, as {value}"


def _text_problems(folder: Path, architecture: ModelSpec) -> Iterator[str]:
    is_ernie = _type_of(architecture).startswith("ernie")
    if not (folder / (vocabulary := SENTENCEPIECE_MODEL if is_ernie else "tokenizer.json")).exists():
        yield f"{vocabulary} is missing, and no other file serves this family; put the base model's in the source"
    if not read_json_object(folder / "tokenizer_config.json", optional=True).get("chat_template"):
        yield "tokenizer_config.json has no chat_template, so chats would be refused"
    if read_json_object(folder / "generation_config.json", optional=True).get("eos_token_id") in (None, []):
        yield "generation_config.json has no eos_token_id, so answers would stop only at the tokenizer's EOS"


def _weight_problems(files: TensorFiles, config: JsonObject, architecture: ModelSpec) -> Iterator[str]:
    """It passes over a tensor whose name it does not know, and leaves that weight as it was allocated."""
    is_stacked = architecture.layout.always_stacked
    wanted = {name: shape for name, shape in weight_shapes(architecture).items() if ".experts." not in name}
    for name, shape in (wanted if is_stacked else weight_shapes(architecture)).items():
        if files.shapes.get(name) != shape:
            yield f"the weights have no {name} of the shape {list(shape)}"
            return
    if not (scaling := architecture.layout.scaling) or scaling.method != "fp8":
        return
    patterns = config["quantization_config"].get("modules_to_not_convert") or []
    unconverted = re.compile("|".join(translate(p + end) for p in patterns for end in ("", ".*")) or "(?!)")
    for linear in linears_and_float_layers(architecture)[0]:
        weight, theirs = f"{linear.name}.weight", fastdeploy_name(architecture, linear.name)
        is_fp8 = weight in files.shapes and files.kind(weight) == "F8_E4M3"
        if is_fp8 != (linear.is_expert or not unconverted.match(theirs)):
            yield f"{linear.name} is {'in FP8' if is_fp8 else 'float'}, but would not be loaded as such"
            return


def _type_of(architecture: ModelSpec) -> str:
    return (architecture.layout.wrapper or architecture.source)["model_type"]


def _model_of(architecture: ModelSpec) -> _Model | None:
    return _MODELS.get(_type_of(architecture))
