"""DPO's rows, what it computes, and what it refuses."""

import csv
import json
import math
import random
import re

import pytest

from paddle_sft import InputError, PackedDataset, SFTConfig, load_dataset
from paddle_sft.commands.main import main
from paddle_sft.data.tokenizer import Tokenizer
from paddle_sft.loading.model import LanguageModel
from paddle_sft.objectives.registry import objective_of
from tests.support import chats, toys
from tests.support.objectives import PAIRS, train_case, trainer_for
from tests.support.running import flags, logged, make_trainer
from tests.support.toys import words


def turn(role, *ids):
    return {"role": role, "content": words(*ids)}


def shared(message):
    return {"from": {"user": "human", "assistant": "gpt"}[message["role"]], "value": message["content"]}


HISTORY = [turn("user", 5), turn("assistant", 6), turn("user", 7, 8)]
GOOD, BAD = turn("assistant", 9, 10), turn("assistant", 11)
TEXTS = {"chosen": "w9 w10", "rejected": "w11"}
WHOLE = {"chosen": [*HISTORY, GOOD], "rejected": [*HISTORY, BAD]}
LAYOUTS = {
    "TRL": {"prompt": HISTORY, "chosen": [GOOD], "rejected": [BAD]},
    "TRL, with strings": {"prompt": HISTORY, **TEXTS},
    "TRL, with no prompt": WHOLE,
    "UltraFeedback": {"prompt": "w5", **WHOLE, "messages": WHOLE["chosen"]},
    "with its answer repeated": {"messages": WHOLE["chosen"], **TEXTS},
    "alpaca": {"instruction": "w7", "input": "w8", "history": [["w5", "w6"]], **TEXTS},
    "ShareGPT": {"conversations": list(map(shared, HISTORY)), "chosen": shared(GOOD), "rejected": shared(BAD)},
    "PaddleFormers": {"messages": HISTORY, "chosen_response": [GOOD], "rejected_response": [BAD]},
    "erniekit": {"src": ["w5", "w7 w8"], "tgt": ["w6"], "response": [["w11"], ["w9 w10"]], "sort": [0, 1]},
    "erniekit, with strings": {"src": ["w5", "w7 w8"], "tgt": "w6", "response": ["w9 w10", "w11"], "sort": [2, 1]},
    "a table's cells": {"Prompt ": json.dumps(HISTORY), "Chosen": json.dumps([GOOD]), "Rejected": json.dumps(BAD)},
}


def sides(rows, tokenizer, **settings):
    """Of each pair and side: the ids, and the trained ones."""
    dataset = PackedDataset(rows, tokenizer, stage="dpo", no_shuffle=True, **settings)
    parts = [objective_of(dataset.config).sides(example).values() for example in dataset.examples]
    return [[(side.ids.tolist(), side.ids[side.trained].tolist()) for side in pair] for pair in parts], dataset


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_trains_the_two_last_answers_with_their_end(layout, tokenizer):
    prompt = [1, 3, 5, 4, 6, 2, 3, 7, 8, 4]
    found, dataset = sides([LAYOUTS[layout]], tokenizer)
    assert found == [[([*prompt, 9, 10, 2], [9, 10, 2]), ([*prompt, 11, 2], [11, 2])]]
    assert dataset.notices() == []


def test_two_plain_texts_are_compared_from_where_they_differ(tokenizer):
    found, _ = sides([{"chosen": "w5 w6 w7", "rejected": "w5 w6 w8 w9"}], tokenizer)
    assert found == [[([1, 5, 6, 7, 2], [7, 2]), ([1, 5, 6, 8, 9, 2], [8, 9, 2])]]


@pytest.mark.parametrize(
    ("header", "keys"),
    [
        (["prompt", "chosen", "rejected"], {}),
        (["Ask", "Good", "Bad"], {"prompt_field": "Ask", "response_field": "Good", "rejected_field": "Bad"}),
    ],
)
def test_a_spreadsheet_gives_the_pairs_of_its_columns(header, keys, tokenizer, tmp_path):
    with (tmp_path / "pairs.csv").open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=";").writerows([[*header, "Note"], *([*p.values(), "x"] for p in PAIRS)])
    found, dataset = sides(load_dataset(tmp_path / "pairs.csv", **keys), tokenizer, **keys)
    assert found == sides(PAIRS, tokenizer)[0]
    assert ['"Note"' in notice for notice in dataset.notices()] == [True]


