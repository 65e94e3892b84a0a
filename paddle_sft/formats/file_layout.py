"""How a family's folders differ from our names, which are those of a text-only file with a tensor for each expert."""

import re
from dataclasses import dataclass
from typing import Literal

from paddle_sft.files import JsonObject
from paddle_sft.formats.scaled_weights import Scaling

_BODY, _HEAD = "model.", "lm_head"
_LAYER = re.compile(r"layers\.\d+\.")


@dataclass(frozen=True)
class Naming:
    """One way to name a model's modules, and so their tensors."""

    # In place of `model.` and of `lm_head`.
    body: str = _BODY
    head: str = _HEAD
    # Our name of a module and theirs, after the prefix: ("layers.*.mlp.fc1", "layers.*.fc1"). The first that fits wins.
    renames: tuple[tuple[str, str], ...] = ()

    def theirs(self, name: str) -> str:
        """Of a module or a tensor."""
        if _is_within(name, _HEAD):
            return self.head + name.removeprefix(_HEAD)
        return self.body + _renamed(name.removeprefix(_BODY), self.renames) if name.startswith(_BODY) else name

    def ours(self, name: str) -> str | None:
        """None for what lies outside the text model."""
        if _is_within(name, self.head):
            return _HEAD + name.removeprefix(self.head)
        if not name.startswith(self.body):
            return None
        return _BODY + _renamed(name.removeprefix(self.body), tuple((theirs, ours) for ours, theirs in self.renames))


@dataclass(frozen=True)
class FileLayout:
    """What a family and its `config.json` say about the files. The files themselves show which naming they use."""

    # The first is that of the modules in transformers, which adapters and `quantization_config` refer to.
    namings: tuple[Naming, ...] = (Naming(),)
    # How experts lie in one `gate_up_proj`: [experts, gate then up, inputs], or [experts, inputs, gate and up in turn].
    stacking: Literal["gate_first", "interleaved"] = "gate_first"
    # Whether transformers reads them only stacked. If not, they are saved as they were read.
    always_stacked: bool = False
    # Patterns for the start of our names of tensors that we do not compute with, and save again as they were.
    carried: tuple[str, ...] = ()
    # Whether its folders may be in the layout of ERNIE's `-Paddle` repositories. They are saved in this one.
    has_paddle_form: bool = False
    # The rest of a multimodal `config.json`, around `text_config`. All tensors outside the text model are carried.
    wrapper: JsonObject | None = None
    # Of weights that are published in FP8 or MXFP4. They are read as floats.
    scaling: Scaling | None = None
    # Whether adapters keep matrices for each expert, as in transformers 4. The last naming is then transformers 5's.
    has_per_expert_adapters: bool = False

    @property
    def in_memory(self) -> Naming:
        """That of the modules in transformers 5."""
        return self.namings[-1 if self.has_per_expert_adapters else 0]

    def module_name(self, ours: str) -> str:
        """What transformers calls a module, or a tensor, of ours."""
        return self.namings[0].theirs(ours)

    def module_names(self, ours: str) -> list[str]:
        """Every name that it may have in a file."""
        return [naming.theirs(ours) for naming in self.namings]

    def our_name(self, theirs: str) -> str | None:
        """The reverse, from any of the namings. None for what lies outside the text model."""
        longest_first = sorted(self.namings, key=lambda naming: -len(naming.body))
        return next(filter(None, (naming.ours(theirs) for naming in longest_first)), None)

    def is_carried(self, theirs: str, naming: Naming) -> bool:
        ours = naming.ours(theirs)
        if ours is None and self.wrapper is not None:
            return True
        return any(re.match(pattern, ours or theirs) for pattern in self.carried)

    @property
    def carried_modules(self) -> list[str]:
        """Patterns for the start of transformers' names of them."""
        return list(self.carried) if self.wrapper is None else [r"(?!.*language_model\.).*"]


def _is_within(name: str, module: str) -> bool:
    return name == module or name.startswith(f"{module}.")


def _renamed(name: str, renames: tuple[tuple[str, str], ...]) -> str:
    if not renames:
        return name
    layer = _LAYER.match(name)
    general = f"layers.*.{name[layer.end() :]}" if layer else name
    for old, new in renames:
        if _is_within(general, old):
            renamed = new + general.removeprefix(old)
            return renamed.replace("layers.*.", layer[0], 1) if layer else renamed
    return name
