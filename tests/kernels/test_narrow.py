"""Products with 16-bit and packed weights, in each instruction set's form, against numpy."""

import numpy as np
import paddle
import pytest

from paddle_sft import load_model
from paddle_sft.formats.integer_weight import IntegerWeight
from paddle_sft.formats.quantized_config import Scheme
from paddle_sft.inference.compiled_decoding import CompiledDecoding, can_decode_compiled
from paddle_sft.inference.kv_cache import KVCache
from paddle_sft.kernels import compiled, selection
from paddle_sft.kernels.matmul import linear
from paddle_sft.kernels.narrow import narrow_matmul
from paddle_sft.models.layouts import SharedPrefixes
from paddle_sft.models.packed_linear import PackedLinear, replace_with_packed
from tests.support import toys
from tests.support.running import needs_compiled_operators

pytestmark = needs_compiled_operators

# The flags that the CPU needs, and those for the compiler.
BUILDS = {"avx2": ({"avx2", "fma", "f16c"}, ["-mavx2", "-mfma", "-mf16c"]), "plain": (set(), [])}


@pytest.fixture(scope="module", params=["portable", "native", *BUILDS])
def library(request, tmp_path_factory):
    if request.param not in BUILDS:
        return None if request.param == "portable" else compiled.library()
    needed, flags = BUILDS[request.param]
    if not needed <= set(compiled.cpu_flags()):
        pytest.skip(f"this CPU cannot run the {request.param} form")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compiled, "_SOURCES", [path for path in compiled._SOURCES if path.stem == "narrow"])
        patch.setattr(compiled, "_FLAGS", ["-O1", "-fPIC", "-fopenmp", *flags])
        patch.setattr(compiled, "user_cache", lambda: tmp_path_factory.mktemp("built"))
        return compiled.library.__wrapped__()


@pytest.fixture
def form(library, monkeypatch):
    monkeypatch.setattr(compiled, "library", lambda: library)
    return narrow_matmul.forms["cpu"] if library else narrow_matmul.portable


def random_integers(random, scheme, inputs, outputs):
    def levels(rows):
        return random.integers(scheme.lowest, scheme.highest + 1, (rows, outputs), np.int8)

    groups = scheme.groups(inputs)
    scales = random.uniform(0.1, 0.3, (groups, outputs)).astype(np.float32) / scheme.highest
    zeros, input_scale = None if scheme.symmetric else levels(groups), 2**-6 if scheme.activations == "static" else None
    return IntegerWeight(scheme, levels(inputs), scales, zeros, input_scale)


def packed_layer(weight):
    layer = PackedLinear(weight.scheme, *weight.codes.shape, None)
    layer.set_integers(weight)
    return layer


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-5 * max(np.abs(expected).max(), 1))


@pytest.mark.parametrize("kind", ["bfloat16", "float16", 8, 4])
def test_products_on_random_shapes(form, kind):
    random = np.random.default_rng(0)
    # The last two take several panels each way.
    for number, (inputs, outputs) in enumerate([(1, 1), (3, 33), (35, 7), (64, 64), (30, 81), (805, 70), (70, 1100)]):
        if isinstance(kind, str):
            weight = paddle.to_tensor(random.standard_normal((inputs, outputs), np.float32)).astype(kind)
            floats = weight.astype("float32").numpy()
        else:
            sizes = [None, *(size for size in (1, 5, 32, 35) if not inputs % size)]
            scheme = Scheme(kind, sizes[-1 if number > 2 else number % 2], symmetric=number % 3 == 0)
            integers = random_integers(random, scheme, inputs, outputs)
            weight, floats = packed_layer(integers).packed, integers.floats()
        for rows in (1, 4, 13, 100):
            for transposed, matrix in enumerate((floats, floats.T)):
                left = random.standard_normal((rows, len(matrix)), np.float32)
                assert_close(form(paddle.to_tensor(left), weight, bool(transposed)), left.astype(np.float64) @ matrix)


