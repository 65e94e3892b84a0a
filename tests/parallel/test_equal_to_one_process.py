"""Every mode, and their combinations, against one process: unequal rows, a short last step, decay and clipping."""

import json
from typing import NamedTuple

import pytest

from paddle_sft.commands.main import main
from paddle_sft.parallel.sharding import LARGEST_WHOLE_PARAMETER
from tests.support import toys
from tests.support.checkpoints import read_state
from tests.support.running import flags, launch_jobs, logged, make_trainer
from tests.support.toys import assert_same_tensors, random_rows, read_lines, read_weights

# The 61 tokens divide by no degree. The embedding and the MLP are large enough for stage 3 to slice them.
SIZES = {
    "hidden_size": 544,
    "intermediate_size": 132,
    "num_hidden_layers": 3,
    "num_attention_heads": 12,
    "num_key_value_heads": 6,
    "head_dim": 4,
}
MODELS = {
    "tied": {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
    "untied": {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"]},
    "mixtral": {**toys.MIXTRAL, "num_local_experts": 3},
    "granite": toys.GRANITE,
}
GLOBAL_BATCH = 12
EVAL_ROWS = random_rows(5, seed=1)
CHOICE_ROWS = [{"prompt": f"w{n}", "choices": ["w7 w8", "w9", "w10"][: n - 3], "label": 1} for n in (5, 6)]
ANSWERING = {"eval_with_do_generation": True}
TENSOR, PIPELINE = {"tensor_parallel_degree": 2}, {"pipeline_parallel_degree": 2}
STAGE1, STAGE2, STAGE3 = ({"sharding": f"stage{stage}"} for stage in (1, 2, 3))
RECOMPUTE, IN_PAIRS = {"recompute": True}, {"sharding_parallel_degree": 2}


class Case(NamedTuple):
    ranks: int
    mode: str
    model: str
    settings: dict

    def __str__(self):
        return f"{self.ranks}-{self.mode}-{self.model}"


CASES = [
    Case(ranks, mode, model, settings)
    for ranks, mode, models, settings in [
        (2, "data", "untied mixtral", {}),
        (2, "data-recompute", "tied", RECOMPUTE),
        (2, "tensor", "tied untied mixtral granite", TENSOR),
        (2, "tensor-gathered", "untied", {**TENSOR, **RECOMPUTE, "tensor_parallel_output": False}),
        (2, "stage1", "untied", STAGE1),
        (2, "stage2", "untied mixtral", STAGE2),
        (2, "stage2-recompute", "tied", {**STAGE2, **RECOMPUTE}),
        (2, "stage3", "untied mixtral", STAGE3),
        (2, "stage3-recompute", "tied", {**STAGE3, **RECOMPUTE}),
        (2, "pipeline", "tied untied mixtral granite", PIPELINE),
        (3, "tensor", "tied", {"tensor_parallel_degree": 3}),
        (3, "stage3", "tied", STAGE3),
        (3, "pipeline-recompute", "tied mixtral", {"pipeline_parallel_degree": 3, **RECOMPUTE}),
        (4, "data-tensor", "tied mixtral", TENSOR),
        (4, "stage1-tensor", "tied", {**STAGE1, **TENSOR}),
        (4, "stage2-tensor", "tied", {**STAGE2, **TENSOR}),
        (4, "stage3-tensor", "tied", {**STAGE3, **TENSOR}),
        (4, "pipeline-tensor", "tied", {**PIPELINE, **TENSOR}),
        (4, "data-pipeline", "tied", PIPELINE),
        (4, "stage1-pipeline", "tied", {**STAGE1, **PIPELINE}),
        (4, "data-stage1", "tied", {**STAGE1, **IN_PAIRS}),
        (4, "data-stage2", "tied", {**STAGE2, **IN_PAIRS}),
        (4, "data-stage3", "tied", {**STAGE3, **IN_PAIRS}),
    ]
    for model in models.split()
]
each_case = pytest.mark.parametrize("case", CASES, ids=str)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """The models, the rows, and what one process makes of them."""
    home = tmp_path_factory.mktemp("parallel")
    # Two whole steps, then one of a single row, in which all other data ranks have no trained token.
    toys.write_rows(home / "train.jsonl", random_rows(2 * GLOBAL_BATCH + 1))
    toys.write_rows(home / "dev.jsonl", EVAL_ROWS)
    toys.write_rows(home / "mixed.jsonl", EVAL_ROWS + CHOICE_ROWS)
    for model, changes in MODELS.items():
        toys.write_model(home / model, **SIZES, **changes)
        for job in commands(home, Case(1, "alone", model, {})):
            assert main(job) == 0
    assert read_weights(home / "tied")["model.embed_tokens.weight"].size > LARGEST_WHOLE_PARAMETER
    return home


def commands(home, case):
    out, alone = home / str(case), home / f"1-alone-{case.model}"
    data_ranks = case.ranks // case.settings.get("tensor_parallel_degree", 1)
    data_ranks //= case.settings.get("pipeline_parallel_degree", 1)
    accumulation = 1 if case.ranks == 1 else 2
    common = flags(
        model_name_or_path=home / case.model,
        dataset_name_or_path=home,
        per_device_train_batch_size=GLOBAL_BATCH // data_ranks // accumulation if data_ranks < 4 else 1,
        gradient_accumulation_steps=accumulation if data_ranks < 4 else 3,
        per_device_eval_batch_size=2,
        max_tokens_per_pass=1000 if case.ranks == 1 else 40,
        learning_rate=2e-3,
        weight_decay=5,
        # AdamW magnifies rounding where a gradient is near zero.
        adam_epsilon=1e-3,
        logging_steps=1,
        max_new_tokens=5,
        **case.settings,
    )
    return [
        ["train", *common, *flags(output_dir=out, save_steps=2, eval_steps=2)],
        ["train", *common, *flags(output_dir=out / "resumed", resume_from_checkpoint=alone / "checkpoint-2")],
        ["eval", *common, *flags(output_dir=out / "greedy", eval_dataset=home / "mixed.jsonl", **ANSWERING)],
        ["generate", *common, *flags(output_dir=out / "sampled", temperature=0.8, top_k=20, num_samples=2)],
    ]


@pytest.fixture(scope="module")
def results(home, request):
    """A case's folder, and that of one process. All cases with one number of ranks share a launch."""
    outcomes = {}
    selected = [item.callspec.params["case"] for item in request.session.items if item.path == request.path]

    def get(case):
        if case.ranks not in outcomes:
            outcomes[case.ranks] = False
            (scratch := home / f"launch-{case.ranks}").mkdir()
            cases = [other for other in CASES if other.ranks == case.ranks and other in selected]
            launch_jobs(case.ranks, scratch, [commands(home, other) + predictions(home, other) for other in cases])
            outcomes[case.ranks] = True
        assert outcomes[case.ranks], "the launch failed; the first failing test shows why"
        return home / str(case), home / f"1-alone-{case.model}"

    return get


def predictions(home, case):
    job = {"model": home / case.model, "settings": {**case.settings, "per_device_eval_batch_size": 2}}
    return [{**job, "rows": EVAL_ROWS[:count], "result": home / str(case) / f"predicted-{count}"} for count in (5, 1)]


@each_case
def test_losses_norms_and_metrics(results, case):
    ours, expected = (read_lines(folder / "metrics.jsonl") for folder in results(case))
    assert min(logged(expected, "grad_norm")) > 1, "every step should be clipped"
    for metric in ("global_step", "loss", "aux_loss", "eval_loss", "eval_accuracy", "eval_tokens", "train_tokens"):
        assert logged(ours, metric) == pytest.approx(logged(expected, metric), abs=1e-5), metric
    assert logged(ours, "grad_norm") == pytest.approx(logged(expected, "grad_norm"), abs=1e-4)


@each_case
def test_the_saved_model_and_checkpoint_are_whole_and_the_same(results, case):
    ours, expected = results(case)
    assert_same_tensors(read_weights(ours), read_weights(expected), 1e-5)
    # The first moment is a tenth of a gradient plus 0.09 of the one before: this holds them to 1e-5.
    assert_same_tensors(*(read_state(folder / "checkpoint-2") for folder in (ours, expected)), 1e-6)


@each_case
def test_a_checkpoint_of_one_process_resumes_to_the_same_weights(results, case):
    ours, expected = results(case)
    assert_same_tensors(read_weights(ours / "resumed"), read_weights(expected), 1e-5)


@pytest.mark.parametrize("case", [case for case in CASES if case.model == "tied"], ids=str)
def test_one_process_resumes_from_the_parts_that_the_ranks_wrote(results, home, case):
    ours, expected = results(case)
    job = commands(home, Case(1, "alone", case.model, {}))[1][:-4]
    assert main([*job, *flags(output_dir=ours / "back", resume_from_checkpoint=ours / "checkpoint-2")]) == 0
    assert_same_tensors(read_weights(ours / "back"), read_weights(expected), 1e-5)


@each_case
def test_greedy_and_sampled_answers(results, case):
    for kind in ("greedy", "sampled"):
        ours, expected = (read_lines(folder / kind / "generated_output.json") for folder in results(case))
        assert ours == expected
        assert logged(ours, "line") == list(range(1, 8 if kind == "greedy" else 6))
        assert any(logged(ours, "output"))


@each_case
def test_scores_of_answers_and_choices_and_each_rows_loss(results, case):
    ours, expected = (json.loads((folder / "greedy" / "all_results.json").read_text()) for folder in results(case))
    for name in ("loss", "accuracy", "rouge1", "rougel", "bleu4", "choice_accuracy", "choice_accuracy_norm"):
        assert ours[f"eval_{name}"] == pytest.approx(expected[f"eval_{name}"], abs=1e-5), name
    ours, expected = (read_lines(folder / "greedy" / "row_losses.jsonl") for folder in results(case))
    assert ours == [pytest.approx(row, abs=1e-5) for row in expected]


@each_case
def test_five_rows_or_one_give_as_many_predictions_in_order_on_every_rank(results, home, case):
    folder, alone = results(case)[0], make_trainer(home / case.model)
    for count in (5, 1):
        expected = alone.predict(EVAL_ROWS[:count])
        for rank in range(case.ranks):
            found = json.loads((folder / f"predicted-{count}.{rank}").read_text())
            assert found["predictions"] == [row.tolist() for row in expected.predictions]
            assert found["metrics"] == pytest.approx(expected.metrics, rel=1e-5)
