"""Small tokenizers that cut and mark a text as each family's does."""

import io
import json

import sentencepiece
import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, trainers

from paddle_sft.exporting.llama_cpp.probes import TEXTS
from tests.support.chats import CHATML

ROWS = [
    "We'RE 12345678 miles off,   aren't we?\n\n\n  camelCaseHTTPServer x/y;\n/z ‘quoted’",  # noqa: RUF001
    "नमस्ते कि.Next",
    "ГлавноеМеню",
    "潮水在6点40分最高。カタカナとabc漢字",
    "for (int i = 0; i < 100000; ++i) {\r\n\tsum += a[i];   \n}",
]
CORPUS = [*TEXTS.values(), *ROWS, "user assistant system"]
SPECIALS = ["<s>", "</s>", "<|im_start|>", "<|im_end|>"]
WITH_BOS = "{{ bos_token }}" + CHATML

_LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
_QWEN35 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
_GPT_OSS = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_TEKKEN = _GPT_OSS.replace("(?i:'s|'t|'re|'ve|'m|'ll|'d)?", "").replace("{1,3}", "")
_DEEPSEEK = (
    "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+"
    "| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+"
)
_AS_BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
_GPT2 = pre_tokenizers.ByteLevel(add_prefix_space=False)


def split_by(*patterns, behavior="isolated"):
    cuts = [pre_tokenizers.Split(Regex(pattern), behavior, invert=behavior == "removed") for pattern in patterns]
    return pre_tokenizers.Sequence([*cuts, _AS_BYTES])


def _saved(folder, backend, template, **settings):
    folder.mkdir(parents=True, exist_ok=True)
    if backend:
        backend.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template, **settings}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def write_byte_level(
    folder, cuts=_GPT2, template=CHATML, ignore_merges=False, normalizer=None, added=(), corpus=CORPUS, **settings
):
    backend = tokenizers.Tokenizer(models.BPE(ignore_merges=ignore_merges))
    # Merges that reach across words show where words are cut, and whole words whether merges are ignored.
    backend.pre_tokenizer, backend.decoder = _AS_BYTES, decoders.ByteLevel()
    options = {"initial_alphabet": _AS_BYTES.alphabet(), "special_tokens": SPECIALS, "show_progress": False}
    backend.train_from_iterator(corpus, trainers.BpeTrainer(vocab_size=900, **options))
    definition = json.loads(backend.to_str())
    for word in ("Ġferry", "Ġmiles"):
        definition["model"]["vocab"].setdefault(word, len(definition["model"]["vocab"]))
    backend = tokenizers.Tokenizer.from_str(json.dumps(definition))
    backend.pre_tokenizer = cuts
    if normalizer:
        backend.normalizer = normalizer
    backend.add_tokens(list(added))
    return _saved(folder, backend, template, **settings)


def write_sentencepiece(folder, template=WITH_BOS, adds_space=True, symbols=(), tags=SPECIALS[2:], **settings):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=model,
        model_type="bpe",
        vocab_size=700,
        hard_vocab_limit=False,
        byte_fallback=True,
        character_coverage=0.98,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        add_dummy_prefix=adds_space,
        control_symbols=list(tags),
        user_defined_symbols=list(symbols),
        num_threads=1,
        minloglevel=2,
    )
    _saved(folder, None, template, **settings)
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    return folder


def _write_phi3(folder):
    tags = {"<|endoftext|>": False, "<|im_start|>": True, "<|im_end|>": True, "</s>": True}
    numbers = [3, 4, 5, 2]
    listed = {n: {"content": tag, "rstrip": tags[tag], "special": True} for n, tag in zip(numbers, tags, strict=True)}
    return write_sentencepiece(folder, CHATML, tags=list(tags)[:3], added_tokens_decoder=listed, add_bos_token=False)


def _write_gemma4(folder):
    template = WITH_BOS.replace("<|im_start|>", "<|turn>").replace("<|im_end|>", "<turn|>")
    return write_sentencepiece(folder, template, False, ["\n", "\n\n", "\n\n\n"], ["<|turn>", "<turn|>"])


_NFC, _DIGITS = normalizers.NFC(), pre_tokenizers.Digits(individual_digits=True)
_SPACES = [AddedToken(" " * count, normalized=True) for count in (4, 3, 2)]
# For each family: what writes its tokenizer, and the file's `tokenizer.ggml.model` and `tokenizer.ggml.pre`.
KINDS = {
    "gpt2": (lambda f: write_byte_level(f, template=None), "gpt2", "gpt-2"),
    "olmo": (lambda f: write_byte_level(f, normalizer=_NFC, added=_SPACES, bos_token=None), "gpt2", "gpt-2"),
    "smollm": (lambda f: write_byte_level(f, pre_tokenizers.Sequence([_DIGITS, _GPT2])), "gpt2", "smollm"),
    "llama3": (
        lambda f: write_byte_level(f, split_by(_LLAMA3), WITH_BOS, ignore_merges=True, add_bos_token=True),
        "gpt2",
        "llama-bpe",
    ),
    "glm4": (lambda f: write_byte_level(f, split_by(_LLAMA3), ignore_merges=True), "gpt2", "llama-bpe"),
    "granite4": (lambda f: write_byte_level(f, split_by(_LLAMA3, behavior="removed")), "gpt2", "dbrx"),
    "qwen2": (
        lambda f: write_byte_level(
            f, split_by(_LLAMA3.replace("{1,3}", "")), WITH_BOS, normalizer=_NFC, bos_token=None
        ),
        "gpt2",
        "qwen2",
    ),
    "qwen3.5": (lambda f: write_byte_level(f, split_by(_QWEN35), normalizer=_NFC), "gpt2", "qwen35"),
    "deepseek_v3": (
        lambda f: write_byte_level(f, split_by(r"\p{N}{1,3}", "[一-龥぀-ゟ゠-ヿ]+", _DEEPSEEK), WITH_BOS),  # noqa: RUF001
        "gpt2",
        "deepseek-v3",
    ),
    "gpt_oss": (lambda f: write_byte_level(f, split_by(_GPT_OSS)), "gpt2", "gpt-4o"),
    "tekken": (
        lambda f: write_byte_level(f, split_by(_TEKKEN), WITH_BOS, ignore_merges=True, add_bos_token=True),
        "gpt2",
        "tekken",
    ),
    "llama2": (write_sentencepiece, "llama", "default"),
    "llama2-base": (lambda f: write_sentencepiece(f, None), "llama", "default"),
    "mistral-v0.3": (lambda f: write_sentencepiece(f, legacy=False), "llama", "default"),
    "zephyr": (lambda f: write_sentencepiece(f, CHATML), "llama", "default"),
    "phi3": (_write_phi3, "llama", "default"),
    "gemma3": (lambda f: write_sentencepiece(f, WITH_BOS, False, ["\n", "\n\n", "▁▁", "▁▁▁▁"]), "llama", "default"),
    "ernie": (
        lambda f: write_sentencepiece(f, CHATML, False, tokenizer_class="Ernie4_5_Tokenizer"),
        "llama",
        "default",
    ),
    "gemma4": (_write_gemma4, "gemma4", "default"),
}
