"""The result of `inspect`, for a terminal."""

import re
from collections.abc import Iterator

from paddle_sft.data.encoding import FATES
from paddle_sft.files import JsonObject

_BAR = 40
_LISTED = 5
_GREEN, _DIM, _PLAIN = "\x1b[32m", "\x1b[2m", "\x1b[0m"
# A row must not be able to drive the terminal.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def render_survey(result: JsonObject, colour: bool) -> str:
    sections = [_example(example, colour) for example in result["examples"]]
    sections += ["\n".join(part(result)) for part in (_totals, _histogram, _packs, _findings, _memory)]
    return "\n\n".join(filter(None, sections))


def _example(example: JsonObject, colour: bool) -> str:
    text, edges = example["text"], [0, *(edge for span in example["trained_spans"] for edge in span), None]
    pieces = [_printable(text[start:end]) for start, end in zip(edges, edges[1:], strict=False)]  # noqa: RUF007
    styles = (f"{_DIM}{{}}{_PLAIN}", f"{_GREEN}{{}}{_PLAIN}") if colour else ("{}", "⟦{}⟧")
    body = "".join(styles[index % 2].format(piece) for index, piece in enumerate(pieces) if piece)
    counts = f"{example['tokens']:,} tokens, {example['trained_tokens']:,} {styles[1].format('trained')}"
    side = f", {example['side']}" if "side" in example else ""
    return f"--- {_printable(example['file'])}:{example['line']}{side}: {counts}\n{body}"


def _totals(result: JsonObject) -> Iterator[str]:
    yield f"train: {_counts(result)}{', from the cache' if result['cache_hit'] else ''}"
    per_epoch = sum(one["per_epoch"] for one in result["sets"].values())
    for name, one in result["sets"].items():
        share = f"{one['per_epoch']:,} an epoch ({one['per_epoch'] / per_epoch:.1%})"
        yield f"  {name}: {one['examples']:,} examples, {share}, {one['trained_tokens']:,} trained tokens"
    for name, stat in result["eval_sets"].items():
        yield f"{name}: {_counts(stat)}"


def _counts(stat: JsonObject) -> str:
    share = stat["trained_tokens"] / stat["tokens"]
    return f"{stat['rows']:,} rows, {stat['tokens']:,} tokens, {stat['trained_tokens']:,} trained ({share:.1%})"


def _histogram(result: JsonObject) -> Iterator[str]:
    lengths = result["lengths"]
    yield "tokens an example: {min:,} to {max:,}, median {median:,}, 95% within {p95:,}".format(**lengths)
    tallest = max(one["count"] for one in lengths["histogram"])
    for one in lengths["histogram"]:
        bar = "█" * round(_BAR * one["count"] / tallest) or ("▏" if one["count"] else "")
        yield f"  {one['from']:>6,} to {one['to']:>6,} {one['count']:>9,} {bar}".rstrip()


def _packs(result: JsonObject) -> Iterator[str]:
    if not result["packing"]:
        yield "packing is off: each example is a batch item of its own"
        return
    yield f"{result['packs']:,} packs of up to {result['max_length']:,} tokens, {result['packing_efficiency']:.1%} full"
    for number, lengths in enumerate(result["first_packs"], 1):
        parts = " + ".join(map(str, lengths[:12])) + (f" + {len(lengths) - 12} more" if lengths[12:] else "")
        yield f"  pack {number}: {sum(lengths) / result['max_length']:.1%} full: {parts}"


def _findings(result: JsonObject) -> Iterator[str]:
    for fate in FATES:
        changes = [change for change in result["changes"] if change["fate"] == fate][:_LISTED]
        yield from _listing(
            f"{fate} rows", result[f"{fate}_rows"], ["{file}:{line}: {reason}".format(**c) for c in changes]
        )
    twins = "{row} is the same as {same_as}"
    yield from _listing("duplicate rows", result["duplicate_rows"], [twins.format(**t) for t in result["duplicates"]])
    if result["eval_sets"]:
        places = [twins.format(**twin) for twin in result["overlaps"]]
        yield from _listing("evaluation rows that are also trained on", result["overlapping_rows"], places)
    yield from map(_printable, result["notices"])


def _memory(result: JsonObject) -> Iterator[str]:
    if memory := result.get("memory"):
        where = f"on each of {memory['ranks']} ranks" if memory["ranks"] > 1 else "in one process (--ranks N for more)"
        yield f"parameters: {result['parameters']:,}"
        yield f"memory to train: about {memory['bytes'] / 1e9:.1f} GB of {memory['device'].upper()} memory {where}"
        yield "  " + ", ".join(f"{part} {size / 1e9:.1f}" for part, size in memory["parts"].items())


def _listing(title: str, count: int, lines: list[str]) -> Iterator[str]:
    yield f"{title}: {count:,}"
    yield from (f"  {_printable(line)}" for line in lines[:_LISTED])
    if count > _LISTED:
        yield f"  and {count - _LISTED:,} more"


def _printable(text: str) -> str:
    return _CONTROL.sub(lambda found: repr(found[0])[1:-1], text)
