"""Moving a tensor between the host and the device. An accelerator does the transposing; a CPU does it in tiles."""

import ctypes

import ml_dtypes
import numpy as np
import paddle

from paddle_sft.arrays import in_row_order, is_transposed_view
from paddle_sft.parallel.device import device_kind


def to_device(array: np.ndarray) -> paddle.Tensor:
    """Of floats. On a CPU the tensor may share the array's memory."""
    if array.dtype == np.float64:
        array = array.astype(np.float32)
    elif array.dtype == ml_dtypes.bfloat16:
        # Paddle's name for it.
        array = array.view(np.uint16)
    if device_kind() == "cpu":
        return paddle.Tensor(value=in_row_order(array), place=paddle.CPUPlace(), zero_copy=True)
    if is_transposed_view(array):
        return paddle.to_tensor(in_row_order(array.T)).t().contiguous()
    return paddle.to_tensor(in_row_order(array))


def memory_of(tensor: paddle.Tensor) -> np.ndarray:
    """The values of a contiguous tensor on a CPU, flattened, to be written in place while the tensor lives."""
    dtype = np.dtype(str(tensor.dtype).removeprefix("paddle."))
    memory = (ctypes.c_char * (int(tensor.size) * dtype.itemsize)).from_address(tensor.data_ptr())
    return np.frombuffer(memoryview(memory), dtype)


def to_host(tensor: paddle.Tensor, transposed: bool = False) -> np.ndarray:
    """A contiguous copy, of the same type."""
    if transposed and not tensor.place.is_cpu_place():
        return to_host(tensor.detach().t().contiguous())
    array = tensor.numpy()
    array = in_row_order(array.T) if transposed else array
    return array.view(ml_dtypes.bfloat16) if tensor.dtype == paddle.bfloat16 else array
