"""The keys and config files of PaddleNLP, TRL and LLaMA-Factory."""

import dataclasses
import json

import pytest

from paddle_sft import InputError, SFTConfig
from paddle_sft.commands.main import main
from paddle_sft.config.canonical import TRANSLATIONS
from paddle_sft.config.data_sources import SOURCE_KEYS
from paddle_sft.config.names import ALIASES, HINTS, OPPOSITES, REFUSED
from tests.support import toys

COMMON = {"src_length": 1024, "max_length": 2048, "bf16": True, "fp16_opt_level": "O2", "do_eval": True}
COMMON |= {"per_device_eval_batch_size": 8, "eval_accumulation_steps": 16, "unified_checkpoint": True}
COMMON |= {"eval_with_do_generation": False, "per_device_train_batch_size": 8}
TRAINING = {"num_train_epochs": 3, "warmup_steps": 30, "logging_steps": 1, "do_train": True, "disable_tqdm": True}
TRAINING |= {"evaluation_strategy": "epoch", "save_strategy": "epoch", "save_total_limit": 1, "zero_padding": False}
TRAINING |= {"load_best_model_at_end": True, "metric_for_best_model": "accuracy"}
TRAINING |= {"tensor_parallel_degree": 1, "pipeline_parallel_degree": 1}
SFT = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2, "learning_rate": 3e-5, "recompute": False}
SFT |= {"pipeline_parallel_config": "disable_p2p_cache_shape", "sharding": "stage2", "use_flash_attention": False}
LORA = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 4, "learning_rate": 3e-4, "recompute": True}
LORA |= {"sharding": "stage1", "use_flash_attention": True, "lora": True, "pissa": False}
PTQ = {"do_ptq": True, "ptq_step": 16, "smooth": True, "smooth_step": 16, "smooth_all_linears": True}
PTQ |= {"smooth_piecewise_search": True, "smooth_k_piece": 3, "smooth_search_piece": True}
FILES = {
    "sft": (TRAINING | SFT, "eval_accuracy", "model.safetensors"),
    "lora": (TRAINING | LORA, "eval_accuracy", "adapter_model.safetensors"),
    "ptq": (PTQ, "ppl_after", "act_scales.json"),
    "gptq": ({"do_gptq": True, "gptq_step": 8}, "ppl_after", "weight_scales.json"),
}


@pytest.mark.parametrize("name", FILES)
def test_paddlenlps_files_run_with_only_the_paths_changed(name, tmp_path, capfd):
    (settings, metric, file), model = FILES[name], toys.write_model(tmp_path / "model", intermediate_size=64)
    for split, seed in (("train", 0), ("dev", 1)):
        rows = [{"src": row["prompt"], "tgt": row["completion"]} for row in toys.random_rows(6, seed)]
        toys.write_rows(tmp_path / f"{split}.json", rows)
    paths = {"model_name_or_path": model, "dataset_name_or_path": tmp_path, "output_dir": tmp_path / "out"}
    (model / "argument.json").write_text(json.dumps(COMMON | settings | paths, default=str))
    assert main(["train", str(model / "argument.json"), "--json"]) == 0
    output = capfd.readouterr()
    assert metric in json.loads(output.out)
    assert (tmp_path / "out" / file).exists()
    assert output.err.count("no effect: eval_accumulation_steps") == 1


def test_every_field_of_paddlenlps_dataclasses_is_known_and_its_default_is_not_refused():
    from paddlenlp import trl

    for kind in (trl.SFTConfig, trl.ModelConfig, trl.DataConfig, trl.QuantConfig):
        for field in dataclasses.fields(kind):
            assert field.name in {*SFTConfig.model_fields, *ALIASES, *HINTS, *REFUSED, *TRANSLATIONS}
            if (
                field.name in {*REFUSED, "model_init_kwargs", "dataset_kwargs"}
                and field.default is not dataclasses.MISSING
            ):
                assert SFTConfig(**{field.name: field.default}) == SFTConfig()


def test_each_name_stands_in_one_table_and_aliases_lead_to_keys():
    names = [*SFTConfig.model_fields, *ALIASES, *OPPOSITES, *HINTS, *REFUSED, *SOURCE_KEYS]
    names += TRANSLATIONS.keys() - {"warmup_steps"}
    assert len(names) == len(set(names))
    assert {*ALIASES.values(), *OPPOSITES.values()} <= set(SFTConfig.model_fields)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (
            {"finetuning_type": "lora", "lora_target": "all", "stage": "sft"},
            {"lora": True, "lora_target_modules": "all"},
        ),
        ({"cutoff_len": 9, "packing": True, "neat_packing": True}, {"max_length": 9, "packing": True}),
        ({"completion_only_loss": False, "optim": "adamw_torch"}, {"apply_src_loss": True}),
        ({"completion_only_loss": None, "disable_gradient_checkpointing": False}, {"recompute": True}),
        ({"data_path": "a", "model_max_length": 9}, {"dataset_name_or_path": "a", "max_length": 9}),
        ({"eval_dataset_name": "bbh", "max_train_samples": 3}, {"eval_task": "bbh", "max_samples": 3}),
    ],
)
def test_their_names_set_our_keys(theirs, ours):
    assert SFTConfig(**theirs).model_dump() == SFTConfig(**ours).model_dump()


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"finetuning_type": "full", "use_peft": True}, "use_peft: disagrees with finetuning_type"),
        ({"finetuning_type": "oft"}, "finetuning_type: should be 'lora', 'full' or 'freeze'"),
        ({"load_in_4bit": True, "quantization_method": "hqq"}, "quantization_method: is not supported"),
        ({"wandb_api_key": "abc123"}, "^wandb_api_key: a secret is never a setting[^1]*$"),
    ],
)
def test_refusals_name_the_nearest_thing(settings, complaint):
    with pytest.raises(InputError, match=complaint):
        SFTConfig(**settings)


def test_cache_dir_is_where_downloads_go(command, llama, tmp_path, monkeypatch):
    folders = []
    monkeypatch.setattr(
        "huggingface_hub.snapshot_download", lambda _, cache_dir, **more: folders.append(cache_dir) or llama
    )
    command("generate", model_name_or_path="some/model", prompt="w5", max_new_tokens=1, cache_dir=tmp_path)
    assert set(folders) == {str(tmp_path)}


def test_skip_special_tokens_can_be_turned_off(command, llama, monkeypatch):
    monkeypatch.setattr("paddle_sft.inference.sampling.Sampler.next_token", lambda self, logits: toys.BOS)
    job = {"model_name_or_path": llama, "prompt": "w5", "max_new_tokens": 1}
    assert [command("generate", **job, skip_special_tokens=skips)["output"] for skips in (True, False)] == ["", "<s>"]
