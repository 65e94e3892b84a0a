"""Making the training set, its loader and its step plan of whatever a trainer is handed."""

import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, TypeVar

from paddle_sft.compat.torch_data import has_length, is_data_set
from paddle_sft.config.settings import SettingError, SFTConfig
from paddle_sft.data.tokenizer import Tokenizer
from paddle_sft.datasets.holding_out import split_off_validation
from paddle_sft.datasets.packed import PackedDataset, named_sets
from paddle_sft.datasets.stream import RowStream
from paddle_sft.errors import InputError
from paddle_sft.evaluation.batches import Collator
from paddle_sft.objectives.inputs import Inputs
from paddle_sft.objectives.registry import objective_of
from paddle_sft.parallel.device import training_tokens_per_pass
from paddle_sft.parallel.topology import Topology
from paddle_sft.training.collated import Batches, Source
from paddle_sft.training.loaders import LoaderPlan, PlanLoader
from paddle_sft.training.step_plan import Plan, StepPlan
from paddle_sft.training.stream_plan import StreamPlan

Rows = PackedDataset | Iterable[Mapping[str, Any]]
TrainingSet = PackedDataset | RowStream
T = TypeVar("T")
# They are about how we make examples and packs of rows.
_OF_OUR_ROWS = ("packing", "lazy", "validation_split", "group_by_length", "weight_field", "max_samples")


def collators_of(given: Collator | Mapping[str, Collator] | None) -> tuple[Collator | None, Collator | None]:
    """For training and for evaluation."""
    pair = given if isinstance(given, Mapping) else {"train": given, "eval": given}
    if pair.keys() - {"train", "eval"} or not all(part is None or callable(part) for part in pair.values()):
        raise InputError('data_collator: expected a function, or {"train": function, "eval": function}')
    return pair.get("train"), pair.get("eval")


class TrainingData:
    """A trainer's `train_dataset`, on its way to a loader and to the plan of the steps."""

    def __init__(
        self,
        given: Any,
        has_held_out: bool,
        collator: Collator | None,
        tokenizer: Tokenizer,
        config: SFTConfig,
        topology: Topology,
    ) -> None:
        self._given, self._has_held_out, self.collator = given, has_held_out, collator
        self._config, self._topology = config, topology
        # The one to save. Its template renders each training row to the text that is trained.
        self.tokenizer = tokenizer.configured(config)
        self._packed: TrainingSet | None = None
        self.held_out: Any = None
        for name in _OF_OUR_ROWS if collator else ():
            if getattr(config, name) != SFTConfig.model_fields[name].default:
                raise SettingError(name, "does not apply to the items of your own data_collator; remove the key")

    def packed(self) -> TrainingSet | None:
        if self._packed is None and self._given is not None:
            arguments = self._given, self._has_held_out, self.tokenizer, self._config, self._topology
            self._packed, self.held_out = training_data(*arguments)
            assert self._packed is not None
            if objective_of(self._packed.config).examples_of != objective_of(self._config).examples_of:
                raise InputError("train_dataset: was packed for another objective; give PackedDataset the same config")
            notices = self._packed.examples.notices if isinstance(self._packed, PackedDataset) else None
            self.tokenizer = self._packed.tokenizer.trained_on(notices)
        return self._packed

    def loader(self, dataset: Any) -> Iterable[Inputs]:
        """`dataset` is the trainer's attribute, which a user may have replaced."""
        config, ranks = self._config, self._topology.data
        if dataset is None:
            raise InputError("train_dataset: is missing; give SFTTrainer the rows to train on")
        if dataset is not self._packed and dataset is not self._given:
            self._given, self._packed = dataset, None
        if self.collator:
            source = Source(dataset, self.collator, config.per_device_train_batch_size, ranks.rank, ranks.size)
            return Batches(source, None if config.no_shuffle else [config.order_seed, 0])
        return PlanLoader(self._plan(sys.maxsize), self.packed(), config.gradient_accumulation_steps)

    def plan_of(self, loader: Iterable[Any], vocabulary: int, hooks: Collection[str]) -> Plan:
        config, limit = self._config, training_tokens_per_pass(self._config)
        if isinstance(loader, PlanLoader):
            return self._plan(limit)
        origin = "data_collator" if isinstance(loader, Batches) else "get_train_dataloader"
        if not (objective := objective_of(config)).predicts_next_token:
            raise InputError(f"{origin}: {objective.name} makes its own batches of the rows; remove it")
        is_whole = "compute_loss" in hooks or "training_step" in hooks
        return LoaderPlan(loader, origin, config, self._topology, vocabulary, None if is_whole else limit)

    def _plan(self, tokens_per_pass: int) -> Plan:
        data, ranks = self.packed(), self._topology.data
        if isinstance(data, RowStream):
            return StreamPlan(data, self._config, self._topology, tokens_per_pass)
        assert data is not None
        return StepPlan(data, self._config, ranks.rank, ranks.size, tokens_per_pass)

    def sample_count(self) -> int:
        """The rows that are trained on. 0 if that is not known."""
        if isinstance(self._packed, PackedDataset):
            return len(self._packed.examples.row_starts())
        return len(self._given) if self._packed is None and has_length(self._given) else 0

    def changed_rows(self) -> dict[str, list[str]]:
        return {} if self._packed is None else self._packed.changed_rows()


