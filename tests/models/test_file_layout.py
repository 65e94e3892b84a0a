"""Reading a folder's tensors by our names, and saving them back."""

import shutil
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

from paddle_sft import InputError, load_model
from paddle_sft.errors import RunError
from paddle_sft.formats.file_layout import FileLayout, Naming
from paddle_sft.formats.tensor_writing import LazyTensor
from paddle_sft.loading.description import read_spec
from paddle_sft.models.families import parse_architecture, read_architecture
from paddle_sft.models.model_files import FolderForm, open_model
from paddle_sft.models.shapes import weight_shapes
from tests.support import toys
from tests.support.families import config_of, write_family
from tests.support.layouts import config_in, contents, rewrite, tensors_in, to_fp8, to_mxfp4, to_paddle

WRAPPED = {
    "model_type": "mistral3",
    "text_config": {**toys.LLAMA, "model_type": "mistral", "architectures": None},
}
OTHER = {"vision_tower.weight": np.ones((2, 3), np.float16), "vision_tower.position_ids": np.arange(4)}


def opened(folder):
    return open_model(folder, read_architecture(folder))


def assert_reads(files, expected):
    """Whole, and in random parts as the ranks ask for them."""
    random = np.random.default_rng(0)
    assert files.shapes == {name: array.shape for name, array in expected.items()}
    for name, array in expected.items():
        np.testing.assert_array_equal(files.read(name), array, err_msg=name)
        for _ in range(3):
            index = tuple(slice(*sorted(random.integers(0, size + 1, 2).tolist())) for size in array.shape)
            np.testing.assert_array_equal(files.read(name, index), array[index], err_msg=f"{name} {index}")


def saved_with(layout, folder, **changes):
    """A mixture whose experts have biases. Gives its spec and its tensors by our names."""
    plain = parse_architecture({**toys.LLAMA, **toys.MIXTRAL, **changes})
    layers = [replace(one, mlp=replace(one.mlp, expert=replace(one.mlp.expert, bias=True))) for one in plain.layers]
    spec, random = replace(plain, layers=tuple(layers), layout=layout), np.random.default_rng(0)
    ours = {name: random.normal(size=shape).astype(np.float32) for name, shape in weight_shapes(spec).items()}
    tensors = {name: LazyTensor.of(array) for name, array in ours.items()}
    FolderForm(layout.namings[0]).write(folder, spec, tensors, "float32", "huggingface")
    return spec, ours


@pytest.mark.parametrize("stacking", ["gate_first", "interleaved"])
def test_stacked_and_renamed_experts_are_read_back_whole_and_in_parts(tmp_path, stacking):
    naming = Naming(
        "model.decoder.", renames=(("layers.*.block_sparse_moe.experts", "layers.*.experts"), ("norm", "last"))
    )
    spec, ours = saved_with(FileLayout((naming,), stacking, always_stacked=True), tmp_path)
    stored = tensors_in(tmp_path)
    gate, up = (ours[f"model.layers.1.block_sparse_moe.experts.3.{name}.weight"] for name in ("w1", "w3"))
    expert = stored["model.decoder.layers.1.experts.gate_up_proj"][3]
    halves = (expert[:48], expert[48:]) if stacking == "gate_first" else (expert[:, ::2].T, expert[:, 1::2].T)
    np.testing.assert_array_equal(halves, (gate, up))
    assert {"model.decoder.last.weight", "model.decoder.layers.0.experts.down_proj_bias"} < stored.keys()
    assert_reads(open_model(tmp_path, spec), ours)
    assert [spec.layout.our_name(spec.layout.module_name(name)) for name in ours] == list(ours)


@pytest.mark.parametrize("block", [[5, 7], [128, 128], None])
def test_fp8_is_read_as_its_values_times_the_scale_of_their_block(tmp_path, block):
    expected = to_fp8(toys.write_model(tmp_path), block, activation_scheme="static")
    assert_reads(opened(tmp_path), expected)


def test_mxfp4_is_read_as_the_floats_that_it_stands_for(tmp_path):
    layout = FileLayout(stacking="interleaved", always_stacked=True)
    spec, _ = saved_with(layout, tmp_path, intermediate_size=96)
    floats = to_mxfp4(tmp_path)
    scaling = read_architecture(tmp_path).layout.scaling
    plain = open_model(rewrite(shutil.copytree(tmp_path, tmp_path / "plain"), floats), spec)
    scaled = open_model(tmp_path, replace(spec, layout=replace(layout, scaling=scaling)))
    assert_reads(scaled, {name: plain.read(name) for name in plain.shapes})


