"""A `llama-server` of our own, which nothing but this machine's loopback reaches."""

import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import IO, Any

import numpy as np

from paddle_sft.config.settings import SettingError
from paddle_sft.errors import RunError

# Its input ends when we do, even if we are killed.
_WATCHDOG = "import os, sys; sys.stdin.read(); os.kill(int(sys.argv[1]), 9)"
_MOST_SECONDS_TO_LOAD = 1800
# The server's context is so much longer than the longest row.
SPARE_TOKENS = 32


class ServerRefusal(RunError):
    """The server runs, and does not take this request."""


def find_server(llama_cpp: bool | str | None = None) -> Path | None:
    """By the key of that name."""
    if llama_cpp is False:
        return None
    folder = Path(llama_cpp).expanduser() if isinstance(llama_cpp, str) else None
    found = shutil.which("llama-server", path=folder)
    if llama_cpp and not found:
        raise SettingError("llama_cpp", f"there is no llama-server in {folder or 'the PATH'}; install llama.cpp")
    return Path(found).absolute() if found else None


class LlamaServer:
    def __init__(self, port: int, key: str, log: IO[bytes]) -> None:
        self._port, self._key, self._log = port, key, log

    def ask(self, path: str, **body: object) -> Any:
        # Unlike urllib, this knows no proxies.
        connection = HTTPConnection("127.0.0.1", self._port)
        try:
            connection.request(
                "POST" if body else "GET", path, json.dumps(body) if body else None, {"X-Api-Key": self._key}
            )
            response = connection.getresponse()
            answer = json.loads(response.read().decode(errors="replace"))
        except (OSError, HTTPException, ValueError) as error:
            raise RunError(f"llama-server does not answer at {path} ({error}): {self.last_words()}") from None
        finally:
            connection.close()
        if response.status != 200:
            raise ServerRefusal(f"llama-server, at {path}: {' '.join(answer['error']['message'].split())}")
        return answer

    def head_inputs(self, ids: Sequence[int]) -> np.ndarray:
        """`[tokens, hidden_size]`: what the last norm gives."""
        answer = self.ask("/embeddings", content=list(map(int, ids)), embd_normalize=-1)
        return np.array(answer[0]["embedding"], np.float32)

    def next_log_probabilities(self, ids: Sequence[int], count: int) -> dict[int, float]:
        """Of the `count` likeliest tokens after `ids`."""
        answer = self._next_token(ids, n_probs=count)
        return {one["id"]: one["logprob"] for one in answer["completion_probabilities"][0]["top_logprobs"]}

    def stop_token_ids(self) -> set[int]:
        """It lists them nowhere, but when told not to stop, it says which tokens it has barred."""
        settings = self._next_token([0], ignore_eos=True)["generation_settings"]
        return {one["token"] for one in settings["logit_bias"] if (one["bias"] or -1) < 0}

    def last_words(self) -> str:
        """The last errors in its log, or else the last lines."""
        lines = Path(self._log.name).read_text(errors="replace").splitlines()
        errors = [line for line in lines if "error" in line.lower() or "GGML_ASSERT" in line]
        return "; ".join(line.strip()[:300] for line in (errors or lines)[-4:])

    def _next_token(self, ids: Sequence[int], **options: object) -> Any:
        # It fails on half a character, so it is made to write a letter. The probabilities are from before that.
        options |= {"prompt": list(map(int, ids)), "logit_bias": [["a", 1e6]]}
        return self.ask("/completion", n_predict=1, temperature=0, cache_prompt=False, **options)


@contextmanager
def serving(program: Path, model: Path, longest: int, *flags: str) -> Iterator[LlamaServer]:
    """For rows of up to `longest` tokens."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port, key = probe.getsockname()[1], secrets.token_hex(16)
    sizes = [part for flag in ("-c", "-b", "-ub") for part in (flag, str(longest + SPARE_TOKENS))]
    command = [str(program), "-m", str(model), "--host", "127.0.0.1", "--port", str(port), "-np", "1", *sizes]
    command += ["--embeddings", "--pooling", "none", "--jinja", "--no-warmup", "--no-webui", "--cache-ram", "0", *flags]
    # Such variables could give it another model, template or address. Any user can read a command line.
    environment = {name: value for name, value in os.environ.items() if not name.upper().startswith("LLAMA_")}
    with ExitStack() as stack:
        log = stack.enter_context((Path(stack.enter_context(tempfile.TemporaryDirectory())) / "log").open("wb"))
        process = stack.enter_context(_running(command, log, env={**environment, "LLAMA_API_KEY": key}))
        stack.enter_context(_running([sys.executable, "-I", "-S", "-c", _WATCHDOG, str(process.pid)], log))
        server, deadline = LlamaServer(port, key, log), time.monotonic() + _MOST_SECONDS_TO_LOAD
        while not _is_ready(server):
            if process.poll() is not None or time.monotonic() > deadline:
                raise RunError(
                    f"{program} does not load the file ({server.last_words()}); "
                    "update llama.cpp, or set llama_cpp to false to check the file without it"
                )
            time.sleep(0.02)
        yield server


@contextmanager
def _running(
    command: list[str], log: IO[bytes], env: dict[str, str] | None = None
) -> Iterator[subprocess.Popen[bytes]]:
    try:
        # In a session of its own, so that Ctrl-C reaches only us.
        process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=log, stderr=log, env=env, start_new_session=True
        )
    except OSError as error:
        raise RunError(f"cannot start {command[0]} ({error.strerror}); install it again") from None
    with process:
        try:
            yield process
        finally:
            process.kill()


def _is_ready(server: LlamaServer) -> bool:
    with suppress(RunError):
        return bool(server.ask("/health"))
    return False
