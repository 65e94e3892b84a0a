"""A tuned model in llama-server, and the server's own life."""

import json
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest

from paddle_sft import generate, load_model
from paddle_sft.data.tokenizer import Tokenizer
from paddle_sft.errors import RunError
from paddle_sft.exporting.llama_cpp.server import serving
from paddle_sft.exporting.llama_cpp.token_checks import check_tokens_in_server
from tests.support import chats, toys
from tests.support.gguf_files import QUICK, write_f32
from tests.support.running import ROOT, make_trainer
from tests.support.vocabularies import write_byte_level

ASKED = {"role": "user", "content": "When is high tide in Brest?"}
CALLED = [ASKED, chats.says("", chats.call("Brest"))]
ROWS = [
    {"messages": chats.chat("Who are you?", "A tide table.")},
    {"messages": chats.chat("你好", "潮水很高 🌊")},
    {"messages": CALLED, "tools": chats.TOOLS},
    {"messages": [*CALLED, chats.result("06:40"), chats.says("At 06:40.")], "tools": chats.TOOLS},
]


@pytest.fixture(scope="module")
def tuned(tmp_path_factory, llama_server):
    """Its template knows no tools, so the calls are in the form of our mends."""
    folder = tmp_path_factory.mktemp("served")
    base = toys.write_model(folder / "base", vocab_size=1024, hidden_size=64, eos_token_id=1)
    write_byte_level(base, corpus=json.dumps(ROWS).split())
    settings = {"max_steps": 60, "per_device_train_batch_size": 4, "adam_epsilon": 1e-8, "logging_steps": 60}
    trainer = make_trainer(base, ROWS, output_dir=folder / "run", system="Be brief.", **settings)
    trainer.train()
    trainer.save_model(folder / "tuned")
    return folder / "tuned"


@pytest.fixture(scope="module")
def file(tuned):
    return write_f32(tuned, tuned.parent / "tuned.gguf")


@pytest.fixture(scope="module")
def server(llama_server, file):
    with serving(llama_server, file, 600, *QUICK) as running:
        yield running


def served_answer(server, row):
    messages = json.loads(json.dumps(row["messages"][:-1]))
    for call in (call for message in messages for call in message.get("tool_calls", ())):
        call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
    request = {**row, "messages": messages, "temperature": 0, "max_tokens": 100}
    return server.ask("/v1/chat/completions", **request)


def test_it_gives_our_greedy_answers_and_stops(tuned, server):
    rows = [ROWS[0], ROWS[1], ROWS[3]]
    ours = generate(*load_model(tuned), rows, max_new_tokens=100)
    for row, our in zip(rows, ours, strict=True):
        (choice,) = served_answer(server, row)["choices"]
        assert choice["message"]["content"] == our == row["messages"][-1]["content"]
        assert choice["finish_reason"] == "stop"


def test_it_makes_its_tool_call(server):
    (choice,) = served_answer(server, ROWS[2])["choices"]
    (call,) = choice["message"]["tool_calls"]
    assert (call["function"]["name"], json.loads(call["function"]["arguments"])) == ("tide", {"port": "Brest"})
    assert (choice["finish_reason"], choice["message"]["content"]) == ("tool_calls", "")


def test_its_tokens_pass_the_check(tuned, server):
    assert check_tokens_in_server(server, Tokenizer(tuned), ()) == (True, True, 10, [], [])


def test_the_head_gives_the_probabilities_also_of_half_a_character_and_of_a_stop_token(tuned, server):
    tokenizer, head = Tokenizer(tuned), toys.read_weights(tuned)["lm_head.weight"]
    ids = tokenizer.apply_chat_template(ROWS[1]["messages"], return_dict=False)
    stop = len(ids) - 1 - ids[::-1].index(tokenizer.convert_tokens_to_ids("<|im_end|>"))
    assert tokenizer.decode(ids[stop - 4]) == "\ufffd"
    logits = server.head_inputs(ids) @ head.T
    expected = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    for place in (stop - 4, stop):
        found = server.next_log_probabilities(ids[:place], 5)
        assert (len(found), max(found, key=found.get)) == (5, ids[place])
        np.testing.assert_allclose(list(found.values()), expected[place - 1, list(found)], atol=0.02)


def test_the_environment_does_not_steer_it_and_its_key_is_not_shown(llama_server, file, tuned, monkeypatch):
    monkeypatch.setenv("LLAMA_ARG_CHAT_TEMPLATE", "llama2")
    monkeypatch.setenv("LLAMA_ARG_API_PREFIX", "/elsewhere")
    before = set(psutil.Process().children())
    with serving(llama_server, file, 16, *QUICK) as server:
        started = set(psutil.Process().children()) - before
        assert check_tokens_in_server(server, Tokenizer(tuned), ()).problems == []
        assert started
        assert not any(server._key in " ".join(process.cmdline()) for process in started)
        server._key = "wrong"
        with pytest.raises(RunError, match="Invalid API Key"):
            server.ask("/tokenize", content="Hi")
    assert not any(process.is_running() for process in started)


def test_it_ends_when_we_are_killed(llama_server, file):
    program = (
        "import sys; from paddle_sft.exporting.llama_cpp.server import serving\n"
        "with serving(sys.argv[1], sys.argv[2], 16, *sys.argv[3:]): print(flush=True); input()"
    )
    command = [sys.executable, "-c", program, llama_server, file, *QUICK]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=ROOT) as parent:
        parent.stdout.readline()
        children = psutil.Process(parent.pid).children()
        parent.kill()
    assert len(children) == 2
    deadline = time.monotonic() + 30
    while any(map(_is_alive, children)):
        assert time.monotonic() < deadline
        time.sleep(0.02)


def _is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_file_that_it_cannot_load_is_one_message(llama_server, tmp_path):
    (tmp_path / "cut.gguf").write_bytes(b"GGUF")
    with pytest.raises(RunError, match=r"does not load the file \(.*error.*\); update llama.cpp"):
        serving(llama_server, tmp_path / "cut.gguf", 16, *QUICK).__enter__()
