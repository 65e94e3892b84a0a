"""`Objective`: all that differs between ways of training a model. Nothing here imports Paddle."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Generic

from paddle_sft.config.keys import Group, Keys
from paddle_sft.config.settings import SFTConfig
from paddle_sft.data.encoding import EncodeRow
from paddle_sft.data.examples import Example
from paddle_sft.data.rows import Row
from paddle_sft.data.tokenizer import Tokenizer
from paddle_sft.models.spec import ModelSpec

if TYPE_CHECKING:
    from paddle_sft.models.parallelize import ParallelDecoder
    from paddle_sft.objectives.criterion import Criterion
    from paddle_sft.objectives.reference import Reference

# From a key that names a model to that model, frozen. If the key is unset, it is the model as the run began.
LoadFrozen = Callable[[str], "Reference"]
# Is shown the first answer of a batch after each draft.
Watcher = Callable[[list[int]], None]
# From a batch of prompts, each one's sample number, and the stop tokens, to each answer's tokens.
AnswerSampler = Callable[[list[list[int]], list[int], set[int], Watcher | None], list[list[int]]]


class Objective(ABC, Generic[Group]):
    """The defaults are those of predicting the next token. Only `criterion` and `samplers` may import Paddle."""

    name: str
    # The objective whose examples it has, so that both share the token cache.
    examples_of = "causal_lm"
    # What its loss is a mean over, and how many rows with one prompt an example holds.
    unit, rows_per_example = "tokens", 1
    # The key that names a second model with the same tokenizer, if it has one.
    frozen_key: str | None = None
    # Whether its loss is the next token's cross-entropy, so that it has a perplexity and takes a user's own batches.
    predicts_next_token = True
    # Its own keys. Any other objective refuses them.
    keys: Collection[str] = ()
    # The group of settings that `examples` is handed. It gets no others, since the token cache is keyed by these.
    example_keys: type[Keys] = Keys

    # The model

    def adapted(self, architecture: ModelSpec, config: SFTConfig) -> ModelSpec:
        """The spec of the model that it trains. It refuses settings that it cannot work with."""
        return architecture

    def restored(self, architecture: ModelSpec) -> ModelSpec:
        """Of a model that was saved with a note under `name`."""
        return architecture

    def check_loaded(self, architecture: ModelSpec, config: SFTConfig) -> None:
        """For a model whose spec stays as it is."""
        self.adapted(architecture, config)

    def check_frozen_models(self, config: SFTConfig, tokenizer: Tokenizer) -> None:
        """Before any weights are fetched."""

    def with_defaults(self, config: SFTConfig, architecture: ModelSpec) -> SFTConfig:
        return config

    def row_length(self, architecture: ModelSpec, config: SFTConfig) -> int:
        """The most tokens that a prompt and its answer can have together."""
        return architecture.max_positions

    # The data

    def examples(self, row: Row, encode: EncodeRow, tokenizer: Tokenizer, config: Group) -> list[Example]:
        """`encode` reads, renders and tokenizes a row, and fits it into `max_length`."""
        return encode(row).examples

    def count(self, example: Example) -> float:
        """A step's summed loss is divided by the sum of this over its examples."""
        return example.weight * int(example.trained.sum())

    def sides(self, example: Example) -> dict[str, Example]:
        """The rows that an example holds, by name, for `inspect` to show."""
        return {"": example}

    # Losses and answers

    @abstractmethod
    def criterion(self, model: "ParallelDecoder", config: SFTConfig, load: LoadFrozen) -> "Criterion":
        """All ranks call this together, once for a trainer."""

    def samplers(self, model: "ParallelDecoder", config: SFTConfig) -> dict[str, AnswerSampler]:
        """Each way of answering that an evaluation scores, by the prefix of its metrics. The last gives the answers."""
        from paddle_sft.inference.decoding import continue_prompts
        from paddle_sft.inference.sampling import Sampler

        def sample(prompts: list[list[int]], numbers: list[int], stops: set[int], _: Watcher | None) -> list[list[int]]:
            samplers = [
                Sampler(config, config.seed, prompt, number) for prompt, number in zip(prompts, numbers, strict=True)
            ]
            return continue_prompts(model, prompts, samplers, stops, config.max_new_tokens)

        return {"": sample}


class CausalLM(Objective[Keys]):
    name = "causal_lm"

    def criterion(self, model: "ParallelDecoder", config: SFTConfig, load: LoadFrozen) -> "Criterion":
        from paddle_sft.objectives.causal_lm import CrossEntropy

        return CrossEntropy(model)