@pytest.mark.parametrize(
    ("config", "complaint"),
    [
        ({"quant_method": "fp8", "weight_block_size": [4, 4]}, r"needs \S+_scale_inv of the shape"),
        ({"quant_method": "fp8", "weight_block_size": [0, 4]}, "weight_block_size must be two sizes"),
        (None, "is F8_E4M3; use an unquantized model"),
    ],
)
def test_fp8_that_does_not_fit_its_config_is_refused(tmp_path, config, complaint):
    to_fp8(toys.write_model(tmp_path), [8, 8])
    toys.edit_json(tmp_path / "config.json", quantization_config=config)
    with pytest.raises(InputError, match=complaint):
        opened(tmp_path)


def save_again(folder, target):
    """Without Paddle, in bfloat16 but for the tensors that are float32."""
    files = opened(folder)
    tensors = {name: LazyTensor.of(files.read(name)) for name in files.shapes}
    target.mkdir()
    files.form.write(target, read_architecture(folder), tensors, "bfloat16", "huggingface")
    return target


def test_a_prediction_layer_in_fp8_is_carried_along_as_floats(tmp_path):
    folder = write_family(tmp_path / "fp8", "deepseek_v3", num_nextn_predict_layers=1)
    name = "model.layers.2.eh_proj.weight"
    rewrite(folder, {**tensors_in(folder), name: np.random.default_rng(0).normal(size=(32, 64)).astype(np.float32)})
    floats = to_fp8(folder, [8, 8])
    saved = tensors_in(save_again(folder, tmp_path / "saved"))
    assert saved.keys() == floats.keys()
    assert saved[name].tobytes() == floats[name].astype(ml_dtypes.bfloat16).tobytes()


SQUARE = {"head_dim": 8, "num_key_value_heads": 4, "intermediate_size": 32, "vocab_size": 32, "use_bias": False}
PADDLE_FIELDS = {"use_rmsnorm": True, "fuse_rope": True, "moe_capacity": [64, 64, 64], "moe_use_aux_free": True}


@pytest.mark.parametrize(
    ("prefix", "joins"), [("ernie.", True), ("model.", True), ("ernie.", False), ("model.", False)]
)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("case", "changes"),
    [("ernie4_5", {}), ("ernie4_5", {**SQUARE, "tie_word_embeddings": False}), ("ernie4_5_moe", {})],
    ids=["biases", "square", "experts"],
)
def test_ernies_paddle_form_is_read_and_saved_as_the_pt_form(tmp_path, case, changes, dtype, prefix, joins):
    pt, random = write_family(tmp_path / "pt", case, **changes), np.random.default_rng(0)
    ours, spec = {name: array.astype(dtype) for name, array in tensors_in(pt).items()}, read_architecture(pt)
    shapes = {"mtp_linear_proj.0": (32, 64), "mtp_block.0.mlp.gate_proj": (48, 32), "mtp_block.0.mlp.up_proj": (48, 32)}
    mtp = {f"model.{name}.weight": random.normal(size=shape).astype(dtype) for name, shape in shapes.items()}
    whole = {**ours, **(mtp if spec.mixtures else {})}
    assert_reads(opened(rewrite(pt, whole)), ours)
    folder = shutil.copytree(pt, tmp_path / "paddle")
    experts = (
        {"moe_num_shared_experts": 2, "moe_layer_start_index": 1, "moe_layer_interval": 1} if spec.mixtures else {}
    )
    fields = {**PADDLE_FIELDS, **experts, "tie_word_embeddings": spec.tied_embeddings}
    rewrite(folder, to_paddle(whole, prefix, joins, spec.tied_embeddings), "np", **fields)
    assert_reads(opened(folder), ours)
    saved = save_again(folder, tmp_path / "saved")
    assert contents(saved) == contents(pt)
    # FastDeploy needs this one.
    assert config_in(saved).keys() & PADDLE_FIELDS.keys() == ({"moe_use_aux_free"} if spec.mixtures else set())


def test_ernies_own_config_is_saved_as_transformers_needs_it():
    given = {**config_of("ernie4_5"), "architectures": ["Ernie4_5_ForCausalLM"], "use_rmsnorm": True}
    saved = parse_architecture(given).config_json("float32")
    # Its tools do not tie unless told to, and transformers does.
    assert (saved["architectures"], saved["tie_word_embeddings"]) == (["Ernie4_5ForCausalLM"], False)
    for name, value in {"use_rmsnorm": False, "compression_ratio": 2, "moe_gate_act": "sigmoid"}.items():
        with pytest.raises(InputError, match=f"{name}: {value!r} is not implemented"):
            parse_architecture({**given, name: value})


