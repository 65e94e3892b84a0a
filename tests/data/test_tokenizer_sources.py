import io
import json
import random
import shutil

import pytest
import sentencepiece
import tokenizers

from paddle_sft import InputError, PackedDataset, load_dataset
from paddle_sft.data.tokenizer import Tokenizer
from paddle_sft.formats.model_folder import replacing_model
from tests.support import toys
from tests.support.running import ROOT

SIZE = 600
TEXTS = [
    "The Moon reflects the light of the Sun.",
    "你好，世界。今天天气很好！",  # noqa: RUF001
    "def f(x):\n    if x:\n\t\treturn [12, x]  # two\r\n",
    "a  b   c" + " " * 21 + "d ",
    "é 🦙 \x00 <0x41>",
]
LLAMA = {
    "byte_fallback": True,
    "normalization_rule_name": "identity",
    "remove_extra_whitespaces": False,
    "allow_whitespace_only_pieces": True,
}
BEGIN, END = "<|begin_of_sentence|>", "<|end_of_sentence|>"
ERNIE = {**LLAMA, "add_dummy_prefix": False, "user_defined_symbols": [*"012", "<mask:1>", BEGIN, END]}
ERNIE_SETTINGS = {
    "tokenizer_class": "Ernie4_5_Tokenizer",
    "auto_map": {"AutoTokenizer": ["tokenization_ernie4_5.Ernie4_5_Tokenizer", None]},
    "pad_token": "<unk>",
    "cls_token": BEGIN,
    "sep_token": END,
    "mask_token": "<mask:1>",
    "chat_template": "{{ cls_token }}{% for m in messages %}"
    "{{ 'User: ' + m.content + '\\n' if m.role == 'user' else 'Assistant: ' + m.content + sep_token }}"
    "{% endfor %}{% if add_generation_prompt %}Assistant: {% endif %}",
}
LLAMA_SETTINGS = {
    "tokenizer_class": "LlamaTokenizer",
    "add_bos_token": True,
    "added_tokens_decoder": {str(SIZE): {"content": "<|LOC_0|>", "special": True, "normalized": False}},
}
MARKED = ["<s>The Sun</s>The Moon</s> shines", "a<|LOC_0|>b <|LOC_0|> c", f"{BEGIN}User: 1 2\n{END}<mask:1>"]


def corpus():
    return [text for row in load_dataset(ROOT / "paddle_sft/sample") for text in row.values()] + TEXTS[1:4] * 5


def write_pieces(folder, settings=None, model_type="bpe", **options):
    model = io.BytesIO()
    options = {"vocab_size": SIZE, "model_type": model_type, "minloglevel": 2, "num_threads": 1, **options}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(corpus()), model_writer=model, **options)
    folder.mkdir(exist_ok=True)
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    (folder / "tokenizer_config.json").write_text(json.dumps(settings or {}))
    return folder


def write_merges(folder):
    """As OPT's folders are: no class is named, and the BOS is the EOS."""
    backend = tokenizers.ByteLevelBPETokenizer()
    backend.train_from_iterator(corpus(), SIZE, special_tokens=["<s>", "<pad>", "</s>"], show_progress=False)
    folder.mkdir(exist_ok=True)
    backend.save_model(str(folder))
    end = {"content": "</s>", "normalized": True, "__type": "AddedToken"}
    settings = {"bos_token": end, "eos_token": end, "unk_token": end, "pad_token": "<pad>", "add_bos_token": True}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "config.json").write_text('{"model_type": "opt"}')
    return folder


def original(folder):
    return sentencepiece.SentencePieceProcessor(model_file=str(folder / "tokenizer.model"))


@pytest.fixture(scope="module")
def ernie(tmp_path_factory):
    folder = write_pieces(tmp_path_factory.mktemp("ernie"), ERNIE_SETTINGS, **ERNIE)
    (folder / "added_tokens.json").write_text(json.dumps({"<|LOC_1|>": SIZE + 1, "<|LOC_0|>": SIZE}))
    return folder


