"""Calls, reasoning and text are read back from what a chat template writes."""

import json
import random
import re

import pytest

from paddle_sft import SFTConfig
from paddle_sft.data.answers.probing import same_calls, written_turn
from paddle_sft.data.answers.reader import AnswerReader
from paddle_sft.data.answers.values import Untyped, same_value
from paddle_sft.data.chat.conversation import Call, Message
from paddle_sft.data.tokenizer import Tokenizer
from tests.support import chats
from tests.support.chats import TAG

_TEXTS = [
    "Brest",
    "",
    "今天 🌊",
    "two\nlines\n",
    ' "quoted" \\ it\'s',
    "12",
    "true",
    "<b>&amp;</b>",
    "{a: [1, ",
    "a,b:c",
]
TIDE = Call("tide", {"port": "Brest", "days": 2})


def calling_template(call, joint=""):
    """A template that writes each `c` of a turn as `call`."""
    return (
        "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
        "{% for call in m.tool_calls %}{% set c = call.function %}" + call + "{{ '" + joint + "' if not loop.last }}"
        "{% endfor %}<|im_end|>\n{% endfor %}" + chats.ASK
    )


_EACH = "{% for k, v in c.arguments.items() %}"
TEMPLATES = {
    "mended": chats.CHATML,
    "list with ids": chats.MISTRAL,
    "own tags": chats.QWEN3,
    "bare": calling_template("{{ c | tojson }}", ";"),
    "name first": calling_template("[TOOL_CALLS]{{ c.name }}[ARGS]{{ c.arguments | tojson }}"),
    "tags": calling_template("<do {{ c.name }}>" + _EACH + "<arg {{ k }}>\n{{ v }}\n</arg>{% endfor %}</do>"),
    "python": calling_template(
        "<py>{{ c.name }}(" + _EACH + "{{ k }}={{ v | tojson }}{{ ', ' if not loop.last }}{% endfor %})</py>"
    ),
}


def random_value(draw, depth=0):
    kind = draw.randrange(5 if depth < 2 else 3)
    if kind == 3:
        return [random_value(draw, depth + 1) for _ in range(draw.randrange(3))]
    if kind == 4:
        return random_arguments(draw, depth + 1)
    return draw.choice([0, -3, 2.5, 1e-7, True, False, None] if kind == 2 else _TEXTS)


def random_arguments(draw, depth=0):
    keys = draw.sample(["a", "name", "start_date", "港口", "max-results"], draw.randrange(4))
    return {key: random_value(draw, depth) for key in keys}


def read(text, tokenizer, reader, prompt="", has_stopped=False):
    return reader.read(tokenizer.encode(text), has_stopped, prompt, tokenizer)


def check_round_trips(tokenizer, seed, count, most_calls=3):
    reader, draw = AnswerReader.of(tokenizer), random.Random(seed)
    assert reader.syntax
    for _ in range(count):
        several = 1 if tokenizer.template.habits.writes_one_call else draw.randint(1, most_calls)
        calls = [Call(draw.choice(["f", "get_tide", "sea.tide-2"]), random_arguments(draw)) for _ in range(several)]
        extras = draw.choice([{}, {"reasoning_content": "Let me see."}])
        text = written_turn(tokenizer, Message("assistant", "", True, extras, tuple(calls)))
        found = read(text, tokenizer, reader).calls
        assert same_calls(found or [], calls), text
        assert not same_calls(found, [Call(calls[0].name, {**calls[0].arguments, "a": "other"}), *calls[1:]])
    for extras in ({}, {"reasoning_content": "Let me see."}):
        reply = read(written_turn(tokenizer, Message("assistant", '{"name": "x"}', True, extras)), tokenizer, reader)
        assert (reply.text, reply.calls) == ('{"name": "x"}', [])


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return Tokenizer(chats.write_bpe(tmp_path_factory.mktemp("bpe")))


@pytest.fixture(scope="module")
def published(real_data, tmp_path_factory):
    sources = {file.stem: file.read_text() for file in sorted((real_data / "chat_templates").glob("*.jinja"))}
    tags = {tag for source in sources.values() for tag in re.findall(TAG, source)}
    tokenizer = Tokenizer(chats.write_tagged_bpe(tmp_path_factory.mktemp("tagged"), tags))
    return {name: tokenizer.configured(SFTConfig(chat_template=source)) for name, source in sources.items()}


@pytest.mark.parametrize("name", TEMPLATES)
def test_random_calls_are_read_back(base, name):
    check_round_trips(base.with_template(TEMPLATES[name]), name, 25)


