"""What `quantize` and `export` report: `report.html`, and a few lines for the terminal."""

from collections import defaultdict
from collections.abc import Sequence

from paddle_sft.files import JsonObject
from paddle_sft.reports.pages import render_page
from paddle_sft.reports.text import counted, printable, shown
from paddle_sft.results import Change, ChangedRows, ExportResult, QuantizationResult


def render_quantization_page(result: QuantizationResult, changes: Sequence[ChangedRows], settings: JsonObject) -> str:
    return render_page(
        "quantization.html",
        title=f"{settings.get('model_name_or_path', 'The model')} as {result['quant_type']}",
        result=result,
        tiles=_tiles(result),
        raised=_raised(result),
        largest_error=max(max(layer["error"], layer["rounding_error"]) for layer in result["layers"]) or 1,
        changes=changes,
        settings=settings,
    )


def summary_text(result: QuantizationResult) -> str:
    raised = [f"raised to {level}: {layers}" for level, layers in _raised(result).items()]
    return _as_text(_tiles(result), raised)


def export_text(result: ExportResult) -> str:
    place = "in llama.cpp" if result["checked_in"] == "llama.cpp" else "by reading it back"
    found = f"on {result['measured_on']}; the prompt tokens and the stop tokens are the same"
    saved = f"saved {result['file'] or result['output_dir']}"
    return _as_text([*_change_tiles(result), ("checked", place, found)], [saved])


def _as_text(tiles: list[tuple[str, str, str]], more: list[str]) -> str:
    return printable("\n".join([*(f"{name:<12}{figure}  ({note})" for name, figure, note in tiles), *more]))


def _change_tiles(result: Change) -> list[tuple[str, str, str]]:
    change = f"{result['ppl_increase']:+.2%}"
    if interval := result["ppl_increase_ci95"]:
        change += f", 95% interval {interval[0]:+.2%} to {interval[1]:+.2%}"
    share = result["bytes_after"] / result["bytes_before"]
    tiles = [
        ("perplexity", shown(result["ppl_after"]), f"{shown(result['ppl_before'])} before; {change}"),
        ("KL", shown(result["kl"], 3), f"the same top token at {result['top_token_agreement']:.1%}"),
        ("size", _megabytes(result["bytes_after"]), f"{share:.0%} of {_megabytes(result['bytes_before'])}"),
    ]
    if tokens := result["calibration_tokens"]:
        tiles.append(("calibration", counted(tokens, "token"), counted(result["calibration_rows"], "row")))
    if result["methods"]:
        tiles.append(("time", f"{shown(result['quantize_seconds'], 3)} s", ", ".join(result["methods"])))
    return tiles


def _tiles(result: QuantizationResult) -> list[tuple[str, str, str]]:
    tiles = _change_tiles(result)
    if "gain_kept" in result:
        kept = "no gain" if result["gain_kept"] is None else f"{result['gain_kept']:.0%}"
        base, tuned, quantized = map(shown, (result["loss_base"], result["loss_tuned"], result["loss_quantized"]))
        tiles.append(("gain kept", kept, f"loss {base} before tuning, {tuned} tuned, {quantized} quantized"))
    if "budget_met" in result:
        verdict = (
            f"{'met' if result['budget_met'] else 'not met'}, with {counted(len(result['raised_layers']), 'layer')}"
        )
        tiles.append(("budget", f"{result['max_ppl_increase']:+.2%}", f"{verdict} raised"))
    return tiles


def _megabytes(size: int) -> str:
    return f"{shown(size / 1e6)} MB"


def _raised(result: QuantizationResult) -> dict[str, str]:
    """For each level, each kind of layer with the numbers of its blocks."""
    blocks: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name, level in result.get("raised_layers", {}).items():
        _, _, block, kind = name.split(".", 3)
        blocks[level][kind].append(block)
    return {
        level: "; ".join(f"{kind} in blocks {', '.join(numbers)}" for kind, numbers in kinds.items())
        for level, kinds in blocks.items()
    }
