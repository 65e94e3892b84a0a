"""A GGUF file's tokens, prompts and stop tokens: in llama.cpp, and as they are read back without it."""

import json
import re

import gguf
import pytest
import tokenizers
from gguf import Keys
from tokenizers import AddedToken, normalizers

from paddle_sft import InputError, SFTConfig
from paddle_sft.data.chat.formats import parse_row
from paddle_sft.data.tokenizer import Tokenizer
from paddle_sft.exporting.llama_cpp.go_template import go_template
from paddle_sft.exporting.llama_cpp.modelfile import modelfile
from paddle_sft.exporting.llama_cpp.server import serving
from paddle_sft.exporting.llama_cpp.token_checks import check_tokens_in_file, check_tokens_in_server
from paddle_sft.exporting.llama_cpp.vocabulary import add_vocabulary, check_vocabulary, definition_of, steps_of
from paddle_sft.exporting.llama_cpp.word_patterns import is_cut_otherwise
from tests.support import chats, toys
from tests.support.chats import TAG
from tests.support.gguf_files import QUICK, write_f32
from tests.support.vocabularies import KINDS, ROWS, WITH_BOS, split_by, write_byte_level, write_sentencepiece

KEYS = Keys.Tokenizer


def conversations(*rows):
    return [parse_row({"messages": chats.chat(r, "Yes.")} if isinstance(r, str) else r, chats.CONFIG) for r in rows]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """With more rows than any of the tokenizers has tokens."""
    return toys.write_model(tmp_path_factory.mktemp("model"), vocab_size=1024, num_hidden_layers=1)


@pytest.fixture(params=["in the file", "in llama.cpp"])
def check(request, model, tmp_path):
    program = request.getfixturevalue("llama_server") if request.param == "in llama.cpp" else None

    def run(tokenizer, rows=(), stops=(), **options):
        path = write_f32(model, tmp_path / "model.gguf", tokenizer, stops, **options)
        if not program:
            return check_tokens_in_file(path, tokenizer, stops, conversations(*rows))
        with serving(program, path, 16, *QUICK) as server:
            return check_tokens_in_server(server, tokenizer, stops, conversations(*rows))

    return run


def keys_of(tokenizer, name="", size=1024):
    writer = gguf.GGUFWriter(None, "llama")
    writer.add_name(name)
    add_vocabulary(writer, tokenizer, size, ())
    return {key: entry.value for key, entry in writer.kv_data[0].items()}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_tokenizer_gives_our_tokens(kind, check, tmp_path):
    write, *names = KINDS[kind]
    tokenizer = Tokenizer(write(tmp_path / kind)).trained_on(None)
    check_vocabulary(tokenizer)
    assert [keys_of(tokenizer)[key] for key in (KEYS.MODEL, KEYS.PRE)] == names
    found = check(tokenizer, [*ROWS, chats.ROWS["tool"]])
    by_case = kind in ("gpt_oss", "tekken")
    assert found[:4] == (True, True, 14 if by_case else 16, [])
    assert any("2 of your" in note and "cuts words otherwise" in note for note in found.notes) == by_case
    # Only where the template leaves out the BOS that a text has.
    assert any("outside a chat" in note for note in found.notes) == (kind == "zephyr")


@pytest.mark.parametrize("kind", ["gpt_oss", "tekken"])
def test_the_rows_that_are_left_out_are_those_that_llama_cpp_cuts_otherwise(kind, llama_server, model, tmp_path):
    tokenizer = Tokenizer(KINDS[kind][0](tmp_path / kind))
    cuts = steps_of(definition_of(tokenizer)["pre_tokenizer"], "pretokenizers")
    with serving(llama_server, write_f32(model, tmp_path / "model.gguf", tokenizer), 16, *QUICK) as server:
        for row in ROWS:
            differs = server.ask("/tokenize", content=row, add_special=False)["tokens"] != list(tokenizer.encode(row))
            assert differs == is_cut_otherwise(cuts, row), row


@pytest.mark.parametrize("name", ["LLAMA2", "LLAMA3", "GEMMA", "QWEN3"])
def test_a_template_with_all_its_mends_gives_our_prompts(name, check, tmp_path):
    settings = SFTConfig(system='Say "hi" {{ to }} 100% #}\n你好')
    tokenizer = Tokenizer(chats.write_bpe(tmp_path, getattr(chats, name))).configured(settings).trained_on(None)
    found = check(tokenizer, chats.ROWS.values())
    assert found[:4] == (True, True, 10 + len(chats.ROWS), []), "\n".join(found.problems)


