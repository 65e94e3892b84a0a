"""Evaluation sets: which rows a run takes, tokenized for all that will be measured on them. No Paddle here."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from paddle_sft.config.data_keys import Paths
from paddle_sft.config.settings import SettingError, SFTConfig
from paddle_sft.data.notices import report_notices
from paddle_sft.data.prompts import Prompt, encode_prompts, has_prompt, prompt_notices
from paddle_sft.data.readers import Row, as_row, rows_of
from paddle_sft.data.tokenizer import Tokenizer
from paddle_sft.datasets import splits
from paddle_sft.datasets.packed import PackedDataset, evaluation_config
from paddle_sft.errors import InputError
from paddle_sft.evaluation.judging.judge import Judge
from paddle_sft.evaluation.tasks import get_task, questions_of
from paddle_sft.files import JsonObject

NamedRows = Mapping[str, Sequence[Row]]

# No loss mask is among them: only an option's own tokens count, whatever training does.
_KEYS_THAT_APPLY = {
    *("chat_template", "prompt_format", "system", "enable_thinking", "template_date", "train_reasoning"),
    *("max_length", "src_length", "objective"),
}


def check_evaluation_keys(config: SFTConfig, has_rows: bool, has_retained: bool) -> None:
    """Refuses a training run whose keys ask for evaluations that it cannot make."""
    asking = ("do_eval", "eval_on_start", "best_metric_name")
    is_asked = config.evaluation_interval != "no" or any(getattr(config, name) for name in asking)
    if is_asked and not (has_rows or has_retained):
        raise SettingError("eval_dataset", "is missing, but evaluation is asked for; set it or validation_split")
    for name in ("eval_with_do_generation", "eval_task"):
        if getattr(config, name) and not (has_rows or config.do_predict):
            raise SettingError(name, "has no rows to answer; set eval_dataset or validation_split")
    for name in ("load_best_model_at_end", "early_stopping_patience", "metric_for_best_model"):
        if getattr(config, name) and config.evaluation_interval == "no":
            raise SettingError(name, "needs evaluations during training; set evaluation_strategy or eval_steps")
    if config.load_best_model_at_end:
        config.require("output_dir", "a folder, where load_best_model_at_end keeps the best step")


def held_out_rows(config: SFTConfig) -> NamedRows:
    """What a training run evaluates on. It may be nothing."""
    if config.eval_task and config.eval_dataset and config.do_eval is not False:
        return _task_rows(config.eval_task, config.eval_dataset)
    return splits.held_out_sets(config)


def rows_to_evaluate(config: SFTConfig) -> NamedRows:
    """What a run that does not train evaluates on."""
    paths = config.eval_dataset or config.dataset_name_or_path
    if config.eval_task and paths and not config.validation_split:
        return _task_rows(config.eval_task, paths)
    return splits.evaluation_sets(config)


def own_test_rows(config: SFTConfig) -> Sequence[Row] | None:
    """The test rows, unless `do_predict` has to fall back on the evaluation rows."""
    if config.test_dataset and config.eval_task:
        return get_task(config.eval_task).read(config.test_dataset)
    if config.test_dataset:
        return splits.read_rows(config.test_dataset, config, "test")
    paths = splits.named_paths(config.dataset_name_or_path or {}).values()
    found = [splits.split_rows(path, config, "test") for path in paths if Path(path).expanduser().is_dir()]
    return [row for rows in found for row in rows or ()] or None


def rows_to_predict(config: SFTConfig) -> Sequence[Row]:
    if rows := own_test_rows(config):
        return rows
    named = held_out_rows(config.replace(do_eval=None)) if config.do_train else rows_to_evaluate(config)
    if not named:
        raise SettingError("test_dataset", "is missing; set it to the rows that do_predict should answer")
    return [row for rows in named.values() for row in rows]


def _task_rows(task: str, paths: Paths) -> NamedRows:
    return {name: get_task(task).read(path) for name, path in splits.named_paths(paths).items()}


def is_multiple_choice(row: Mapping[str, Any]) -> bool:
    return {"prompt", "choices", "label"} <= row.keys()


def _question(row: Row) -> JsonObject:
    return {name: row[name] for name in ("prompt", "system", "tools", "context", "chat_template_kwargs") if name in row}


class ChoiceQuestions:
    """Multiple choice: each option is scored as the answer to the prompt, and the lowest loss wins."""

    def __init__(self, rows: Sequence[Row], tokenizer: Tokenizer, config: SFTConfig) -> None:
        self.rows = rows
        options = [
            Row.at(row.file, row.line, {**_question(row), "completion": choice})
            for row in rows
            for choice in row["choices"]
        ]
        self.options = PackedDataset(options, tokenizer, SFTConfig(**config.model_dump(include=_KEYS_THAT_APPLY)))

    def picks(self, option_losses: np.ndarray) -> list[int]:
        """For each question, the option with the lowest loss; of equal ones, the first."""
        ends = np.cumsum([len(row["choices"]) for row in self.rows])
        return [int(losses.argmin()) for losses in np.split(option_losses, ends[:-1])]


@dataclass
class EvaluationSet:
    """One named set, ready to be measured. Its loss is over `dataset`, `uncollated` or `loader`."""

    name: str = ""
    # The rows that have an answer, whose loss is measured.
    dataset: PackedDataset | None = None
    # Or else items that the user's collator turns into batches.
    uncollated: list[Any] = field(default_factory=list)
    # Or else the user's own batches.
    loader: Iterable[Any] | None = None
    # All rows, where it was made of rows.
    rows: list[Row] = field(default_factory=list)
    choices: ChoiceQuestions | None = None
    # What the model is asked, and each of those rows as the scorer wants it.
    prompts: list[Prompt] = field(default_factory=list)
    questions: list[Mapping[str, Any]] = field(default_factory=list)
    # It has these prompts, and those of the rows' earlier calls.
    judge: Judge | None = None
    # The indices of the rows that `dataset` or `uncollated` was made of.
    answered: list[int] = field(default_factory=list)
    # Where the prompts, and then the multiple-choice questions, stand among the rows.
    positions: list[int] = field(default_factory=list)
    # Of the rows that have only a prompt. Those of the others are the data set's.
    unanswered_notices: list[str] = field(default_factory=list)

    def notices(self) -> list[str]:
        return (self.dataset.notices() if self.dataset else []) + self.unanswered_notices

    @property
    def unanswered_rows(self) -> int:
        return len(self.rows) - len(self.answered)

    def prefix(self, stem: str) -> str:
        return f"{stem}_{self.name}" if self.name else stem

    def row_counts(self) -> dict[str, float]:
        stat = self.dataset.stat() if self.dataset else {"rows": len(self.uncollated)}
        counts = {name: value for name, value in stat.items() if name.endswith("rows")}
        counts["rows"] += self.unanswered_rows
        return counts | ({"unanswered_rows": self.unanswered_rows} if self.unanswered_rows else {})


@dataclass(frozen=True)
class EvaluationSets:
    members: list[EvaluationSet]


def with_task_defaults(config: SFTConfig) -> SFTConfig:
    if not config.eval_task:
        return config
    task = get_task(config.eval_task)
    task.check(config)
    return config if "max_new_tokens" in config.model_fields_set else config.replace(max_new_tokens=task.max_new_tokens)


def prediction_config(config: SFTConfig) -> SFTConfig:
    """Every test row is used, and `do_predict` asks for answers."""
    generates = config.eval_with_do_generation or config.do_predict
    return config.replace(max_eval_samples=None, eval_with_do_generation=generates)


@dataclass(frozen=True)
class SetMaker:
    """Tokenizes rows for what the settings ask of them: a loss, answers to generate, or options to choose among."""

    tokenizer: Tokenizer
    config: SFTConfig
    max_positions: int
    has_collator: bool = False

    def make(self, given: object) -> EvaluationSets:
        """`given` is rows, a `PackedDataset`, or a mapping from names to either."""
        named = given if isinstance(given, Mapping) else {"": given}
        for name, rows in named.items():
            if not isinstance(name, str) or not re.fullmatch(r"[^\s/]*", name):
                raise SettingError("eval_dataset", f"{name!r} cannot be part of a metric's name; remove its spaces")
            if isinstance(rows, str) or not (isinstance(rows, Iterable) or hasattr(rows, "__getitem__")):
                raise InputError(f"expected a list of rows, such as load_dataset returns, got {type(rows).__name__}")
        if not named:
            raise InputError("eval_dataset: the mapping has no sets")
        return EvaluationSets([self._make_one(name, rows) for name, rows in named.items()])

    def _make_one(self, name: str, given: Any) -> EvaluationSet:
        config, made = self.config, EvaluationSet(name)
        generates = config.eval_with_do_generation or config.eval_task
        if isinstance(given, PackedDataset) and generates:
            raise InputError("eval_dataset: a PackedDataset has no prompts to answer; give the rows instead")
        if isinstance(given, PackedDataset) and not self.has_collator:
            return EvaluationSet(name, given)
        items = list(islice(given if self.has_collator else rows_of(given), config.max_eval_samples))
        if not items:
            raise InputError("the data set has no rows")
        if self.has_collator and not generates:
            return EvaluationSet(name, uncollated=items)
        rows = [as_row(item, index) for index, item in enumerate(items)]
        if config.eval_task:
            rows = questions_of(get_task(config.eval_task), rows)
            config = config.replace(prompt_field=None, response_field=None, text_field=None)
        made.rows = rows
        answered = self._add_prompts(made, rows, config) if generates else list(range(len(rows)))
        made.answered = answered
        if self.has_collator:
            made.uncollated = [items[index] for index in answered]
        elif answered:
            made.dataset = PackedDataset([rows[index] for index in answered], self.tokenizer, evaluation_config(config))
            # Those that the data set skipped or dropped are counted there.
            kept = [answered[index] for index in dict.fromkeys(example.row for example in made.dataset.examples)]
            if questions := [index for index in kept if is_multiple_choice(rows[index])]:
                made.choices = ChoiceQuestions([rows[index] for index in questions], self.tokenizer, config)
                made.positions += questions
        return made

    def _add_prompts(self, made: EvaluationSet, rows: list[Row], config: SFTConfig) -> list[int]:
        """Returns the indices of the rows that also have something to measure a loss on."""
        asked = [index for index, row in enumerate(rows) if not is_multiple_choice(row) and has_prompt(row, config)]
        tokenizer = self.tokenizer.configured(config)
        questions = [rows[index] for index in asked]
        made.prompts = encode_prompts(questions, tokenizer, config, self.max_positions, not config.last_turn_only)
        if asked:
            # A task finds the label in a longer answer by its own rules.
            by_row, finds_labels = dict(zip(asked, made.prompts, strict=True)), not config.eval_task
            made.judge = Judge.of(by_row, len(rows), tokenizer, finds_labels)
        made.positions += asked
        made.questions = [
            rows[index] if config.eval_task else {"prompt": prompt.text, "completion": prompt.reference}
            for index, prompt in zip(asked, made.prompts, strict=True)
        ]
        unanswered = {index for index, prompt in zip(asked, made.prompts, strict=True) if prompt.reference is None}
        # A task's scorer reads the other fields of its rows.
        if not config.eval_task:
            made.unanswered_notices = prompt_notices([prompt for prompt in made.prompts if prompt.reference is None])
            report_notices(made.unanswered_notices)
        return [index for index in range(len(rows)) if index not in unanswered]
