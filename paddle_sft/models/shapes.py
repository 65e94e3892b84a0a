"""The tensors of a model's weight files, from `config.json` alone. Nothing here imports Paddle."""

import math
from collections.abc import Iterator
from functools import lru_cache

from paddle_sft.formats.integer_weight import stored_shapes
from paddle_sft.formats.quantized_config import Scheme
from paddle_sft.models.spec import Composite, LayerSpec, LinearSpec, ModelSpec, NormSpec, TensorSpec, Weighted

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
POSITIONS, LAYER_EMBEDDING = "model.embed_positions.weight", "model.embed_tokens_per_layer.weight"
# Their rows are looked up. Paddle holds them as the files do, and every other matrix transposed.
TABLES = EMBEDDING, HEAD, POSITIONS, LAYER_EMBEDDING
# A table is read in blocks of rows of about this size.
TABLE_VALUES_AT_ONCE = 2**24
# The most that a loss holds at a time: 256 MiB of float32 on a CPU. Each chunk reads the whole head and adds to its
# gradient, which would hold an accelerator up, so there it is 1 GiB.
LOGITS_PER_CHUNK, LOGITS_PER_ACCELERATOR_CHUNK = 2**26, 2**28


def layer_modules(architecture: ModelSpec) -> dict[str, Weighted]:
    """What holds the weights of the decoder's layers, by name, such as `model.layers.0.mlp.up_proj`."""
    return dict(_modules_of(architecture.layers))


@lru_cache(maxsize=2)
def _modules_of(layers: tuple[LayerSpec, ...]) -> dict[str, Weighted]:
    """A large mixture has tens of thousands, and many parts of a run ask for them."""
    return dict(named for index, layer in enumerate(layers) for named in modules_within(layer, f"model.layers.{index}"))


def modules_within(spec: Composite, path: str) -> Iterator[tuple[str, Weighted]]:
    for part in spec.parts():
        name = f"{path}.{part.name}"
        yield from [(name, part)] if isinstance(part, Weighted) else modules_within(part, name)


def input_tables(architecture: ModelSpec) -> dict[str, tuple[int, int]]:
    """Those that the first layer's input is looked up in, with their shapes."""
    tables, tokens = {}, architecture.vocab_size
    tables[EMBEDDING] = tokens, architecture.embedding_width
    if architecture.first_position_row is not None:
        tables[POSITIONS] = architecture.first_position_row + architecture.max_positions, architecture.hidden_size
    if inputs := architecture.layer_inputs:
        tables[LAYER_EMBEDDING] = tokens, architecture.num_layers * inputs.norm.size
    return tables


def input_modules(architecture: ModelSpec) -> dict[str, Weighted]:
    """What lies between those tables and the layers, by name."""
    hidden, parts = architecture.hidden_size, list[Weighted]()
    if architecture.projected_width:
        parts += [LinearSpec("project_in", architecture.projected_width, hidden)]
    if inputs := architecture.layer_inputs:
        width = architecture.num_layers * inputs.norm.size
        parts += [LinearSpec("per_layer_model_projection", hidden, width), inputs.norm]
    return {f"model.{part.name}": part for part in parts}


def output_modules(architecture: ModelSpec) -> dict[str, Weighted]:
    """What lies between the layers and the head, by name."""
    width = architecture.projected_width
    parts = architecture.norm, LinearSpec("project_out", architecture.hidden_size, width) if width else None
    return {f"model.{part.name}": part for part in parts if part}


def constant_names(architecture: ModelSpec) -> set[str]:
    """The tensors of the files that are not parameters."""
    modules = layer_modules(architecture).items()
    return {name for name, part in modules if isinstance(part, TensorSpec) and part.is_constant}


def parameter_count(architecture: ModelSpec) -> int:
    """Of the text model. A tied head counts once."""
    constants = constant_names(architecture)
    return sum(math.prod(shape) for name, shape in weight_shapes(architecture).items() if name not in constants)


def linear_shapes(architecture: ModelSpec) -> dict[str, LinearSpec]:
    """The linear layers among `layer_modules`, which LoRA adapts and quantization rounds."""
    return {name: part for name, part in layer_modules(architecture).items() if isinstance(part, LinearSpec)}


def linear_schemes(architecture: ModelSpec) -> dict[str, Scheme]:
    """Of the linear layers that hold integers."""
    quantization = architecture.quantization
    return {name: s for name in linear_shapes(architecture) if quantization and (s := quantization.scheme_of(name))}


def file_shapes(architecture: ModelSpec) -> dict[str, tuple[int, ...]]:
    """As `weight_shapes`, but with a quantized layer's own tensors in place of its weight."""
    shapes = weight_shapes(architecture)
    for name, scheme in linear_schemes(architecture).items():
        outputs, inputs = shapes.pop(f"{name}.weight")
        shapes |= {f"{name}.{tensor}": shape for tensor, shape in stored_shapes(scheme, inputs, outputs).items()}
    return shapes


def table_names(architecture: ModelSpec) -> list[str]:
    """The weights that have a row for each token."""
    return [EMBEDDING] if architecture.tied_embeddings else [EMBEDDING, HEAD]


def weight_shapes(architecture: ModelSpec) -> dict[str, tuple[int, ...]]:
    """Of a float model's tensors, in the order in which it uses them. A linear layer's is `[outputs, inputs]`."""
    shapes = {**input_tables(architecture), **architecture.extra_weights}
    modules = input_modules(architecture) | layer_modules(architecture) | output_modules(architecture)
    for name, part in modules.items():
        if isinstance(part, TensorSpec):
            shapes[name] = part.shape
            continue
        shapes[f"{name}.weight"] = (part.outputs, part.inputs) if isinstance(part, LinearSpec) else (part.size,)
        if part.is_centered if isinstance(part, NormSpec) else part.bias:
            shapes[f"{name}.bias"] = shapes[f"{name}.weight"][:1]
    return shapes | dict.fromkeys(table_names(architecture), shapes[EMBEDDING])
