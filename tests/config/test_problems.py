"""One message for all that is wrong, limits, and keys that a command does not use."""

import json
import random

import pytest

from paddle_sft import InputError, SFTConfig
from paddle_sft.commands.main import main
from paddle_sft.config.keys import LIMITS
from paddle_sft.config.sources import read_config

# Each is wrong by itself, and is blamed on its last key.
MISTAKES = [
    {"lerning_rate": 1},
    {"seed": "many"},
    {"push_to_hub": True, "hub_strategy": "every_save"},
    {"bf16": True, "fp16": True},
    {"stable_ratio": 0.5},
    {"max_steps": 0},
    {"lora_rank": 4},
    {"copy_question": True},
    {"do_sample": False, "top_p": 0.5},
    {"packing": True, "disable_pack": True},
    {"torch_dtype": "int8"},
    {"lr_scheduler_kwargs": {"timescale": 3}},
    {"gradient_accumulation_steps": 10**7},
    {"tensor_parallel_degree": 2},
    {"test_dataset": "test.jsonl"},
]


def complaint(*arguments, command="train"):
    with pytest.raises(InputError) as caught:
        read_config(list(map(str, arguments)), command)
    return str(caught.value)


@pytest.mark.parametrize("seed", range(20))
def test_each_mistake_is_named_once_with_its_line_whatever_the_others_are(seed, tmp_path):
    chosen = random.Random(seed).sample(MISTAKES, 2 + seed % 14)
    settings = {name: value for mistake in chosen for name, value in mistake.items()}
    (path := tmp_path / "run.json").write_text(json.dumps(settings, separators=(",\n", ": ")))
    heading, *lines = complaint(path).splitlines()
    assert heading == f"the settings have {len(chosen)} problems:"
    blamed = [list(mistake)[-1] for mistake in chosen]
    assert [line.split(": ")[:2] for line in lines] == [[f"  {path}:{list(settings).index(n) + 1}", n] for n in blamed]


def test_the_problems_of_a_file_and_of_flags_come_together(tmp_path, capfd):
    (tmp_path / "run.yaml").write_text("seed: 1\nseed: 2\nsed: 3")
    assert main(["train", str(tmp_path / "run.yaml"), "--max_length", "--overlong", "cut"]) == 2
    printed = capfd.readouterr().err
    assert printed.count("error: ") == 1
    assert all(f"{place}: " in printed for place in ("yaml:2: seed", "yaml:3: sed", "--max_length", "--overlong"))


def test_python_gets_all_problems_too():
    with pytest.raises(InputError, match=r"3 problems:\n  paking: .*\n  seed: .*\n  stable_ratio: "):
        SFTConfig(paking=True, seed=-1, stable_ratio=0.5)


@pytest.mark.parametrize(
    "flags",
    ["--lora maybe --lora_rank 4", "--optim lion_8bit --lora --lora_learning_rate 1", "--use_wsd x --stable_ratio 1"],
)
def test_what_follows_from_a_bad_value_is_not_a_second_problem(flags):
    assert "\n" not in complaint(*flags.split())


@pytest.mark.parametrize("name", ["toolbox", "push_to_moon", "vision_target_modules", "dataloader_in_reverse", "x"])
def test_a_key_that_is_like_none_gets_no_hint(name):
    assert complaint(f"--{name}", 1) == f"--{name}: is not a known key (--help lists them all)"


def test_a_command_gets_a_hint_only_when_it_is_close(refusal):
    assert "the nearest is train" in refusal("trian")
    assert "nearest" not in refusal("serve")


@pytest.mark.parametrize(("name", "asking", "off"), [("stage", "kto", "SFT"), ("pref_ftx", 0.5, "0")])
def test_what_is_not_built_is_refused_by_name_until_a_flag_turns_it_off(name, asking, off, tmp_path):
    (path := tmp_path / "run.yaml").write_text(f"{name}: {asking}")
    assert complaint(path).startswith(f"{path}:1: {name}: ")
    assert "built" in complaint(path)
    assert read_config([str(path), f"--{name}", off]).replace(lora=None) == SFTConfig()


def test_a_copy_works_out_again_the_defaults_that_follow_other_keys():
    assert SFTConfig(optim="lomo").replace(seed=1).replace(optim="adamw").learning_rate == 2e-5
    assert SFTConfig().replace(optim="adalomo").learning_rate == 1e-3
    assert SFTConfig(optim="lomo", learning_rate=1e-3).replace(optim="adamw").learning_rate == 1e-3
    assert SFTConfig(lora_path="one").replace(lora_path="two").model_name_or_path == "two"
    assert SFTConfig(lora_path="one", model_name_or_path="base").replace(lora_path="two").model_name_or_path == "base"


