"""What `perplexity`, `merge`, `quantize`, `export` and a comparison give, and `--json` prints: plain dicts."""

from typing import Literal, NamedTuple, TypedDict

# `[low, high]`, at 95%. It is None where there was too little data to tell the spread.
Interval = list[float] | None


class _RowCounts(TypedDict, total=False):
    truncated_rows: int
    split_rows: int
    dropped_rows: int
    skipped_rows: int


class PerplexityMetrics(_RowCounts):
    ppl: float
    ppl_ci95: Interval
    loss: float
    bits_per_byte: float | None
    bits_per_byte_ci95: Interval
    scored_tokens: int
    scored_bytes: int
    groups: int


class _Ratio(TypedDict, total=False):
    ppl_ratio: float
    ppl_ratio_ci95: Interval


class Comparison(_Ratio):
    """A model against the first one. Only a comparison by `loss` has a ratio of perplexities."""

    metric: Literal["loss", "bits_per_byte"]
    difference: float
    difference_ci95: Interval
    groups: int
    verdict: str


class Agreement(TypedDict):
    """With a reference model, over the scored tokens. None where the two do not predict the same tokens."""

    # The mean KL(reference, this model), in nats.
    kl: float | None
    # The share of tokens at which both find the same next token likeliest.
    top_token_agreement: float | None


class _Scored(PerplexityMetrics, Agreement):
    model: str
    data: str
    file: str
    max_length: int
    stride: int | None


class PerplexityRow(_Scored):
    """One model on one file."""

    versus_first: Comparison | None


class PerplexityResult(_Scored):
    """A row for each file and model. The first row's fields also stand at the top level."""

    format_version: int
    results: list[PerplexityRow]


class Difference(TypedDict):
    """One metric of a model, less that of the first model."""

    difference: float
    difference_ci95: Interval
    # The rows that it rests on. It is 0 for a metric that is no sum over rows, which has no interval or verdict.
    groups: int
    verdict: str | None


class ComparedModel(TypedDict):
    model: str
    # What `eval` gives for this model alone.
    metrics: dict[str, float]
    ci95: dict[str, Interval]
    versus_first: dict[str, Difference] | None


class AnswerComparison(TypedDict):
    """What `eval` gives for several models."""

    format_version: int
    results: list[ComparedModel]
    # The names of the metrics that judge the models, as opposed to counting rows or seconds.
    compared: list[str]
    # The prompts that every model answered, and how many of them got different answers.
    prompts: int
    differing_prompts: int
    # The page, if there is an `output_dir`.
    report: str | None


class MergeResult(TypedDict):
    output_dir: str
    base: str
    # "float", or "quantized" if the adapter was added to rounded weights.
    base_weights: str
    merged_layers: int


class QuantizedLayer(TypedDict):
    name: str
    scheme: str
    # The relative change in the layer's output on the calibration rows, and the same for plain rounding.
    error: float
    rounding_error: float


class BudgetResult(TypedDict, total=False):
    """Present if `max_ppl_increase` is set."""

    max_ppl_increase: float
    budget_met: bool
    # Layer -> "int8" or "float".
    raised_layers: dict[str, str]
    # The `ppl` and `bytes` of each model that was tried.
    attempts: list[dict[str, float]]


class GainResult(TypedDict, total=False):
    """Present if the model has an adapter. The losses are on the same rows, and the first two on float weights."""

    loss_base: float
    loss_tuned: float
    loss_quantized: float
    # The share of the tuning's fall in loss that the quantized model still has. None if the loss did not fall.
    gain_kept: float | None


class Change(Agreement):
    """What was saved, beside the model that it was made from."""

    format_version: int
    methods: list[str]
    ppl_before: float
    ppl_after: float
    ppl_increase: float
    ppl_increase_ci95: Interval
    measured_on: str
    scored_tokens: int
    bytes_before: int
    bytes_after: int
    calibration_rows: int
    calibration_tokens: int
    quantize_seconds: float
    notes: list[str]


class QuantizationResult(Change, BudgetResult, GainResult):
    """A run that trained first also has the metrics of `train`, such as `global_step` and `train_loss`."""

    quant_type: str
    group_size: int | None
    layers: list[QuantizedLayer]


class ExportResult(Change):
    export_format: str
    output_dir: str
    # Both are None for a folder.
    gguf_type: str | None
    file: str | None
    # The same as `bytes_after`.
    bytes: int
    # "llama.cpp", or "paddle_sft" if the files were only read back.
    checked_in: str
    prompt_tokens_match: bool
    stop_tokens_match: bool


class Confusion(NamedTuple):
    """Which label was taken for which."""

    # The JSON field that holds the label. None if the label is the whole answer.
    field: str | None
    labels: list[str]
    # `[true label][given label]`. One more column counts the answers that are no label.
    counts: list[list[int]]


class ChangedRows(NamedTuple):
    """Rows that were not used as they stand in their file. The pages list them."""

    set_name: str
    # Such as "truncated" or "dropped".
    fate: str
    # The "file:line" of each.
    places: list[str]
