"""From answers to metrics, with a task or against plain references. Several answers add pass@k and a majority vote."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from math import comb
from statistics import fmean

from paddle_sft.config.settings import SFTConfig
from paddle_sft.data.readers import as_row
from paddle_sft.errors import InputError
from paddle_sft.evaluation.tasks.base import AnswerScores, Fields, Task
from paddle_sft.evaluation.tasks.fields import naming_the_row
from paddle_sft.evaluation.text_metrics import bleu4, exact_match, rouge

_USUAL_KS = (1, 10, 100)


@dataclass(frozen=True)
class Scores:
    metrics: dict[str, float]
    # For each question, its scores averaged over its answers.
    rows: list[dict[str, float]]
    # And how many values each of those is the mean of.
    counts: list[dict[str, int]]
    # Name -> text, to be written into `output_dir`.
    files: dict[str, str]


class _TextTask(Task):
    def score(self, question: Fields, answer: str) -> AnswerScores:
        reference = question.get("completion")
        return {} if reference is None else {"exact_match": exact_match(answer, reference), **rouge(answer, reference)}


def score_answers(
    task: Task | None, questions: Sequence[Fields], answers: Sequence[Sequence[str]], config: SFTConfig
) -> Scores:
    """`answers[i]` holds the samples for question i. With no task, they are compared with its "completion"."""
    scorer = task or _TextTask()
    scorer.check(config)
    pooled: dict[str, list[float]] = defaultdict(list)
    rows, counts = [], []
    for index, (question, samples) in enumerate(zip(questions, answers, strict=True)):
        with naming_the_row(as_row(question, index)):
            values = _values_of_question(scorer, question, samples)
        rows.append({name: fmean(items) for name, items in values.items()})
        counts.append({name: len(items) for name, items in values.items()})
        for name, items in values.items():
            pooled[name] += items
    metrics = {name: fmean(items) for name, items in pooled.items()}
    if task is None and metrics:
        metrics["bleu4"] = _bleu_of_all_samples(questions, answers)
    return Scores(metrics, rows, counts, scorer.files(questions, answers, config))


def _values_of_question(task: Task, question: Fields, samples: Sequence[str]) -> dict[str, list[float]]:
    scored = [_as_lists(task.score(question, answer)) for answer in samples]
    values: dict[str, list[float]] = defaultdict(list)
    for scores in scored:
        for name, items in scores.items():
            values[name] += items
    if len(samples) > 1 and values:
        correct = [bool(scores) and min(next(iter(scores.values()))) == 1 for scores in scored]
        votes = [task.final_answer(question, answer) for answer in samples]
        values.update({name: [value] for name, value in sample_scores(correct, votes).items()})
    return values


def _as_lists(scores: object) -> dict[str, list[float]]:
    complaint = "a task's score() must return a dict from names to numbers from 0 to 1"
    if not isinstance(scores, Mapping):
        raise InputError(f"{complaint}, not {type(scores).__name__}")
    lists = {}
    for name, value in scores.items():
        items = value if isinstance(value, list | tuple) else [value]
        if not all(hasattr(item, "__float__") and 0 <= item <= 1 for item in items):
            raise InputError(f'{complaint}; "{name}" is {repr(value)[:60]}')
        if items:
            lists[str(name)] = [float(item) for item in items]
    return lists


def _bleu_of_all_samples(questions: Sequence[Fields], answers: Sequence[Sequence[str]]) -> float:
    pairs = [
        (answer, question["completion"])
        for question, samples in zip(questions, answers, strict=True)
        if question.get("completion") is not None
        for answer in samples
    ]
    return bleu4([answer for answer, _ in pairs], [reference for _, reference in pairs])


def sample_scores(correct: Sequence[bool], votes: Sequence[Hashable | None]) -> dict[str, float]:
    samples = len(correct)
    ks = [*(k for k in _USUAL_KS if k < samples), samples]
    scores = {f"pass_at_{k}": pass_at_k(samples, sum(correct), k) for k in ks}
    return {**scores, "majority_vote": majority_vote(correct, votes)}


def pass_at_k(samples: int, correct: int, k: int) -> float:
    """The chance that k of the samples, drawn without replacement, hold a correct one."""
    draws = comb(samples, k)
    return (draws - comb(samples - correct, k)) / draws


def majority_vote(correct: Sequence[bool], votes: Sequence[Hashable | None]) -> float:
    """Whether the commonest vote is correct. None abstains, and a tie shares the credit, so order plays no part."""
    voters: dict[Hashable, list[bool]] = defaultdict(list)
    for is_correct, vote in zip(correct, votes, strict=True):
        if vote is not None:
            voters[vote].append(is_correct)
    if not voters:
        return 0.0
    most = max(map(len, voters.values()))
    return fmean(fmean(group) for group in voters.values() if len(group) == most)
