import re
import shutil

import pytest
from huggingface_hub import ModelCard

from paddle_sft import SFTConfig, load_model
from paddle_sft.checkpoint.claim import command_of, is_repeat
from paddle_sft.commands.main import main
from paddle_sft.config.hub import _download, read_json_object
from paddle_sft.exporting.publishing import write_card
from paddle_sft.loading.description import model_source
from paddle_sft.reports.text import shown
from tests.support import toys
from tests.support.layouts import rewrite, tensors_in
from tests.support.running import flags, make_trainer

BASE = "toys/carded"


@pytest.fixture(scope="module")
def home(tmp_path_factory, llama):
    """A base that seems to be on the hub, and in `adapter` its tuning."""
    home = tmp_path_factory.mktemp("alice smith")
    base = shutil.copytree(llama, home / "cache")
    (base / "README.md").write_text("---\nlicense: apache-2.0\ntags: [theirs]\n---\nThe base's own words.\n")
    rows = toys.write_rows(home / "tickets.jsonl", toys.random_rows(4, longest=8))
    settings = {"model_name_or_path": BASE, "dataset_name_or_path": rows, "eval_dataset": rows, "lora": True}
    settings |= {"lora_rank": 2, "max_steps": 2, "save_steps": 1, "pack_cached_folder": home / "tokens"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("huggingface_hub.snapshot_download", lambda *given, **options: base)
        assert main(["train", *flags(**settings, output_dir=home / "adapter")]) == 0
        yield home
    _download.cache_clear()


def card_in(folder):
    """The metadata, and the cells of each section's tables by the name of their row."""
    card, sections = ModelCard((folder / "README.md").read_text(encoding="utf-8")), {}
    for section in card.text.split("\n## ")[1:]:
        lines = [line for line in section.splitlines() if line.startswith("|")]
        rows = [[cell.strip() for cell in re.split(r"(?<!\\)\|", line)[1:-1]] for line in lines]
        sections[section.partition("\n")[0]] = {name: cells for name, *cells in rows}
    return card.data.to_dict(), sections


def describe(folder, model, command="export", scores=None, **settings):
    config = SFTConfig(model_name_or_path=model, do_train=False)
    folder.mkdir(exist_ok=True)
    write_card(folder, command, config.replace(**settings), model_source(config), scores or {})
    return card_in(folder)


def published_text(folder):
    return "".join((folder / name).read_text(encoding="utf-8") for name in ("README.md", "paddle_sft_card.json"))


def test_a_tuned_model_has_its_base_data_settings_and_scores(home):
    (metadata, sections), results = card_in(home / "adapter"), read_json_object(home / "adapter/all_results.json")
    assert metadata == {
        **{"base_model": BASE, "base_model_relation": "adapter", "library_name": "peft", "license": "apache-2.0"},
        **{"pipeline_tag": "text-generation", "tags": ["paddle_sft", "sft", "lora"]},
    }
    training = sections["Training"]
    assert [training[name] for name in ("dataset_name_or_path", "lora_rank")] == [["tickets.jsonl"], ["2"]]
    assert training["eval_ppl"] == [shown(results["before_eval_ppl"]), shown(results["eval_ppl"])]
    assert "seed" not in training
    assert not re.search(r"alice|pytest|\bw\d+ w\d+|own words", published_text(home / "adapter"))


def test_each_later_result_carries_the_tuning_along(home, command, tmp_path):
    merged, small, rows = tmp_path / "merged", tmp_path / "small", home / "tickets.jsonl"
    command("merge", lora_path=home / "adapter", output_dir=merged)
    settings = {"dataset_name_or_path": rows, "eval_dataset": rows, "quant_type": "weight_only_int8"}
    result = command("quantize", model_name_or_path=merged, output_dir=small, **settings)
    metadata, sections = card_in(small)
    assert list(sections) == ["Use", "Training", "Merging", "Quantization"]
    assert sections["Training"] == card_in(home / "adapter")[1]["Training"]
    assert sections["Quantization"]["ppl"] == [shown(result["ppl_before"]), shown(result["ppl_after"])]
    wanted = {"base_model": BASE, "base_model_relation": "finetune", "license": "apache-2.0"}
    assert metadata.items() >= {**wanted, "library_name": "transformers"}.items()
    assert not re.search("alice|pytest", published_text(small))


def test_a_checkpoint_carries_its_runs_settings_but_not_its_scores(home, tmp_path):
    training = describe(tmp_path, home / "adapter/checkpoint-1")[1]["Training"]
    assert (training["lora_rank"], training["global_step"], "eval_ppl" in training) == (["2"], ["1"], False)


def test_a_tuning_from_before_there_were_cards_is_carried_too(home, tmp_path):
    old = shutil.copytree(home / "adapter", tmp_path / "old", ignore=shutil.ignore_patterns("README.md", "*card.json"))
    assert describe(tmp_path / "new", old)[1]["Training"] == card_in(home / "adapter")[1]["Training"]


def test_a_gguf_card_says_how_to_run_its_file(home, tmp_path):
    scores = {"file": str(tmp_path / "a b.gguf"), "gguf_type": "q4_0", "kl": 0.25, "notes": ["of row w5"]}
    scores |= {"measured_on": f"9 rows of {home / 'tickets.jsonl'}", "top_token_agreement": float("nan")}
    metadata, sections = describe(tmp_path, BASE, scores=scores, eval_dataset=home / "tickets.jsonl")
    assert (metadata["base_model_relation"], metadata["library_name"]) == ("quantized", "gguf")
    assert (sections["Export"]["kl"], sections["Export"]["measured_on"]) == (["0.2500"], ["9 rows of tickets.jsonl"])
    assert "llama-cli -m 'a b.gguf'" in published_text(tmp_path)
    assert not re.search("alice|pytest|w5|NaN", published_text(tmp_path))


def test_only_ids_on_the_hub_reach_the_metadata(llama, tmp_path):
    sets = {"math": "openai/gsm8k:main", "own": str(tmp_path / "*.jsonl")}
    metadata, sections = describe(tmp_path, llama, "train", dataset_name_or_path=sets, do_train=True)
    assert (metadata["datasets"], metadata.keys() & {"base_model", "license"}) == (["openai/gsm8k"], set())
    assert sections["Training"]["dataset_name_or_path"] == [r"openai/gsm8k:main, \*.jsonl"]
    cached = shutil.copytree(llama, tmp_path / "models--some--base/snapshots/0123")
    (cached / "README.md").write_text("---\nlicense: [unclosed\n---\n")
    assert describe(tmp_path, cached)[0]["base_model"] == "some/base"


def test_a_users_text_stays_text(llama, tmp_path):
    system = f"<b>Hi</b> | [x](y)\n---\n## Mine /no_think {tmp_path}/rules.txt"
    _, sections = describe(tmp_path / "a\n```", llama, "train", system=system, do_train=True)
    assert list(sections) == ["Use", "Training"]
    assert sections["Training"]["system"] == [r"\<b\>Hi\</b\> \| \[x\](y)\\n---\\n## Mine /no_think rules.txt"]
    assert len(re.findall("^```", published_text(tmp_path / "a\n```"), re.MULTILINE)) == 2


def test_our_card_is_replaced_and_goes_with_its_model(llama, tmp_path):
    trainer = make_trainer(llama, toys.random_rows(2), output_dir=tmp_path, max_steps=1)
    trainer.train()
    assert card_in(tmp_path)[1]["Training"]["train_samples"] == ["2"]
    assert list(describe(tmp_path, llama)[1]) == ["Use", "Export"]
    assert not list(tmp_path.glob("MODEL_CARD*"))
    trainer.model.save_pretrained(tmp_path)
    assert not any((tmp_path / name).exists() for name in ("README.md", "paddle_sft_card.json"))


@pytest.mark.parametrize("edit", [lambda text: "Mine", lambda text: text + "More", lambda text: text[1:]])
def test_a_readme_with_the_users_words_stays(llama, tmp_path, edit, caplog):
    describe(tmp_path, llama)
    (tmp_path / "README.md").write_text(mine := edit((tmp_path / "README.md").read_text()))
    config = SFTConfig(model_name_or_path=llama)
    for kl in (0.25, 0.75):
        write_card(tmp_path, "export", config, model_source(config), {"kl": kl})
    assert "0.7500" in (tmp_path / "MODEL_CARD.md").read_text()
    assert caplog.text.count("the new card is MODEL_CARD.md") == 1
    load_model(llama, device="cpu")[0].save_pretrained(tmp_path)
    assert {path.name: path.read_text() for path in tmp_path.glob("*.md")} == {"README.md": mine}


def test_a_multimodal_base_hands_on_its_licence_and_not_its_card(tmp_path):
    text = {**toys.LLAMA, "model_type": "mistral", "architectures": None}
    base, out = toys.write_model(tmp_path / "base", **text), tmp_path / "out"
    (base / "config.json").write_text("{}")
    tensors = {f"language_model.{name}": array for name, array in tensors_in(base).items()}
    rewrite(base, tensors, model_type="mistral3", text_config=text)
    (base / "README.md").write_text("---\nlicense: mit\n---\nThe base's own words.\n")
    (base / "LICENSE").write_text("terms")
    make_trainer(base, toys.random_rows(2), output_dir=out, max_steps=1).train()
    assert card_in(out)[0]["license"] == "mit"
    assert "own words" not in published_text(out)
    assert "LICENSE" in read_json_object(out / "paddle_sft_card.json")["files"]


def test_a_stopped_command_goes_on_whatever_the_keys_for_uploading_are():
    note = {"command": command_of("quantize", SFTConfig())}
    assert is_repeat(note, command_of("quantize", SFTConfig(push_to_hub=True, hub_model_id="x")))
    assert not is_repeat(note, command_of("quantize", SFTConfig(seed=1)))


def test_the_labels_of_the_rows_stay_out_of_the_card(llama, tmp_path, command):
    rows = toys.write_rows(
        tmp_path / "rows.jsonl", [{"prompt": f"w{n}", "completion": f"w5{n % 2}"} for n in range(5, 11)]
    )
    given = {"dataset_name_or_path": rows, "eval_dataset": rows, "eval_with_do_generation": True, "max_new_tokens": 2}
    assert "eval_label_w50_f1" in command("train", model_name_or_path=llama, **given, output_dir=tmp_path / "out")
    card = (tmp_path / "out" / "README.md").read_text().replace("\\", "")
    assert "eval_macro_f1" in card
    assert "w50" not in card