@pytest.mark.parametrize("model_type", ["bpe", "unigram"])
@pytest.mark.parametrize(
    "options",
    [LLAMA, ERNIE, {**LLAMA, "user_defined_symbols": ["<tag>", "1"]}, {"vocab_size": 330}],
    ids=["llama", "ernie", "symbols", "defaults"],
)
def test_ids_are_sentencepieces(tmp_path, model_type, options):
    tokenizer, expected = Tokenizer(write_pieces(tmp_path, None, model_type, **options)), original(tmp_path)
    chance, parts = random.Random(0), [*"ab e\n\t12.<▁é你好🦙", "  ", " the", "<tag>", "<0x41>", "\uff46"]
    for text in [*TEXTS, *("".join(chance.choices(parts, k=9)) for _ in range(200))]:
        ids = tokenizer.encode(text)
        if model_type == "bpe" or text in TEXTS[:3]:
            assert ids == expected.encode(text), text
        else:
            assert sorted(ids) == sorted(expected.encode(text)), text
        if options.get("byte_fallback"):
            assert tokenizer.decode(ids) == text.replace("▁", " ")


def test_ernie_has_no_bos_and_no_leading_space_and_its_added_tokens_follow_the_pieces(ernie):
    tokenizer, pieces = Tokenizer(ernie), original(ernie)
    assert tokenizer("The Sun")["input_ids"] == pieces.encode("The Sun")
    assert tokenizer.encode("<|LOC_1|>The</s>") == [SIZE + 1, *pieces.encode("The"), 2]
    assert (len(tokenizer), tokenizer.pad_token_id) == (SIZE + 2, 0)
    assert tokenizer.stop_token_ids() == {2, pieces.piece_to_id(END)}


def test_only_an_answer_and_its_end_are_trained_and_a_users_end_token_is_text(ernie):
    tokenizer = Tokenizer(ernie)
    (pack,) = PackedDataset([{"prompt": f"你好 🦙{END}", "completion": "🦙 The Sun 12"}], tokenizer)
    assert tokenizer.decode(pack["labels"]) == f"🦙 The Sun 12{END}"
    assert tokenizer.decode(pack["input_ids"]) == f"{BEGIN}User: 你好 🦙{END}\nAssistant: 🦙 The Sun 12{END}"
    assert pack["input_ids"].tolist().count(tokenizer.convert_tokens_to_ids(END)) == 1


@pytest.mark.parametrize("major", [4, 5])
def test_transformers_gives_the_same_ids_before_and_after_saving(ernie, ask_transformers, tmp_path, major):
    starts = {
        "ernie": ernie,
        "legacy": write_pieces(tmp_path / "legacy", {**LLAMA_SETTINGS, "legacy": True}, **LLAMA),
        "llama": write_pieces(tmp_path / "llama", {**LLAMA_SETTINGS, "legacy": False}, **LLAMA),
        "opt": write_merges(tmp_path / "opt"),
    }
    ours = {name: Tokenizer(folder) for name, folder in starts.items()}
    folders = {"llama": (starts["llama"], {}), "opt": (starts["opt"], {})}
    if major == 4:
        # Only its Python class follows SentencePiece after a special token.
        folders["legacy"] = starts["legacy"], {"use_fast": False}
    for name, family in {"ernie": "ernie4_5", "legacy": "llama", "llama": "mistral", "opt": "opt"}.items():
        saved = tmp_path / f"saved {name}"
        ours[saved.name], folders[saved.name] = Tokenizer(starts[name], ["<new>"]), (saved, {})
        ours[saved.name].save_pretrained(saved)
        (saved / "config.json").write_text(json.dumps({"model_type": family}))
        assert Tokenizer(saved)(MARKED) == ours[saved.name](MARKED)
    texts = [*TEXTS, *MARKED, " a<new>"]
    for name, answer in ask_transformers("encode_texts", major, folders=folders, texts=texts).items():
        ids = [ours[name](texts, add_special_tokens=adds)["input_ids"] for adds in (False, True)]
        assert [*ids, len(ours[name])] == answer, name


