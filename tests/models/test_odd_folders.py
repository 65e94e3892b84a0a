"""Folders that are large, still on a hub, saved over or damaged."""

import json
import pickle
import shutil
import tracemalloc
import zipfile
from fnmatch import fnmatch

import numpy as np
import pytest

from paddle_sft import SFTConfig, load_model
from paddle_sft.compat.torch_files import load_torch_file
from paddle_sft.data.tokenizer_sources import read_tokenizer
from paddle_sft.errors import InputError
from paddle_sft.formats.paddlenlp_weights import PickledWeights
from paddle_sft.formats.quantized_config import Quantization, Scheme
from paddle_sft.loading.description import model_source
from tests.support import toys
from tests.support.layouts import config_in, rewrite, tensors_in


def test_a_layers_scheme_is_found_without_going_through_the_listed_names():
    looks = []

    class Name(str):
        def startswith(self, prefix):
            looks.append(self)
            return super().startswith(prefix)

    floats, named = ([Name(f"{kind}.{number}") for number in range(200)] for kind in "ab")
    targets = {"re:[bc]": Scheme(4), **dict.fromkeys(named, Scheme(8)), "Linear": Scheme(4, 32)}
    found = Quantization(targets, (*floats, "re:c.1")).scheme_of
    assert [found(str(name)) for name in floats + named] == [None] * 200 + [Scheme(8)] * 200
    assert [found(name) for name in ("c.1", "c.2", "d")] == [None, Scheme(4), Scheme(4, 32)]
    assert len(looks) <= 400


def test_a_text_model_takes_its_other_files_along_and_saving_deletes_none(tmp_path, caplog):
    source, names = toys.write_model(tmp_path / "source"), ["tekken.json", "preprocessor_config.json"]
    plain = shutil.copytree(source, tmp_path / "plain")
    for name in [*names, "consolidated.safetensors"]:
        (source / name).write_text("{}")
    for origin, target in [(source, tmp_path / "new"), (source, source), (plain, source)]:
        load_model(origin, device="cpu")[0].save_pretrained(target)
        assert [(target / name).read_text() for name in names] == ["{}", "{}"]
        assert ("consolidated.safetensors is not part" in caplog.text) == (target == source)
        assert ("tekken.json is not part" in caplog.text) == (origin == plain)


@pytest.mark.parametrize("has_head", [False, True])
def test_the_files_on_a_hub_decide_the_tie_on_the_first_load(tmp_path, monkeypatch, has_head):
    remote, cache = toys.write_model(tmp_path / "remote"), tmp_path / "cache"
    tensors = {f"language_model.{name}": a for name, a in tensors_in(remote).items() if "lm_head" not in name}
    if has_head:
        tensors["language_model.lm_head.weight"] = np.ones_like(tensors["language_model.model.embed_tokens.weight"])
    rewrite(remote, tensors)
    text = {**config_in(remote), "model_type": "mistral", "tie_word_embeddings": False}
    config = {"model_type": "mistral3", "text_config": text, **({"tie_word_embeddings": True} if has_head else {})}
    (remote / "config.json").write_text(json.dumps(config))
    cache.mkdir()

    def download(_, allow_patterns, **options):
        for file in remote.iterdir():
            if any(fnmatch(file.name, pattern) for pattern in allow_patterns):
                shutil.copy(file, cache)
        return cache

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    name = f"toys/head-{has_head}"
    model_source(SFTConfig(model_name_or_path=name))
    assert not list(cache.glob("*.safetensors"))
    assert load_model(name, device="cpu")[0].architecture.tied_embeddings != has_head


@pytest.mark.parametrize("read", [load_torch_file, PickledWeights().of])
@pytest.mark.parametrize("opcode", [pickle.LONG_BINPUT, pickle.BYTEARRAY8])
def test_a_large_number_in_a_small_pickle_is_not_filled_with_memory(tmp_path, read, opcode):
    number = (30_000_000).to_bytes(4 if opcode == pickle.LONG_BINPUT else 8, "little")
    (tmp_path / "file").write_bytes(b"\x80\x02N" + opcode + number + b".")
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match="damaged"):
            read(tmp_path / "file")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    # A read reserves the length that it is asked for, but does not touch it.
    assert peak < (1e6 if opcode == pickle.LONG_BINPUT else 31e6)


def test_only_a_small_tensor_may_repeat_a_few_stored_values(tmp_path):
    def expanded(size):
        storage = "(Vstorage\nctorch\nLongStorage\nV0\nVcpu\nI1\ntQ"
        with zipfile.ZipFile(tmp_path / "file", "w") as file:
            call = f"ctorch._utils\n_rebuild_tensor_v2\n({storage}I0\n(I{size}\nI{size}\nt(I0\nI0\nttR."
            file.writestr("a/data.pkl", call)
            file.writestr("a/data/0", bytes(8))
        return load_torch_file(tmp_path / "file")

    assert expanded(100).shape == (100, 100)
    with pytest.raises(InputError, match="only repeats 8 stored bytes"):
        expanded(65536)


@pytest.mark.parametrize(
    ("file", "content", "key"),
    [
        ("tokenizer_config.json", {"additional_special_tokens": 5}, "additional_special_tokens"),
        ("special_tokens_map.json", {"additional_special_tokens": "<x>"}, "additional_special_tokens"),
        ("tokenizer_config.json", {"extra_special_tokens": ["\ud800"]}, "extra_special_tokens"),
        ("tokenizer_config.json", {"eos_token": "", "add_eos_token": True}, "eos_token"),
        ("tokenizer_config.json", {"pad_token": {"content": "\ud800"}}, "pad_token"),
        ("tokenizer_config.json", {"added_tokens_decoder": {"3": {"content": "\ud800"}}}, "added_tokens_decoder.3"),
        ("added_tokens.json", {"\ud800": 3}, ".*ud800'"),
    ],
)
def test_a_bad_token_is_refused_by_its_file_and_key(tmp_path, file, content, key):
    files = {"config.json": {"model_type": "gpt2"}, "vocab.json": {"a": 0, "b": 1, "ab": 2}, file: content}
    for name, value in files.items():
        (tmp_path / name).write_text(json.dumps(value))
    (tmp_path / "merges.txt").write_text("a b\n")
    with pytest.raises(InputError, match=f"{file}: {key}: "):
        read_tokenizer(tmp_path)