def training_data(
    train: Rows | RowStream | Mapping[str, Rows] | None,
    has_held_out: bool,
    tokenizer: Tokenizer,
    config: SFTConfig,
    topology: Topology,
) -> tuple[TrainingSet | None, Any]:
    """The training set, and the rows that `validation_split` holds out. The first rank reads and tokenizes for all."""
    splits = bool(config.validation_split) and not has_held_out
    held_out = None
    if train is None or isinstance(train, PackedDataset | RowStream):
        if train is not None and splits:
            raise SettingError("validation_split", "cannot split a PackedDataset; give the rows instead")
        made = train
    else:
        sets = named_sets(train, tokenizer)
        made, held_out = prepared_once(topology, lambda: _prepare(sets, splits, tokenizer, config))
    if isinstance(made, PackedDataset):
        _send_to_other_machines(made, topology)
    return made, held_out


def prepared_once(topology: Topology, prepare: Callable[[], T]) -> T:
    """As `on_main`, but the first rank keeps the original, since a copy of a stream has no rows."""
    original: list[T] = []

    def prepare_and_keep() -> T:
        original.append(prepare())
        return original[0]

    copy = topology.on_main(prepare_and_keep)
    return original[0] if original else copy


def shared_with_ranks(topology: Topology, prepare: Callable[[], PackedDataset | None]) -> PackedDataset | None:
    if dataset := prepared_once(topology, prepare):
        _send_to_other_machines(dataset, topology)
    return dataset


def _prepare(sets: Mapping[str, Any], splits: bool, tokenizer: Tokenizer, config: SFTConfig) -> tuple[TrainingSet, Any]:
    # Rows with no length may have no end.
    may_be_endless = any(is_data_set(rows) and not has_length(rows) for rows in sets.values())
    if config.lazy or (may_be_endless and config.max_steps > 0 and "lazy" not in config.model_fields_set):
        return RowStream(sets, tokenizer, config), None
    if not splits:
        return PackedDataset(sets, tokenizer, config), None
    parts = {name: split_off_validation(rows, config) for name, rows in sets.items()}
    held_out = {name: rows for name, (_, rows) in parts.items()}
    dataset = PackedDataset({name: rows for name, (rows, _) in parts.items()}, tokenizer, config)
    return dataset, held_out.get("", held_out)


def _send_to_other_machines(dataset: PackedDataset, topology: Topology) -> None:
    """Ranks that can see the cache map it. The others get its bytes."""
    for entry in (dataset.examples.entry, dataset.packs.entry):
        if not all(topology.world.gather(entry.is_at_hand())):
            entry.adopt(topology.on_main(entry.contents))
