"""Running a block's own forward pass up to a layer, again and again, without repeating the modules that are done."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress

import paddle
from paddle import nn

from paddle_sft.models.packed_linear import layer_in
from paddle_sft.quantization.calibration import EndOfPass

Tensors = list[paddle.Tensor]


class Replay(ExitStack):
    """The block is as it was once this is closed."""

    def __init__(self, block: nn.Layer, arguments: Sequence[tuple[object, ...]]) -> None:
        """`arguments` are the block's, for each calibration pass."""
        super().__init__()
        self.block, self._arguments, self._running = block, arguments, 0

    def inputs_of(self, *names: str) -> list[Tensors]:
        """What each of these layers gets in each pass. A pass ends as it reaches the last of them."""
        seen: dict[str, Tensors] = {name: [] for name in names}

        def watch(name: str) -> Callable[[nn.Layer, tuple[paddle.Tensor, ...]], None]:
            def keep(_: nn.Layer, inputs: tuple[paddle.Tensor, ...]) -> None:
                seen[name].append(inputs[0])
                if name == names[-1]:
                    raise EndOfPass

            return keep

        with ExitStack() as hooks:
            for name in names:
                hooks.callback(layer_in(self.block, name).register_forward_pre_hook(watch(name)).remove)
            for number in range(len(self._arguments)):
                with suppress(EndOfPass):
                    self._run(number)
        return list(seen.values())

    def outputs(self) -> list[tuple[paddle.Tensor, ...]]:
        """All that the block returns in each pass. The residual stream is first."""
        outputs = map(self._run, range(len(self._arguments)))
        return [output if isinstance(output, tuple) else (output,) for output in outputs]

    def settle(self, name: str, outputs: Tensors) -> None:
        """From now on that module gives these outputs, and does not run."""
        attributes = vars(layer_in(self.block, name))
        attributes["forward"] = lambda *_: outputs[self._running]
        self.callback(attributes.pop, "forward")

    def _run(self, number: int) -> paddle.Tensor | tuple[paddle.Tensor, ...]:
        self._running = number
        return self.block(*self._arguments[number])
