"""Everything that is measured on one evaluation set."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from paddlenlp.trainer.trainer_utils import EvalPrediction

from paddle_sft.config.settings import SFTConfig
from paddle_sft.data.tokenizer import Tokenizer
from paddle_sft.datasets.packed import PackedDataset
from paddle_sft.errors import InputError
from paddle_sft.evaluation.batches import Collator, EvaluationBatches, OwnBatches, packed_batches
from paddle_sft.evaluation.generation import answer_records, sample_answers
from paddle_sft.evaluation.intervals import Ratio
from paddle_sft.evaluation.judging.judge import Judge, Sample
from paddle_sft.evaluation.judging.tally import Tally
from paddle_sft.evaluation.loss import ExampleScores, padded_table
from paddle_sft.evaluation.scoring import Scorer
from paddle_sft.evaluation.sets import ChoiceQuestions, EvaluationSet
from paddle_sft.evaluation.tasks import get_task, score_answers
from paddle_sft.loading.model import LanguageModel
from paddle_sft.objectives.base import AnswerSampler
from paddle_sft.objectives.registry import objective_of, row_length
from paddle_sft.parallel.device import tokens_per_pass
from paddle_sft.results import Confusion


@dataclass
class SetResult:
    rows: EvaluationSet
    # Without a prefix.
    metrics: dict[str, float] = field(default_factory=dict)
    # The metrics of answers and choices, as sums for each row.
    by_row: dict[str, Ratio] = field(default_factory=dict)
    confusions: list[Confusion] = field(default_factory=list)
    scores: ExampleScores | None = None
    # A record for each row that was answered, and each multiple-choice question.
    answers: list[dict[str, Any]] = field(default_factory=list)
    # What a task wants written: name -> text.
    files: dict[str, str] = field(default_factory=dict)
    # `[rows, longest]`, padded with -100.
    predictions: Any = None
    labels: np.ndarray | None = None

    def add(self, ratios: Mapping[str, Ratio]) -> None:
        self.by_row |= ratios
        self.metrics |= {name: ratio.value for name, ratio in ratios.items()}

    def turns(self) -> list[dict[str, Any]]:
        """A record for each prompt that was answered: of a row, first those of its earlier calls."""
        return [
            {"file": record["file"], "line": record["line"], **turn}
            for record in self.answers
            for turn in [*record.get("earlier_calls", ()), record]
        ]


class Predictions(EvalPrediction):
    """What `compute_metrics` gets. `predictions` and `label_ids` are `[rows, longest]`, padded with -100."""

    set_name: str
    # Each generated answer as text, or each chosen option. It is empty if the set has neither.
    answers: list[str]
    # The row of each answer; without answers, of each prediction. It is empty for a `PackedDataset` or a loader.
    rows: list[Any]
    # All that was measured on the set. It is not public.
    result: SetResult

    @classmethod
    def of(cls, result: SetResult) -> "Predictions":
        made, rows = cls(result.predictions, result.labels), result.rows
        made.result = result
        made.set_name, made.answers = rows.name, [answer["output"] for answer in result.answers]
        predicted = list(result.scores.outputs) if result.scores else []
        if made.answers:
            made.rows = [rows.rows[position] for position in sorted(rows.positions)]
        elif rows.dataset and rows.rows:
            made.rows = [rows.rows[rows.answered[rows.dataset.examples[index].row]] for index in predicted]
        else:
            made.rows = [rows.uncollated[index] for index in predicted if rows.uncollated]
        return made


@dataclass(frozen=True)
class Evaluator:
    """All ranks call it together, and all get the whole result."""

    model: LanguageModel
    tokenizer: Tokenizer
    config: SFTConfig
    scorer: Scorer
    collator: Collator | None = None

    def run(self, rows: EvaluationSet, keeps_predictions: bool) -> SetResult:
        result = SetResult(rows)
        if (batches := self.batches_of(rows)) is not None:
            self._measure_loss(result, batches, keeps_predictions and not rows.prompts)
        if rows.judge:
            self._answer_in_each_way(result, rows.judge, keeps_predictions)
        if rows.choices:
            self._choose(result, rows.choices)
        result.answers = [result.answers[index] for index in np.argsort(rows.positions)]
        return result

    def batches_of(self, rows: EvaluationSet) -> EvaluationBatches | None:
        """None if no row has an answer to measure the loss of."""
        is_hooked, size = self.scorer.prediction_step is not None, self.config.per_device_eval_batch_size
        own = OwnBatches(self.model.architecture.vocab_size, self.model.topology.data, is_hooked)
        if rows.loader is not None:
            return own.loaded(rows.loader)
        if rows.uncollated and self.collator:
            return own.collated(rows.uncollated, self.collator, size)
        # A hook gives one loss for its batch, so it gets one example at a time.
        return self._batches(rows.dataset, 1 if is_hooked else None) if rows.dataset else None

    def _measure_loss(self, result: SetResult, batches: EvaluationBatches, keeps_predictions: bool) -> None:
        result.scores = scores = self.scorer.score(batches, keeps_predictions)
        if not scores.tokens.any():
            origin = "eval_data_collator" if result.rows.uncollated else "get_eval_dataloader"
            raise InputError(f"{origin}: all labels are -100, which leaves nothing to score")
        objective = objective_of(self.config)
        result.metrics |= scores.metrics(objective.predicts_next_token, objective.unit)
        if scores.outputs:
            result.predictions, result.labels = map(_padded, zip(*scores.outputs.values(), strict=True))

    def _choose(self, result: SetResult, questions: ChoiceQuestions) -> None:
        scores = self.scorer.score(self._batches(questions.options), False, "choice")
        picks = questions.picks(scores.losses)
        positions, tally = result.rows.positions[-len(picks) :], Tally(len(result.rows.rows))
        for suffix, chosen in (("", picks), ("_norm", questions.picks(scores.losses / scores.tokens))):
            for position, row, pick in zip(positions, questions.rows, chosen, strict=True):
                tally.add(f"choice_accuracy{suffix}", position, position, pick == int(row["label"]))
        result.add(tally.ratios)
        records = [
            {
                "output": str(row["choices"][pick]),
                "tgt": str(row["choices"][int(row["label"])]),
                "prompt": row["prompt"],
                "file": row.file,
                "line": row.line,
            }
            for row, pick in zip(questions.rows, picks, strict=True)
        ]
        if self.config.eval_task:
            self._add_scores(result, questions.rows, positions, [[record["output"]] for record in records], records)
        result.answers += records

    def _answer_in_each_way(self, result: SetResult, judge: Judge, keeps_predictions: bool) -> None:
        """Each sampler of the objective has its metrics. The plain names, and the answers, are the last one's."""
        for prefix, sampler in objective_of(self.config).samplers(self.model, self.config).items():
            self._answer(own := SetResult(result.rows), judge, keeps_predictions, sampler)
            result.metrics |= own.metrics | {prefix + name: value for name, value in own.metrics.items()}
            result.by_row |= own.by_row | {prefix + name: ratio for name, ratio in own.by_row.items()}
        result.answers, result.files, result.confusions = own.answers, own.files, own.confusions
        result.predictions, result.labels = own.predictions, own.labels

    def _answer(self, result: SetResult, judge: Judge, keeps_predictions: bool, sampler: AnswerSampler) -> None:
        config, tokenizer, prompts = self.config, self.tokenizer, [case.prompt for case in judge.cases]
        tokens = sample_answers(self.model, tokenizer, prompts, config, config.num_samples, sampler=sampler)
        texts = [[tokenizer.decode(answer, config.skip_special_tokens) for answer in answers] for answers in tokens]
        records = answer_records(prompts, texts)
        self._add_judgement(result, judge, tokens, records)
        # All else sees one answer a row: its last.
        count, rows = len(result.rows.prompts), [case.row for case in judge.cases]
        self._add_scores(result, result.rows.questions, rows[:count], texts[:count], records[:count])
        last_of_row = dict(zip(rows[:count], records, strict=False))
        for case, record in zip(judge.cases[count:], records[count:], strict=True):
            own = {name: value for name, value in record.items() if name not in ("file", "line")}
            last_of_row[case.row].setdefault("earlier_calls", []).append({"message": case.prompt.messages + 1, **own})
        result.answers += records[:count]
        if keeps_predictions:
            result.predictions = _padded([np.array(answers[0], np.int64) for answers in tokens[:count]])
            result.labels = _padded([np.array(tokenizer.encode(p.reference or ""), np.int64) for p in prompts[:count]])

    def _add_judgement(
        self, result: SetResult, judge: Judge, tokens: list[list[list[int]]], records: list[dict]
    ) -> None:
        longest, samples = row_length(self.model.architecture, self.config), []
        for case, answers in zip(judge.cases, tokens, strict=True):
            # An answer comes without its stop token, so one that stopped is shorter than the room that it had.
            room = min(self.config.max_new_tokens, longest - len(case.prompt.ids))
            samples.append([Sample(answer, len(answer) < room) for answer in answers])
        tally, result.confusions = judge.judge(samples, self.tokenizer)
        result.add(tally.ratios)
        for index, record in enumerate(records):
            record["scores"] = tally.scores_of(index)

    def _add_scores(
        self,
        result: SetResult,
        questions: Sequence[Mapping[str, Any]],
        positions: Sequence[int],
        texts: list[list[str]],
        records: list[dict],
    ) -> None:
        """The task's metrics, or else those of the text. `positions` are those of the questions among the rows."""
        task = get_task(self.config.eval_task) if self.config.eval_task else None
        # One rank scores, since a task may run code.
        scores = self.model.topology.on_main(lambda: score_answers(task, questions, texts, self.config))
        tally = Tally(len(result.rows.rows))
        for record, position, means, counts in zip(records, positions, scores.rows, scores.counts, strict=True):
            if means:
                record["scores"] = means | {n: value for n, value in record.get("scores", {}).items() if n not in means}
            for name, count in counts.items():
                tally.add(name, position, position, means[name] * count, count)
        result.by_row |= tally.ratios
        result.metrics |= scores.metrics
        result.files |= scores.files

    def _batches(self, dataset: PackedDataset, max_tokens: int | None = None) -> EvaluationBatches:
        size, ranks = self.config.per_device_eval_batch_size, self.model.topology.data
        return packed_batches(dataset, size, max_tokens or tokens_per_pass(self.config), ranks)


def _padded(rows: Sequence[Any]) -> Any:
    if isinstance(rows[0], tuple):
        return tuple(map(_padded, zip(*rows, strict=True)))
    return padded_table(np.asarray(row)[None] for row in rows)