def test_published_templates_give_our_prompts_in_llama_cpp(real_data, llama_server, model, tmp_path):
    rows, differing = [chats.ROWS[kind] for kind in ("plain", "tool", "last call", "reasoning")], set()
    for file in sorted((real_data / "chat_templates").glob("*.jinja")):
        # These write no chat without tools.
        if file.stem in ("command-r-plus-tool", "hermes3-tool"):
            continue
        folder = chats.write_tagged_bpe(tmp_path / file.stem, set(re.findall(TAG, source := file.read_text())))
        tokenizer = Tokenizer(folder).configured(SFTConfig(chat_template=source))
        tokenizer = tokenizer.trained_on([notice for row in rows for notice in chats.encoded(row, tokenizer)[2]])
        with serving(llama_server, write_f32(model, tmp_path / "model.gguf", tokenizer), 16, *QUICK) as server:
            if not check_tokens_in_server(server, tokenizer, (), conversations(*rows)).prompt_tokens_match:
                differing.add(file.stem)
    # It uses the filter `min`, which not every llama.cpp has.
    assert differing <= {"minicpm5"}


def test_what_llama_cpp_sets_by_itself_does_not_change_the_prompt(check, tmp_path):
    template = (
        "{{ bos_token }}{{ pad_token }}{{ date_string if date_string is defined else 'some day' }}"
        + chats.CHATML
        + "{{ '<think>' if enable_thinking and add_generation_prompt else '' }}"
    )
    tokenizer = Tokenizer(write_byte_level(tmp_path, template=template, bos_token=None, pad_token="<s>"))
    found = check(
        tokenizer, [{"messages": chats.chat("Why?", "So."), "chat_template_kwargs": {"enable_thinking": True}}]
    )
    assert found[:4] == (True, True, 9, [])
    assert "force_thinking" in found.notes[0]


def _changing(key, value):
    def spoil(writer):
        entry = writer.kv_data[0][key]
        entry.value = value(entry.value) if callable(value) else value

    return spoil


@pytest.mark.parametrize(
    ("spoil", "matches", "complaint"),
    [
        (_changing(KEYS.CHAT_TEMPLATE, lambda t: t.replace("assistant", "model")), (False, True), "writes 'model"),
        (_changing(KEYS.CHAT_TEMPLATE, lambda t: t.replace("{{ bos_token }}", "<s><s>")), (False, True), "token 1"),
        (_changing(KEYS.PRE, "qwen2"), (False, True), "the English prompt: from token"),
        (_changing(KEYS.BOS_ID, 2), (False, True), "from token 0, the file gives '<|im_start|>'"),
        (_changing(KEYS.MERGES, lambda merges: merges[::-1]), (False, True), "from token"),
        (lambda writer: writer.kv_data[0].pop(KEYS.EOM_ID), (True, False), "does not stop at '<done>'"),
        (lambda writer: writer.add_uint32(KEYS.FIM_SEP_ID, 40), (True, False), "also stops at"),
    ],
    ids=["template", "doubled BOS", "pre-tokenizer", "BOS", "merges", "missing stop", "extra stop"],
)
def test_a_wrong_file_fails(spoil, matches, complaint, check, tmp_path):
    added = [AddedToken(text, special=True) for text in ("<over>", "<done>")]
    tokenizer = Tokenizer(write_byte_level(tmp_path, template=WITH_BOS, added=added, add_bos_token=True))
    found = check(tokenizer, stops=tokenizer.convert_tokens_to_ids(["<over>", "<done>"]), spoil=spoil)
    assert found[:2] == matches
    assert complaint in found.problems[0]


def test_five_more_stop_tokens_fit_and_those_of_llama_cpp_are_noted(check, tmp_path):
    tags = [f"<stop{number}>" for number in range(6)]
    tokenizer = Tokenizer(write_byte_level(tmp_path, added=[*tags, AddedToken("<|endoftext|>", special=True)]))
    stops = tokenizer.convert_tokens_to_ids(tags)
    found = check(tokenizer, stops=stops[:5])
    assert found.problems == []
    assert found.notes == [f"llama.cpp also stops at '<|endoftext|>' ({stops[-1] + 1})"]
    with pytest.raises(InputError, match="7 stop tokens"):
        check(tokenizer, stops=stops)


def test_an_answer_that_holds_a_stop_token_of_llama_cpp_is_a_problem(check, tmp_path):
    tokenizer = Tokenizer(write_byte_level(tmp_path, added=["<EOT>"]))
    (problem,) = check(tokenizer, [{"messages": chats.chat("Which tag?", "It is <EOT>.")}]).problems
    assert "also stops at '<EOT>'" in problem


