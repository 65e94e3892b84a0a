"""A `llama-server` of our own, which nothing but this machine's loopback reaches."""

import json
import secrets
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import numpy as np

from paddle_sft.config.settings import SettingError
from paddle_sft.errors import RunError


def find_server(llama_cpp: bool | str | None = None) -> Path | None:
    """By the key of that name."""
    if llama_cpp is False:
        return None
    folder = Path(llama_cpp).expanduser() if isinstance(llama_cpp, str) else None
    found = shutil.which("llama-server", path=folder)
    if llama_cpp and not found:
        raise SettingError("llama_cpp", f"there is no llama-server in {folder or 'the PATH'}; install llama.cpp")
    return Path(found) if found else None


class LlamaServer:
    def __init__(self, port: int, key: str) -> None:
        self._port, self._key = port, key

    def ask(self, path: str, **body: object) -> Any:
        connection = HTTPConnection("127.0.0.1", self._port)
        try:
            connection.request(
                "POST" if body else "GET", path, json.dumps(body) if body else None, {"X-Api-Key": self._key}
            )
            response = connection.getresponse()
            answer = json.load(response)
        finally:
            connection.close()
        if response.status != 200:
            raise RunError(f"llama-server, at {path}: {answer['error']['message']}")
        return answer

    def head_inputs(self, ids: Sequence[int]) -> np.ndarray:
        """`[tokens, hidden_size]`: what the last norm gives."""
        return np.array(self.ask("/embeddings", content=list(map(int, ids)))[0]["embedding"], np.float32)

    def next_log_probabilities(self, ids: Sequence[int], count: int) -> dict[int, float]:
        """Of the `count` likeliest tokens after `ids`."""
        answer = self.ask("/completion", prompt=list(map(int, ids)), n_predict=1, n_probs=count, cache_prompt=False)
        return {one["id"]: one["logprob"] for one in answer["completion_probabilities"][0]["top_logprobs"]}


@contextmanager
def serving(program: Path, model: Path, longest: int, *flags: str) -> Iterator[LlamaServer]:
    """For rows of up to `longest` tokens."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port, key = probe.getsockname()[1], secrets.token_hex(16)
    sizes = [part for flag in ("-c", "-b", "-ub") for part in (flag, str(longest + 32))]
    command = [program, "-m", model, "--host", "127.0.0.1", "--port", str(port), "--api-key", key, "-np", "1", *sizes]
    command += ["--embeddings", "--pooling", "none", "--no-warmup", "--no-webui", "--cache-ram", "0", *flags]
    with tempfile.TemporaryFile() as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        try:
            server = LlamaServer(port, key)
            while not _is_ready(server):
                if process.poll() is not None:
                    log.seek(0)
                    raise RunError(f"llama-server does not load the file: {log.read().decode(errors='replace')[-600:]}")
                time.sleep(0.02)
            yield server
        finally:
            process.kill()


def _is_ready(server: LlamaServer) -> bool:
    with suppress(OSError, RunError):
        return bool(server.ask("/health"))
    return False
