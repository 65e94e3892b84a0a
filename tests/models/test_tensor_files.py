"""Reading weight files."""

import numpy as np
import pytest
from safetensors.numpy import save_file

from paddle_sft.errors import InputError
from paddle_sft.formats.tensor_files import TensorFiles


def test_the_header_is_read_once_and_not_again_for_each_tensor(tmp_path):
    arrays, file = {f"t{n}": np.full((2, 3), n, np.float32) for n in range(5)}, tmp_path / "optimizer.safetensors"
    save_file(arrays, file)
    files = TensorFiles(tmp_path, "optimizer")
    file.write_bytes(bytes(16) + file.read_bytes()[16:])
    for name, array in arrays.items():
        np.testing.assert_array_equal(files.read(name), array)


@pytest.mark.parametrize("weights", ["model.safetensors", "pytorch_model.bin", "model_state.pdparams"])
def test_an_index_that_maps_no_names_to_files_is_refused(tmp_path, weights):
    (tmp_path / f"{weights}.index.json").write_text('{"weight_map": ["a shard"]}')
    with pytest.raises(InputError, match="weight_map is missing"):
        TensorFiles(tmp_path, "model")
