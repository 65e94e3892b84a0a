"""LoRA as a transform of a decoder. Hooks add to its layers' outputs, so the layers and their names stay."""

import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path

import paddle
import paddle.nn.functional as F
from paddle import nn
from paddle.nn.layer.layers import HookRemoveHelper

from paddle_sft.config.hub import ADAPTER_CONFIG
from paddle_sft.config.settings import SettingError
from paddle_sft.errors import InputError
from paddle_sft.formats.quantized_config import Scheme
from paddle_sft.formats.tensor_writing import Written
from paddle_sft.models.modules.basic import ZEROS
from paddle_sft.models.modules.head import OwnRows
from paddle_sft.models.packed_linear import layer_in
from paddle_sft.models.parallelize import ParallelDecoder, linear_share
from paddle_sft.models.parameters import stored_parameters, whole_tensors
from paddle_sft.models.places import stacks_of
from paddle_sft.models.shapes import EMBEDDING, HEAD, constant_names, linear_shapes, weight_shapes
from paddle_sft.models.spec import LinearSpec
from paddle_sft.models.storage import widen, widen_trained
from paddle_sft.parallel.group import Group
from paddle_sft.parallel.sharding import held_values
from paddle_sft.parallel.tensor import Vocabulary, copy_to_region
from paddle_sft.peft.freezing import trainable_weights
from paddle_sft.peft.lora_files import read_adapter
from paddle_sft.peft.lora_spec import AdapterSpec
from paddle_sft.peft.lora_writing import write_adapter


class TokenRows(nn.Layer):
    """Trained rows for a few tokens, in place of theirs in a frozen embedding or head. Every rank holds all."""

    def __init__(self, tokens: list[int], hidden_size: int, vocabulary: Vocabulary) -> None:
        super().__init__()
        self.tokens, self.vocabulary = tokens, vocabulary
        # peft's name, though these are the rows themselves. Transposed, as Paddle holds all matrices but the tables.
        self.trainable_tokens_delta = self.create_parameter([hidden_size, len(tokens)], default_initializer=ZEROS)

    def forward(self, frozen: paddle.Tensor, input_ids: paddle.Tensor | None = None) -> paddle.Tensor:
        """`frozen` is the embeddings of `input_ids`, or else this rank's share of the table."""
        rows, tokens = self.trainable_tokens_delta, paddle.to_tensor(self.tokens)
        if input_ids is not None:
            is_token = (input_ids.unsqueeze(1) == tokens).astype(rows.dtype)
            own = paddle.matmul(is_token, rows, transpose_y=True).astype(frozen.dtype)
            return frozen * (1 - is_token.sum(1, keepdim=True)).astype(frozen.dtype) + own
        vocabulary = self.vocabulary
        places = (tokens - vocabulary.start).clip(0, vocabulary.width - 1)
        is_here = (places == tokens - vocabulary.start).astype(rows.dtype).unsqueeze(1)
        # In two steps, so that not even rounding is left of the frozen rows.
        emptied = paddle.index_add(frozen, places, 0, -frozen.index_select(places) * is_here.astype(frozen.dtype))
        # A matmul, since the gradient of a transposed view is one too, and collectives refuse it.
        own = paddle.matmul(paddle.diag(is_here[:, 0]), copy_to_region(rows, vocabulary.group), transpose_y=True)
        return paddle.index_add(emptied, places, 0, own.astype(frozen.dtype))

    def own_rows(self, table: paddle.Tensor, is_whole: bool = False) -> OwnRows:
        """`table` is this rank's share of the frozen one, or all of it."""
        vocabulary = replace(self.vocabulary, group=Group()) if is_whole else self.vocabulary
        tokens = paddle.to_tensor(self.tokens)
        places = (tokens - vocabulary.start).clip(0, vocabulary.width - 1)
        # Through a call, for which stage 3 gathers them.
        rows = self(paddle.zeros([len(tokens), table.shape[1]], "float32"), tokens)
        is_here = (places == tokens - vocabulary.start).astype("float32")
        return OwnRows(places, is_here, copy_to_region(rows, vocabulary.group))