def nested_aliases(inner):
    return "\n".join(["a0: &a0 [x, x]", *(f"a{n + 1}: &a{n + 1} {inner.replace('*', f'*a{n}')}" for n in range(40))])


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("run.yaml", nested_aliases("[*, *, *]"), "limit of 20,000 values"),
        ("run.yaml", nested_aliases("{<<: [*, *], ? * : 1}"), "limit of 20,000 values"),
        ("run.yaml", "seed: &a [*a]", "limit of 20,000 values"),
        ("run.yaml", f"prompt: &a {'x' * 50_000}\nseed: [{'*a, ' * 100}]", "limit of 20,000 values"),
        ("run.yaml", "seed: " + "[" * 1000, "nested too deeply"),
        ("run.json", '{"seed": ' + "[" * 50_000, "nested too deeply"),
        ("run.json", '{"seed": ' + "9" * 50_000 + "}", "thousands of digits"),
        ("run.json", json.dumps({"seed": "x" * 500_000}), "seed: should be a valid integer"),
        ("run.json", json.dumps({"x" * 500_000: 1}), "is not a known key"),
        ("run.json", json.dumps(dict.fromkeys(map(str, range(2000)))), "may have 1,000 keys"),
        ("run.json", " " * 1_000_001, "may have 1,000,000 bytes"),
    ],
    ids=lambda value: value[:20],
)
def test_a_file_past_a_limit_gets_a_short_message(name, text, expected, tmp_path):
    (tmp_path / name).write_text(text)
    message = complaint(tmp_path / name)
    assert expected in message
    assert len(message) < 400


def test_ordinary_aliases_work(tmp_path):
    (tmp_path / "run.yaml").write_text("save_steps: &often 7\neval_steps: *often")
    assert read_config([str(tmp_path / "run.yaml")]).eval_steps == 7


@pytest.mark.parametrize("name", [*LIMITS, "save_steps"])
def test_an_absurd_size_is_refused(name):
    with pytest.raises(InputError, match=f"^{name}: should be at most"):
        SFTConfig(**{name: LIMITS.get(name, 10**30) + 1})


@pytest.mark.parametrize(
    ("command", "flags"),
    [
        ("quantize", "--eval_with_do_generation"),
        ("quantize", "--do_predict"),
        ("train", "--eval_task gsm8k --do_ptq"),
        ("train", "--max_tokens 100"),
        ("eval", "--quant_type weight_only_int4"),
        ("eval", "--prompt Hello"),
        ("merge", "--do_gptq"),
        ("ppl", "--eval_with_do_generation"),
    ],
)
def test_a_flag_that_asks_for_another_commands_result_is_refused(command, flags):
    expected = f"{flags.split()[0]}: is not done by this run of `{command}`"
    assert complaint(*flags.split(), command=command).startswith(expected)


def test_a_training_file_serves_other_commands_and_the_log_names_what_they_leave(tmp_path, caplog):
    (path := tmp_path / "run.yaml").write_text("warmup: 0.1\nseed: 3\npredict_with_generate: true\nsave_steps: 500")
    for command, named in {"train": "", "eval": "warmup", "merge": "warmup, predict_with_generate"}.items():
        caplog.clear()
        read_config([str(path)], command)
        assert caplog.messages == [f"no effect: {named} (this run of `{command}` does not use it)"] * bool(named)
    assert "eval_with_do_generation: is not done" in complaint(path, command="quantize")
    assert read_config([str(path), "--do_ptq", "--do_train"], "train").eval_with_do_generation


@pytest.mark.parametrize(
    ("command", "idle", "cure"),
    [
        ("train", "--temperature 0.5", "--eval_with_do_generation"),
        ("train", "--num_cycles 2", "--lr_scheduler_type cosine"),
        ("train", "--ptq_step 2", "--do_ptq"),
        ("eval", "--dataset_fractions 0.5 --dataset rows.json", "--validation_split 0.1"),
    ],
)
def test_the_log_names_a_key_whose_feature_is_off(command, idle, cure, caplog):
    read_config([*idle.split(), *cure.split()], command)
    assert not caplog.messages
    read_config(idle.split(), command)
    assert [message.split(" (")[0] for message in caplog.messages] == [f"no effect: {idle.split()[0][2:]}"]


@pytest.mark.parametrize(("name", "share"), [("save_steps", "0.1"), ("eval_steps", ".25"), ("logging_steps", "1e-2")])
def test_a_share_of_the_run_is_refused_with_the_cure(name, share):
    assert "multiply it by the run's updates" in complaint(f"--{name}", share)


def test_tools_never_reach_the_evaluation_of_a_run_that_trained_without_them(caplog):
    assert "tools: reaches sampled answers but no training row" in complaint(
        "--tools", "tools.json", "--eval_with_do_generation", command="train"
    )
    read_config(["--tools", "tools.json"], "train")
    assert caplog.messages == ["no effect: tools (nothing is generated without eval_with_do_generation)"]
    assert read_config(["--tools", "tools.json", "--eval_with_do_generation"], "eval").tools


def test_a_default_that_another_tool_wrote_out_does_not_clash_with_the_key_that_decides():
    assert read_config(["--packing", "true", "--neat_packing", "false"]).packing
    assert not read_config(["--completion_only_loss", "true", "--assistant_only_loss", "false"]).apply_src_loss
    assert read_config(["--assistant_only_loss", "false"]).apply_src_loss
