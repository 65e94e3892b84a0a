"""A small byte-level BPE, and chat templates in the manner of the common families. All are model-written."""

import json

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors, trainers

from paddle_sft import PackedDataset, SFTConfig
from paddle_sft.data.chat.formats import parse_row

SPECIALS = [
    *("<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"),
    *("<start_of_turn>", "<end_of_turn>", "[INST]", "[/INST]", "[TOOL_CALLS]"),
]
TAG = r"<[^<>\s]*[|｜][^<>\s]*>|</?(?:think|tool_call|tool_response|seed:\w+|\w+_of_turn|sop)>|\[/?[A-Z_]{4,}\]"  # noqa: RUF001
ASK = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
CHATML = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}" + ASK
_SYSTEM_APART = (
    "{% set system = messages[0].content if messages[0].role == 'system' %}"
    "{% set turns = messages[1:] if system else messages %}"
)
LLAMA2 = _SYSTEM_APART + (
    "{% for m in turns %}{% if m.role == 'user' %}"
    "{{ bos_token }}[INST] {{ (('<<SYS>>\\n' + system + '\\n<</SYS>>\\n\\n' if system and loop.first else '') "
    "+ m.content) | trim }} [/INST]{% elif m.role == 'assistant' %} {{ m.content | trim }} {{ eos_token }}{% endif %}"
    "{% endfor %}"
)
LLAMA3 = (
    "{{ bos_token }}{% for m in messages %}<|start_header_id|>{{ m.role }}<|end_header_id|>\n\n"
    "{{ m.content | trim }}<|eot_id|>{% endfor %}"
    "{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>\n\n{% endif %}"
)
# The tools and the system message move to the last question, and a call's id must have nine characters.
MISTRAL = _SYSTEM_APART + (
    "{% set last = turns | selectattr('role', 'equalto', 'user') | list | last %}{{ bos_token }}"
    "{% for m in turns %}{% if m.role == 'user' %}"
    "{% if tools and m is sameas last %}[AVAILABLE_TOOLS] {{ tools | tojson }}[/AVAILABLE_TOOLS]{% endif %}"
    "[INST] {{ system + '\\n\\n' if system and m is sameas last }}{{ m.content }}[/INST]"
    "{% elif m.tool_calls %}[TOOL_CALLS] [{% for call in m.tool_calls %}"
    "{% if call.id | length != 9 %}{{ raise_exception('an id has nine characters') }}{% endif %}"
    '{{ (call.function | tojson)[:-1] }}, "id": "{{ call.id }}"}{{ \', \' if not loop.last }}'
    "{% endfor %}]{{ eos_token }}"
    "{% elif m.role == 'tool' %}[TOOL_RESULTS] {{ m.content }} {{ m.tool_call_id }}[/TOOL_RESULTS]"
    "{% else %} {{ m.content | trim }}{{ eos_token }}{% endif %}{% endfor %}"
)
GEMMA = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}{{ raise_exception('roles must alternate') }}{% endif %}"
    "<start_of_turn>{{ 'model' if m.role == 'assistant' else m.role }}\n{{ m.content | trim }}<end_of_turn>\n"
    "{% endfor %}{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}"
)
# Only the last turn keeps its reasoning, and it gets an empty block if it has none.
QWEN3 = (
    "{% if tools %}<|im_start|>system\n{% for tool in tools %}{{ tool | tojson }}\n{% endfor %}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ 'user' if m.role == 'tool' else m.role }}\n"
    "{% if m.role == 'assistant' %}{% set parts = m.content.split('</think>') %}"
    "{% set thought = m.reasoning_content or (parts[0].split('<think>')[-1] if parts[1:] else '') %}"
    "{% if loop.last %}<think>\n{{ thought.strip() }}\n</think>\n\n{% endif %}{{ parts[-1].lstrip('\\n') }}"
    "{% for call in m.tool_calls %}<call>{{ call.function | tojson }}</call>{% endfor %}"
    "{% elif m.role == 'tool' %}<result>{{ m.content }}</result>{% else %}{{ m.content }}{% endif %}"
    "<|im_end|>\n{% endfor %}" + ASK
)


