"""A model as it is put together from a base, an adapter and new tokens. Nothing here imports Paddle."""

import math
import zlib
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from paddle_sft.config.hub import DESCRIPTION_FILES, model_folder, read_json_object
from paddle_sft.data.tokenizer import Tokenizer
from paddle_sft.formats.integer_weight import IntegerWeight
from paddle_sft.formats.quantized_config import Scheme
from paddle_sft.formats.tensor_writing import LazyTensor, Tensors
from paddle_sft.loading.rounded_base import RoundedFiles, with_rounded_layers
from paddle_sft.models.model_files import ModelFiles
from paddle_sft.models.shapes import (
    EMBEDDING,
    HEAD,
    LAYER_EMBEDDING,
    TABLE_VALUES_AT_ONCE,
    constant_names,
    linear_schemes,
    weight_shapes,
)
from paddle_sft.models.spec import ModelSpec
from paddle_sft.peft.lora_files import StoredAdapter
from paddle_sft.peft.lora_spec import LORA_A, LORA_B, TOKEN_ROWS, AdapterSpec, rows_name


@dataclass(frozen=True)
class ModelSource:
    # The id or folder that holds the base's weights.
    base: str
    base_architecture: ModelSpec
    architecture: ModelSpec
    tokenizer: Tokenizer
    adapter: AdapterSpec | None = None
    # None for an adapter that starts anew.
    stored: StoredAdapter | None = None
    # Ids that the tokenizer has just given out. A padded embedding may already have rows for them.
    new_tokens: range = range(0)
    seed: int = 0
    # Whether the base stays trainable under the adapter.
    trains_base: bool = False
    # The weights that the settings freeze, in a run without an adapter.
    frozen: frozenset[str] = frozenset()
    # How the base's float weights are quantized as they are read.
    rounding: Scheme | None = None

    def rounded(self, scheme: Scheme, key: str) -> "ModelSource":
        """`key` is the setting that asks for it."""
        whole = self.adapter.whole if self.adapter else {}
        return replace(self, architecture=with_rounded_layers(self.architecture, scheme, whole, key), rounding=scheme)

    def trains(self, name: str) -> bool:
        """Whether a run that trains changes this parameter, of the base or of the adapter."""
        return self.trains_base or self.adapter.trains(name) if self.adapter else name not in self.frozen

    def trained_values(self) -> int:
        shapes = weight_shapes(self.architecture) | (self.adapter.shapes(self.architecture) if self.adapter else {})
        constants = constant_names(self.architecture)
        return sum(math.prod(shape) for name, shape in shapes.items() if self.trains(name) and name not in constants)

    def folders(self) -> list[Path]:
        """Those that it is read from."""
        return [model_folder(self.base, DESCRIPTION_FILES), *([self.stored.files.folder] if self.stored else [])]

    def generation_settings(self, base_folder: Path) -> dict[str, Any]:
        """An adapter's own, with the stop tokens that it was trained to, come before its base's."""
        folders = [self.stored.files.folder] if self.stored else []
        found = (read_json_object(f / "generation_config.json", optional=True) for f in [*folders, base_folder])
        return next(filter(None, found), {})


