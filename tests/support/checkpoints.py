"""Reading a checkpoint's optimizer state as docs/architecture.md describes it, with none of the product's code."""

import json
import math
from collections import defaultdict

import numpy as np
from safetensors import safe_open


def places_in_whole(part):
    """Of each index of the block, along the axis that is split."""
    block, sections = part["block_shape"][part["axis"]], part.get("sections")
    if not sections:
        return part["start"] + np.arange(block)
    of_sections = np.split(np.arange(sum(sections)), np.cumsum(sections)[:-1])
    return np.concatenate([np.split(one, sum(sections) // block)[part["start"] // block] for one in of_sections])


def read_state(checkpoint):
    """Each tensor whole, laid out like its parameter. Every value must be in the files exactly once."""
    wholes, counts = {}, defaultdict(int)
    for path in checkpoint.glob("optimizer*.safetensors"):
        with safe_open(path, "np") as file:
            for name, part in json.loads(file.metadata()["placements"]).items():
                values, size = file.get_tensor(name).ravel(), math.prod(part["block_shape"])
                first, stop = part["flat"] or (0, size)
                places = np.array(np.unravel_index(np.arange(first, min(stop, size)), part["block_shape"]))
                places[part["axis"]] = places_in_whole(part)[places[part["axis"]]]
                is_real = (part["whole_shape"] > places.T).all(1)
                whole = wholes.setdefault(name, np.full(part["whole_shape"], np.nan, np.float32))
                whole[tuple(places[:, is_real])] = values[: len(is_real)][is_real]
                counts[name] += is_real.sum()
    assert counts == {name: whole.size for name, whole in wholes.items()}
    assert not any(np.isnan(whole).any() for whole in wholes.values())
    return wholes