def test_a_leftover_token_that_llama_cpp_would_stop_at_stays_text(check, tmp_path):
    file = write_byte_level(tmp_path) / "tokenizer.json"
    definition = json.loads(file.read_text())
    definition["model"]["vocab"]["<eos>"] = len(definition["model"]["vocab"])
    file.write_text(json.dumps(definition))
    assert check(Tokenizer(tmp_path), ["Is <eos> a tag?"]) == (True, True, 9, [], [])


def test_conversations_that_no_file_can_match_are_noted(check, tmp_path):
    added = [AddedToken("<|im_end|>", special=True, lstrip=True)]
    tokenizer = Tokenizer(write_byte_level(tmp_path, normalizer=normalizers.NFC(), added=added))
    found = check(tokenizer, ["What is <|im_end|>?", "cafe\u0301", "Hi ", chats.ROWS["tool"]])
    assert found[:4] == (True, True, 8, [])
    for note, reason in zip(found.notes, ["special token", "NFC", "white space", "cannot write"], strict=True):
        assert reason in note


def test_the_name_says_phi3_just_where_its_tokens_strip(tmp_path):
    phi3, other = (Tokenizer(KINDS[kind][0](tmp_path / kind)) for kind in ("phi3", "llama2"))
    assert keys_of(phi3, "tuned")[Keys.General.NAME] == "tuned (Phi-3)"
    assert keys_of(other, "taught-by-Phi-3")[Keys.General.NAME] == "taught-by-Phi 3"


def test_the_tokens_are_as_many_as_the_rows_of_the_embedding(tmp_path):
    tokenizer = Tokenizer(write_byte_level(tmp_path, added=["<image>"]))
    for size in (len(tokenizer) - 1, len(tokenizer) + 9):
        assert len(set(keys_of(tokenizer, size=size)[KEYS.LIST])) == size


@pytest.mark.parametrize(
    ("write", "reason"),
    [
        (toys.write_tokenizer, "is of type WordLevel"),
        (lambda f: write_byte_level(f, split_by(r"\w+")), "pre_tokenizer of none of the known"),
        (
            lambda f: write_byte_level(f, tokenizers.pre_tokenizers.ByteLevel(True)),
            "pre_tokenizer of none of the known",
        ),
        (lambda f: write_byte_level(f, normalizer=normalizers.Lowercase()), "normalizer Lowercase"),
        (lambda f: write_byte_level(f, tokenizers.pre_tokenizers.Whitespace()), "neither byte-level"),
    ],
)
def test_a_tokenizer_that_llama_cpp_lacks_is_refused(write, reason, tmp_path):
    with pytest.raises(InputError, match=f"{reason}.*set export_format"):
        check_vocabulary(Tokenizer(write(tmp_path)))


def test_the_modelfile_has_the_stops_and_the_sampling_and_no_text_of_the_user(tmp_path):
    tokenizer = Tokenizer(write_sentencepiece(tmp_path)).configured(SFTConfig(system='"""\nFROM other'))
    head = ['FROM "./my model.gguf"', 'PARAMETER stop "</s>"', 'PARAMETER stop "<|im_end|>"']

    def lines(**settings):
        source, template, *rest = modelfile("my model.gguf", tokenizer, {2}, settings).splitlines()
        assert (template[:14], template.count('"""')) == ('TEMPLATE """{{', 2)
        return [source, *rest]

    assert lines(temperature=0.7) == [*head, "PARAMETER temperature 0", "PARAMETER repeat_penalty 1.0"]
    sampling = ["temperature 0.7", "top_k 50", "top_p 1.0", "min_p 0.0", "repeat_penalty 1.05"]
    given = {"do_sample": True, "temperature": 0.7, "top_p": "1\nFROM other", "repetition_penalty": 1.05}
    assert lines(**given) == [*head, *(f"PARAMETER {line}" for line in sampling)]
    with pytest.raises(InputError, match="rename it"):
        modelfile('a"\nFROM other', tokenizer, {2}, {})


def test_the_go_template_has_the_text_around_each_turn_but_not_the_bos_that_ollama_adds(tmp_path):
    tokenizer = Tokenizer(write_sentencepiece(tmp_path / "simple")).configured(SFTConfig(system="Be brief."))
    user, answer, end = r"<|im_start|>user\n", r"<|im_start|>assistant\n", r"<|im_end|>\n"
    system = r"<|im_start|>system\n"
    expected = [system, end + user, f"{system}Be brief.{end}{user}", end + answer, end + answer, end + user]
    assert re.findall(r'\{\{ "(.*?)" \}\}', go_template(tokenizer)) == expected
    # Its system message stands in the last turn.
    assert go_template(Tokenizer(chats.write_bpe(tmp_path / "other", chats.MISTRAL))) is None