def test_every_published_template_is_read_back(published):
    failures = {}
    for name, tokenizer in published.items():
        try:
            # This one ends the turn after the second call, and then writes the third.
            check_round_trips(tokenizer, name, 6, 2 if name == "r1-distill-llama" else 3)
        except AssertionError as error:
            failures[name] = str(error)[:300]
    assert len(published) >= 54
    assert not failures, json.dumps(failures, indent=1, ensure_ascii=False)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "gpt-oss",
            "<|channel|>analysis<|message|>Not to=functions.moon.<|end|><|start|>assistant<|channel|>commentary "
            'to=functions.tide <|constrain|>json<|message|>{"days":2,"port":"Brest"}',
        ),
        ("llama3.1", '<|python_tag|>{"type": "function", "name": "tide", "parameters": {"port": "Brest", "days": 2}}'),
        ("mistral-small-3.2", 'One moment.[TOOL_CALLS]tide[CALL_ID]x9Y2k0abc[ARGS]{"port": "Brest", "days": 2.0}'),
        ("granite3.3", '<|tool_call|>[{"name": "tide", "arguments": {"port": "Brest", "days": 2}}]'),
        ("lfm2", '<|tool_call_start|>[tide(port="Brest", days=2)]<|tool_call_end|>Checking.'),
        ("glm4-0414", 'tide\n{"port": "Brest", "days": 2}'),
        (
            "kimi-k2-thinking",
            "<|tool_calls_section_begin|><|tool_call_begin|>functions.tide:3<|tool_call_argument_begin|>"
            '{"port": "Brest", "days": 2}<|tool_call_end|><|tool_calls_section_end|>',
        ),
        ("qwen2.5", '<tool_call>{"arguments": {"days": 2, "port": "Br\\u0065st"}, "name": "tide"}</tool_call> Done.'),
    ],
)
def test_a_model_need_not_spell_a_call_as_its_template_does(published, name, text):
    assert read(text, published[name], AnswerReader.of(published[name])).calls == [TIDE]


def test_a_call_in_the_reasoning_is_no_call(base):
    reader = AnswerReader.of(base)
    call = written_turn(base, Message("assistant", "", True, calls=(TIDE,)))
    assert read(f"<think>{call}</think>No.", base, reader).calls == []
    assert read(f"<think>{call}", base, reader).calls == []
    assert read(call, base, reader, prompt="assistant\n<think>\n").calls == []
    assert read(call, base, reader, prompt="assistant\n<think>\n", has_stopped=True).calls == [TIDE]
    assert read(f"Hm.</think>{call}", base, reader, prompt="assistant\n<think>\n").calls == [TIDE]


@pytest.mark.parametrize("name", sorted(TEMPLATES.keys() - {"bare"}))
def test_a_call_that_is_cut_short_does_not_parse(base, name):
    tokenizer = base.with_template(TEMPLATES[name])
    text = written_turn(tokenizer, Message("assistant", "", True, calls=(TIDE, TIDE)))
    syntax = AnswerReader.of(tokenizer).syntax
    assert same_calls(syntax.read(text), [TIDE, TIDE])
    assert all(syntax.read(text[:end]) is None for end in range(text.rindex("tide"), len(text)))


@pytest.mark.parametrize("name", TEMPLATES)
def test_garbage_is_read_without_an_error(base, name):
    tokenizer, draw = base.with_template(TEMPLATES[name]), random.Random(name)
    text = written_turn(tokenizer, Message("assistant", "", True, calls=(TIDE, TIDE)))
    syntax, size = AnswerReader.of(tokenizer).syntax, 50_000
    for _ in range(300):
        first, second = sorted(draw.randrange(len(text)) for _ in range(2))
        syntax.read(
            text[:first] + draw.choice(["", "[", '"', "\\", "NaN", text[draw.randrange(first + 1) :]]) + text[second:]
        )
    for end in (text.index("tide"), text.index("tide") + 4, text.index("Brest"), text.rindex("2")):
        for filler in ("[", '{"a":', " ", "9", "a ", '"', "\\", text[:end], "__import__('os')"):
            calls = syntax.read(text[:end] + filler * (size // len(filler)))
            assert not same_calls(calls or [], [TIDE, TIDE])


@pytest.mark.parametrize(
    ("given", "reference", "expected"),
    [
        ({"a": 1.0, "b": [None]}, {"b": [None], "a": 1}, True),
        ({"a": True}, {"a": 1}, False),
        ({"a": "1"}, {"a": 1}, False),
        ([1, 2], [2, 1], False),
        ({"a": 1, "b": None}, {"a": 1}, False),
        (Untyped("1"), 1, True),
        (Untyped("1"), "1", True),
        (Untyped("1.0"), "1", False),
        (Untyped("['1']"), [1], False),
        (Untyped("1 apple"), 1, False),
    ],
)
def test_values_are_compared_as_values(given, reference, expected):
    assert same_value(given, reference) == expected


def test_without_a_marker_a_second_call_counts_and_a_broken_one_is_no_plain_answer(published):
    tokenizer = published["llama3.1"]
    reader, one = AnswerReader.of(tokenizer), '{"name": "tide", "parameters": {}}'
    for joint in ("; ", "\n"):
        assert len(read(one + joint + one, tokenizer, reader).calls) == 2
    for text in (one + "} and more", one[:-2], '<|python_tag|>search.call(query="tide")'):
        assert read(text, tokenizer, reader).calls is None, text


def test_markers_in_odd_places_do_not_hide_an_answer(published):
    def reply(name, text):
        return read(text, published[name], AnswerReader.of(published[name]), has_stopped=True)

    call = '<tool_call>{"name": "say", "arguments": {"text": "a </think> b"}}</tool_call>'
    assert reply("qwen2.5", call).calls == [Call("say", {"text": "a </think> b"})]
    thought = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
    assert reply("gpt-oss", 2 * thought + '<|channel|>final <|constrain|>JSON<|message|>{"a":1}').text == '{"a":1}'
