"""The trained model as it was when its run began. No second model is loaded for it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import paddle

from paddle_sft.errors import InputError
from paddle_sft.models.parallelize import ParallelDecoder
from paddle_sft.objectives.reference import Reference
from paddle_sft.parallel.sharding import held_values


class StartingModel(Reference):
    """A new adapter is switched off. Whatever else is trained has a copy, which takes its place for a pass."""

    def __init__(self, model: ParallelDecoder, trains: bool) -> None:
        """Outside training, the start is an adapter's base."""
        super().__init__(model, model)
        self._copies: list[tuple[paddle.Tensor, paddle.Tensor]] = []
        self._adapter_is_off = not trains and model.adapter is not None
        self._adapter, self._is_known = model.adapter, trains or (self._adapter_is_off and not model.adapter.spec.whole)

    @property
    def is_known(self) -> bool:
        """Not once an adapter has been merged."""
        return self._is_known and self._adapter is self.model.adapter

    @paddle.no_grad()
    def remember(self) -> None:
        """On all ranks, before training changes anything and before a checkpoint is read."""
        model, adapter, unneeded = self.model, self.model.adapter, []
        self._adapter, self._adapter_is_off, self._is_known = adapter, False, True
        if adapter:
            is_new = not any(bool((held_values(b).astype("float32") != 0).any()) for b in adapter.matrices("lora_B"))
            self._adapter_is_off = all(model.topology.world.gather(is_new))
            unneeded = [*adapter.matrices("lora_A"), *adapter.matrices("lora_B")] * self._adapter_is_off
        left_out = set(map(id, unneeded))
        trained = [weight for weight in model.parameters() if not (weight.stop_gradient or id(weight) in left_out)]
        self._copies, self._head = [(weight, held_values(weight).clone()) for weight in trained], None

    @contextmanager
    def running(self) -> Iterator[None]:
        if not self.is_known:
            raise InputError("model: its adapter was merged, so its start is gone; set ref_model_name_or_path")
        with ExitStack() as stack:
            if self._adapter_is_off:
                stack.enter_context(self.model.adapter.switched_off())
            self._swap()
            stack.callback(self._swap)
            with self.model.evaluating():
                yield

    def _swap(self) -> None:
        """No value moves: each weight and its copy exchange their memory."""
        for weight, copy in self._copies:
            held = held_values(weight)
            spare = held._slice(0, held.shape[0])
            copy._share_buffer_to(held)
            spare._share_buffer_to(copy)

    @paddle.no_grad()
    def update_scaler(self, saved_as: str | None) -> Callable[[float], None]:
        """Gives a function that sets each weight to its start plus a share of its present update.

        The values are rounded as saving them in `saved_as` will, so that what is measured is what is saved.
        """
        if saved_as and not self.model.adapter:
            self._copy_frozen_that_round(saved_as)
        starts: list[tuple[paddle.Tensor, paddle.Tensor | float]] = [*self._copies]
        if self._adapter_is_off:
            # The update is the product of A and B.
            starts += [(b, 0.0) for b in self.model.adapter.matrices("lora_B")]
            starts += [(a, held_values(a).clone()) for a in self.model.adapter.matrices("lora_A")]
        tuned = [held_values(weight).clone() for weight, _ in starts]

        @paddle.no_grad()
        def scale(share: float) -> None:
            for (weight, start), end in zip(starts, tuned, strict=True):
                start = start if isinstance(start, float) else start.astype("float32")
                values = end if share == 1 else (end.astype("float32") - start) * share + start
                held_values(weight).copy_(values.astype(saved_as or end.dtype).astype(end.dtype), False)

        return scale

    def _copy_frozen_that_round(self, dtype: str) -> None:
        """They are saved too, and so differ from their start."""
        for weight in (weight for weight in self.model.parameters() if weight.stop_gradient):
            values = held_values(weight).astype("float32")
            if bool((values.astype(dtype).astype("float32") != values).any()):
                self._copies.append((weight, held_values(weight).clone()))
        self._head = None