@pytest.fixture
def wrapped(tmp_path):
    folder = toys.write_model(tmp_path / "wrapped", **WRAPPED["text_config"])
    tensors = {f"language_model.{name}": array for name, array in tensors_in(folder).items()}
    (folder / "config.json").write_text("{}")
    (folder / "README.md").write_text("the model's")
    return rewrite(folder, {**tensors, **OTHER}, **WRAPPED, eos_token_id=[2, 9])


def test_a_multimodal_model_can_be_saved_over_itself_again_and_again(wrapped):
    before, (model, _) = tensors_in(wrapped), load_model(wrapped, device="cpu")
    assert model.stop_token_ids == {2, 9}
    for dtype in ("float16", "float32"):
        model.save_pretrained(wrapped, dtype)
    toys.assert_same_tensors(tensors_in(wrapped), before, 0)
    assert config_in(wrapped)["text_config"]["torch_dtype"] == "float32"


def test_a_users_readme_stays_and_a_source_that_is_gone_is_named(wrapped, tmp_path):
    model, _ = load_model(wrapped, device="cpu")
    (tmp_path / "README.md").write_text("mine")
    model.save_pretrained(tmp_path)
    assert (tmp_path / "README.md").read_text() == "mine"
    shutil.rmtree(wrapped)
    with pytest.raises(RunError, match="wrapped no longer has the tensors"):
        model.save_pretrained(tmp_path)
    assert OTHER.keys() < tensors_in(tmp_path).keys()


@pytest.mark.parametrize("outer", [{}, {"tie_word_embeddings": True}])
def test_a_multimodal_model_is_tied_if_its_files_hold_no_head_of_its_own(wrapped, outer):
    tensors, head = tensors_in(wrapped), "language_model.lm_head.weight"
    assert not read_spec(rewrite(wrapped, tensors, **outer)).tied_embeddings
    tensors[head] = tensors["language_model.model.embed_tokens.weight"]
    assert read_spec(rewrite(wrapped, tensors)).tied_embeddings
    del tensors[head]
    assert open_model(wrapped, read_spec(rewrite(wrapped, tensors))).form.carried.keys() == OTHER.keys()


def test_a_carried_tensor_of_an_unknown_type_is_refused_as_the_model_loads(wrapped):
    rewrite(wrapped, {**tensors_in(wrapped), "vision_tower.waves": np.ones(2, np.complex64)})
    with pytest.raises(InputError, match="C64"):
        opened(wrapped)


def test_a_stray_tensor_inside_the_text_model_is_not_carried(wrapped):
    rewrite(wrapped, {**tensors_in(wrapped), "language_model.model.layers.2.weight": np.ones(2, np.float32)})
    with pytest.raises(InputError, match=r"no place in the model, the first being language_model\.model\.layers\.2"):
        opened(wrapped)


@pytest.mark.parametrize(
    ("outer", "inner", "is_tied"), [(True, False, True), (False, True, False), (None, True, True), (None, None, False)]
)
def test_the_outer_config_decides_on_tying_if_it_speaks(outer, inner, is_tied):
    outer, inner = ({} if value is None else {"tie_word_embeddings": value} for value in (outer, inner))
    spec = parse_architecture({**WRAPPED, **outer, "text_config": {**WRAPPED["text_config"], **inner}})
    assert spec.tied_embeddings == spec.config_json("float32")["tie_word_embeddings"] == is_tied


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (None, "text_config: must hold"),
        ({"model_type": "mistral3"}, "text_config.model_type: 'mistral3' is not one of mistral, ministral3"),
        ({**WRAPPED["text_config"], "alibi": True}, "text_config.alibi: True is not implemented"),
    ],
)
def test_a_bad_text_config_is_refused_by_name(text, complaint):
    with pytest.raises(InputError, match=complaint):
        parse_architecture({**WRAPPED, "text_config": text})


def test_gemma_3s_published_config_gets_the_sizes_that_it_leaves_out():
    sizes = {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34, "sliding_window": 1024}
    spec = parse_architecture({"model_type": "gemma3", "text_config": sizes})
    attention = spec.layers[0].attention
    assert (spec.vocab_size, spec.tied_embeddings) == (262_208, True)
    assert (attention.heads, attention.kv_heads, attention.head_dim) == (8, 4, 256)
