"""The keys that measure a model: evaluation, generation, tasks and perplexity."""

from pathlib import PurePath

from pydantic import field_validator, model_validator

from paddle_sft.config.keys import Clash, Keys, key


class EvaluationKeys(Keys):
    """Evaluation and the best model"""

    eval_with_do_generation: bool = key(
        False, "also answer each evaluation row, and score the answers; on for `eval` of several models"
    )
    save_generation_output: bool = key(True, "write the answers to output_dir/generated_output.json")
    do_predict: bool = key(False, "answer the test rows, which need no answer of their own")
    test_dataset: str | None = key(None, "the rows of do_predict; unset: the data folder's test file, or eval_dataset")
    eval_on_start: bool | None = key(
        None, "evaluate before training, and log it; unset: do so for the report only, if the run evaluates later"
    )
    metric_for_best_model: str | None = key(
        None, "such as loss, tool_call_accuracy, macro_f1 or NAME_ppl; unset: loss, if a key needs one"
    )
    greater_is_better: bool | None = key(None, "unset: true unless the metric is a loss, a KL or a perplexity")
    load_best_model_at_end: bool = key(False, "make the best evaluated step the final model")
    load_states_in_eval_from_model_path: bool = key(
        False, "without training, use the best checkpoint that the trainer_state.json in model_name_or_path names"
    )
    early_stopping_patience: int | None = key(None, "stop after this many evaluations with no gain", gt=0)
    early_stopping_threshold: float = key(0.0, "a gain must be larger than this to count for early stopping", ge=0)

    @property
    def best_metric_name(self) -> str | None:
        """Without the prefix `eval_`."""
        needs_one = self.load_best_model_at_end or self.early_stopping_patience
        name = self.metric_for_best_model or ("loss" if needs_one else None)
        name = name and name.removeprefix("eval_")
        return "accuracy" if name in ("acc", "mean_token_accuracy") else name

    @property
    def best_is_greatest(self) -> bool:
        if self.greater_is_better is not None:
            return self.greater_is_better
        return not str(self.best_metric_name).endswith(("loss", "ppl", "retain_kl", "retain_ppl_increase"))

    @model_validator(mode="after")
    def _evaluation_keys_agree(self) -> "EvaluationKeys":
        if self.test_dataset and not self.do_predict:
            raise Clash("test_dataset", "has no effect without do_predict; set that too")
        if self.early_stopping_threshold and not self.early_stopping_patience:
            raise Clash("early_stopping_threshold", "has no effect without early_stopping_patience; set that too")
        if self.greater_is_better is not None and not self.best_metric_name:
            raise Clash("greater_is_better", "has no effect without metric_for_best_model; set that too")
        return self


class SamplingKeys(Keys):
    """Generation"""

    prompt: str | None = key(None, "what `generate` answers")
    tools: str | None = key(None, "a JSON file with the tools for `prompt`, for a chat, and for prompts that have none")
    max_new_tokens: int = key(256, "the longest answer, in tokens", gt=0)
    num_samples: int = key(1, "answers for each evaluation row; above 1 adds pass@k and a majority vote", gt=0)
    do_sample: bool | None = key(None, "unset: sample once temperature, top_k above 1, top_p or typical_p is given")
    temperature: float | None = key(None, "divides the logits; 0 is greedy", ge=0)
    top_k: int | None = key(None, "draw among the k likeliest tokens; 1 is always greedy, 0 is off", ge=0)
    top_p: float | None = key(None, "draw among the likeliest tokens that hold this probability", gt=0, le=1)
    typical_p: float | None = key(None, "draw among the most typical tokens that hold this probability", gt=0, le=1)
    repetition_penalty: float = key(1.0, "above 1, tokens of the prompt and of the answer so far are less likely", gt=0)
    skip_special_tokens: bool = key(True, "leave special tokens out of the text of an answer")

    @property
    def samples(self) -> bool:
        if self.top_k == 1 or self.temperature == 0:
            return False
        if self.do_sample is not None:
            return self.do_sample
        return any((self.temperature, self.top_k, self.top_p, self.typical_p, self.num_samples > 1))

    @model_validator(mode="after")
    def _sampling_keys_agree(self) -> "SamplingKeys":
        if self.do_sample is False:
            for name in ("temperature", "top_k", "top_p", "typical_p"):
                if getattr(self, name) not in (None, 0, 1):
                    raise Clash(name, "has no effect while do_sample is false; remove one of them")
        if self.num_samples > 1 and not self.samples:
            raise Clash("num_samples", "greedy answers are all the same; remove the key, or let the run sample")
        return self


class TaskKeys(Keys):
    """Tasks"""

    eval_task: str | None = key(None, "read and score the evaluation files as this task")
    allow_code_execution: bool = key(False, "let human_eval run the code that the model writes")


class PerplexityKeys(Keys):
    """Perplexity reports"""

    compare_with: list[str] = key(
        [], "more models for `eval` or `ppl`; so are all but the first in a list as model_name_or_path"
    )
    stride: int | None = key(None, "tokens between the starts of two windows of a text; unset: max_length", gt=0)
    max_tokens: int | None = key(None, "use only the first N tokens of each file; of rows, whole ones", gt=1)

    @model_validator(mode="before")
    @classmethod
    def _first_of_several_models(cls, settings: dict[str, object]) -> dict[str, object]:
        models = settings.get("model_name_or_path")
        if not (isinstance(models, list | tuple) and models):
            return settings
        others = [*models[1:], *_as_list(settings.get("compare_with"))]
        return {**settings, "model_name_or_path": models[0], "compare_with": others}

    @field_validator("compare_with", mode="before")
    @classmethod
    def _one_or_several(cls, value: object) -> list[object]:
        return [str(name) if isinstance(name, PurePath) else name for name in _as_list(value)]


def _as_list(value: object) -> list[object]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]