class SourceWeights:
    """The tensors that the model starts with, read like those of its files."""

    def __init__(self, source: ModelSource, base_files: ModelFiles) -> None:
        self._source, self._base_files = source, base_files
        self._integers = RoundedFiles(source.base_architecture, base_files) if source.rounding else base_files
        self._adapter_shapes = source.adapter.shapes(source.architecture) if source.adapter else {}
        self._stored_shapes = source.stored.spec.shapes(source.stored.architecture) if source.stored else {}
        self._means: dict[str, np.ndarray] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._base_files, name)

    def read(self, name: str, index: tuple[slice, ...] | None = None) -> np.ndarray:
        source = self._source
        if (name in (EMBEDDING, HEAD) and (source.new_tokens or self._changes_tables())) or (
            name == LAYER_EMBEDDING and source.architecture.vocab_size > source.base_architecture.vocab_size
        ):
            rows, columns = index or (slice(None), slice(None))
            return self._table_rows(name, range(source.architecture.vocab_size)[rows])[:, columns]
        if name.endswith(TOKEN_ROWS) and source.adapter:
            table = name.replace(TOKEN_ROWS, ".weight")
            array = np.concatenate([self._table_rows(table, range(n, n + 1)) for n in source.adapter.token_rows[table]])
        elif source.stored and name in self._stored_shapes:
            array = source.stored.read(name)
        elif name in source.architecture.extra_weights.keys() - source.base_architecture.extra_weights.keys():
            array = np.random.default_rng(source.seed).normal(0, 0.02, source.architecture.extra_weights[name])
        elif name in self._adapter_shapes and name.endswith((LORA_A, LORA_B)):
            array = self._untrained(name)
        else:
            return self._base_files.read(name, index)
        return array if index is None else array[index]

    def integers(self, layer: str, scheme: Scheme, inputs: int) -> IntegerWeight:
        return self._integers.integers(layer, scheme, inputs)

    def stored_type(self, name: str) -> str | None:
        """None for what the adapter brings."""
        return None if name in self._stored_shapes else self._base_files.stored_type(self._in_base(name))

    def merged(self, dtype: str) -> Tensors:
        """The weights of a plain model that computes the same."""
        adapter, schemes = self._source.adapter, linear_schemes(self._source.architecture)

        def read(name: str, inputs: int) -> np.ndarray:
            module = name.removesuffix(".weight")
            if module in schemes:
                weight = self.integers(module, schemes[module], inputs).floats().T
            else:
                weight = self.read(name).astype(np.float32)
            if adapter and module in adapter.updates:
                weight += adapter.scale(module) * self.read(module + LORA_B) @ self.read(module + LORA_A)
            return weight

        shapes, constants = weight_shapes(self._source.architecture), constant_names(self._source.architecture)
        return {
            name: LazyTensor(shape, "float32" if name in constants else dtype, partial(read, name, shape[-1]))
            for name, shape in shapes.items()
        }

    def _changes_tables(self) -> bool:
        stored = self._source.stored
        return bool(stored and (stored.spec.token_rows or {EMBEDDING, HEAD} & set(stored.spec.whole)))

    def _table_rows(self, name: str, rows: range) -> np.ndarray:
        source, stored = self._source, self._source.stored
        block = np.empty((len(rows), self._known_shape(name)[1]), np.float32)
        known = range(self._known_shape(name)[0])[rows.start : rows.stop]
        if known:
            block[: len(known)] = self._known_rows(name, known)
        tokens = np.array(rows)
        if (is_new := (tokens >= rows.start + len(known)) | np.isin(tokens, source.new_tokens)).any():
            block[is_new] = self._mean_row(name)
        if stored and name in stored.spec.token_rows:
            own = np.array(stored.spec.token_rows[name])
            if (is_here := np.isin(own, tokens)).any():
                block[own[is_here] - rows.start] = stored.read(rows_name(name))[is_here]
        return block

    def _in_base(self, table: str) -> str:
        return EMBEDDING if table == HEAD and self._source.base_architecture.tied_embeddings else table

    def _known_shape(self, table: str) -> tuple[int, ...]:
        return self._stored_shapes.get(table) or self._base_files.shapes[self._in_base(table)]

    def _known_rows(self, table: str, rows: range) -> np.ndarray:
        index = slice(rows.start, rows.stop), slice(None)
        if self._source.stored and table in self._stored_shapes:
            return self._source.stored.read(table, index)
        return self._base_files.read(self._in_base(table), index)

    def _mean_row(self, table: str) -> np.ndarray:
        """A token with it gets the mean logit, so the model's other predictions hardly move."""
        if table not in self._means:
            (known, width), source = self._known_shape(table), self._source
            in_use = range(min(known, source.new_tokens.start or source.architecture.vocab_size))
            step = math.ceil(TABLE_VALUES_AT_ONCE / width)
            blocks = (self._known_rows(table, in_use[first : first + step]) for first in in_use[::step])
            self._means[table] = np.sum([block.sum(0, dtype=np.float64) for block in blocks], 0) / len(in_use)
        return self._means[table]

    def _untrained(self, name: str) -> np.ndarray:
        """As peft starts them. Drawn whole, so that the ranks' parts are those of one process."""
        shape = self._adapter_shapes[name]
        if name.endswith(LORA_B):
            return np.zeros(shape, np.float32)
        random = np.random.default_rng([self._source.seed, zlib.crc32(name.encode())])
        return (random.uniform(-1, 1, shape) / np.sqrt(shape[1])).astype(np.float32)
