"""What equal results hide: memory, and how often the host waits for the device."""

import gc

import numpy as np
import paddle
import pytest

from paddle_sft import SFTConfig, SFTTrainer, generate, load_model
from paddle_sft.datasets.splits import whole_training_set
from paddle_sft.inference.sampling import Sampler, filtered_logits, filtered_on_device, next_tokens
from paddle_sft.kernels import adamw_8bit
from paddle_sft.kernels.adamw import AdamWNumbers
from paddle_sft.kernels.attention import Bounds, attend
from paddle_sft.kernels.selection import choose_operators
from paddle_sft.models.modules import head
from paddle_sft.objectives.diffusion import noise
from paddle_sft.parallel.device import device_kind
from paddle_sft.peft.lora import merge_lora
from tests.support import toys
from tests.support.device import PRECISIONS, calls_of, copies_to_host, peak_memory, waits_of_a_step
from tests.support.running import make_trainer

ROWS = toys.random_rows(16, longest=12)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    sizes = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 8}
    return toys.write_model(tmp_path_factory.mktemp("wide"), **sizes)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_frozen_base_is_held_in_16_bits(llama, precision):
    model, _ = load_model(llama, lora=True, **PRECISIONS[precision])
    assert {weight.element_size() for weight in model.parameters() if weight.stop_gradient} == {2}
    trained = {weight.element_size() for weight in model.parameters() if not weight.stop_gradient}
    assert trained == {4 if "O1" in precision else 2}


@pytest.mark.parametrize("precision", ["bf16-O1", "bf16-O2"])
@pytest.mark.parametrize("way", [{}, {"gradient_accumulation_steps": 2}, {"lora": True}], ids=str)
def test_the_estimate_is_near_the_peak(wide, command, tmp_path, way, precision):
    settings = {**way, "per_device_train_batch_size": 2, "max_steps": 2, **PRECISIONS[precision]}
    rows = [{"prompt": toys.words(5 + i, 6), "completion": toys.words(*range(5, 30))} for i in range(4)]
    data = toys.write_rows(tmp_path / "rows.jsonl", rows)
    memory = command("inspect", model_name_or_path=wide, dataset_name_or_path=data, **settings)["memory"]
    gc.collect()
    with peak_memory() as peak:
        make_trainer(wide, rows, **settings).train()
    assert memory["bytes"] - memory["parts"]["runtime"] == pytest.approx(peak[0], rel=0.15), memory


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_step_waits_for_the_device_twice(llama, precision):
    assert len(waits_of_a_step(llama, gradient_accumulation_steps=3, **PRECISIONS[precision])) == 2


@pytest.mark.parametrize("precision", ["bf16-O1", "bf16-O2"])
def test_8_bit_moments_add_no_wait(llama, precision):
    assert len(waits_of_a_step(llama, optim="adamw_8bit", **PRECISIONS[precision])) == 2


def test_8_bit_moments_are_widened_a_piece_at_a_time(monkeypatch):
    monkeypatch.setattr(adamw_8bit, "_BLOCKS_AT_ONCE", 16)
    weight, grad = paddle.zeros([1000, 256]), paddle.ones([1000, 256])
    moments = [paddle.zeros([1000, width], kind) for width, kind in [(256, "uint8"), (1, "float32")] * 2]
    with peak_memory() as peak:
        adamw_8bit.adamw_8bit_step(weight, grad, *moments, AdamWNumbers(0.0, 0.0, 0.5, 1e-8, 1.0), (0.5, 0.5))
    assert peak[0] < 0.3 * 4 * 1000 * 256
    for tensor in (weight * -2, *adamw_8bit.CodedMoments(*moments).decoded()):
        np.testing.assert_allclose(tensor.numpy(), 1, rtol=0.02)


@pytest.mark.parametrize(("max_grad_norm", "expected"), [(0, 2), (1, 3)])
def test_adalomo_waits_for_the_loss_and_once_for_each_backward_pass(llama, max_grad_norm, expected):
    assert len(waits_of_a_step(llama, optim="adalomo", max_grad_norm=max_grad_norm, weight_decay=0.1)) == expected


def test_mixed_sets_add_no_wait(llama, tmp_path):
    sets = {name: toys.write_rows(tmp_path / f"{name}.jsonl", ROWS) for name in "ab"}
    rows = whole_training_set(SFTConfig(dataset_name_or_path=sets), load_model(llama)[1])
    assert len(waits_of_a_step(llama, rows, gradient_accumulation_steps=3)) == 2


def test_the_head_takes_large_chunks_and_is_cast_once():
    weight = paddle.create_parameter([2**16, 2], "float32")
    hidden, targets = paddle.ones([1030, 2]), paddle.zeros([1030], "int64")
    with calls_of(head, "multiply") as products, paddle.no_grad(), paddle.amp.auto_cast(dtype="bfloat16"):
        head.Head(weight)(hidden, targets)
    # More than a CPU takes at a time.
    assert [(len(rows), matrix.dtype) for rows, matrix in products] == [(1030, paddle.bfloat16)]


def test_chunks_of_logits_share_one_cast_and_change_nothing(monkeypatch):
    def results():
        paddle.seed(0)
        weight, hidden = paddle.create_parameter([61, 8], "float32"), paddle.create_parameter([20, 8], "float32")
        with paddle.amp.auto_cast(dtype="bfloat16"):
            losses, _ = head.Head(weight)(hidden, paddle.arange(20))
        losses.sum().backward()
        return np.concatenate([tensor.numpy().ravel() for tensor in (losses, weight.grad, hidden.grad)])

    expected = results()
    monkeypatch.setattr(head, "LOGITS_PER_ACCELERATOR_CHUNK", 61 * 7)
    with calls_of(head, "multiply") as products:
        np.testing.assert_allclose(results(), expected, atol=0.02)
    matrices = [right for _, right, *_ in products if right.shape == [61, 8]]
    assert (len(matrices), len(set(map(id, matrices)))) == (8, 1)


