"""A model whose blocks wait in the host's memory, and visit the accelerator one at a time. On a CPU nothing moves."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import paddle
from paddle import nn

from paddle_sft.models.decoder import Decoder
from paddle_sft.models.packed_linear import PackedLinear, packed_layers


@contextmanager
def on_host() -> Iterator[None]:
    """New tensors are made in the host's memory."""
    device = paddle.get_device()
    paddle.set_device("cpu")
    try:
        yield
    finally:
        paddle.set_device(device)


def move(part: nn.Layer, device: str) -> None:
    if paddle.get_device() != "cpu":
        part.to(device)
        for _, layer in packed_layers(part):
            _move_integers(layer, device)


def move_all_but_blocks(model: Decoder) -> None:
    for part in (*model.model.children(), model.lm_head):
        if part is not model.model.layers:
            move(part, paddle.get_device())


@contextmanager
def on_device(block: nn.Layer) -> Iterator[None]:
    """The block takes its changes back to the host."""
    move(block, paddle.get_device())
    yield
    move(block, "cpu")


@contextmanager
def streaming_blocks(model: Decoder) -> Iterator[None]:
    """For forward passes without gradients. Each block is copied to the device as a pass reaches it."""
    with ExitStack() as hooks, ExitStack() as visit:
        for block in model.model.layers.values() if paddle.get_device() != "cpu" else ():
            hooks.callback(block.register_forward_pre_hook(lambda block, _: _lend(block, visit)).remove)
            hooks.callback(block.register_forward_post_hook(lambda *_: visit.close()).remove)
        yield


def _lend(block: nn.Layer, visit: ExitStack) -> None:
    """Copies stand in for the block's tensors until `visit` closes, so that nothing has to be copied back."""
    device = paddle.get_device()
    for layer in block.sublayers(include_self=True):
        for held in (layer._parameters, layer._buffers):
            tensors = {name: tensor for name, tensor in held.items() if tensor is not None}
            visit.callback(held.update, tensors)
            held.update({name: tensor.detach().to(device) for name, tensor in tensors.items()})
        if isinstance(layer, PackedLinear):
            visit.callback(setattr, layer, "packed", layer.packed)
            _move_integers(layer, device)


def _move_integers(layer: PackedLinear, device: str) -> None:
    tensors = {name: value for name, value in vars(layer.packed).items() if isinstance(value, paddle.Tensor)}
    layer.packed = replace(layer.packed, **{name: tensor.to(device) for name, tensor in tensors.items()})
