"""A word-level tokenizer with readable ids, and tiny random models that use it."""

import json

import numpy as np
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from paddle_sft.models.families import parse_architecture
from paddle_sft.models.shapes import weight_shapes

BOS, EOS = 1, 2
VOCAB = 61
# The word "w7" has the id 7.
WORDS = {"<unk>": 0, "<s>": BOS, "</s>": EOS, "user": 3, "assistant": 4, **{f"w{i}": i for i in range(5, VOCAB)}}
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %} {{ m.role }} {{ m.content }}{% if m.role == 'assistant' %}</s>{% endif %}"
    "{% endfor %}{% if add_generation_prompt %} assistant {% endif %}"
)
LLAMA = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
}
MIXTRAL = {
    "model_type": "mixtral",
    "architectures": ["MixtralForCausalLM"],
    "num_local_experts": 5,
    "num_experts_per_tok": 2,
    "router_aux_loss_coef": 0.3,
}
GRANITE = {
    "model_type": "granite",
    "architectures": ["GraniteForCausalLM"],
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.2,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.5,
}


def words(*ids):
    return " ".join(f"w{i}" for i in ids)


def random_rows(count, seed=0, longest=30):
    """Rows of very unequal length: one answer in three is a single word."""
    random = np.random.default_rng(seed)

    def text(length):
        return words(*random.integers(5, VOCAB, length))

    lengths = [1 if i % 3 == 0 else random.integers(2, longest) for i in range(count)]
    return [{"prompt": text(random.integers(1, 8)), "completion": text(length)} for length in lengths]


def unpadded(table):
    return [row[row != -100].tolist() for row in table]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")
    return path


def read_lines(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def edit_json(path, **changes):
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


def read_weights(folder, stem="model"):
    return {name: array for file in folder.glob(f"{stem}*.safetensors") for name, array in load_file(file).items()}


def assert_same_tensors(actual, expected, tolerance):
    assert actual.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_allclose(actual[name], array, rtol=0, atol=tolerance, err_msg=name)


def write_tokenizer(folder, template=TEMPLATE, bos=True, **settings):
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer = Tokenizer(models.WordLevel(WORDS, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    if bos:
        tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<s>" if bos else None,
        "eos_token": "</s>",
        "pad_token": "</s>",
        "chat_template": template,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps({**config, **settings}))
    return folder


def write_model(folder, seed=0, stored_as="float32", **changes):
    """Weights are large enough for a wrong detail to show, and biases and norm weights are random too."""
    config, random = {**LLAMA, **changes}, np.random.default_rng(seed)
    weights, architecture = {}, parse_architecture(config)
    for name, shape in weight_shapes(architecture).items():
        spread = shape[-1] ** -0.5 if len(shape) > 1 else 0.3
        weights[name] = random.normal(1 if "norm" in name or name.endswith("scalar") else 0, spread, shape).astype(
            np.float32
        )
    weights = {architecture.layout.module_name(name): array.astype(stored_as) for name, array in weights.items()}
    write_tokenizer(folder)
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    return folder
