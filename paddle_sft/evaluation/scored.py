"""What `ppl` is asked about: the models, and each file as the tokens of each. Only loading a model imports Paddle."""

import glob
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from paddle_sft.config.combinations import Degrees
from paddle_sft.config.hub import DESCRIPTION_FILES, WEIGHT_FILES, model_folder
from paddle_sft.config.settings import SettingError, SFTConfig
from paddle_sft.data.readers import Row
from paddle_sft.data.readers.decoding import read_text
from paddle_sft.data.tokenizer import Tokenizer
from paddle_sft.datasets.packed import PackedDataset, evaluation_config
from paddle_sft.datasets.splits import evaluation_sets
from paddle_sft.errors import InputError
from paddle_sft.evaluation.corpus import Corpus, row_corpus, text_corpora
from paddle_sft.formats.tensor_files import TensorFiles
from paddle_sft.loading.description import best_checkpoint_name, model_source
from paddle_sft.loading.source import SourceWeights
from paddle_sft.models.gpt2_config import check_gpt2_settings, is_gpt2, read_gpt2_config
from paddle_sft.models.model_files import open_model
from paddle_sft.models.shapes import EMBEDDING, HEAD
from paddle_sft.models.splitting import check_splits
from paddle_sft.objectives.registry import require_perplexity

if TYPE_CHECKING:
    from paddle_sft.loading.model import LanguageModel
    from paddle_sft.models.gpt2 import Gpt2
    from paddle_sft.models.modules.head import Head

_NO_LIMIT = 2**30


@dataclass(frozen=True)
class ScoredModel:
    name: str
    tokenizer: Tokenizer
    max_positions: int
    # Where the weights are, and the run's settings with this model as `model_name_or_path`.
    base: str
    config: SFTConfig

    def fetch_weights(self) -> TensorFiles:
        return TensorFiles(model_folder(self.base, DESCRIPTION_FILES + WEIGHT_FILES), "model")

    def load(self) -> "LanguageModel | Gpt2":
        from paddle_sft.loading.load import load_model
        from paddle_sft.models.gpt2 import Gpt2
        from paddle_sft.models.modules.head import Head

        if is_gpt2(model_folder(self.base, DESCRIPTION_FILES)):
            return Gpt2(self.fetch_weights())
        model, _ = load_model(str(self.config.model_name_or_path), self.config)
        if isinstance(head := getattr(model, "lm_head", None), Head):
            head.keeps_logits_split = self.config.tensor_parallel_output
        return model

    def head_of(self, model: "LanguageModel | Gpt2") -> tuple[int, "Head | None"]:
        """The size of the vocabulary, and a head that still works once the model is gone."""
        import paddle

        from paddle_sft.models.gpt2 import Gpt2
        from paddle_sft.models.modules.head import Head

        if isinstance(model, Gpt2):
            return len(model.lm_head.weight), model.lm_head
        architecture = model.architecture
        if model.topology.degrees.sharding_stage < 3:
            return architecture.vocab_size, getattr(model, "lm_head", None)
        source = model_source(self.config, settle="always")
        weights = SourceWeights(source, open_model(source.base, source.base_architecture)).merged("float32")
        table = weights[EMBEDDING if architecture.tied_embeddings else HEAD].read()
        return architecture.vocab_size, Head(paddle.to_tensor(table), architecture.logit_cap)


def scored_models(config: SFTConfig, degrees: Degrees) -> list[ScoredModel]:
    return [_describe(label, own, degrees) for label, own in compared_models(config)]


def compared_models(config: SFTConfig) -> list[tuple[str, SFTConfig]]:
    """The name by which each model is shown, and the run's settings with that model alone."""
    first = config.require("model_name_or_path", "a Hugging Face id or a model folder")
    # `lora_path` goes with the first model. Among the others, an adapter's folder stands for it and its base.
    given = [(first, config.lora_path), *((name, None) for name in config.compare_with)]
    # A run's best checkpoint may be compared with a base model, which has none. The key is refused if no model has one.
    asks = config.load_states_in_eval_from_model_path
    has_best = [asks and bool(best_checkpoint_name(lora_path or name)) for name, lora_path in given]
    takes_best = [asks and (has or not any(has_best)) for has in has_best]
    return [
        (
            name if lora_path in (None, name) else f"{name} + {lora_path}",
            config.replace(
                model_name_or_path=name,
                compare_with=[],
                lora_path=lora_path,
                lora=bool(config.lora),
                load_states_in_eval_from_model_path=best,
            ),
        )
        for (name, lora_path), best in zip(given, takes_best, strict=True)
    ]


