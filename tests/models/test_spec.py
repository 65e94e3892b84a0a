"""What follows from a spec, also where its layers differ, and that no switch is taken for Llama's arithmetic."""

from dataclasses import dataclass, replace

import numpy as np
import paddle
import pytest

from paddle_sft import InputError, SFTConfig, load_model
from paddle_sft.inference.compiled_decoding import can_decode_compiled
from paddle_sft.inference.decoding import continue_prompts
from paddle_sft.kernels.norm import rms_norm
from paddle_sft.kernels.selection import choose_operators
from paddle_sft.loading.model import LanguageModel
from paddle_sft.models.families import parse_architecture
from paddle_sft.models.parameters import stored_parameters
from paddle_sft.models.shapes import weight_shapes
from paddle_sft.models.spec import ExpertsSpec, NormSpec
from paddle_sft.models.splitting import layers_of_stage, tensor_parallel_plan
from paddle_sft.models.switches import check_paddlenlp_computes, switches_outside
from paddle_sft.parallel.topology import Topology
from paddle_sft.quantization.layer_plan import plan_layers
from tests.support import toys
from tests.support.adapters import IDS, logits_of
from tests.support.quantizing import Job

PLAIN = parse_architecture(toys.LLAMA)
LAYER = PLAIN.layers[0]


@dataclass(frozen=True)
class OtherNorm(NormSpec):
    pass


def with_attention(**changes):
    return replace(LAYER, attention=replace(LAYER.attention, **changes))


def random_model(spec):
    choose_operators("cpu", "float32")
    model, random = LanguageModel(spec, Topology()), np.random.default_rng(0)
    for parameter in model.parameters():
        parameter.set_value(random.normal(parameter.ndim == 1, 0.3, parameter.shape).astype(np.float32))
    model.eval()
    return model


def has_compiled_operators():
    return rms_norm.form_for(paddle.ones([1])) is rms_norm.forms["cpu"]


UNLIKE_LAYERS = (
    with_attention(window=3, rotary=replace(LAYER.attention.rotary, theta=50.0), qkv_bias=True),
    replace(with_attention(heads=6, kv_heads=3, score_scale=0.1), residual_scale=0.4),
    replace(LAYER, mlp_norm=replace(LAYER.mlp_norm, name="ln"), mlp=replace(LAYER.mlp, intermediate_size=20)),
)
MIXTURE = replace(LAYER, mlp=ExpertsSpec("mlp", 3, 2, replace(LAYER.mlp, name="experts")))
UNKNOWN = {
    "rope_type=other": with_attention(rotary=replace(LAYER.attention.rotary, rope_type="other")),
    "OtherNorm": replace(LAYER, mlp_norm=OtherNorm(**vars(LAYER.mlp_norm))),
}


class Greedy:
    def __init__(self):
        self.seen = []

    def next_token(self, logits):
        self.seen.append(logits)
        return int(logits.argmax())


@pytest.mark.parametrize("layers", [UNLIKE_LAYERS, (*UNLIKE_LAYERS, MIXTURE)], ids=["dense", "with-experts"])
def test_layers_may_differ_and_decode_with_a_cache_as_without(layers):
    spec = replace(PLAIN, layers=layers, embedding_scale=3.0, logit_scale=0.5)
    model, sampler = random_model(spec), Greedy()
    assert [(name, s.shape) for name, s in stored_parameters(model).items()] == list(weight_shapes(spec).items())
    assert can_decode_compiled(model) == (has_compiled_operators() and not spec.mixtures)
    with model.evaluating():
        (answer,) = continue_prompts(model, [IDS], [sampler], set(), 6)
    np.testing.assert_allclose(sampler.seen, logits_of(model, IDS + answer)[len(IDS) - 1 : -1], atol=1e-4)


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3", "granite", "ministral", "mixtral"])
def test_dense_families_like_llama_decode_compiled(tmp_path, family):
    model, _ = load_model(toys.write_model(tmp_path, model_type=family, architectures=None))
    assert can_decode_compiled(model) == (has_compiled_operators() and family != "mixtral")


@pytest.mark.parametrize("key", ["load_in_4bit", "load_in_8bit", "saved"])
def test_a_model_that_is_loaded_as_integers_decodes_compiled(llama, tmp_path, key):
    if key == "saved":
        (job := Job(llama, quant_type="wint8", do_gptq=False)).run()
    folder, settings = (job.save(tmp_path), {}) if key == "saved" else (llama, {key: True})
    model, sampler = load_model(folder, do_train=False, **settings)[0], Greedy()
    assert can_decode_compiled(model) == has_compiled_operators()
    with model.evaluating():
        (answer,) = continue_prompts(model, [IDS], [sampler], set(), 6)
    np.testing.assert_allclose(sampler.seen, logits_of(model, IDS + answer)[len(IDS) - 1 : -1], atol=1e-4)


@pytest.mark.parametrize("switch", UNKNOWN)
def test_a_switch_that_no_list_names_is_never_computed_as_llama(switch):
    model = random_model(replace(PLAIN, layers=(LAYER, UNKNOWN[switch])))
    assert not can_decode_compiled(model)
    with pytest.raises(InputError, match=f"save_format: PaddleNLP does not compute {switch}"):
        check_paddlenlp_computes(model.architecture)


def test_granite_is_not_saved_for_paddlenlp():
    with pytest.raises(InputError, match="save_format: PaddleNLP does not compute the family granite"):
        check_paddlenlp_computes(parse_architecture({**toys.LLAMA, **toys.GRANITE}))


def test_a_field_counts_as_a_switch_once_it_leaves_its_default():
    spec = replace(PLAIN, layers=UNLIKE_LAYERS, logit_scale=0.5)
    assert switches_outside(PLAIN, {}) == []
    assert switches_outside(spec, {type(LAYER.attention): "window qkv_bias"}) == [
        "score_scale",
        "residual_scale",
        "logit_scale",
    ]


def test_the_parallel_plan_leaves_the_router_whole_and_gives_each_layer_one_stage():
    spec = replace(PLAIN, layers=(*UNLIKE_LAYERS, MIXTURE, LAYER))
    plan = {name: part.split for name, part in tensor_parallel_plan(spec).items()}
    assert [
        plan.get(f"model.layers.3.mlp.{name}") for name in ("gate", "experts.2.up_proj", "experts.2.down_proj")
    ] == [
        None,
        "column",
        "row",
    ]
    assert [list(layers_of_stage(spec, stage, 3)) for stage in range(3)] == [[0, 1], [2, 3], [4]]


def test_quantization_finds_routers_and_fused_layers_whatever_their_names():
    dense = replace(LAYER, mlp=replace(LAYER.mlp, names=("gate", "up", "down")))
    mixture = replace(LAYER, mlp=ExpertsSpec("moe", 2, 1, replace(dense.mlp, name="routed")))
    plan = plan_layers(replace(PLAIN, layers=(dense, mixture)), SFTConfig(quant_type="a8w8"))
    assert plan.float_layers == ["model.layers.1.moe.gate"]
    assert "quantized experts" in plan.notes()[0]
    units = {}
    for linear in plan.linears:
        units.setdefault(linear.unit, []).append(linear.name.rpartition(".")[2])
    attention = [["q_proj", "k_proj", "v_proj"], ["o_proj"]]
    assert list(units.values()) == [*attention, ["gate", "up"], ["down"], *attention, ["gate", "up", "down"] * 2]