@pytest.mark.parametrize("kind", ["bfloat16", "float16"])
def test_16_bit_values_are_widened_exactly(form, kind):
    values = np.tile(np.array([0, 6e-8, -3e-5, 6.2e-5, 1, -65504, np.inf, -np.inf, np.nan], np.float32), 3)
    weight = paddle.to_tensor(np.pad(values[None], [(0, 3), (0, 0)])).astype(kind)
    for rows in (1, 100):
        found = form(paddle.ones([rows, 4]), weight, False).numpy()
        np.testing.assert_array_equal(found[-1], weight.astype("float32").numpy()[0])


@pytest.mark.parametrize("scheme", [Scheme(4, 5, symmetric=False), Scheme(4), Scheme(8, 7, symmetric=False)])
def test_a_packed_layer_gives_back_its_integers_and_passes_gradients(scheme):
    selection.choose_operators("cpu", "float32")
    random = np.random.default_rng(0)
    weight = random_integers(random, scheme, 35, 45)
    layer = packed_layer(weight)
    np.testing.assert_equal(vars(layer.integers()), vars(weight))
    np.testing.assert_array_equal(layer.float_weight(), weight.floats())
    hidden = paddle.to_tensor(random.standard_normal((6, 35), np.float32), stop_gradient=False)
    layer(hidden).sum().backward()
    assert_close(hidden.grad, np.tile(weight.floats().sum(1), (6, 1)))


@pytest.mark.parametrize("shape", [(3, 35), (60, 35), (2, 3, 35)])
def test_a_16_bit_weight_gives_float32_and_passes_gradients(shape):
    selection.choose_operators("cpu", "float32")
    random = np.random.default_rng(0)
    weight = paddle.to_tensor(random.standard_normal((35, 45), np.float32)).astype("bfloat16")
    hidden = paddle.to_tensor(random.standard_normal(shape, np.float32), stop_gradient=False)
    output, floats = linear(hidden, weight), weight.astype("float32").numpy()
    output.sum().backward()
    assert output.dtype == paddle.float32
    assert_close(output, hidden.numpy() @ floats)
    assert_close(hidden.grad, np.broadcast_to(floats.sum(1), shape))


def test_compiled_decoding_of_mixed_weights_gives_the_logits_of_a_portable_pass(tmp_path, monkeypatch):
    model, _ = load_model(toys.write_model(tmp_path, architectures=None, attention_bias=True))
    random = np.random.default_rng(0)
    kinds = [Scheme(4, 4, symmetric=False), "bfloat16", Scheme(8), Scheme(4), "float16", "float32"]
    # Only where both passes have the same input to the last bit, since rounding would magnify any difference.
    kinds = [Scheme(8, activations="static"), Scheme(8, activations="dynamic"), *kinds * 2]
    linears = [(name, layer) for name, layer in model.named_sublayers() if isinstance(layer, paddle.nn.Linear)]
    for (name, layer), kind in zip(linears, kinds, strict=True):
        if isinstance(kind, Scheme):
            replace_with_packed(model, name, kind).set_integers(random_integers(random, kind, *layer.weight.shape))
        else:
            layer.weight = paddle.base.framework.EagerParamBase.from_tensor(layer.weight.astype(kind))
    rows = [random.integers(5, 60, length) for length in (9, 12)]
    prompts = SharedPrefixes([row[:-4] for row in rows])
    with model.evaluating():
        model(paddle.to_tensor(prompts.ids), cache := KVCache(prompts))
        assert can_decode_compiled(model)
        step = CompiledDecoding(model)
        monkeypatch.setattr(narrow_matmul, "_approved", {})
        expected = np.stack([model(paddle.to_tensor(row)).numpy()[-4:] for row in rows])
        for number in range(4):
            cache.advance([0, 1])
            assert_close(step(paddle.to_tensor([row[number - 4] for row in rows]), cache), expected[:, number])
