"""What equal results hide on several ranks: whole weights under stage 3, the size of a broadcast, and of a save."""

import json
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from paddle_sft import InputError
from tests.support import toys
from tests.support.checkpoints import read_state
from tests.support.running import launch_jobs, make_trainer


def count_whole_weights(model, result, lora):
    from paddlenlp.trainer import TrainerCallback

    from paddle_sft.parallel.sharding import flat_range

    counts = []

    class Count(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            sliced = [weight for weight in trainer.model.parameters() if flat_range(weight)]
            counts.append([len(sliced), sum(weight._is_initialized() for weight in sliced)])

    settings = {"sharding": "stage3", "lora": lora, "max_steps": 2, "per_device_train_batch_size": 2}
    trainer = make_trainer(model, toys.random_rows(8), callbacks=[Count()], **settings)
    trainer.train()
    Path(f"{result}.{trainer.topology.world.rank}").write_text(json.dumps(counts))


def send_a_large_value(model):
    import paddle.distributed as dist

    topology = make_trainer(model, sharding="stage3").topology
    value = bytes(range(256)) * 4000
    with mock.patch.object(dist, "all_gather_object", side_effect=dist.all_gather_object) as gather:
        assert topology.on_main(lambda: value) == value
    assert max(len(str(call.args[1])) for call in gather.call_args_list) < len(value) / 10


def save_and_count(model, home, is_shared):
    """Without `is_shared`, the same path leads to another folder on each rank, as on nodes with disks of their own."""
    from paddle_sft.parallel.group import Group
    from paddle_sft.parallel.sharding import flat_range, held_values

    rank = os.environ["PADDLE_TRAINER_ID"]
    (node := Path(home) / ("0" if is_shared else rank)).mkdir(parents=True, exist_ok=True)
    os.chdir(node)
    settings = {"sharding": "stage3", "max_steps": 2, "save_steps": 1, "per_device_train_batch_size": 2}
    trainer = make_trainer(model, toys.random_rows(8), output_dir="out", **settings)
    with mock.patch.object(Group, "send", autospec=True, side_effect=Group.send) as send:
        trainer.train()
    sent = sum(int(call.args[1].size) for call in send.call_args_list)
    sliced = sum(int(held_values(weight).size) for weight in trainer.model.parameters() if flat_range(weight))
    Path(home, f"sent.{rank}").write_text(json.dumps([sent, sliced]))
    if not is_shared:
        again = make_trainer(model, toys.random_rows(8), output_dir="again", **settings)
        with pytest.raises(
            InputError, match=r"on the node of rank 1, out/checkpoint-1 has no .* copy the whole folder"
        ):
            again.train("out/checkpoint-1")
        if rank == "1":
            shutil.copytree(Path(home, "0/out/checkpoint-1"), "out/checkpoint-1")
            toys.edit_json(Path("out/checkpoint-1/checkpoint.json"), checksums={})
        again = make_trainer(model, toys.random_rows(8), output_dir="again", **settings)
        with pytest.raises(InputError, match="on the node of rank 1, out/checkpoint-1 is from another run"):
            again.train("out/checkpoint-1")
        if rank == "1":
            shutil.rmtree("out/checkpoint-1")


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    folder = tmp_path_factory.mktemp("costs")
    model = toys.write_model(folder / "model", intermediate_size=1100)

    def job(function, **arguments):
        return {"function": f"tests.parallel.test_rank_costs:{function}", "arguments": {"model": model, **arguments}}

    counting = [job("count_whole_weights", result=folder / str(lora), lora=lora) for lora in (False, True)]
    doctor = ["doctor", "--self_test", "--sharding", "stage3"]
    saving = [job("save_and_count", home=folder / f"shared-{shared}", is_shared=shared) for shared in (True, False)]
    launch_jobs(2, folder, [[*counting, *saving, job("send_a_large_value"), doctor]])
    return folder


@pytest.mark.parametrize("lora", [False, True])
def test_no_sliced_weight_is_whole_after_a_step(launched, lora):
    for rank in range(2):
        assert json.loads((launched / f"{lora}.{rank}").read_text()) == [[6, 0], [6, 0]]


def test_a_save_exchanges_the_weights_and_nothing_of_the_optimizers_state(launched):
    sent, sliced = json.loads((launched / "shared-True/sent.1").read_text())
    # For two checkpoints and the final model.
    assert sent == 3 * sliced > 0


def test_nodes_that_share_no_folder_leave_the_same_checkpoint_on_the_first(launched):
    shared, apart = (launched / f"shared-{shared}/0/out/checkpoint-2" for shared in (True, False))
    toys.assert_same_tensors(read_state(apart), read_state(shared), 0)
    assert not list((launched / "shared-False/1").rglob("*.safetensors"))
    assert (launched / "logs/workerlog.0").read_text().count("so they send it the optimizer's state") == 1


def test_the_self_test_passes_under_a_launch(launched):
    assert "| 2 ranks = one plain pass | passed |" in (launched / "logs/workerlog.0").read_text()


FREEING = """
import sys
from paddle_sft import SFTConfig
from paddle_sft.commands import process

def resident():
    return int(open("/proc/self/statm").read().split()[1])

process.return_freed_memory_if_sliced(SFTConfig(sharding=sys.argv[1]))
process._keep_freed_memory()
bytearray(2**24)  # Left to itself, glibc now keeps smaller blocks.
start, blocks = resident(), [bytearray(b"1") * 2**19 for _ in range(400)]
full = resident()
del blocks[::2]
print((full - resident()) / (full - start))
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's malloc is tuned")
@pytest.mark.parametrize(("sharding", "share"), [("stage3", 0.5), ("stage2", 0)])
def test_only_a_rank_of_stage_3_gives_freed_memory_back(sharding, share):
    untuned = {name: value for name, value in os.environ.items() if not name.startswith("MALLOC_")}
    command = [sys.executable, "-c", FREEING, sharding]
    printed = subprocess.check_output(command, env={**untuned, "PADDLE_TRAINERS_NUM": "2"})
    assert float(printed) == pytest.approx(share, abs=0.05)
