"""What must hold for every family and switch, with no need for transformers."""

import numpy as np
import paddle
import pytest

from paddle_sft import load_model
from paddle_sft.inference.decoding import continue_prompts
from paddle_sft.kernels import attention
from paddle_sft.models.modules import head
from paddle_sft.objectives.diffusion.tables import whole_tables
from tests.support import toys
from tests.support.adapters import logits_of
from tests.support.families import CASES, write_family
from tests.support.running import logged, make_trainer

# They start alike, so that shared tokens are computed once where that is allowed.
ROWS = [{**row, "prompt": f"w7 w8 w9 {row['prompt']}"} for row in toys.random_rows(4, longest=16)]


@pytest.fixture(scope="module", params=CASES)
def folder(request, tmp_path_factory):
    return write_family(tmp_path_factory.mktemp(request.param), request.param)


def weights_of(model):
    return {name: parameter.numpy() for name, parameter in model.named_parameters()}


def trained(folder, **settings):
    trainer = make_trainer(folder, ROWS, **{"per_device_train_batch_size": 4, "max_steps": 1, **settings})
    trainer.train()
    history = trainer.state.log_history
    return logged(history, "loss") + logged(history, "grad_norm"), weights_of(trainer.model)


def test_a_pack_trains_as_its_rows_do_alone_and_in_small_pieces(folder, monkeypatch):
    figures, weights = trained(folder, packing=True)
    monkeypatch.setattr(attention, "QUERY_BLOCK", 8)
    monkeypatch.setattr(head, "LOGITS_PER_CHUNK", 5 * toys.VOCAB)
    alone = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4, "recompute": True}
    expected_figures, expected = trained(folder, packing=False, **alone)
    assert figures == pytest.approx(expected_figures, rel=1e-5)
    toys.assert_same_tensors(weights, expected, 1e-5)


def test_lomo_takes_a_step_of_plain_gradient_descent(folder):
    """So does AdamW's first step, if its epsilon dwarfs the gradient."""
    _, weights = trained(folder, optim="lomo", max_grad_norm=0)
    _, expected = trained(folder, learning_rate=1e4, adam_epsilon=1e6, max_grad_norm=0)
    toys.assert_same_tensors(weights, expected, 1e-6)


class Scripted:
    """It gives the tokens of a row, and notes the logits that it is shown."""

    def __init__(self, tokens):
        self.tokens, self.seen = iter(tokens), []

    def next_token(self, logits):
        self.seen.append(logits)
        return next(self.tokens)


def test_logits_with_a_cache_equal_those_without(folder):
    """Rows start alike, have unlike lengths, and leave the batch at different times."""
    model, random = load_model(folder)[0], np.random.default_rng(0)
    prompts = [[1, 7, 8, *random.integers(5, toys.VOCAB, size).tolist()] for size in (1, 9, 14)]
    answers = [[*random.integers(5, toys.VOCAB, size).tolist(), toys.EOS] for size in (6, 5, 1)]
    samplers = [Scripted(answer) for answer in answers]
    with model.evaluating():
        continue_prompts(model, prompts, samplers, {toys.EOS}, 10)
    for prompt, answer, sampler in zip(prompts, answers, samplers, strict=True):
        for done in (0, 1, len(answer) - 1):
            np.testing.assert_allclose(sampler.seen[done], logits_of(model, prompt + answer[:done])[-1], atol=2e-5)


def test_residual_dropout_is_on_only_in_training(tmp_path):
    ids, losses = paddle.to_tensor([[1, 7, 8, 9]]), {}
    for rate in (0.0, 0.3):
        folder = write_family(tmp_path / str(rate), "phi3", resid_pdrop=rate)
        losses[rate] = load_model(folder)[0](ids).sum().item(), trained(folder)[0], trained(folder, recompute=True)[0]
    assert losses[0.0][0] == losses[0.3][0]
    assert abs(losses[0.0][1][0] - losses[0.3][1][0]) > 1e-3
    assert losses[0.3][1] == pytest.approx(losses[0.3][2], rel=1e-5)


def test_diffusion_reads_the_capped_logits_of_the_head(tmp_path):
    model = load_model(write_family(tmp_path, "gemma2"))[0]
    hidden = paddle.randn([3, model.architecture.hidden_size])
    np.testing.assert_allclose(whole_tables(model).logits(hidden), model.lm_head(hidden), atol=1e-5)
