"""Saving an adapter so that peft loads it onto transformers' model. Nothing here imports Paddle."""

import json
import re
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import Any

from paddle_sft.config.hub import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from paddle_sft.files import write_json
from paddle_sft.formats.file_layout import Naming
from paddle_sft.formats.quantized_config import Scheme
from paddle_sft.formats.tensor_writing import Tensors, Written, write_tensors
from paddle_sft.models.places import in_their_places
from paddle_sft.models.shapes import EMBEDDING, HEAD, layer_modules, linear_shapes
from paddle_sft.models.spec import ModelSpec, TensorSpec
from paddle_sft.peft.expert_stacks import ExpertStack, expert_stacks, mixtures_of, router_names
from paddle_sft.peft.lora_files import DROPOUT_KEY, PARTS_KEY, PREFIX, ROUNDING_KEY, VERSION_KEY, Rounding
from paddle_sft.peft.lora_spec import LORA_A, LORA_B, AdapterSpec, LowRank, short_names

_LAYER = re.compile(r"layers\.\d+\.")


def write_adapter(
    folder: Path | None,
    spec: AdapterSpec,
    architecture: ModelSpec,
    base: str,
    tensors: Tensors,
    base_rounding: Scheme | None,
) -> Written:
    """`folder` is None on the ranks that only send their parts."""
    form = _PeftForm(spec, architecture)
    stored = form.tensors(tensors, is_writer=folder is not None)
    header = form.header()
    if base_rounding:
        header[ROUNDING_KEY] = json.dumps({name: getattr(base_rounding, name) for name in Rounding.model_fields})
    # peft reads no shards.
    written = write_tensors(folder, Path(ADAPTER_WEIGHTS).stem, stored, header, may_shard=False)
    if folder:
        write_json(folder / ADAPTER_CONFIG, form.config(base))
    return written


