"""Each family as a GGUF file: what llama.cpp computes from it, what is read back, and what is refused."""

from dataclasses import replace
from functools import partial

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

from paddle_sft import load_model
from paddle_sft.errors import InputError
from paddle_sft.exporting.llama_cpp.architectures import architecture_name, caveats, context_length
from paddle_sft.exporting.llama_cpp.gguf_file import Stored, write_gguf
from paddle_sft.exporting.llama_cpp.reading import GgufWeights
from paddle_sft.exporting.llama_cpp.server import serving
from paddle_sft.exporting.llama_cpp.tensors import file_tensors
from paddle_sft.exporting.llama_cpp.traits import CANDIDATES
from paddle_sft.exporting.llama_cpp.vocabulary import add_vocabulary
from paddle_sft.models.families import parse_architecture
from paddle_sft.models.parameters import load_weights, whole_weights
from paddle_sft.models.shapes import EMBEDDING, weight_shapes
from tests.support import families, toys
from tests.support.adapters import logits_of
from tests.support.families import LONGROPE, YARN

# llama.cpp needs a token for each byte.
TOKENS = ["<unk>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
EXACT = "-t", "1", "-ctk", "f32", "-ctv", "f32", "-fa", "off", "--fit", "off", "--chat-template", "chatml"
ROW = np.random.default_rng(0).integers(3, len(TOKENS), 300)

# With the betas that llama.cpp has built in, and a ramp that lies within a small head.
PLAIN_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
EVERY_LAYER = {"mlp_only_layers": [], "decoder_sparse_step": 1}
EQUAL_HEADS = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "rms_norm_eps": 1e-3}
NO_WINDOW = {"sliding_window": None, "use_sliding_window": False}
# llama.cpp rounds a context up to a multiple of 256.
LONG = {**LONGROPE, "original_max_position_embeddings": 256, "sliding_window": None}
GPT_OSS = {"swiglu_limit": 7.0, "rope_scaling": PLAIN_YARN}
# By name: the architecture, and what is changed in the shared case whose name stands before the colon.
CASES = {
    "llama": ("llama", {}),
    "llama-tied-bfloat16": ("llama", {}),
    "llama-biases-sharded": ("llama", {}),
    "llama3-rope": ("llama", {}),
    "llama-linear-rope-float16": ("llama", {}),
    "llama:yarn": ("llama", {"rope_scaling": {**YARN, "truncate": False}}),
    "mistral": ("llama", {"sliding_window": 20}),
    "ministral": ("llama", {"sliding_window": 20}),
    "ministral3": ("mistral3", {}),
    "ministral3:built-in-yarn": (
        "mistral3",
        {
            "rope_parameters": {
                **PLAIN_YARN,
                "original_max_position_embeddings": 10,
                "rope_theta": 200.0,
                "mscale": 1.0,
                "mscale_all_dim": 1.0,
                "llama_4_scaling_beta": 0.2,
            }
        },
    ),
    "mixtral-sharded": ("llama", {"sliding_window": None}),
    "granite": ("granite", {}),
    "qwen2": ("qwen2", {}),
    "qwen2:wide-heads": ("llama", {"head_dim": 12}),
    "qwen2_moe": ("qwen2moe", {**EVERY_LAYER, **NO_WINDOW, "tie_word_embeddings": True}),
    "qwen3": ("qwen3", {}),
    "qwen3-yarn": ("qwen3", {"rope_scaling": {**PLAIN_YARN, "attention_factor": 1.4}}),
    "qwen3_moe": ("qwen3moe", {**EVERY_LAYER, **NO_WINDOW, "tie_word_embeddings": True}),
    "qwen3_next": ("qwen3next", {**EVERY_LAYER, **EQUAL_HEADS, "attention_bias": False}),
    "qwen3_5_text": ("qwen35", {**EQUAL_HEADS, "layer_types": ["linear_attention", "full_attention"], "head_dim": 16}),
    "qwen3_5_moe_text": ("qwen35moe", {**EQUAL_HEADS, "num_hidden_layers": 4, "full_attention_interval": 3}),
    "ernie4_5": ("llama", {}),
    "ernie4_5:no-biases": ("ernie4_5", {"use_bias": False}),
    "ernie4_5_moe": ("ernie4_5-moe", {"moe_layer_end_index": -1, "moe_norm_min": 1e-12}),
    "smollm3": ("smollm3", {**NO_WINDOW, "num_hidden_layers": 4, "no_rope_layer_interval": 4}),
    "phi3": ("phi3", LONG),
    "gemma2": ("gemma2", {}),
    "gemma2:no-caps": ("gemma2", {"attn_logit_softcapping": None, "final_logit_softcapping": None, **NO_WINDOW}),
    "gemma2:27b": ("gemma2", {"num_hidden_layers": 46, "query_pre_attn_scalar": 8, "rms_norm_eps": 0.25}),
    "gemma3_text": ("gemma3", {}),
    "gemma3_text:27b": ("gemma3", {"num_hidden_layers": 62, "sliding_window_pattern": 6, "rms_norm_eps": 0.25}),
    "gemma4_text": ("gemma4", {"vocab_size_per_layer_input": len(TOKENS)}),
    "gemma4_text-experts": ("gemma4", {"attention_bias": False}),
    "glm4": ("glm4", {}),
    "glm4_moe": ("glm4moe", {"n_group": 3, "topk_group": 2}),
    "olmo2": ("olmo2", {"attention_bias": False, "tie_word_embeddings": True}),
    "olmo3": ("olmo2", {"rope_scaling": {**PLAIN_YARN, "attention_factor": 1.3}}),
    "deepseek_v3": ("deepseek2", {"rope_scaling": {**PLAIN_YARN, "mscale": 1.0, "mscale_all_dim": 0.7}}),
    "deepseek_v3:epsilon": ("deepseek2", {"rope_scaling": PLAIN_YARN, "rms_norm_eps": 0.1, "rope_interleave": False}),
    "deepseek_v3-plain-queries": ("deepseek2", {"attention_bias": False, "tie_word_embeddings": True}),
    "gpt_oss": ("gpt-oss", GPT_OSS),
}


