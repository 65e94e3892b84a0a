"""`LanguageModel`: a decoder that reads and writes its folders, and is called as PaddleNLP's models are."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import paddle
from paddlenlp.generation import GenerationConfig

from paddle_sft.config.hub import ADAPTER_CONFIG, read_json_object
from paddle_sft.config.settings import SettingError
from paddle_sft.errors import InputError, RunError
from paddle_sft.formats.model_folder import (
    fingerprint_of,
    listed_stop_tokens,
    replacing_model,
    write_generation_config,
)
from paddle_sft.formats.tensor_writing import Written
from paddle_sft.loading.description import settled_spec
from paddle_sft.loading.precision import set_matmuls
from paddle_sft.loading.source import ModelSource, SourceWeights
from paddle_sft.loading.table_calls import Outputs, forward_table, generate_table
from paddle_sft.models.decoder import Scores
from paddle_sft.models.layouts import Layout
from paddle_sft.models.model_files import FolderForm, open_model
from paddle_sft.models.parallelize import ParallelDecoder
from paddle_sft.models.parameters import count_not_finite, dtype_name, load_weights, whole_weights
from paddle_sft.models.spec import ModelSpec
from paddle_sft.models.splitting import check_splits
from paddle_sft.models.storage import Which, hold_as_stored, return_freed_memory, widen
from paddle_sft.parallel.sharding import SlicedModel
from paddle_sft.parallel.topology import Topology
from paddle_sft.peft.lora import Adapter


class LanguageModel(ParallelDecoder):
    """What `load_model` returns: described, then split among the ranks, then loaded."""

    def __init__(self, architecture: ModelSpec, topology: Topology) -> None:
        super().__init__(architecture, topology)
        self.adapter: Adapter | None = None
        self.generation_settings: dict[str, Any] = {}
        # The fingerprint of the files that it was read from, and their folders.
        self.origin = ""
        self.source_folders: list[Path] = []
        self.folder_form = FolderForm(architecture.layout.namings[0])
        # The settings that took effect as it loaded.
        self.loaded_with: dict[str, Any] = {}
        # The fingerprint of the weights that those settings froze, or train beside an adapter.
        self.trained_choice: int | None = None
        # Some files have such values, in rows that no text uses. They must not cost a run its result.
        self.not_finite_before_training = 0

    def forward(
        self, input_ids: paddle.Tensor, layout: Layout | None = None, *flat: Any, **named: Any
    ) -> paddle.Tensor | Outputs | Scores:
        """Logits `[rows, length, vocabulary]` of `input_ids` `[rows, length]`; given `labels`, `(loss, logits)`.

        `attention_mask` marks padding with 0, and `position_ids` that start again begin another sequence. `labels` are
        already shifted, and -100 is not scored. The loss is their mean, or their sum over `num_items_in_batch`.
        With a `layout`, this is `Decoder.forward`.
        """
        if isinstance(layout, paddle.Tensor) or (layout is None and flat):
            raise InputError("model: give attention_mask, position_ids and labels by name")
        if layout is None:
            return forward_table(super().forward, self.architecture, {"input_ids": input_ids, **named})
        return super().forward(input_ids, layout, *flat, **named)

    def generate(
        self, input_ids: paddle.Tensor, generation_config: GenerationConfig | None = None, **options: Any
    ) -> tuple[paddle.Tensor, paddle.Tensor]:
        """The new tokens `[rows, longest]`, stop token included, and each row's mean log-probability `[rows, 1]`.

        It takes `attention_mask`, `max_new_tokens`, `decode_strategy`, `temperature`, `top_k`, `top_p`,
        `repetition_penalty`, `num_return_sequences`, `eos_token_id` and `pad_token_id`.
        """
        given = generation_config.to_diff_dict() if generation_config else {}
        return generate_table(self, input_ids, self.stop_token_ids, {**given, **options})

    @property
    def stop_token_ids(self) -> set[int]:
        return listed_stop_tokens(self.architecture.source, self.generation_settings)

    @classmethod
    def from_pretrained(
        cls,
        name_or_path: str | Path,
        dtype: str = "float32",
        topology: Topology | None = None,
        source: ModelSource | None = None,
        adapter_dtype: str | None = None,
        as_stored: Which | None = None,
    ) -> "LanguageModel":
        """`source` adds an adapter or tokens to what the folder holds.

        `as_stored` is for a CPU: the matrices and tables that stay in 16 bits, if the files have them so.
        """
        topology = topology or Topology()
        architecture = settled_spec(name_or_path)
        check_splits(source.architecture if source and source.rounding else architecture, topology.degrees)
        files = open_model(name_or_path, architecture)
        folder = files.folder
        # Shapes only: memory is then given to just the parts that this rank keeps.
        with _default_dtype(dtype), paddle.LazyGuard():
            model = cls(source.architecture if source else architecture, topology)
            if source and source.adapter:
                with _default_dtype(adapter_dtype or dtype):
                    model.adapter = Adapter(model, source.adapter, source.base, source.trains_base, source.rounding)
                model.has_dropout |= source.adapter.dropout > 0
        for name, parameter in model.named_parameters():
            if source and name in source.frozen:
                parameter.stop_gradient = True
        set_matmuls(model)
        weights = SourceWeights(source, files) if source else files
        if as_stored:
            hold_as_stored(model, weights.stored_type, as_stored)
        if topology.degrees.sharding_stage == 3:
            # Past Layer's own setter, which would make the wrapper a child of the model that it wraps.
            object.__setattr__(model, "sliced", SlicedModel(model, topology))
        else:
            for parameter in model.parameters():
                parameter.initialize()
        model.generation_settings = (
            source.generation_settings(folder)
            if source
            else read_json_object(folder / "generation_config.json", optional=True)
        )
        model.source_folders = source.folders() if source else [folder]
        model.origin, model.folder_form = fingerprint_of(folder), files.form
        load_weights(model, weights)
        return_freed_memory()
        model.eval()
        return model

    @classmethod
    def from_weights(cls, architecture: ModelSpec, weights: Any, dtype: str) -> "LanguageModel":
        """A whole float model from anything that reads tensors by our names."""
        with _default_dtype(dtype), paddle.LazyGuard():
            model = cls(architecture, Topology())
        for parameter in model.parameters():
            parameter.initialize()
        set_matmuls(model)
        load_weights(model, weights)
        model.eval()
        return model

    def load_checkpoint(self, folder: Path) -> None:
        """Read back what `save_pretrained` wrote."""
        if self.adapter:
            return self.adapter.load(folder)
        if (folder / ADAPTER_CONFIG).exists():
            raise SettingError("lora", f"{folder} was trained with LoRA; restore its keys to continue it")
        files, held = open_model(folder, self.architecture), self.named_parameters()
        # A frozen weight is in a checkpoint too, in float32, but has not changed.
        widen(
            weight
            for name, weight in held
            if not (weight.stop_gradient or files.stored_type(name) == dtype_name(weight))
        )
        load_weights(self, files)

    def set_state_dict(self, state_dict: Mapping[str, Any], *given: Any, **named: Any) -> Any:
        """On a CPU, a weight that is held in 16 bits becomes float32 for values that are."""
        is_wide = {name for name, value in state_dict.items() if str(getattr(value, "dtype", "")).endswith("float32")}
        widen(weight for name, weight in self.named_parameters() if name in is_wide)
        return super().set_state_dict(state_dict, *given, **named)

    def save_pretrained(
        self,
        save_dir: str | Path,
        dtype: str | None = None,
        stop_token_ids: Iterable[int] = (),
        layout: str = "huggingface",
    ) -> None:
        """Write a folder that transformers, or peft, loads. Every rank must call this; the first one writes."""
        with self.saving_into(Path(save_dir), with_tokenizer=False) as folder:
            self.write_files(folder, dtype, stop_token_ids, layout)

    @contextmanager
    def saving_into(self, folder: Path, with_tokenizer: bool = True, also: Iterable[str] = ()) -> Iterator[Path | None]:
        """As `replacing_model` on the first rank. The others get None, and wait until the folder is whole."""
        if self.adapter and folder.resolve() == Path(self.adapter.base).resolve():
            raise InputError(f"{folder} holds the base model, which the adapter needs; save it in another folder")
        with replacing_model(folder, with_tokenizer, also) if self.topology.is_main else nullcontext() as scratch:
            yield scratch
        self.topology.world.gather(None)

    def write_files(
        self,
        folder: Path | None,
        dtype: str | None = None,
        stop_token_ids: Iterable[int] = (),
        layout: str = "huggingface",
    ) -> Written:
        """Into an empty folder, which is None on all ranks but the first."""
        dtype = dtype or (self.adapter.dtype if self.adapter else str(self.activation_dtype).removeprefix("paddle."))
        if count_not_finite(self, dtype) > self.not_finite_before_training:
            raise RunError(
                f"some weights are not finite in {dtype}, so they were not saved; "
                "lower learning_rate, or use bfloat16 in place of float16"
            )
        if self.adapter:
            written = self.adapter.write_files(folder, dtype)
        else:
            written = self.folder_form.write(folder, self.architecture, whole_weights(self, dtype), dtype, layout)
        if folder:
            write_generation_config(folder, self.generation_settings, self.stop_token_ids.union(stop_token_ids))
        return written


@contextmanager
def _default_dtype(dtype: str) -> Iterator[None]:
    before = paddle.get_default_dtype()
    paddle.set_default_dtype(dtype)
    try:
        yield
    finally:
        paddle.set_default_dtype(before)
