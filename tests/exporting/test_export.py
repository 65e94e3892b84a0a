"""`export` as a user runs it: each kind of source and of file, its check of itself, and what a failure leaves."""

import json
import shutil

import gguf
import numpy as np
import pytest

from paddle_sft import export, load_model
from paddle_sft.commands.main import main
from paddle_sft.errors import RunError
from paddle_sft.exporting.llama_cpp.reading import GgufWeights
from paddle_sft.models.packed_linear import packed_layers
from paddle_sft.workflows import exporting
from tests.exporting.test_gguf_families import config_of
from tests.support import chats, toys
from tests.support.adapters import logits_of
from tests.support.running import flags, launch_jobs, make_trainer
from tests.support.vocabularies import CORPUS, write_byte_level

WORDS = " ".join(CORPUS).split()
SIZES = {"vocab_size": 1024, "eos_token_id": 1, "hidden_size": 64, "intermediate_size": 96}


def rows_of(count, seed):
    random = np.random.default_rng(seed)
    return [{side: " ".join(random.choice(WORDS, 12)) for side in ("prompt", "completion")} for _ in range(count)]


def write_base(folder, **changes):
    return write_byte_level(toys.write_model(folder, **{**SIZES, **changes}))


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return write_base(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rows")
    return {
        "dataset_name_or_path": toys.write_rows(folder / "train.jsonl", rows_of(16, 0)),
        "eval_dataset": toys.write_rows(folder / "dev.jsonl", rows_of(4, 1)),
    }


@pytest.fixture
def exported(command, base, data, tmp_path):
    def run(name="out", model=base, **settings):
        given = {"model_name_or_path": model, "eval_dataset": data["eval_dataset"], **settings}
        given = {"llama_cpp": False, **given} if "gguf_type" in given or given.get("export_format") == "gguf" else given
        return command("export", **given, output_dir=tmp_path / name)

    return run


def types_in(result):
    return {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(result["file"]).tensors}


def files_in(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.is_file() and file.name[0] != "."}


@pytest.mark.parametrize(
    ("gguf_type", "least", "most"),
    [("f32", 0, 1e-6), ("f16", 0, 1e-5), ("bf16", 0, 1e-3), ("q8_0", 1e-6, 1e-3), ("q4_0", 1e-2, 0.5)],
)
def test_a_file_is_read_back_and_measured(exported, command, base, data, tmp_path, gguf_type, least, most):
    result = exported(gguf_type=gguf_type)
    (source,) = command("ppl", model_name_or_path=base, dataset_name_or_path=data["eval_dataset"])["results"]
    file = tmp_path / "out" / f"model-{gguf_type}.gguf"
    assert (result["file"], result["bytes"], result["checked_in"]) == (str(file), file.stat().st_size, "paddle_sft")
    assert types_in(result)["blk.1.ffn_down.weight"] == gguf_type.upper()
    assert result["ppl_before"] == pytest.approx(source["ppl"], rel=1e-6)
    assert least <= result["kl"] < most
    assert f'FROM "./{file.name}"' in (file.parent / "Modelfile").read_text()
    assert file.name in (file.parent / "README.md").read_text()
    assert json.loads((file.parent / "all_results.json").read_text()) == result


@pytest.mark.parametrize("gguf_type", ["f32", "q4_0", "iq4_nl", "q4_k_m"])
def test_llama_cpp_measures_what_we_read_back(exported, data, llama_server, tmp_path, gguf_type):
    model = write_base(tmp_path / "base", hidden_size=256, intermediate_size=256, num_hidden_layers=1)
    settings = {"model": model, "gguf_type": gguf_type, **({} if gguf_type == "f32" else {**data, "ptq_step": 1})}
    ours, theirs = exported("ours", **settings), exported("theirs", **settings, llama_cpp=llama_server.parent)
    assert (ours["checked_in"], theirs["checked_in"]) == ("paddle_sft", "llama.cpp")
    # With integer weights, llama.cpp also rounds the activations to 8 bits.
    assert theirs["ppl_after"] == pytest.approx(ours["ppl_after"], rel=1e-5 if gguf_type == "f32" else 5e-3)
    assert theirs["kl"] == pytest.approx(ours["kl"], abs=1e-6 if gguf_type == "f32" else 1e-3)
    if gguf_type == "q4_k_m":
        assert set(types_in(theirs).values()) == {"F32", "Q4_K", "Q6_K"}


@pytest.mark.parametrize("gguf_type", ["q4_0", "iq4_nl"])
def test_calibration_beats_rounding_and_its_integers_are_those_of_the_file(exported, data, monkeypatch, gguf_type):
    plain, calibrated, calibrate = exported("plain", gguf_type=gguf_type), [], exporting.ExportRun.calibrate

    def kept(run, model, *arguments):
        calibrated.append(model)
        return calibrate(run, model, *arguments)

    monkeypatch.setattr(exporting.ExportRun, "calibrate", kept)
    result = exported(gguf_type=gguf_type, **data, per_device_train_batch_size=1, tune_scales=True)
    assert result["methods"] == ["do_gptq", "gptq_refine", "tune_scales"]
    assert (result["kl"] < plain["kl"], result["bytes"]) == (True, pytest.approx(plain["bytes"], abs=32))
    assert "without calibration" in str(plain["notes"])
    held = GgufWeights(result["file"], calibrated[0].architecture)
    for name, layer in packed_layers(calibrated[0]):
        np.testing.assert_array_equal(held.read(f"{name}.weight"), layer.float_weight().numpy().T, name)


@pytest.mark.parametrize(
    ("settings", "kind"),
    [({"quant_type": "w4a16"}, "Q4_0"), ({"quant_type": "w4a16", "symmetric": False}, "Q5_0"), ({}, "Q8_0")],
)
def test_a_quantized_folder_keeps_its_integers(exported, command, refusal, base, data, tmp_path, settings, kind):
    folder, settings = (
        tmp_path / "small",
        {"quant_type": "wint8", "do_gptq": False, "save_dtype": "float16", **settings},
    )
    command("quantize", model_name_or_path=base, **data, **settings, output_dir=folder)
    result, model = exported(model=folder, export_format="gguf"), load_model(folder)[0]
    held = GgufWeights(result["file"], model.architecture.with_quantization(None))
    assert (types_in(result)["blk.0.attn_q.weight"], result["methods"]) == (kind, [])
    for name, layer in packed_layers(model):
        np.testing.assert_array_equal(held.read(f"{name}.weight"), layer.float_weight().numpy().T, name)
    again = {"model_name_or_path": folder, "gguf_type": "iq4_nl", "output_dir": tmp_path / "again"}
    assert "a second time" in refusal("export", **again)


@pytest.mark.parametrize("lora", [False, True])
def test_a_run_and_its_checkpoint_are_exported_with_their_tuning(exported, base, tmp_path, lora):
    settings = {"max_steps": 2, "save_steps": 2, "lora": lora, "system": "Be brief."}
    (trainer := make_trainer(base, rows_of(8, 2), output_dir=tmp_path / "run", **settings)).train()
    assert np.abs(logits_of(trainer.model) - logits_of(base)).max() > 0.01
    for name, source in {"final": tmp_path / "run", "checkpoint": tmp_path / "run/checkpoint-2"}.items():
        assert exported(name, source)["kl"] < 1e-6
        np.testing.assert_allclose(logits_of(tmp_path / name), logits_of(trainer.model), atol=1e-4)
    result = exported("file", tmp_path / "run", gguf_type="f32")
    assert result["kl"] < 1e-6
    assert "Be brief." in gguf.GGUFReader(result["file"]).fields["tokenizer.chat_template"].contents()


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_a_fastdeploy_folder_keeps_the_precision_and_warns_of_other_families(tmp_path, family):
    names = {"model_type": family, "architectures": [f"{family.title()}ForCausalLM"], "head_dim": 16}
    model = write_base(tmp_path / "base", stored_as="bfloat16", **names)
    result = export(model_name_or_path=str(model), export_format="fastdeploy", output_dir=str(tmp_path / "out"))
    config = json.loads((tmp_path / "out/config.json").read_text())
    assert (config["torch_dtype"], "dtype" in config) == ("bfloat16", False)
    assert ("FastDeploy" in str(result["notes"])) == (family == "llama")
    assert (result["kl"] < 1e-6, result["measured_on"]) == (True, "the built-in sample")


def test_two_ranks_write_the_file_of_one_process(exported, base, data, tmp_path):
    settings = {"gguf_type": "q4_0", "llama_cpp": False, **data, "ptq_step": 2, "tune_scales": True, "tune_step": 4}
    job = flags(model_name_or_path=base, **settings, per_device_train_batch_size=2, output_dir=tmp_path / "two/out")
    launch_jobs(2, tmp_path, [[["export", *job]]])
    alone, architecture = exported(**settings, per_device_train_batch_size=4), load_model(base)[0].architecture
    one, two = (GgufWeights(file, architecture) for file in (alone["file"], tmp_path / "two/out/model-q4_0.gguf"))
    for name in toys.read_weights(base):
        # The ranks add the tuning's gradients in another order, which may move a float16 scale by one step.
        np.testing.assert_allclose(two.read(name), one.read(name), rtol=1e-3, err_msg=name)


def negate_a_weight(monkeypatch):
    write = exporting.write_gguf

    def spoiled(path, architecture, tensors, describe):
        norm = tensors["output_norm.weight"]
        write(path, architecture, {**tensors, "output_norm.weight": norm._replace(read=lambda: -norm.read())}, describe)

    monkeypatch.setattr(exporting, "write_gguf", spoiled)


def change_a_key(name, value):
    def spoil(monkeypatch):
        add = exporting.add_vocabulary

        def spoiled(writer, *arguments):
            add(writer, *arguments)
            writer.kv_data[0][name].value = value

        monkeypatch.setattr(exporting, "add_vocabulary", spoiled)

    return spoil


@pytest.mark.parametrize(
    ("spoil", "gguf_type", "in_engine", "complaint"),
    [
        (negate_a_weight, "f16", False, "model.norm.weight reads back"),
        (negate_a_weight, "q4_0", False, "model.norm.weight reads back"),
        (change_a_key("tokenizer.chat_template", "{{ messages[0].content }}"), "f16", False, "prompt|template"),
        (change_a_key("llama.rope.freq_base", 3.0), "f32", True, "llama.cpp's predictions"),
    ],
)
def test_a_mismatch_is_an_error_and_the_earlier_export_stays(
    exported, base, tmp_path, monkeypatch, request, spoil, gguf_type, in_engine, complaint
):
    engine = in_engine and str(request.getfixturevalue("llama_server").parent)
    exported(gguf_type="bf16")
    before, places = files_in(tmp_path / "out"), {"model_name_or_path": str(base), "output_dir": str(tmp_path / "out")}
    spoil(monkeypatch)
    with pytest.raises(RunError, match=f"was not kept: .*({complaint})"):
        export(**places, gguf_type=gguf_type, llama_cpp=engine, overwrite_output_dir=True)
    assert files_in(tmp_path / "out") == before
    assert [file.name for file in (tmp_path / "out").rglob("*.gguf")] == ["model-bf16.gguf"]


@pytest.mark.parametrize(
    ("file", "changes", "complaint"),
    [("config.json", {"rms_norm_eps": 9.0}, "a KL of"), ("generation_config.json", {"eos_token_id": 7}, "stop tokens")],
)
def test_a_folder_that_differs_is_not_kept(base, tmp_path, monkeypatch, file, changes, complaint):
    def spoiled(folder, *arguments, write=exporting.write_merged):
        write(folder, *arguments)
        toys.edit_json(folder / file, **changes)

    monkeypatch.setattr(exporting, "write_merged", spoiled)
    with pytest.raises(RunError, match=complaint):
        export(model_name_or_path=str(base), output_dir=str(tmp_path / "out"))
    assert not list(tmp_path.rglob("*.safetensors"))


@pytest.mark.parametrize("failure", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_a_failed_or_stopped_export_leaves_no_file_and_runs_again(exported, base, data, tmp_path, monkeypatch, failure):
    def fail(*_):
        raise failure

    given = {"model_name_or_path": base, "eval_dataset": data["eval_dataset"], "gguf_type": "f16", "llama_cpp": False}
    with monkeypatch.context() as patch:
        patch.setattr(gguf.GGUFWriter, "write_tensor_data", fail)
        assert main(["export", *flags(**given, output_dir=tmp_path / "out")]) not in (0, 2)
    assert not list(tmp_path.rglob("*.gguf"))
    assert exported(gguf_type="f16")["kl"] < 1e-5


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"gguf_type": "q3_k"}, "gguf_type: "),
        ({"gguf_type": "f16", "export_format": "fastdeploy"}, "is for export_format gguf"),
        ({"gguf_type": "q4_0", "do_gptq": True}, "needs data to calibrate on"),
        ({"gguf_type": "f16", "tune_scales": True}, "tune_scales"),
        ({"gguf_type": "q4_0", "merge_base": "quantized"}, "would round the base twice"),
        ({"gguf_type": "q4_0", "quant_type": "w4a16"}, "quant_type"),
        ({"gguf_type": "f16", "llama_cpp": "/nowhere"}, "there is no llama-server in /nowhere"),
        ({"gguf_type": "q8_0", "skip_list_names": "nothing"}, "no layer has 'nothing'"),
    ],
)
def test_bad_keys(refusal, base, tmp_path, settings, complaint):
    assert complaint in refusal("export", model_name_or_path=base, output_dir=tmp_path / "out", **settings)
    assert not (tmp_path / "out").exists()