@pytest.mark.parametrize("seed", range(5))
def test_a_pair_that_is_cut_keeps_one_prompt_and_some_of_each_answer(seed, tokenizer):
    chance = random.Random(seed)

    def text(lowest, highest):
        return words(*(chance.randint(lowest, highest) for _ in range(chance.randint(1, 25))))

    def chat():
        roles = ["user", "assistant"] * chance.randint(0, 2) + ["user"]
        return [{"role": role, "content": text(5, 20)} for role in roles]

    rows = [{"prompt": chat(), "chosen": text(21, 40), "rejected": text(41, 60)} for _ in range(20)]
    found, _ = sides(rows, tokenizer, max_length=24)
    assert len(found) == len(rows)
    for row, pair in zip(rows, found, strict=True):
        assert len({tuple(ids[: -len(trained)]) for ids, trained in pair}) == 1
        for (ids, trained), answer in zip(pair, (row["chosen"], row["rejected"]), strict=True):
            assert len(ids) <= 24
            assert trained == [*tokenizer.encode(answer), toys.EOS][: max(1, len(trained))]


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ({"prompt": "w5", "completion": "w6"}, "hold no preference pair"),
        ({"prompt": "w5", "chosen": "w6"}, '"rejected" is missing'),
        ({"prompt": "w5", "chosen": "w6", "rejected": "w6"}, "are the same"),
        ({"chosen": [turn("user", 5), GOOD], "rejected": [turn("user", 6), BAD]}, "different prompts"),
        ({"prompt": "w40", **WHOLE}, '"prompt" is not the start'),
        ({"chosen": [GOOD], "rejected": [BAD]}, "has no prompt"),
        ({"prompt": HISTORY, "chosen": WHOLE["chosen"], "rejected": "w11"}, "give both in one form"),
        ({"messages": [*HISTORY, turn("assistant", 40)], **TEXTS}, "neither the chosen nor the rejected"),
        ({"src": "w5", "response": ["w6", "w7"], "sort": [1, 1]}, "two different numbers"),
        ({"src": "w5", "response": ["w6"], "sort": [1, 0]}, "two answers"),
        ({"src": "w5", "tgt": "w8", "response": ["w6", "w7"], "sort": [1, 0]}, "one less"),
    ],
)
def test_a_bad_pair_is_refused_with_its_line_or_skipped(row, problem, llama, tmp_path, refusal, command):
    file = toys.write_rows(tmp_path / "pairs.jsonl", [PAIRS[0], row])
    given = {"model_name_or_path": llama, "dataset_name_or_path": file, "stage": "dpo"}
    line = refusal("train", **given, output_dir=tmp_path / "out")
    assert f"{file}:2: " in line
    assert problem in line
    assert command("inspect", **given, skip_bad_rows=True)["skipped_rows"] == 1


def test_pairs_are_trained_only_by_dpo_and_scored_by_their_chosen_answers(llama, tmp_path, refusal, command):
    pairs = {"model_name_or_path": llama, "dataset_name_or_path": toys.write_rows(tmp_path / "pairs.jsonl", PAIRS)}
    assert "pairs.jsonl:1: the row is a preference pair; set stage" in refusal(
        "train", **pairs, output_dir=tmp_path / "o"
    )
    rows = [{"prompt": pair["prompt"], "completion": pair["chosen"]} for pair in PAIRS]
    plain = pairs | {"dataset_name_or_path": toys.write_rows(tmp_path / "rows.jsonl", rows)}
    assert command("ppl", **pairs, stage="dpo")["ppl"] == command("ppl", **plain)["ppl"]


