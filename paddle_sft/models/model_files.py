"""A model's weights in a folder: read by our names, and saved as that folder had them. Nothing here imports Paddle."""

import math
import shutil
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path

import numpy as np

from paddle_sft.config.hub import DESCRIPTION_FILES, WEIGHT_FILES, model_folder
from paddle_sft.errors import InputError, RunError
from paddle_sft.formats.file_layout import Naming
from paddle_sft.formats.integer_weight import IntegerWeight, read_integers
from paddle_sft.formats.model_folder import carried_files, write_model
from paddle_sft.formats.quantized_config import Scheme
from paddle_sft.formats.scaled_weights import FloatFiles, Index
from paddle_sft.formats.tensor_files import TensorFiles
from paddle_sft.formats.tensor_writing import LazyTensor, Tensors, Written
from paddle_sft.models.ernie_files import ErnieFiles, in_paddles_layout
from paddle_sft.models.places import in_their_places, places_in
from paddle_sft.models.shapes import EMBEDDING, HEAD, file_shapes
from paddle_sft.models.spec import ModelSpec
from paddle_sft.models.weight_checks import check_count, check_fit


@dataclass(frozen=True)
class FolderForm:
    """What a saved model takes over from the folder that it was read from."""

    naming: Naming
    is_stacked: bool = False
    folder: Path | None = None
    # The shape and type of each tensor that is carried along. One that was scaled has the model's type.
    carried: dict[str, tuple[tuple[int, ...], str | None]] = field(default_factory=dict)

    def carried_bytes(self, dtype: str) -> int:
        return sum(math.prod(shape) * np.dtype(own or dtype).itemsize for shape, own in self.carried.values())

    def write(
        self, folder: Path | None, architecture: ModelSpec, tensors: Tensors, dtype: str, save_format: str
    ) -> Written:
        """The weights, `config.json` and what is carried. `folder` is None on the ranks that only send their parts."""
        layout = architecture.layout
        tensors = in_their_places(tensors, architecture, self.naming, self.is_stacked or layout.always_stacked)
        tensors = {**tensors, **self._carried_tensors(architecture, dtype, is_writer=folder is not None)}
        written = write_model(folder, architecture.config_json(dtype), tensors, save_format)
        if folder and self.folder:
            names = carried_files(layout.wrapper is not None)
            for file in filter(Path.is_file, (self.folder / name for name in names)):
                shutil.copyfile(file, folder / file.name)
        return written

    def _carried_tensors(self, architecture: ModelSpec, dtype: str, is_writer: bool) -> Tensors:
        @cache
        def files() -> FloatFiles:
            """Opened anew, since a model may have been saved over the one that was read."""
            assert self.folder
            try:
                opened = _as_floats(TensorFiles(self.folder, "model"), architecture)
                if all(opened.shapes.get(name) == shape for name, (shape, _) in self.carried.items()):
                    return opened
            except InputError:
                pass
            raise RunError(
                f"{self.folder} no longer has the tensors that are saved beside the tuned ones, such as "
                f"{next(iter(self.carried))}; put the model back there"
            )

        def read(name: str) -> np.ndarray:
            return files().read(name) if is_writer else np.empty(0)

        return {
            name: LazyTensor(shape, own or dtype, partial(read, name)) for name, (shape, own) in self.carried.items()
        }


class ModelFiles:
    """Reads the tensors of `architecture` by our names. It refuses files that do not belong to it."""

    def __init__(self, architecture: ModelSpec, files: TensorFiles) -> None:
        layout = architecture.layout
        self.folder, self.bytes = files.folder, files.bytes
        self._files = _as_floats(files, architecture)
        found = self._files.shapes
        check_count(architecture, self.folder, found)
        self.shapes = file_shapes(architecture)
        options = {naming: places_in(found, architecture, self.shapes, naming) for naming in layout.namings}
        # The nearest one, so that a refusal names what is really missing.
        naming = max(options, key=lambda naming: sum(place.name in found for place in options[naming].values()))
        self._places = options[naming]
        used = {place.name for place in self._places.values()}
        carried = {
            name: (shape, self._files.own_type(name))
            for name, shape in found.items()
            if name not in used and layout.is_carried(name, naming)
        }
        self._files.refuse_integers(name for name in found if name not in carried)
        check_fit(architecture, self._files, self._places, naming, others=found.keys() - used - carried.keys())
        is_stacked = any(place.expert is not None for place in self._places.values())
        self.form = FolderForm(naming, is_stacked, self.folder.absolute(), carried)

    def read(self, name: str, index: Index | None = None) -> np.ndarray:
        return self._places[name].read(self._files, index)

    def integers(self, layer: str, scheme: Scheme, inputs: int) -> IntegerWeight:
        return read_integers(self, layer, scheme, inputs)

    def stored_type(self, name: str) -> str | None:
        """None for a tensor that is scaled as it is read, or that the files do not have."""
        return self._files.own_type(self._places[name].name) if name in self._places else None


def _as_floats(files: TensorFiles, architecture: ModelSpec) -> FloatFiles:
    if architecture.layout.has_paddle_form and in_paddles_layout(files, architecture.hidden_size):
        return ErnieFiles(files, architecture)
    return FloatFiles(files, architecture.layout.scaling)


def files_decide_tying(architecture: ModelSpec) -> bool:
    wrapper = architecture.layout.wrapper
    return bool(wrapper and wrapper["tie_word_embeddings"])


def tied_as_stored(architecture: ModelSpec, folder: Path) -> ModelSpec:
    """A multimodal config may ask for a tie beside a head of its own, as Mistral Small's does. transformers keeps that.

    Until the weights are in `folder`, there is only the config to go by.
    """
    layout = architecture.layout
    if not files_decide_tying(architecture):
        return architecture
    try:
        files = TensorFiles(folder, "model")
    except InputError:
        return architecture
    names = [name for table in (EMBEDDING, HEAD) for name in layout.module_names(table) if files.shapes.get(name)]
    # `check_fit` compares the other rows of a head that starts as the embedding does.
    starts = {files.read(name, (slice(0, 64),)).tobytes() for name in names}
    return replace(architecture, tied_embeddings=len(starts) == 1) if starts else architecture


def fetch_weights(name_or_path: str | Path, architecture: ModelSpec) -> Path:
    carried = carried_files(architecture.layout.wrapper is not None)
    return model_folder(name_or_path, [*DESCRIPTION_FILES, *WEIGHT_FILES, *carried])


def open_model(name_or_path: str | Path, architecture: ModelSpec) -> ModelFiles:
    """It fetches the weights of a model on a hub."""
    return ModelFiles(architecture, TensorFiles(fetch_weights(name_or_path, architecture), "model"))