def test_all_layers_share_the_rotary_tables(llama):
    trainer = make_trainer(llama, ROWS, max_steps=1, bf16=True)
    with calls_of(paddle.incubate.nn.functional, "fused_rotary_position_embedding", "sin") as tables:
        trainer.train()
    assert len(tables) > 2
    assert len(set(map(id, tables))) == 1


def test_flash_attention_is_one_call_on_the_tokens_whatever_the_rows_are():
    """Its backward pass takes memory for the batch times its length."""
    choose_operators(device_kind(), "bfloat16")
    heads = paddle.ones([60, 2, 8]).astype("bfloat16")
    with calls_of(paddle.nn.functional, "flashmask_attention") as calls:
        attend(heads, heads, heads, Bounds([40, *[1] * 20]), 12, 0.0)
    assert [call[0].shape for call in calls] == [[1, 60, 2, 8]]


def test_diffusion_noise_is_drawn_on_the_device_and_belongs_to_its_row(monkeypatch):
    def drawn(seeds, counts, draw=0):
        with calls_of(paddle, "to_tensor") as copies:
            chunks = list(noise.RowNoise([[seed] for seed in seeds], counts, 500, 5.0).gaussian(draw))
        assert not copies
        assert [len(chunk) for chunk in chunks[:-1]] == [4] * (len(chunks) - 1)
        return paddle.concat(chunks).numpy()

    monkeypatch.setattr(noise, "VALUES_PER_CHUNK", 4 * 500)
    paddle.seed(1)
    next_number = float(paddle.rand([]))
    paddle.seed(1)
    alone = drawn([7], [10])
    assert float(paddle.rand([])) == next_number
    np.testing.assert_array_equal(drawn([1, 2, 7, 3], [3, 0, 10, 2])[3:13], alone)
    assert alone.std() == pytest.approx(5, rel=0.05)
    assert np.abs(np.corrcoef([*alone, *drawn([7], [10], 1), *drawn([8], [10])]) - np.eye(30)).max() < 0.25


def test_a_step_needs_no_float64(llama):
    trainer = make_trainer(llama, ROWS, max_steps=1, bf16=True)
    with calls_of(paddle.Tensor, "astype") as casts:
        trainer.train()
    assert casts
    assert not [dtype for tensor, dtype in casts if "float64" in f"{tensor.dtype} {dtype}"]


def test_sampling_copies_only_the_tokens(llama):
    model, tokenizer = load_model(llama)
    with copies_to_host() as copies:
        generate(model, tokenizer, ["w5", "w6 w7"], max_new_tokens=4, temperature=0.8, top_p=0.9)
    assert 0 < max(values for values, _ in copies) <= 2


@pytest.mark.parametrize(
    "keys", [{"temperature": 0.5, "top_k": 7}, {"top_p": 0.6}, {"typical_p": 0.7}, {"top_k": 20, "typical_p": 0.5}]
)
def test_the_device_filters_as_the_host_does(keys):
    logits, config = np.random.default_rng(0).normal(0, 2, (5, 61)).astype(np.float32), SFTConfig(**keys)
    expected = [filtered_logits(row, config) for row in logits]
    np.testing.assert_allclose(filtered_on_device(paddle.to_tensor(logits), config).numpy(), expected, atol=1e-5)


def test_the_device_draws_by_the_probabilities_and_not_by_the_batch():
    chances, config = np.array([0.6, 0.3, 0.1], np.float32), SFTConfig(temperature=1.0)

    def draw(samples):
        logits = paddle.to_tensor(np.log(np.tile(chances, (len(samples), 1))))
        return next_tokens([Sampler(config, 0, [1], sample) for sample in samples], logits)

    tokens = draw(range(2000))
    assert np.bincount(tokens) / 2000 == pytest.approx(chances, abs=0.04)
    assert draw(range(50, 90)) == tokens[50:90]


def test_the_device_penalizes_repetition_as_the_host_does():
    logits, config = np.random.default_rng(1).normal(0, 1, (4, 9)).astype(np.float32), SFTConfig(repetition_penalty=3)
    ours, hosts = ([Sampler(config, 0, [row]) for row in range(4)] for _ in range(2))
    for _ in range(5):
        expected = [sampler.next_token(row) for sampler, row in zip(hosts, logits, strict=True)]
        assert next_tokens(ours, paddle.to_tensor(logits)) == expected


@pytest.mark.parametrize("change", ["unfreeze", "merge"])
def test_a_base_that_changes_becomes_float32(llama, tmp_path, change):
    config = SFTConfig(lora=True, bf16=True, max_steps=1, disable_tqdm=True)
    model, tokenizer = load_model(llama, config)
    model.model.embed_tokens.weight.stop_gradient = change != "unfreeze"
    SFTTrainer(model=model, tokenizer=tokenizer, args=config, train_dataset=ROWS).train()
    if change == "merge":
        merge_lora(model)
    model.save_pretrained(tmp_path)
    assert {weight.dtype for weight in model.parameters()} == {paddle.float32}
    assert {array.dtype.name for array in toys.read_weights(tmp_path, "").values()} == {"float32"}
