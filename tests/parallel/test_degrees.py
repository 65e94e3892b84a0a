import pytest

from paddle_sft import InputError
from paddle_sft.config.combinations import Degrees
from paddle_sft.models.families import parse_architecture
from paddle_sft.models.splitting import check_splits
from tests.support.families import config_of
from tests.support.toys import LLAMA, random_rows, write_rows

O2 = {"bf16": True, "fp16_opt_level": "O2"}


def test_sharding_in_one_process_is_harmless(llama, command, tmp_path):
    job = {"model_name_or_path": llama, "dataset_name_or_path": write_rows(tmp_path / "rows.jsonl", random_rows(9))}
    sharded = command("train", **job, output_dir=tmp_path / "a", sharding="stage3", tensor_parallel_degree=-1)
    assert sharded["train_loss"] == command("train", **job, output_dir=tmp_path / "b")["train_loss"]


@pytest.mark.parametrize(
    ("ranks", "settings", "expected"),
    [
        (1, {"tensor_parallel_degree": 3}, "paddle.distributed.launch --nproc_per_node 3 tools/run_sft.py CONFIG"),
        (6, {"tensor_parallel_degree": 2, "pipeline_parallel_degree": 2}, "a multiple of 4 ranks, and this run has 6"),
        (2, {"sharding": "stage1", "sharding_parallel_degree": 4}, "--nproc_per_node 4"),
        (2, {"sharding_parallel_degree": 2}, "sharding_parallel_degree: has no effect without sharding"),
        (4, {"sharding": "stage2", "pipeline_parallel_degree": 2}, "sharding: stage2 and stage3 do not work with"),
        (4, {"sharding": "stage3", "pipeline_parallel_degree": 2}, "sharding: stage2 and stage3 do not work with"),
        (2, {"sharding": "stage3", **O2}, "fp16_opt_level: O2 does not work with sharding stage3"),
        (4, {"sharding": "stage2", "sharding_parallel_degree": 2, **O2}, "O2 does not work with sharding stage2"),
        (1, {"optim": "lomo", "gradient_accumulation_steps": 2}, "gradient_accumulation_steps: does not work with"),
        (1, {"optim": "adalomo", "max_tokens_per_pass": 99}, "max_tokens_per_pass: does not work with optim lomo"),
        (2, {"optim": "lomo", "pipeline_parallel_degree": 2}, "pipeline_parallel_degree: does not work with optim"),
        (2, {"optim": "lomo", "sharding": "stage1"}, "sharding: stage1 and stage2 divide the optimizer's state"),
        (2, {"optim": "adalomo", "sharding": "stage2"}, "sharding: stage1 and stage2 divide the optimizer's state"),
        (2, {"sequence_parallel": True}, "sequence_parallel: is not supported"),
    ],
)
def test_what_a_launch_cannot_honour_is_refused_by_name(refusal, monkeypatch, ranks, settings, expected):
    monkeypatch.setenv("PADDLE_TRAINERS_NUM", str(ranks))
    assert expected in refusal("train", **settings)


@pytest.mark.parametrize(
    ("degrees", "expected"),
    [(Degrees(tensor=2), r"num_key_value_heads \(3\); it takes 1, 3\."), (Degrees(pipeline=3), "the model's 2 layers")],
)
def test_a_model_that_does_not_divide_is_refused(degrees, expected):
    with pytest.raises(InputError, match=expected):
        check_splits(
            parse_architecture({**LLAMA, "head_dim": 4, "num_attention_heads": 9, "num_key_value_heads": 3}), degrees
        )


@pytest.mark.parametrize(
    ("family", "changes", "expected"),
    [
        ("gemma3_text", {"num_key_value_heads": 1}, "num_key_value_heads (1); it takes only 1. To spread it over more"),
        ("qwen2_moe", {"shared_expert_intermediate_size": 25}, "width of the shared expert (25);"),
        ("qwen2_moe", {"moe_intermediate_size": 15}, "width of an expert (15);"),
        ("qwen2_moe", {"intermediate_size": 15}, "intermediate_size (15);"),
        ("qwen3_5_text", {"linear_num_key_heads": 3}, "linear_num_key_heads (3);"),
        ("deepseek_v3", {"num_attention_heads": 3, "num_key_value_heads": 3}, "num_attention_heads (3) and"),
    ],
)
def test_the_refusal_names_what_does_not_divide_and_the_modes_that_work(family, changes, expected):
    check_splits(parse_architecture(config_of(family)), Degrees(tensor=2))
    with pytest.raises(InputError, match="use sharding stage3, or pipeline_parallel_degree up to 2") as refusal:
        check_splits(parse_architecture({**config_of(family), **changes}), Degrees(tensor=2))
    assert f"2 must divide the model's {expected}" in str(refusal.value)
