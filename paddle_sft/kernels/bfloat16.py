"""On a CPU, the matmul of two float32 matrices that are first rounded to bfloat16. Sums and result are float32.

Paddle has no such matmul, but it ships oneDNN, which is called through its C interface.
"""

import ctypes
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import paddle

from paddle_sft.kernels.compiled import PADDLE_LIBRARIES, call, cpu_flags
from paddle_sft.kernels.operator import Operator

# The values of oneDNN 3's enumerations.
_TYPES = {"bfloat16": 2, "float32": 3}
_CPU, _IN_ORDER, _OUT_OF_MEMORY = 1, 1, 1
_SOURCE, _WEIGHTS, _DESTINATION = 1, 33, 17
# It generates code for each shape, and every pass has a new number of tokens.
_KEPT_SHAPES = 128

_Dimensions = ctypes.c_int64 * 12


class _Argument(ctypes.Structure):
    _fields_ = [("role", ctypes.c_int), ("memory", ctypes.c_void_p)]


class Matrix(NamedTuple):
    """Contiguous rows of the shape `stored`."""

    address: int
    stored: tuple[int, int]
    dtype: str
    is_transposed: bool = False


class OneDnn:
    def __init__(self, library: Path) -> None:
        self._library = ctypes.CDLL(str(library))
        self._call("set_primitive_cache_capacity", _KEPT_SHAPES)
        self._engine = self._create("engine_create", _CPU, ctypes.c_size_t(0))

    def multiply(self, left: Matrix, right: Matrix, into: Matrix) -> None:
        with ExitStack() as stack:

            def make(kind: str, *arguments: object, creator: str = "") -> ctypes.c_void_p:
                handle = self._create(creator or f"{kind}_create", *arguments)
                stack.callback(self._call, f"{kind}_destroy", handle)
                return handle

            layouts, arguments = [], []
            for role, matrix in {_SOURCE: left, _WEIGHTS: right, _DESTINATION: into}.items():
                shape = matrix.stored[:: -1 if matrix.is_transposed else 1]
                # A vector is the same either way, and given as transposed, the AMX code may leave its result unwritten.
                strides = (1, shape[0]) if matrix.is_transposed and 1 not in shape else (shape[1], 1)
                described = 2, _Dimensions(*shape), _TYPES[matrix.dtype], _Dimensions(*strides)
                layouts.append(make("memory_desc", *described, creator="memory_desc_create_with_strides"))
                memory = make("memory", layouts[-1], self._engine, ctypes.c_void_p(matrix.address))
                arguments.append(_Argument(role, memory))
            # No bias and no attributes.
            operands = self._engine, layouts[0], layouts[1], None, layouts[2], None
            primitive = make("primitive", make("primitive_desc", *operands, creator="matmul_primitive_desc_create"))
            stream = make("stream", self._engine, _IN_ORDER)
            self._call("primitive_execute", primitive, stream, 3, (_Argument * 3)(*arguments))
            self._call("stream_wait", stream)

    def _create(self, name: str, *arguments: object) -> ctypes.c_void_p:
        self._call(name, ctypes.byref(handle := ctypes.c_void_p()), *arguments)
        return handle

    def _call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._library, f"dnnl_{name}")(*arguments):
            raise MemoryError if status == _OUT_OF_MEMORY else RuntimeError(f"dnnl_{name} gave status {status}")


def cpu_has_bfloat16() -> bool:
    """Without these, oneDNN refuses the matmul or imitates it more slowly than float32."""
    return bool({"avx512_bf16", "amx_bf16"} & set(cpu_flags()))


@cache
def one_dnn() -> OneDnn:
    return OneDnn(PADDLE_LIBRARIES / "libdnnl.so.3")


def rounded(values: paddle.Tensor) -> paddle.Tensor:
    if values.dtype == paddle.bfloat16:
        return values.contiguous()
    call("to_bfloat16", values.contiguous(), result := paddle.empty(values.shape, "bfloat16"), int(values.size))
    return result


def _portable(left: paddle.Tensor, right: paddle.Tensor, transpose_left: bool, transpose_right: bool) -> paddle.Tensor:
    """Only what the start-up check compares with."""
    arrays = (matrix.astype("float32").numpy() for matrix in (left, right))
    left, right = (paddle.to_tensor(array.astype(ml_dtypes.bfloat16).astype("float32")) for array in arrays)
    return paddle.matmul(left, right, transpose_left, transpose_right)


def _one_dnn(left: paddle.Tensor, right: paddle.Tensor, transpose_left: bool, transpose_right: bool) -> paddle.Tensor:
    left, right = rounded(left), rounded(right)
    result = paddle.empty([left.shape[transpose_left], right.shape[not transpose_right]], "float32")
    if not (left.size and right.size):
        return result.zero_()
    one_dnn().multiply(_matrix(left, transpose_left), _matrix(right, transpose_right), _matrix(result, False))
    return result


def _matrix(tensor: paddle.Tensor, is_transposed: bool) -> Matrix:
    dtype = "float32" if tensor.dtype == paddle.float32 else "bfloat16"
    return Matrix(tensor.data_ptr(), (tensor.shape[0], tensor.shape[1]), dtype, is_transposed)


bfloat16_matmul = Operator(
    "bfloat16 matmul",
    _portable,
    # As the forward pass has them, and the two matmuls of the backward pass.
    lambda tensor: (tensor(37, 70, trained=False), tensor(70, 45, trained=False), False, False),
    lambda tensor: (tensor(37, 45, trained=False), tensor(70, 45, trained=False), False, True),
    lambda tensor: (tensor(37, 70, trained=False), tensor(37, 45, trained=False), True, False),
    # A frozen weight is in bfloat16 already.
    lambda tensor: (tensor(37, 70, trained=False), tensor(70, 45, trained=False).astype("bfloat16"), False, False),
    cpu=_one_dnn,
)