class Adapter:
    """`model.adapter`. It freezes the model that it is attached to, and is saved and loaded in place of its weights."""

    def __init__(
        self,
        model: ParallelDecoder,
        spec: AdapterSpec,
        base: str,
        trains_base: bool,
        base_rounding: Scheme | None = None,
    ) -> None:
        # That of its own weights, which on a 16-bit base can be float32.
        self.dtype = paddle.get_default_dtype()
        self.spec, self.base, self.trains_base, self._model = spec, base, trains_base, model
        self.base_rounding = base_rounding
        self._hooks: list[HookRemoveHelper] = []
        self._is_off = False
        shapes = linear_shapes(model.architecture)
        self._linears = {name: layer for name, layer in model.named_sublayers() if name in spec.updates}
        for name, linear in self._linears.items():
            self._adapt_linear(linear, name, shapes[name])
        self._add_token_rows()
        if embedding := getattr(model.model, "embed_tokens", None):
            self._hooks.append(embedding.register_forward_post_hook(self._after_embedding))
        for name, parameter in model.named_parameters():
            parameter.stop_gradient = not (trains_base or spec.trains(name))

    def set_rate_of_b(self, factor: float) -> None:
        """LoRA+. Optimizers multiply their rate by this attribute."""
        for linear in self._linears.values():
            linear.lora_B.weight.optimize_attr["learning_rate"] = factor

    def matrices(self, which: str) -> list[paddle.Tensor]:
        """This rank's `lora_A` or `lora_B`."""
        return [getattr(linear, which).weight for linear in self._linears.values()]

    @contextmanager
    def switched_off(self) -> Iterator[None]:
        """Meanwhile the model computes as its base does, but for the weights that the adapter holds whole."""
        self._switch(off=True)
        try:
            yield
        finally:
            self._switch(off=False)

    def _switch(self, off: bool) -> None:
        self._is_off = off
        if head := getattr(self._model, "lm_head", None):
            head.adapter_is_off = off

    def _adapt_linear(self, linear: nn.Layer, name: str, shape: LinearSpec) -> None:
        # The matrix on the split side is split too. Ranks exchange only the gradient of the other.
        group, rank = self._model.topology.tensor, self.spec.updates[name].rank
        is_row = shape.split == "row"
        linear.lora_A = linear_share(LinearSpec("lora_A", shape.inputs, rank, split="row" if is_row else None), group)
        linear.lora_B = linear_share(
            LinearSpec("lora_B", rank, shape.outputs, split=None if is_row else shape.split, sections=shape.sections),
            group,
        )
        drop = partial(F.dropout, p=self.spec.dropout)
        if group.size > 1 and not is_row:
            block = layer_in(self._model, ".".join(name.split(".")[:3]))
            drop = partial(block.dropped, rate=self.spec.dropout, key=zlib.crc32(name.encode()))
        hook = partial(self._add_update, self.spec.scale(name), drop if self.spec.dropout else None)
        self._hooks.append(linear.register_forward_post_hook(hook))

    def _add_update(
        self,
        scale: float,
        drop: Callable[[paddle.Tensor], paddle.Tensor] | None,
        linear: nn.Layer,
        inputs: tuple[paddle.Tensor],
        output: paddle.Tensor,
    ) -> paddle.Tensor:
        if self._is_off:
            return output
        (hidden,) = inputs
        if drop and linear.training:
            hidden = drop(hidden)
        return output + linear.lora_B(linear.lora_A(hidden) * scale).astype(output.dtype)

    def _add_token_rows(self) -> None:
        model, tokens = self._model, self.spec.token_rows
        architecture = model.architecture
        vocabulary = Vocabulary(architecture.vocab_size, model.topology.tensor)
        if EMBEDDING in tokens and (embedding := getattr(model.model, "embed_tokens", None)):
            embedding.token_adapter = TokenRows(tokens[EMBEDDING], architecture.embedding_width, vocabulary)
        if head := getattr(model, "lm_head", None):
            if HEAD in tokens:
                head.token_adapter = TokenRows(tokens[HEAD], architecture.embedding_width, vocabulary)
            elif EMBEDDING in tokens and architecture.tied_embeddings:
                head.token_adapter = model.model.embed_tokens.token_adapter

    def _after_embedding(
        self, embedding: nn.Layer, inputs: tuple[paddle.Tensor], hidden: paddle.Tensor
    ) -> paddle.Tensor:
        has_rows = EMBEDDING in self.spec.token_rows and not self._is_off
        return embedding.token_adapter(hidden, inputs[0]) if has_rows else hidden

    def adopt_unfrozen(self) -> None:
        """Weights that a user has unfrozen beside the adapter become part of it, as peft's `modules_to_save`."""
        model = self._model
        if self.trains_base:
            return
        own = {
            name for name, weight in model.named_parameters() if not (weight.stop_gradient or self.spec.trains(name))
        }
        unfrozen = set().union(*model.topology.world.gather(own))
        if unfrozen:
            widen_trained(model)
            self._widen_base()
        # peft saves a module with all its weights.
        modules = {name.rpartition(".")[0] for name in unfrozen}
        names = [name for name in trainable_weights(model.architecture) if name.rpartition(".")[0] in modules]
        self.spec = replace(self.spec, whole={**self.spec.whole, **dict.fromkeys(names, True)})

    def is_wider_than_base(self) -> bool:
        return self.dtype == "float32" and self._model.activation_dtype != paddle.float32

    def _widen_base(self) -> None:
        """Before the base itself changes: 16 bits would round most of a small update away."""
        if not self.is_wider_than_base():
            return
        if self._model.topology.degrees.sharding_stage == 3:
            raise SettingError("sharding", "stage3 cannot change LoRA's 16-bit base; use stage2, or float32")
        self._model.float()

    def write_files(self, folder: Path | None, dtype: str) -> Written:
        self.adopt_unfrozen()
        model, spec = self._model, self.spec
        # peft too takes any weight that the file holds over the base's.
        beside = trainable_weights(model.architecture) if self.trains_base else self._in_same_stacks()
        spec = replace(spec, whole={**dict.fromkeys(beside, False), **spec.whole})
        names = spec.shapes(model.architecture)
        own = [stored for stored in stored_parameters(model).values() if stored.name in names]
        held = {stored.name: (stored.placement, held_values(stored.parameter)) for stored in own}
        constants = {name: held.pop(name) for name in sorted(constant_names(model.architecture) & held.keys())}
        world = model.topology.world
        tensors = {**whole_tensors(held, world, dtype), **whole_tensors(constants, world, "float32")}
        return write_adapter(folder, spec, model.architecture, self.base, tensors, self.base_rounding)

    def _in_same_stacks(self) -> list[str]:
        """peft holds a layer's experts together, so they are all saved if one is."""
        architecture, whole = self._model.architecture, self.spec.whole
        stacks = list(stacks_of(architecture, weight_shapes(architecture))) if whole else []
        members: dict[str, list[str]] = {}
        for stack in stacks:
            members.setdefault(stack.name.rpartition(".")[0], []).extend(chain(*stack.members))
        return [name for names in members.values() if not whole.keys().isdisjoint(names) for name in names]

    def load(self, checkpoint: Path) -> None:
        if not (checkpoint / ADAPTER_CONFIG).exists():
            raise SettingError("lora", f"{checkpoint} was trained without LoRA; remove the key to continue it")
        saved = read_adapter(checkpoint, self._model.architecture)
        rows, own_rows = saved.spec.token_rows, self.spec.token_rows
        left_out = {token for table, tokens in own_rows.items() for token in set(tokens) ^ set(rows.get(table, ()))}
        if left_out and left_out <= set(self.spec.unseen_tokens):
            self._train_fewer_rows(rows)
        if replace(saved.spec, whole=self.spec.whole) != self.spec:
            raise SettingError(
                "resume_from_checkpoint",
                f"{checkpoint} was trained with other LoRA keys or new_special_tokens; "
                "restore them, or start anew from it with lora_path",
            )
        for name, stored in stored_parameters(self._model).items():
            if name in saved.readers:
                widen([stored.parameter])
                stored.load(saved)

    def _train_fewer_rows(self, rows: dict[str, list[int]]) -> None:
        """A run goes on as it began, also if it began before its template's untrained tokens were looked for."""
        model = self._model
        if model.topology.degrees.sharding_stage == 3:
            raise SettingError("train_unseen_tokens", "was off when this run began; set it to false")
        tables = [layer for layer in model.sublayers() if hasattr(layer, "token_adapter")]
        for table in tables:
            del table.token_adapter
        self.spec = replace(self.spec, token_rows=rows)
        self._add_token_rows()
        for table in tables if rows else []:
            table.token_adapter.to(dtype=self.dtype)

    @paddle.no_grad()
    def merge(self) -> None:
        model = self._model
        if model.architecture.quantization:
            raise InputError("model: its base is quantized; `paddle-sft merge` writes a float model of it")
        if self.dtype == "float32":
            widen(model.parameters())
        self._widen_base()
        for name, linear in self._linears.items():
            a, b = (part.weight.astype("float32") for part in (linear.lora_A, linear.lora_B))
            merged = linear.weight.astype("float32") + self.spec.scale(name) * paddle.matmul(a, b)
            linear.weight.set_value(merged.astype(linear.weight.dtype))
            del linear.lora_A, linear.lora_B
        for table in model.sublayers():
            if isinstance(getattr(table, "token_adapter", None), TokenRows):
                table.weight.set_value(table.token_adapter(table.weight))
                del table.token_adapter
        for hook in self._hooks:
            hook.remove()
        for parameter in model.parameters():
            parameter.stop_gradient = False


def merge_lora(model: nn.Layer) -> None:
    """Fold the adapter, if there is one, into the model's weights. The model is then a plain one."""
    if model.adapter is not None:
        model.adapter.merge()
        model.adapter = None