def test_inspect_shows_both_sides_of_a_pair(llama, tmp_path, capfd):
    file = toys.write_rows(tmp_path / "pairs.jsonl", [LAYOUTS["TRL"]])
    assert main(["inspect", *flags(model_name_or_path=llama, dataset_name_or_path=file, stage="DPO")]) == 0
    printed = capfd.readouterr().out
    assert printed.index("jsonl:1, chosen") < printed.index("w9 w10") < printed.index("jsonl:1, rejected")


@pytest.mark.parametrize(
    ("changes", "settings"),
    [({}, {}), ({}, {"lora_dropout": 0.1}), (toys.MIXTRAL, {})],
    ids=["plain", "dropout", "moe"],
)
def test_a_prompt_is_computed_once_and_no_second_model_is_loaded(changes, settings, tmp_path, monkeypatch):
    folder, loaded, seen = toys.write_model(tmp_path / "model", **changes), [], []
    load = LanguageModel.from_pretrained
    monkeypatch.setattr(LanguageModel, "from_pretrained", lambda *given: loaded.append(given) or load(*given))
    pair = {"prompt": words(*range(5, 55)), "chosen": "w56", "rejected": "w57"}
    trainer = make_trainer(folder, [pair], stage="dpo", lora=True, num_train_epochs=1, **settings)
    trainer.model.model.layers["1"].register_forward_pre_hook(lambda _, given: seen.append(len(given[0])))
    trainer.train()
    # The reference's pass and the trained model's, each of 53 tokens and two short answers.
    assert (len(loaded), len(seen)) == (1, 2)
    assert max(seen) <= 53 + 4
    assert logged(trainer.state.log_history, "loss") == pytest.approx([math.log(2)], abs=1e-5)


def test_a_weight_counts_as_that_many_copies_of_a_pair(llama):
    def losses(rows, **settings):
        trainer = make_trainer(llama, rows, stage="dpo", num_train_epochs=3, per_device_train_batch_size=4, **settings)
        trainer.train()
        return logged(trainer.state.log_history, "loss")

    weighted = losses([{**PAIRS[1], "w": 3}, {**PAIRS[2], "w": 1}], weight_field="w")
    assert weighted == pytest.approx(losses([PAIRS[1]] * 3 + [PAIRS[2]]), abs=1e-5)


def test_a_second_trainer_starts_from_the_adapter_that_the_first_has_left(llama):
    first = trainer_for(llama, lora=True)
    first.train()
    config = first.config.replace(stage="dpo")
    second = type(first)(model=first.model, tokenizer=first.tokenizer, args=config, train_dataset=PAIRS)
    second.train()
    assert logged(second.state.log_history, "loss")[0] == pytest.approx(math.log(2), abs=1e-5)


@pytest.mark.parametrize("lora", [False, True])
def test_eval_gives_the_margins_of_the_run_and_answers_the_prompts(lora, llama, tmp_path, command, refusal):
    found = train_case(llama, tmp_path / "out", stage="dpo", lora=lora, save_steps=1)
    assert found["eval_rewards/margins"] > 0
    file = toys.write_rows(tmp_path / "pairs.jsonl", PAIRS[:5])
    given = {"model_name_or_path": tmp_path / "out", "eval_dataset": file, "stage": "dpo"}
    if not lora:
        assert "ref_model_name_or_path: is missing" in refusal("eval", **given)
        given["ref_model_name_or_path"] = llama
    again = command("eval", **given, eval_with_do_generation=True, max_new_tokens=3)
    assert again["eval_rewards/margins"] == pytest.approx(found["eval_rewards/margins"], abs=1e-5)
    assert (again["eval_pairs"], "eval_rougel" in again) == (5, True)


@pytest.mark.parametrize("lora", [False, True])
def test_a_checkpoint_cannot_stand_in_for_the_start(lora, llama, tmp_path):
    train_case(llama, tmp_path / "out", stage="dpo", lora=lora, save_steps=1)
    checkpoint = tmp_path / "out" / "checkpoint-1"
    with pytest.raises(InputError, match="is the checkpoint, but this run compares the model with its start"):
        train_case(checkpoint, tmp_path / "rest", stage="dpo", resume_from_checkpoint=checkpoint)