def test_it_replaces_no_model_and_no_file_of_another_type(exported, refusal, base, tmp_path):
    given = {"model_name_or_path": base, "gguf_type": "q8_0"}
    model = shutil.copytree(base, tmp_path / "model")
    assert "holds a model" in refusal("export", **given, output_dir=model, overwrite_output_dir=True)
    exported(gguf_type="f16")
    assert "holds Modelfile; " in refusal("export", **given, output_dir=tmp_path / "out")
    exported(gguf_type="q8_0", overwrite_output_dir=True)
    exported(overwrite_output_dir=True)
    assert files_in(tmp_path / "out").keys() >= {"model-f16.gguf", "model-q8_0.gguf", "Modelfile", "config.json"}


def test_tools_that_llama_cpp_rewrites_are_a_note(exported, llama_server, tmp_path):
    function = {"parameters": {"type": "object", "properties": {}}, "name": "tide", "strict": True}
    called = [chats.says("", chats.call(37.7749295)), chats.result("Low"), chats.says("Low")]
    row = {"messages": [*chats.chat("When?"), *called], "tools": [{"type": "function", "function": function}]}
    rows = toys.write_rows(tmp_path / "tools.jsonl", [row])
    trainer = make_trainer(write_base(tmp_path / "base"), [row], output_dir=tmp_path / "run", max_steps=1)
    trainer.train()
    result = exported(model=tmp_path / "run", gguf_type="f32", eval_dataset=rows, llama_cpp=llama_server.parent)
    assert "llama.cpp rewrites the tools" in str(result["notes"])


def test_a_text_that_fills_longropes_short_context_passes(exported, llama_server, tmp_path):
    model = write_base(tmp_path / "base", **{**config_of("phi3"), "vocab_size": 1024, "hidden_size": 32})
    (tmp_path / "long.txt").write_text(" ".join(WORDS * 3))
    given = {"gguf_type": "f32", "eval_dataset": tmp_path / "long.txt", "llama_cpp": llama_server.parent}
    assert exported(model=model, **given)["kl"] < 1e-5


def test_a_tied_head_can_be_skipped_and_one_row_is_enough_to_measure_on(command, tmp_path):
    given = {"model_name_or_path": write_base(tmp_path / "base", tie_word_embeddings=True), "llama_cpp": False}
    given |= {"gguf_type": "q8_0", "skip_list_names": "lm_head"}
    assert types_in(command("export", **given, output_dir=tmp_path / "file"))["token_embd.weight"] == "F32"
    one = {"dataset_name_or_path": toys.write_rows(tmp_path / "one.jsonl", rows_of(1, 0))}
    result = command("export", model_name_or_path=tmp_path / "base", **one, output_dir=tmp_path / "folder")
    assert (result["calibration_rows"], result["kl"] < 1e-6) == (0, True)
