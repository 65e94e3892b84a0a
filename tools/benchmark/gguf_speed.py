"""Our int4 generation beside llama.cpp's Q4_0, at batch 1 and in turns: `gguf_speed.py MODEL Q4_0_FILE`.

llama-bench must be in the PATH. Its peak memory is not measured.
"""

import json
import os
import subprocess
import sys

import turns

NEW_TOKENS = 32


def llama_bench(file: str) -> None:
    options = f"-p 0 -n {NEW_TOKENS} -r 1 -t {os.environ['OMP_NUM_THREADS']} -o json".split()
    while True:
        (report,) = json.loads(subprocess.run(["llama-bench", "-m", file, *options], stdout=subprocess.PIPE).stdout)
        turns.end_turn(NEW_TOKENS, None, report["avg_ns"] / 1e9)


def main(model: str, file: str) -> None:
    from contest import OURS, Contestant, hold, print_rows
    from real_size import ENDLESS

    from paddle_sft.config.hub import DESCRIPTION_FILES, model_folder
    from paddle_sft.data.tokenizer import Tokenizer

    prompt = Tokenizer(model_folder(model, DESCRIPTION_FILES)).encode(ENDLESS)
    job = {"model": model, "prompts": [prompt], "new_tokens": NEW_TOKENS, "load_in_4bit": True}
    theirs = Contestant("llama.cpp", None, "gguf_speed.py", "llama_bench", {"file": file})
    reports = hold([Contestant(OURS, None, "ours.py", "generate", job), theirs], 3)
    if any(len(report["check"][0]) < NEW_TOKENS for report in reports[OURS]):
        sys.exit("an answer stopped early, so the speeds cannot be compared")
    print_rows("new tokens at batch 1", reports)


if __name__ == "__main__":
    turns.serve(globals()) if sys.argv[1] == "llama_bench" else main(*sys.argv[1:])