@pytest.mark.parametrize(
    "settings",
    [
        {"teacher_model_name_or_path": "big"},
        {"pref_loss": "simpo"},
        {"loss_type": "ipo"},
        {"loss_type": "nll"},
        {"dpo_beta": 0},
    ],
)
def test_what_dpo_does_not_do_is_refused_by_name(settings):
    with pytest.raises(InputError, match=f"^{next(iter(settings))}: "):
        SFTConfig(stage="dpo", **settings)


def test_other_tools_keys_are_taken():
    ours = SFTConfig(stage="dpo", dpo_beta=0.2)
    assert SFTConfig(stage="DPO", beta=0.2, loss_type=["sigmoid"], model_with_dpo_criterion=True) == ours
    assert SFTConfig(stage="dpo", pref_beta=0.2, pref_loss="sigmoid", pref_ftx=0) == ours
    assert SFTConfig(pref_loss="simpo", loss_type="nll") == SFTConfig()


@pytest.mark.parametrize(
    "row",
    [
        {"input_ids": [1, 5, 6, 2]},
        {"prompt": "w5", "completion": "w6"},
        {"prompt": "w5", "choices": ["w6", "w7"], "label": 0},
        {"src": ["w5"], "tgt": ["w6"], "response": ["w7", "w8"], "sort": [1, 0]},
    ],
)
def test_sft_trains_a_rows_own_answer_beside_a_pair(row, tokenizer):
    (pack,) = PackedDataset([{**row, **TEXTS}], tokenizer)
    assert pack["labels"].tolist()[-2:] == [6, 2]


def test_named_columns_may_hold_whole_chats_and_an_answer_may_be_json_with_a_role(tokenizer):
    keys = {"prompt_field": "q", "response_field": "a", "rejected_field": "b"}
    row = {"q": "w5", "a": WHOLE["chosen"], "b": WHOLE["rejected"]}
    assert sides([row], tokenizer, **keys)[0] == sides([WHOLE], tokenizer)[0]
    assert (
        len(sides([{"prompt": "w5", "chosen": '{"role": "user", "name": "w6"}', "rejected": "w7"}], tokenizer)[0]) == 1
    )
    assert "empty answer" in sides([{"q": "w5", "a": "w6", "b": ""}], tokenizer, **keys)[1].notices()[0]


def test_long_texts_keep_their_difference_and_a_pair_that_loses_it_is_dropped(tokenizer):
    start = words(*range(5, 40))
    rows = [{"chosen": f"{start} w50", "rejected": f"{start} w51"}]
    rows += [{"prompt": "w5", "chosen": f"{start} w50", "rejected": f"{start} w51"}]
    found, dataset = sides(rows, tokenizer, max_length=6)
    assert found == [[([36, 37, 38, 39, 50, 2], [50, 2]), ([36, 37, 38, 39, 51, 2], [51, 2])]]
    assert [dataset.stat()[f"{fate}_rows"] for fate in ("truncated", "dropped", "split")] == [1, 1, 0]


@pytest.mark.parametrize("name", ["granite3.3", "gemma4"])
def test_both_sides_get_the_prompt_of_the_one_that_reasons(name, real_data, tmp_path):
    template = (real_data / "chat_templates" / f"{name}.jinja").read_text()
    tokenizer = Tokenizer(chats.write_tagged_bpe(tmp_path, set(re.findall(chats.TAG, template))))
    pair = {"prompt": "Why?", "chosen": [chats.says("Good", reasoning_content="Hmm")], "rejected": "Bad"}
    (((first, good), (second, bad)),), _ = sides([pair], tokenizer, chat_template=template)
    shortest = min(len(first) - len(good), len(second) - len(bad))
    assert first[: shortest - 3] == second[: shortest - 3]


def test_a_trainer_without_training_rows_compares_an_adapter_with_its_base(llama, tmp_path):
    found = train_case(llama, tmp_path / "out", stage="dpo", lora=True)
    again = make_trainer(tmp_path / "out", None, PAIRS[:5], stage="dpo").evaluate()
    assert again["eval_rewards/margins"] == pytest.approx(found["eval_rewards/margins"], abs=1e-5)
    assert "- dpo" in (tmp_path / "out" / "README.md").read_text()
