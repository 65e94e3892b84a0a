"""The objective that goes with a model."""

from paddle_sft.models.decoder import Decoder
from paddle_sft.objectives.causal_lm import token_losses
from paddle_sft.objectives.losses import LossFunction
from paddle_sft.objectives.simplex_diffusion import DiffusionLosses, Occasion


def loss_function(model: Decoder, seed: int, occasion: Occasion) -> LossFunction:
    """All ranks must call this together, and again once the weights have changed."""
    if model.architecture.diffusion:
        return DiffusionLosses(model, seed, occasion)
    return lambda run, batch: token_losses(run, batch, model.may_skip_tokens)
