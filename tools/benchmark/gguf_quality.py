"""Our GGUF files beside llama-quantize's, calibrated on the same windows. llama-perplexity scores both.

llama.cpp's programs must be in the PATH. Files that are already in FOLDER are used again.
"""

import argparse
import re
import subprocess
import sys
from pathlib import Path

WINDOW = 512
FIGURES = r"Mean PPL\(Q\)/PPL\(base\)\s*: +(\S+)", r"Mean +KLD: +(\S+)", r"Same top p: +(\S+)"


def run(*words: object) -> str:
    finished = subprocess.run(list(map(str, words)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if finished.returncode:
        sys.exit(finished.stdout[-2000:])
    return finished.stdout


def made(file: Path, *words: object) -> Path:
    if not file.exists():
        Path(f"{file}.log").write_text(run(*words))
    return file


def exported(options: argparse.Namespace, kind: str, *keys: object) -> Path:
    folder = options.folder / kind
    command = sys.executable, "-m", "paddle_sft", "export", "--model_name_or_path", options.model, "--gguf_type", kind
    measure = "--eval_dataset", options.test, "--max_tokens", WINDOW, "--max_length", WINDOW
    return made(folder / f"model-{kind}.gguf", *command, *measure, *keys, "--output_dir", folder)


def main(options: argparse.Namespace, keys: list[str]) -> None:
    source, folder = exported(options, options.source_type), options.folder
    threads, matrix, logits = ("-t", options.threads), folder / "imatrix.gguf", folder / "logits"
    reading = "-c", WINDOW, "-b", WINDOW, *threads
    windows = "-f", options.calibration, "--chunks", options.windows
    made(matrix, "llama-imatrix", "-m", source, *windows, *reading, "--no-ppl", "-o", matrix)
    scoring = (
        "llama-perplexity",
        "-f",
        options.test,
        "--chunks",
        options.chunks,
        *reading,
        "--kl-divergence-base",
        logits,
    )
    made(logits, *scoring, "-m", source)
    rows = "--dataset_name_or_path", options.calibration, "--max_samples", options.windows, "--no_shuffle"
    print("| type | made by | MB | perplexity | mean KL | same top token |\n|---|---|---|---|---|---|", flush=True)
    for kind in options.types:
        theirs = folder / f"llama-{kind}.gguf"
        made(theirs, "llama-quantize", "--imatrix", matrix, source, theirs, kind.upper(), options.threads)
        for maker, file in {"llama.cpp": theirs, "paddle_sft": exported(options, kind, *rows, *keys)}.items():
            report = run(*scoring, "--kl-divergence", "-m", file)
            ratio, kl, same = (float(re.findall(pattern, report)[0]) for pattern in FIGURES)
            size = file.stat().st_size / 1e6
            print(f"| `{kind}` | {maker} | {size:,.1f} | {ratio - 1:+.1%} | {kl:.4f} | {same:.1f}% |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, epilog="Any other flag goes to `paddle-sft export`.")
    for name in ("calibration", "test", "folder"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--source-type", default="f32", help="of the file that llama.cpp starts from")
    parser.add_argument("--types", nargs="+", default=["q4_0", "iq4_nl"])
    parser.add_argument("--windows", type=int, default=32, help="to calibrate on")
    parser.add_argument("--chunks", type=int, default=16, help="to score")
    parser.add_argument("--threads", type=int, default=2, help="llama.cpp's")
    main(*parser.parse_known_args())
