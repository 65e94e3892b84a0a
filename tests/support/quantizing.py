"""Quantizing a toy without the measuring that the command adds."""

from dataclasses import replace

import numpy as np

from paddle_sft import SFTConfig, SFTTrainer, load_model
from paddle_sft.quantization.calibration import Calibration
from paddle_sft.quantization.layer_plan import plan_layers
from paddle_sft.quantization.quantizer import first_block_inputs, quantize_blocks
from paddle_sft.quantization.recipe import recipe_of
from paddle_sft.workflows.quantizing import export
from tests.support import toys
from tests.support.families import write_family

ROWS = np.random.default_rng(0).integers(5, toys.VOCAB, (2, 100))


class Job:
    def __init__(self, folder, **settings):
        self.config = SFTConfig(output_dir=str(folder / "out"), per_device_train_batch_size=2, **settings)
        self.model, self.tokenizer = load_model(folder)
        self.plan = plan_layers(self.model.architecture, self.config)

    def run(self, dtype="float32"):
        model, trainer = self.model, SFTTrainer(model=self.model, tokenizer=self.tokenizer, args=self.config)
        loader = trainer.get_ptq_dataloader([{"input_ids": ids} for ids in ROWS.tolist()])
        self.calibration = Calibration([one for passes in loader.passes() for one in passes], model.topology.data)
        hidden = first_block_inputs(model, lambda: trainer.ptq_loop(loader, "calibration", 1))
        return quantize_blocks(model, hidden, self.calibration, self.plan, recipe_of(self.config), dtype)

    def save(self, folder, dtype="float32"):
        export(self.model, self.plan, folder, dtype, [toys.EOS])
        self.tokenizer.save_pretrained(folder)
        return folder


def unusual_folders(root):
    """Quantized folders, none with a note, whose names or experts a loader could get wrong."""
    skipped = {"gpt_oss": "experts", "qwen3_5_moe_text": "1.mlp.experts", "mixtral-sharded": "0.block_sparse_moe"}
    folders = {}
    for name in [*skipped, "phi3", "opt-like-350m", "gemma4_text", "deepseek_v3"]:
        settings = {"quant_type": "wint8", "do_gptq": False, "skip_list_names": skipped.get(name, [])}
        job = Job(write_family(root / name, name), **settings)
        if name == "deepseek_v3":
            # Two schemes, as after a budget. The experts' is not the first layer's.
            plan = job.plan
            first = {one.name: replace(plan.scheme, bits=4) for one in plan.linears if one.unit == plan.linears[0].unit}
            job.plan = replace(plan, schemes=plan.schemes | first)
        assert job.plan.notes() == []
        job.run()
        folders[name] = job.save(root / name / "saved")
    return folders