def config_of(name, **changes):
    return {**families.config_of(name.partition(":")[0]), "vocab_size": len(TOKENS), **CASES[name][1], **changes}


def loaded(folder, config):
    toys.write_model(folder, **config)
    if config["num_hidden_layers"] > 40:
        # Such a case is about attention. So many random layers would blow up the rounding of llama.cpp's GELU.
        weights = {name: array * ("down_proj" not in name) for name, array in toys.read_weights(folder).items()}
        save_file(weights, folder / "model.safetensors")
    tokenizer = Tokenizer(models.BPE({token: number for number, token in enumerate(TOKENS)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.add_special_tokens(TOKENS[:3])
    tokenizer.save(str(folder / "tokenizer.json"))
    return load_model(folder, device="cpu")


def weights_of(model):
    return {name: tensor.read() for name, tensor in whole_weights(model, "float32").items()}


def exported(folder, config, kind=GGMLQuantizationType.F32):
    """A random model, and its file."""
    model, tokenizer = loaded(folder, config)
    spec, weights = model.architecture, weights_of(model)
    tensors = {
        one.name: Stored(
            one.shape,
            GGMLQuantizationType.F32 if one.is_float32 else kind,
            partial(one.make, *(weights[source] for source in one.sources)),
        )
        for one in file_tensors(spec)
    }
    write_gguf(folder / "model.gguf", spec, tensors, lambda writer: add_vocabulary(writer, tokenizer, len(TOKENS), []))
    return model, folder / "model.gguf"


def our_log_probabilities(model, ids):
    logits = logits_of(model, ids[None])[0]
    return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)


def their_log_probabilities(server, ids):
    found = server.next_log_probabilities(ids, len(TOKENS))
    return [found[token] for token in range(len(TOKENS))]


@pytest.fixture(scope="module", params=CASES)
def case(request, tmp_path_factory):
    return request.param, *exported(tmp_path_factory.mktemp("gguf"), config_of(request.param))


def test_llama_cpp_gives_our_probabilities_at_every_position(case, llama_server):
    name, model, file = case
    assert gguf.GGUFReader(file).fields["general.architecture"].contents() == CASES[name][0]
    ids = ROW[: min(24, context_length(model.architecture) - 1)]
    with serving(llama_server, file, len(ids), *EXACT) as server:
        theirs = [their_log_probabilities(server, ids[: end + 1]) for end in range(len(ids))]
    # llama.cpp looks GELU up in a table of float16. A tiny delta net magnifies float32's own rounding.
    tolerance = 1e-2 if name.startswith("gemma") else 5e-4 if "linear_key_head_dim" in CASES[name][1] else 1e-4
    np.testing.assert_allclose(theirs, our_log_probabilities(model, ids), rtol=0, atol=tolerance)


def test_reading_back_gives_the_weights(case):
    _, model, file = case
    held, weights = GgufWeights(file, model.architecture), weights_of(model)
    toys.assert_same_tensors({name: held.read(name) for name in weight_shapes(model.architecture)}, weights, 1e-6)
    for name, weight in weights.items():
        index = tuple(slice(size // 3, size) for size in weight.shape)
        np.testing.assert_allclose(held.read(name, index), weight[index], rtol=0, atol=1e-6, err_msg=name)


def test_a_tensor_that_keeps_rows_can_be_made_from_encoded_rows(case):
    _, model, _ = case
    weights = weights_of(model)

    def encoded(array):
        return np.ascontiguousarray(array.astype(np.float16)).view(np.uint8)

    for tensor in file_tensors(model.architecture):
        sources = [weights[name] for name in tensor.sources]
        made = tensor.make(*sources)
        assert (made.shape, made.dtype) == (tensor.shape, np.float32), tensor.name
        if tensor.keeps_rows:
            np.testing.assert_array_equal(tensor.make(*map(encoded, sources)), encoded(made), tensor.name)


def test_every_family_but_opt_has_a_case():
    kinds = {families.config_of(name)["model_type"] for name in families.CASES}
    assert {config_of(name)["model_type"] for name in CASES} == set(CANDIDATES) == kinds - {"opt"}


def test_only_these_matrices_do_not_keep_their_rows():
    def changed(name):
        tensors = file_tensors(parse_architecture(config_of(name)))
        return {one.name.split(".")[2] for one in tensors if not (one.keeps_rows or one.is_float32)}

    assert {name: found for name in CASES if (found := changed(name))} == {
        **{name: {"ssm_out"} for name in ("qwen3_5_text", "qwen3_5_moe_text")},
        # Their `query_pre_attn_scalar` is not that of any published model.
        **{name: {"attn_q"} for name in ("gemma2", "gemma2:no-caps")},
        **{name: {"attn_k_b"} for name in ("deepseek_v3", "deepseek_v3-plain-queries")},
        "deepseek_v3:epsilon": {"attn_k_b", "attn_q_a", "attn_kv_a_mqa"},
    }


def test_with_a_longer_context_longrope_gives_our_probabilities_on_a_long_row(tmp_path, llama_server):
    model, file = exported(tmp_path, config_of("phi3"))
    longer = "--override-kv", "phi3.context_length=int:4096"
    with serving(llama_server, file, len(ROW), *EXACT, *longer) as server:
        theirs = their_log_probabilities(server, ROW)
    np.testing.assert_allclose(theirs, our_log_probabilities(model, ROW)[-1], rtol=0, atol=1e-4)


def test_a_model_loads_a_quantized_file_and_each_value_is_decoded_once(tmp_path, monkeypatch):
    model, file = exported(tmp_path, config_of("mixtral-sharded", intermediate_size=64), GGMLQuantizationType.Q8_0)
    weights = weights_of(model)
    expected = {
        name: weight
        if weight.ndim == 1 or name.endswith(".gate.weight")
        else gguf.dequantize(gguf.quantize(weight, GGMLQuantizationType.Q8_0), GGMLQuantizationType.Q8_0)
        for name, weight in weights.items()
    }
    sizes, dequantize = [], gguf.dequantize

    def counted(*arguments):
        sizes.append((values := dequantize(*arguments)).size)
        return values

    monkeypatch.setattr(gguf, "dequantize", counted)
    monkeypatch.setattr("paddle_sft.models.parameters.TABLE_VALUES_AT_ONCE", 200)
    load_weights(model, GgufWeights(file, model.architecture))
    toys.assert_same_tensors(weights_of(model), expected, 0)
    assert np.abs(expected[EMBEDDING] - weights[EMBEDDING]).max() > 0
    assert sum(sizes) == sum(weight.size for weight in weights.values())


def test_a_file_of_another_model_is_not_read(tmp_path):
    _, file = exported(tmp_path, config_of("llama"))
    with pytest.raises(InputError, match=r"has no blk.0.ffn_gate.weight of the shape \[64, 32\]"):
        GgufWeights(file, parse_architecture(config_of("llama", intermediate_size=64)))


@pytest.mark.parametrize(
    ("name", "changes", "length", "caveat"),
    [
        ("mistral", {}, 20, "sliding_window: llama.cpp's llama has no window, so the file's context is 20 tokens"),
        ("mistral", {"sliding_window": 4096}, 4096, None),
        ("qwen3", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}, 9, "sliding_window: "),
        ("phi3", {}, 256, "long_factor: "),
        ("phi3", {"sliding_window": 100}, 100, "sliding_window: "),
        ("gemma3_text", {}, 4096, None),
        ("gpt_oss", {}, 4096, None),
        ("gpt_oss", {"rope_scaling": None}, 131_072, "truncate: "),
    ],
)
def test_what_llama_cpp_does_otherwise_is_cut_off_or_told(name, changes, length, caveat):
    spec = parse_architecture(config_of(name, **changes))
    assert context_length(spec) == length
    assert [told[: len(caveat or "")] for told in caveats(spec)] == ([caveat] if caveat else [])


SLIDING, FULL = "sliding_attention", "full_attention"


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("llama", {"num_hidden_layers": 513}),
        ("qwen3", {"attention_bias": True}),
        ("qwen3", {"rope_scaling": families.LLAMA3_ROPE}),
        ("qwen3-yarn", {"rope_scaling": YARN}),
        ("qwen2_moe", {"mlp_only_layers": [1]}),
        ("qwen2_moe", {"norm_topk_prob": True}),
        ("qwen2_moe", {"shared_expert_intermediate_size": 0}),
        ("qwen3_moe", {"decoder_sparse_step": 2}),
        ("qwen3_moe", {"norm_topk_prob": False}),
        ("qwen3_moe", {"num_experts": 513}),
        ("qwen3_next", {"linear_value_head_dim": 9}),
        ("qwen3_next", {"full_attention_interval": 4}),
        ("qwen3_5_text", {"layer_types": [FULL, "linear_attention"]}),
        ("ernie4_5_moe", {"moe_layer_end_index": 1}),
        ("ernie4_5_moe", {"moe_layer_interval": 2}),
        ("ernie4_5_moe", {"moe_norm_min": 0.5}),
        ("smollm3", {"no_rope_layer_interval": 2}),
        ("smollm3", {"no_rope_layers": [0, 0, 0, 0]}),
        ("smollm3", {"mlp_bias": True}),
        ("phi3", {"head_dim": 16, "partial_rotary_factor": 0.375}),
        ("gemma2", {"tie_word_embeddings": False}),
        ("gemma3_text", {"layer_types": [FULL, SLIDING]}),
        ("gemma3_text", {"rope_scaling": {**PLAIN_YARN, "attention_factor": 1.3}}),
        ("gemma4_text", {"num_kv_shared_layers": 1}),
        ("gemma4_text", {"per_layer_config": {0: {"head_dim": 8}}, "num_kv_shared_layers": 0}),
        ("olmo2", {"attention_bias": True}),
        ("olmo3", {"rope_theta": 100.0}),
        ("glm4_moe", {"n_shared_experts": 0}),
        ("glm4_moe", {"first_k_dense_replace": 2}),
        ("deepseek_v3", {"q_lora_rank": 16, "num_hidden_layers": 27}),
        ("deepseek_v3", {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}),
        ("gpt_oss", {"swiglu_limit": 1.0}),
        ("gpt_oss", {"attention_bias": False}),
        ("gpt_oss", {"rope_scaling": YARN}),
    ],
    ids=lambda value: value if isinstance(value, str) else next(iter(value)),
)
def test_what_llama_cpp_cannot_compute_is_refused_by_its_field(name, changes):
    with pytest.raises(InputError, match=f"^{next(iter(changes))}: llama.cpp's .*; export to huggingface instead$"):
        architecture_name(parse_architecture(config_of(name, **changes)))


def test_opt_and_diffusion_models_are_refused():
    with pytest.raises(InputError, match=r"^model_type: llama\.cpp does not have opt"):
        architecture_name(parse_architecture(families.config_of("opt")))
    diffusion = replace(parse_architecture(config_of("llama")), notes={"simplex_diffusion": {}})
    with pytest.raises(InputError, match=r"^simplex_diffusion: llama\.cpp cannot sample"):
        architecture_name(diffusion)


@pytest.mark.parametrize(
    ("wrapper", "name"),
    [
        ("gemma3", "gemma3_text"),
        ("gemma4", "gemma4_text"),
        ("mistral3", "ministral3"),
        ("qwen3_5", "qwen3_5_text"),
        ("qwen3_5_moe", "qwen3_5_moe_text"),
    ],
)
def test_a_multimodal_folder_is_described_as_its_text_model(wrapper, name):
    def described(config):
        spec = parse_architecture(config)
        return architecture_name(spec), [(one.name, one.shape, one.sources) for one in file_tensors(spec)]

    assert described({"model_type": wrapper, "text_config": config_of(name)}) == described(config_of(name))
    with pytest.raises(InputError, match=r"^text_config\.num_hidden_layers: "):
        described({"model_type": wrapper, "text_config": config_of(name, num_hidden_layers=513, layer_types=None)})