class _PeftForm:
    """What peft adapts in place of our linear layers: modules, and the weights of routers and stacked experts."""

    def __init__(self, spec: AdapterSpec, architecture: ModelSpec) -> None:
        self._spec, self._architecture, layout = spec, architecture, architecture.layout
        stacks, self._routers = expert_stacks(architecture), router_names(architecture)
        self._routed = {linear for stack in stacks for linear in stack.linears()}
        in_mixtures = self._routed | self._routers
        # peft has no dropout on a weight, and refuses a config that asks for it.
        self._hides_dropout = bool(spec.dropout and in_mixtures & spec.updates.keys())
        self._is_stacked = bool(stacks) and all(spec.adapted_parts(stack) is not None for stack in stacks)
        self._naming = layout.namings[0]
        if layout.has_per_expert_adapters and self._peft_converts(in_mixtures, stacks):
            self._is_stacked = False
        if self._is_stacked:
            self._naming = layout.in_memory
        self._stacks = {stack: parts for stack in stacks if self._is_stacked and (parts := spec.adapted_parts(stack))}
        as_weights = in_mixtures if self._is_stacked else set()
        self._modules = {name: update for name, update in spec.updates.items() if name not in as_weights}
        self._weights = {f"{n}.weight": u for n, u in spec.updates.items() if self._is_stacked and n in self._routers}
        for stack, parts in self._stacks.items():
            self._weights[stack.name] = spec.updates[stack.linears(parts)[0]].joined(len(parts), spec.rslora)

    def _peft_converts(self, in_mixtures: set[str], stacks: list[ExpertStack]) -> bool:
        """Whether peft makes the same adapter for transformers 5 of matrices that are stored for each expert."""
        spec = self._spec
        adapted = in_mixtures & spec.updates.keys()
        names = set(short_names(adapted))
        return (
            not any(name.rpartition(".")[0] in in_mixtures for name in spec.whole)
            and (not adapted or (len(set(spec.updates.values())) == 1 and self._are_all_named(spec.updates, 1)))
            and all(len({part in names for part in stack.parts}) == 1 for stack in stacks)
        )

    def tensors(self, tensors: Tensors, is_writer: bool) -> Tensors:
        spec, own = self._spec, dict(in_their_places(tensors, self._architecture, Naming(), self._is_stacked))
        if self._architecture.tied_embeddings and spec.whole.get(EMBEDDING):
            # peft wraps the head too, and wants the tied weight under both names.
            own[HEAD] = own[EMBEDDING]
        wrappers: Counter[str] = Counter(spec.updates.keys())
        joined = {}
        for stack, parts in reversed(self._stacks.items()):
            a, b = ([own.pop(linear + end) for linear in stack.linears(parts)] for end in (LORA_A, LORA_B))
            module = self._naming.theirs(stack.module) + ".base_layer" * wrappers[stack.module]
            joined[PREFIX + module + LORA_A] = stack.joined_a(a)
            joined[PREFIX + module + LORA_B] = stack.joined_b(b, parts, is_writer)
            wrappers[stack.module] += 1

        def key(name: str) -> str:
            module = name.rpartition(".")[0]
            wrapper = ".token_adapter.base_layer" if name in spec.token_rows else ".base_layer" * wrappers[module]
            their_module, _, kind = self._naming.theirs(name).rpartition(".")
            return f"{PREFIX}{their_module}{wrapper}.{kind}"

        return {key(name): tensor for name, tensor in own.items()} | joined

    def header(self) -> dict[str, str]:
        header = {PARTS_KEY + stack.name: ",".join(parts) for stack, parts in self._stacks.items()}
        header |= {DROPOUT_KEY: str(self._spec.dropout)} if self._hides_dropout else {}
        # The lowest that says it all, so that older releases read what they can.
        header[VERSION_KEY] = "2" if header or self._is_stacked else "1"
        return header | {name: json.dumps(note) for name, note in self._architecture.notes.items()}

    def config(self, base: str) -> dict[str, Any]:
        """Options that are not in use are left out, so that older versions of peft read it too."""
        spec, updates = self._spec, self._modules | self._weights
        ((rank, alpha), _), *_ = Counter(updates.values()).most_common(1)
        alphas = {self._naming.theirs(name): update.alpha for name, update in updates.items() if update.alpha != alpha}
        if (
            spec.rslora
            and not self._is_stacked
            and any(map(spec.adapted_parts, expert_stacks(self._architecture)[::2]))
        ):
            # As it joins gate and up, peft doubles alpha, which suits only plain LoRA. This pattern comes first.
            alphas["gate_up_proj"] = LowRank(rank, alpha).joined(2, rslora=True).alpha
        optional = {
            "target_parameters": [self._naming.theirs(weight) for weight in self._weights],
            "rank_pattern": {self._naming.theirs(name): u.rank for name, u in updates.items() if u.rank != rank},
            "alpha_pattern": alphas,
            "modules_to_save": self._modules_to_save(),
            "ensure_weight_tying": self._architecture.tied_embeddings and spec.whole.get(EMBEDDING),
            "trainable_token_indices": {table.split(".")[-2]: tokens for table, tokens in spec.token_rows.items()},
        }
        return {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": base,
            "r": rank,
            "lora_alpha": int(alpha) if alpha == int(alpha) else alpha,
            "lora_dropout": 0.0 if self._hides_dropout else spec.dropout,
            "use_rslora": spec.rslora,
            "bias": "none",
            "target_modules": self._target_modules(),
            "inference_mode": True,
            **{name: value for name, value in optional.items() if value},
        }

    def _target_modules(self) -> list[str] | str:
        names = [self._naming.theirs(module) for module in self._modules]
        if self._architecture.layout.wrapper is not None and names:
            # A short name would match the vision tower's layers too.
            if not self._are_all_named(self._modules, None):
                return names
            ends = dict.fromkeys(re.escape(_end(name, None)) for name in names)
            return rf"{re.escape(self._naming.body)}layers\.\d+\.({'|'.join(ends)})"
        # peft would take a bare `down_proj` to mean the stacked experts too.
        length = 2 if self._is_stacked else 1
        if self._are_all_named(self._modules, length):
            return list(dict.fromkeys(_end(name, length) for name in names))
        return names

    def _are_all_named(self, modules: Collection[str], length: int | None) -> bool:
        """Whether no other linear layer has a name that ends as one of theirs does."""
        ends = {_end(self._naming.theirs(module), length) for module in modules}
        others = (name for name in linear_shapes(self._architecture) if name not in modules)
        return not any(_end(self._naming.theirs(name), length) in ends for name in others)

    def _modules_to_save(self) -> list[str]:
        """peft copies these, and wants all their tensors. It loads any other weight from the file all the same."""
        spec, parts = self._spec, layer_modules(self._architecture)
        mixtures = mixtures_of(self._architecture).items()
        # It cannot both adapt a module and copy it.
        unfit = {*spec.updates, *(f"{name}.{m.router.name}" for name, m in mixtures if m.router.choice_bias)}
        unfit |= self._routed if self._is_stacked else set()
        names = [name for name, trains in spec.whole.items() if trains and not isinstance(parts.get(name), TensorSpec)]
        modules = dict.fromkeys(name.rpartition(".")[0] for name in names)
        return [self._naming.theirs(module) for module in modules if module not in unfit]


def _end(name: str, length: int | None) -> str:
    """Its last `length` parts, or else all that follows the layer's number."""
    return ".".join(name.split(".")[-length:]) if length else _LAYER.split(name)[-1]