def with_common_window(config: SFTConfig, models: list[ScoredModel]) -> SFTConfig:
    """A longer window lowers a perplexity, so all models get the one that the shortest context allows."""
    shortest = min(models, key=lambda model: model.max_positions)
    window = min(config.max_length, shortest.max_positions)
    if window < config.max_length and "max_length" in config.model_fields_set:
        raise SettingError(
            "max_length", f"{config.max_length} is past the {window} positions of {shortest.name}; lower it"
        )
    if (config.stride or 0) > window:
        raise SettingError("stride", f"{config.stride} would skip tokens; keep it within max_length ({window})")
    return config.replace(max_length=window)


def _describe(label: str, config: SFTConfig, degrees: Degrees) -> ScoredModel:
    name, takes_best = str(config.model_name_or_path), config.load_states_in_eval_from_model_path
    folder = None if name == config.lora_path else model_folder(name, DESCRIPTION_FILES)
    if takes_best or folder is None or not (folder / "config.json").exists() or not is_gpt2(folder):
        source = model_source(config)
        require_perplexity(source.architecture, config, name)
        check_splits(source.architecture, degrees)
        return ScoredModel(label, source.tokenizer, source.architecture.max_positions, source.base, config)
    check_gpt2_settings(config)
    gpt2, tokenizer = read_gpt2_config(folder), Tokenizer(folder).configured(config)
    if len(tokenizer) > gpt2.vocab_size:
        raise InputError(
            f"{folder}: the tokenizer has more tokens than the model; use the one that it was trained with"
        )
    return ScoredModel(name, tokenizer, gpt2.n_positions, name, config)


@dataclass(frozen=True)
class ScoredFile:
    name: str
    path: str
    # In the order of the models.
    corpora: list[Corpus]

    @property
    def is_text(self) -> bool:
        return is_text(self.path)


def scored_files(config: SFTConfig, tokenizers: Sequence[Tokenizer]) -> list[ScoredFile]:
    named = _named_files(config)
    texts = [path for _, path in named if is_text(path)]
    if config.stride and not texts:
        raise SettingError("stride", "moves the window over a .txt file, and there is none; remove the key")
    if config.validation_split and texts:
        raise SettingError("validation_split", f"holds out rows, and {texts[0]} is read as one stream; remove the key")
    return [ScoredFile(name, path, _corpora(path, config, tokenizers)) for name, path in named]


def is_text(path: str) -> bool:
    return path.lower().endswith((".txt", ".txt.gz"))


def _named_files(config: SFTConfig) -> list[tuple[str, str]]:
    """A file without a name of the user's goes by its own, or by its path where two have the same."""
    if not config.eval_dataset:
        config.require("dataset_name_or_path", "a .txt file or a file of rows")
    given: list[tuple[str, str]] = []
    for value in filter(None, [config.dataset_name_or_path, config.eval_dataset]):
        paths = [value] if isinstance(value, str) else value
        for name, pattern in paths.items() if isinstance(paths, dict) else [("", path) for path in paths]:
            matches = _text_matches(pattern)
            given += [(f"{name}/{Path(path).name}" if name and matches[1:] else name, path) for path in matches]
    given = list(dict.fromkeys(given))
    names = [name or Path(path).name or path for name, path in given]
    return [(name if names.count(name) == 1 else path, path) for name, (_, path) in zip(names, given, strict=True)]


def _text_matches(pattern: str) -> list[str]:
    """Each text is a stream of its own. The rows that a pattern matches are one set, as in training."""
    path = Path(pattern).expanduser()
    matches = sorted(glob.glob(str(path), recursive=True)) if is_text(pattern) and not path.exists() else []
    return matches or [pattern]


def _corpora(path: str, config: SFTConfig, tokenizers: Sequence[Tokenizer]) -> list[Corpus]:
    if is_text(path):
        return text_corpora(
            read_text(Path(path).expanduser(), config.encoding), path, tokenizers, config.max_length, config
        )
    (rows,) = evaluation_sets(config.replace(dataset_name_or_path=path, eval_dataset=None)).values()
    config = evaluation_config(
        config.replace(max_eval_samples=config.max_eval_samples or config.max_samples, packing=False)
    )
    if config.max_tokens:
        config = config.replace(max_samples=_rows_within(config.max_tokens, rows, tokenizers[0], config))
    return [row_corpus(PackedDataset(rows, tokenizer, config)) for tokenizer in tokenizers]


def _rows_within(max_tokens: int, rows: Sequence[Row], tokenizer: Tokenizer, config: SFTConfig) -> int:
    """By the first model's tokens, so that all models get the same rows. Rows count as they are before any cut."""
    examples = PackedDataset(rows, tokenizer, config, max_length=_NO_LIMIT).examples
    tokens = 0
    for example in examples:
        tokens += len(example)
        if tokens > max_tokens:
            if example.row == examples[0].row:
                raise SettingError("max_tokens", f"is less than the first row, {example.file}:{example.line}; raise it")
            return example.row
    return config.max_samples or len(rows)
