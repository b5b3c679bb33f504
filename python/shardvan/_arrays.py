"""Arrays, their dtypes and their streams. PyTorch is never imported unless it is asked for."""

import importlib
import sys
from typing import Any, Final

import numpy as np

from . import _arguments, _native
from ._errors import Invalid

Array = Any  # any contiguous DLPack or buffer object
DType = Any  # a name such as "bfloat16", or a dtype of NumPy or PyTorch
Stream = Any  # a torch.cuda.Stream, or a cudaStream_t as an int

NO_STREAM: Final = (1 << 64) - 1
"""In place of a channel's stream: the arrays are complete now."""

HOST: Final = -1  # in place of a GPU's index
DTYPE_NAMES = [name for name, _ in _native.dtypes]
DTYPE_BYTES = [size for _, size in _native.dtypes]
_CODES = {name: code for code, name in enumerate(DTYPE_NAMES)}


def is_torch_dtype(dtype: DType) -> bool:
    return type(dtype).__module__ == "torch"


def dtype_code(dtype: DType) -> int:
    name = str(dtype).removeprefix("torch.")
    if name in _CODES:
        return _CODES[name]
    if isinstance(dtype, str):
        return _native.parse_dtype(_arguments.text(dtype, "the dtype"))
    if isinstance(dtype, type) and (name := np.dtype(dtype).name) in _CODES:
        return _CODES[name]
    raise Invalid(f"{dtype!r} is not a dtype of shardvan's; use one of {', '.join(_CODES)}")


def torch_gpu() -> int | None:
    """The GPU that the program has chosen in PyTorch, if it has begun to use one."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return None
    return int(torch.cuda.current_device())


def gpu_option(value: Any) -> int:
    """The option gpu as the library takes it. "cuda" is PyTorch's current device."""
    gpu = _arguments.device(value, "gpu")
    if gpu != _arguments.ANY_GPU:
        return gpu
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_available():
        raise Invalid(f"gpu is {value!r}, and PyTorch has no current GPU; name one, such as cuda:0")
    return int(torch.cuda.current_device())


def stream_handle(stream: Stream, gpu: int) -> int:
    """By default PyTorch's current stream, or without PyTorch CUDA's default one."""
    if stream is not None:
        return _arguments.size(getattr(stream, "cuda_stream", stream), "the stream")
    if (
        gpu == HOST
        or (torch := sys.modules.get("torch")) is None
        or not torch.cuda.is_initialized()
    ):
        return 0
    return int(torch._C._cuda_getCurrentRawStream(gpu))


def device_gpu(device: Any, gpu: int) -> int:
    """The GPU that "cpu", "cuda" or a torch.device means, for a member with that GPU."""
    name, asked = str(device), _arguments.device(device, "the device")
    if asked == _arguments.NO_GPU:
        return HOST
    if gpu == HOST or asked not in (_arguments.ANY_GPU, gpu):
        has = "no GPU; set SHARDVAN_GPU or the option gpu" if gpu == HOST else f"cuda:{gpu}"
        raise Invalid(f"the device is {name!r}, but besides the cpu this node has {has}")
    return gpu


def library_dtype(code: int, for_torch: bool) -> DType:
    name = DTYPE_NAMES[code]
    dtype = getattr(importlib.import_module("torch") if for_torch else np, name, None)
    if dtype is None and not for_torch:
        if name != "bool":
            raise Invalid(f"NumPy has no {name}; ask for a PyTorch tensor")
        return np.bool_
    if dtype is None:
        raise Invalid(f"this release of PyTorch has no {name}")
    return dtype


def shaped(raw: Array, dtype: DType, shape: tuple[int, ...]) -> Array:
    """An array of bytes, seen as something else."""
    if len(raw) == 0 and is_torch_dtype(dtype):
        return raw.new_empty(shape, dtype=dtype)
    return raw.view(dtype).reshape(shape)
