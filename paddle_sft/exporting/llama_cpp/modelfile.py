"""The `Modelfile` from which Ollama makes a model of a GGUF file."""

from collections.abc import Collection

from paddle_sft.data.tokenizer import Tokenizer
from paddle_sft.errors import InputError
from paddle_sft.exporting.llama_cpp.go_template import go_template
from paddle_sft.files import JsonObject

# What transformers takes for a setting that `generation_config.json` lacks.
_SAMPLING = {"temperature": 1.0, "top_k": 50, "top_p": 1.0, "min_p": 0.0}


def modelfile(
    gguf_name: str, tokenizer: Tokenizer, stop_token_ids: Collection[int], generation_settings: JsonObject
) -> str:
    """It has no SYSTEM, since the templates write the default one."""
    if not _can_quote(gguf_name):
        raise InputError(f"{gguf_name!r}: a Modelfile cannot name a file with a quote or a line end; rename it")
    lines = [f'FROM "./{gguf_name}"']
    if template := go_template(tokenizer):
        lines.append(f'TEMPLATE """{template}"""')
    else:
        lines.append("# This chat template has no simple form in Go, so it needs Ollama 0.30 or later.")
    numbers = sorted(n for n in {*stop_token_ids, *tokenizer.stop_token_ids()} if 0 <= n < len(tokenizer))
    # The file names them all as well, so one that cannot be quoted still stops.
    lines += [f'PARAMETER stop "{text}"' for text in (tokenizer.decode(n) for n in numbers) if _can_quote(text)]
    lines += [f"PARAMETER {name} {value}" for name, value in _sampling(generation_settings).items()]
    return "\n".join(lines) + "\n"


def _sampling(settings: JsonObject) -> dict[str, float]:
    """All are written, since Ollama's defaults are others."""
    given = {name: value for name, value in settings.items() if type(value) in (int, float)}
    chosen = {name: type(usual)(given.get(name, usual)) for name, usual in _SAMPLING.items()}
    penalty = {"repeat_penalty": given.get("repetition_penalty", 1.0)}
    return {**chosen, **penalty} if settings.get("do_sample") else {"temperature": 0, **penalty}


def _can_quote(text: str) -> bool:
    """A Modelfile has no escapes."""
    return bool(text) and text.isprintable() and '"' not in text
