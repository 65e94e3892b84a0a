"""The families of the table. A switch that a scale does not pass through shows here, as changed logits."""

import numpy as np
import pytest

from paddle_sft import SFTConfig, SFTTrainer, load_model
from paddle_sft.quantization.calibration import Calibration
from paddle_sft.quantization.layer_plan import plan_layers
from paddle_sft.quantization.quantizer import first_block_inputs, quantize_blocks
from paddle_sft.quantization.recipe import recipe_of
from tests.support import toys
from tests.support.adapters import logits_of
from tests.support.families import CASES, OLD_CASES, write_family

NEW = [name for name in CASES if name not in OLD_CASES]


def quantized_in_memory(folder, dtype="float32", **settings):
    """The model and the outcome, without the command's measuring and saving. Then the float model's logits."""
    config = SFTConfig(output_dir=str(folder / "out"), per_device_train_batch_size=2, **settings)
    model, tokenizer = load_model(folder)
    before, trainer = logits_of(model), SFTTrainer(model=model, tokenizer=tokenizer, args=config)
    rows = [{"input_ids": ids} for ids in np.random.default_rng(0).integers(5, toys.VOCAB, (2, 100)).tolist()]
    loader = trainer.get_ptq_dataloader(rows)
    calibration = Calibration([one for passes in loader.passes() for one in passes], model.topology.data)
    hidden = first_block_inputs(model, lambda: trainer.ptq_loop(loader, "calibration", 1))
    plan = plan_layers(model.architecture, config)
    return model, quantize_blocks(model, hidden, calibration, plan, recipe_of(config), dtype), before


@pytest.mark.parametrize("family", NEW)
def test_scaling_alone_leaves_the_logits_unchanged(tmp_path, family):
    model, _, before = quantized_in_memory(write_family(tmp_path, family), skip_list_names="model", smooth=True)
    np.testing.assert_allclose(logits_of(model), before, atol=1e-4)
    name = "model.layers.1.mlp.down_proj.weight"
    if name in (weights := toys.read_weights(tmp_path)):
        assert np.abs(model.state_dict()[name].numpy().T - weights[name]).max() > 0.01
