"""Whether weight files belong to a `config.json`. Nothing here imports Paddle, so no layer is built to find out."""

from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from paddle_sft.formats.file_layout import Naming
from paddle_sft.formats.integer_weight import stored_integer_type
from paddle_sft.formats.scaled_weights import FloatFiles
from paddle_sft.formats.tensor_files import misfit
from paddle_sft.models.places import Place, Shapes
from paddle_sft.models.shapes import EMBEDDING, HEAD, linear_schemes
from paddle_sft.models.spec import ModelSpec


def check_count(architecture: ModelSpec, folder: Path, found: Shapes) -> None:
    """Each layer and each expert has tensors, or a part of a stack. Listing the names of too many would take long."""
    parts = max(architecture.num_layers, sum(mixture.count for mixture in architecture.mixtures))
    if parts > sum(shape[0] if len(shape) == 3 else 1 for shape in found.values()):
        raise misfit(folder, f"its {len(found):,} tensors are too few for {parts:,} layers and experts")


def check_fit(
    architecture: ModelSpec, files: FloatFiles, places: Mapping[str, Place], naming: Naming, others: Iterable[str]
) -> None:
    """`others` are the folder's tensors that are neither ours nor carried along."""
    folder, head, schemes = files.folder, naming.theirs(HEAD), linear_schemes(architecture)
    if missing := sorted({place.name for place in places.values()} - files.shapes.keys()):
        raise misfit(folder, f"{len(missing)} tensors are missing, the first being {missing[0]}")
    # Old files hold the rotary frequencies, which follow from the config.
    extra = {name for name in others if not name.endswith("rotary_emb.inv_freq")}
    if head in extra:
        extra.remove(head)
        if not np.array_equal(files.read(head), places[EMBEDDING].read(files, None)):
            raise misfit(folder, f"tie_word_embeddings is true, but {head} differs from the embedding")
    if extra:
        raise misfit(folder, f"{len(extra)} tensors have no place in the model, the first being {min(extra)}")
    for name, place in places.items():
        if files.shapes[place.name] != place.shape:
            raise misfit(
                folder, f"{place.name} has the shape {list(files.shapes[place.name])}, not {list(place.shape)}"
            )
        layer, _, tensor = name.rpartition(".")
        wanted = stored_integer_type(schemes[layer], tensor) if layer in schemes else None
        if (held := files.integer_type(place.name)) != wanted:
            raise misfit(folder, f"{place.name} holds {held or 'floats'}, not {wanted or 'floats'}")