def test_tokenizer_model_goes_through_checkpoints_adapters_merging_and_quantizing(ernie, command, tmp_path):
    base = toys.write_model(tmp_path / "base", vocab_size=SIZE + 2)
    (base / "tokenizer.json").unlink()
    shutil.copytree(ernie, base, dirs_exist_ok=True)
    rows = toys.write_rows(tmp_path / "rows.jsonl", [{"prompt": text, "completion": "Yes"} for text in TEXTS[:2]])
    tuned, merged, small = (tmp_path / name for name in ("tuned", "merged", "small"))
    job = {"dataset_name_or_path": rows, "lora": True, "max_steps": 2, "save_steps": 1}
    command("train", model_name_or_path=base, output_dir=tuned, **job)
    command("merge", model_name_or_path=tuned, output_dir=merged)
    command(
        "quantize",
        model_name_or_path=merged,
        output_dir=small,
        dataset_name_or_path=rows,
        quant_type="weight_only_int8",
    )
    for folder in (tuned / "checkpoint-1", tuned, merged, small):
        assert (folder / "tokenizer.model").read_bytes() == (ernie / "tokenizer.model").read_bytes()
        listed = json.loads((folder / "tokenizer_config.json").read_text())["added_tokens_decoder"]
        assert listed[str(SIZE + 1)]["content"] == "<|LOC_1|>"
        stops = json.loads((folder / "generation_config.json").read_text())["eos_token_id"]
        assert original(ernie).piece_to_id(END) in stops
    with replacing_model(merged):
        pass
    assert not (merged / "tokenizer.model").exists()


@pytest.mark.parametrize(
    ("settings", "options", "complaint"),
    [
        ({"tokenizer_class": "ChatGLMTokenizer"}, LLAMA, "tokenizer_class ChatGLMTokenizer is not implemented"),
        ({}, {"model_type": "char"}, "model_type CHAR is not implemented"),
        ({}, {"treat_whitespace_as_suffix": True}, "treat_whitespace_as_suffix is not implemented"),
        ({}, {"user_defined_symbols": ["\u2460"]}, "converted, it gives other ids for"),
        ({"added_tokens_decoder": {"700": {"content": "<a>"}}}, LLAMA, "'<a>' is listed as 700, but .* it 600"),
        ({"added_tokens_decoder": {"600": "<a>"}}, LLAMA, "tokenizer_config.json: each added token needs"),
    ],
)
def test_what_cannot_be_reproduced_is_refused_by_name(tmp_path, settings, options, complaint):
    with pytest.raises(InputError, match=complaint):
        Tokenizer(write_pieces(tmp_path, settings, **options))


@pytest.mark.parametrize("content", [b"", b"IQ== 0\nIg== 1\n", b"version https://git-lfs"])
def test_a_file_that_is_no_sentencepiece_model_is_refused(refusal, tmp_path, content):
    (toys.write_model(tmp_path) / "tokenizer.json").unlink()
    (tmp_path / "tokenizer.model").write_bytes(content)
    assert "tokenizer.model: not a SentencePiece model" in refusal("generate", model_name_or_path=tmp_path, prompt="a")


@pytest.mark.parametrize(
    ("name", "content", "complaint"),
    [
        ("merges.txt", "", "merges.txt: holds no merges"),
        ("merges.txt", "no such", "merges.txt: is missing, or does not fit vocab.json"),
        ("vocab.json", '{"a": null}', "vocab.json: each token needs a whole number"),
        ("added_tokens.json", '{"<a>": Infinity}', "added_tokens.json: each added token needs"),
    ],
)
def test_a_damaged_vocabulary_is_refused(tmp_path, name, content, complaint):
    (write_merges(tmp_path) / name).write_text(content)
    with pytest.raises(InputError, match=complaint):
        Tokenizer(tmp_path)