def write_bpe(folder, template=CHATML):
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.post_processor, backend.decoder = processors.ByteLevel(trim_offsets=True), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=SPECIALS, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(["user assistant system four"], trainer)
    folder.mkdir(parents=True, exist_ok=True)
    backend.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": "</s>", "tokenizer_class": "PreTrainedTokenizerFast"}
    (folder / "tokenizer_config.json").write_text(json.dumps({**settings, "chat_template": template}))
    return folder


def chat(*contents):
    return [{"role": ("user", "assistant")[i % 2], "content": content} for i, content in enumerate(contents)]


def shown(rows, tokenizer, **settings):
    """For each example, its text and its trained stretches."""
    return [
        (tokenizer.decode(example.ids), [tokenizer.decode(example.ids[a:b]) for a, b in example.trained_runs()])
        for example in PackedDataset(rows, tokenizer, **settings).examples
    ]


def write_tagged_bpe(folder, tags):
    """With no template, and with these tokens added."""
    file = write_bpe(folder, None) / "tokenizer.json"
    backend = tokenizers.Tokenizer.from_file(str(file))
    backend.add_special_tokens(sorted(tags))
    backend.save(str(file))
    return folder


def encoded(row, tokenizer):
    """The row's text, the text of each trained stretch, and its template's notices."""
    conversation, notices = tokenizer.prepare_chat(parse_row(row, CONFIG))
    text, answers = tokenizer.answers.render(conversation)
    return text, [text[answer.start : answer.end] for answer in answers], notices


def call(port, **fields):
    return {"type": "function", "function": {"name": "tide", "arguments": {"port": port}}, **fields}


def says(content="", *calls, **fields):
    return {"role": "assistant", "content": content, **({"tool_calls": list(calls)} if calls else {}), **fields}


def result(content, **fields):
    return {"role": "tool", "content": content, **fields}


CONFIG = SFTConfig()
_PARAMETERS = {
    "type": "object",
    "properties": {"port": {"type": "string", "description": "Harbour"}},
    "required": ["port"],
}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "Tidetable", "parameters": _PARAMETERS}}]
_SYSTEM, (_ASKED, _SAID) = {"role": "system", "content": "Bebrief"}, chat("Question1", "Answer1")
_CALLED = [says("", call("Brest", id="abcdefgh1")), result("Lowtide", tool_call_id="abcdefgh1")]
# A row of each kind. Every text is a word that stands nowhere else.
ROWS = {
    "plain": {"messages": [_ASKED, _SAID]},
    "multi-turn": {"messages": [_SYSTEM, *chat("Question1", "Answer1", "Question2", "Answer2")]},
    "tool": {"tools": TOOLS, "messages": [_SYSTEM, _ASKED, *_CALLED, _SAID]},
    "reasoning": {"messages": [_ASKED, says("Answer1", reasoning_content="Thought1")]},
    "think tags": {"messages": [_ASKED, says("<think>\nThought1\n</think>\n\nAnswer1")]},
    "earlier reasoning": {
        "messages": [
            _ASKED,
            says("Answer1", reasoning="Thought1"),
            *chat("Question2"),
            says("Answer2", thinking="Thought2"),
        ]
    },
    "last call": {"tools": TOOLS, "messages": [_ASKED, says("", call("Brest"))]},
    "text beside call": {"tools": TOOLS, "messages": [_ASKED, says("Beside", call("Brest")), result("Lowtide"), _SAID]},
    "split calls": {
        "tools": TOOLS,
        "messages": [
            _ASKED,
            says("Beside"),
            says("", call("Brest")),
            says("", call("Cork")),
            result("Lowtide"),
            result("Hightide"),
            _SAID,
        ],
    },
    "reasoning and call": {
        "tools": TOOLS,
        "messages": [
            _ASKED,
            says("", call("Brest"), reasoning_content="Thought1"),
            result("Lowtide"),
            says("Answer1", reasoning_content="Thought2"),
        ],
    },
}
