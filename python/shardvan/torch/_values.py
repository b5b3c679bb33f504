"""Python values as JSON and named tensors, and back with their types. Nothing is unpickled.

What JSON lacks becomes an object whose first key says what it is.
"""

import io
import json
import math
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from enum import Enum
from typing import Any

import numpy as np
import torch

from .._errors import Invalid

Allocate = Callable[[str, Any], torch.Tensor]
"""Returns the tensor to fill for a saved name, given what the job has in that place, or None."""

_SEQUENCES = {"tuple": tuple, "size": torch.Size, "set": set, "frozenset": frozenset}
_MAPPINGS = {"dict": dict, "ordered": OrderedDict, "counter": Counter}
_BYTES = {"bytes": bytes, "bytearray": bytearray, "stream": io.BytesIO}
_TAGS: dict[type, str] = {kind: tag for tag, kind in (_SEQUENCES | _MAPPINGS | _BYTES).items()}
_FACTORIES = {kind.__name__: kind for kind in (bool, int, float, str, list, tuple, set, dict)}
_NUMPY_KINDS = "biufcSU"


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_named(name: str) -> torch.dtype:
    if not isinstance(dtype := getattr(torch, name, None), torch.dtype):
        raise Invalid(f"this release of PyTorch has no dtype {name}")
    return dtype


def byte_tensor(data: bytes) -> torch.Tensor:
    return torch.from_numpy(np.frombuffer(bytearray(data), np.uint8))


def _class_named(module: str, path: str) -> Any:
    """An enum or a named tuple of a module that the program has imported; else None."""
    found = sys.modules.get(module)
    for name in path.split("."):
        found = getattr(found, "__dict__", {}).get(name)
    if not isinstance(found, type):
        return None
    is_named_tuple = issubclass(found, tuple) and hasattr(found, "_fields")
    return found if is_named_tuple or issubclass(found, Enum) else None


class Packer:
    """Packs one value. Its tensors go into `tensors`, as `name/0`, `name/1` and so on.

    With `inline`, tensors of one element stay in the JSON. Errors call the value `what`.
    """

    def __init__(
        self, name: str, tensors: dict[str, torch.Tensor], what: str = "", inline: bool = False
    ) -> None:
        self._name, self._tensors, self._what, self._inline = name, tensors, what or name, inline
        self._count = 0

    def _add(self, tensor: torch.Tensor) -> str:
        name, self._count = f"{self._name}/{self._count}", self._count + 1
        self._tensors[name] = tensor
        return name

    def _pairs(self, value: dict[Any, Any]) -> list[Any]:
        return [[self.pack(key), self.pack(item)] for key, item in value.items()]

    def pack(self, value: Any) -> Any:
        kind, tag = type(value), _TAGS.get(type(value))
        if value is None or kind is bool:
            return value
        if kind is int:
            return value if value.bit_length() < 64 else {"int": hex(value)}
        if kind is float:
            return value if math.isfinite(value) else {"float": str(value)}
        if kind is str:
            is_plain = "\0" not in value and value.encode(errors="ignore").decode() == value
            return value if is_plain else {"text": value.encode(errors="surrogatepass").hex()}
        if kind is complex:
            return {"complex": self.pack([value.real, value.imag])}
        if kind is list:
            return [self.pack(part) for part in value]
        if tag in _SEQUENCES:
            parts = self.pack(list(value))
            return {tag: parts if isinstance(value, tuple) else sorted(parts, key=json.dumps)}
        if tag in _MAPPINGS:
            return {tag: self._pairs(value)}
        if tag in _BYTES:
            return {tag: self._add(byte_tensor(value.getvalue() if tag == "stream" else value))}
        return self._pack_object(value)

    def _pack_object(self, value: Any) -> Any:
        kind = type(value)
        if isinstance(value, torch.Tensor):
            if self._inline and value.numel() == 1:
                return {"tensor": self.pack(value.tolist()), "dtype": dtype_name(value.dtype)}
            return {"saved": self._add(value)}
        if kind is np.ndarray and value.dtype.kind in _NUMPY_KINDS:
            name = self._add(byte_tensor(value.tobytes()))
            return {"array": name, "dtype": value.dtype.str, "shape": list(value.shape)}
        if isinstance(value, np.generic) and value.dtype.kind in _NUMPY_KINDS:
            return {"scalar": value.tobytes().hex(), "dtype": value.dtype.str}
        if kind is torch.dtype:
            return {"dtype": dtype_name(value)}
        if kind is torch.device:
            return {"device": value.type}  # the index belongs to this job
        if kind is deque:
            return {"deque": self.pack(list(value)), "limit": value.maxlen}
        if kind is defaultdict and value.default_factory in (None, *_FACTORIES.values()):
            factory = getattr(value.default_factory, "__name__", None)
            return {"defaultdict": self._pairs(value), "factory": factory}
        if _class_named(kind.__module__, kind.__qualname__) is kind:
            fields = value.value if isinstance(value, Enum) else list(value)
            return {"class": [kind.__module__, kind.__qualname__], "value": self.pack(fields)}
        raise Invalid(
            f"{self._what} holds a {kind.__name__}, which only pickle could restore; use tensors, "
            "arrays, numbers, strings and bytes, in Python's own containers"
        )


def _unpack_list(parts: list[Any], now: Any, allocate: Allocate) -> list[Any]:
    nows = list(now) if isinstance(now, list | tuple | deque) and len(now) == len(parts) else None
    return [unpack(part, nows and nows[at], allocate) for at, part in enumerate(parts)]


def _unpack_dict(pairs: list[Any], now: Any, allocate: Allocate) -> dict[Any, Any]:
    found, nows = {}, now if isinstance(now, dict) else {}
    for packed_key, item in pairs:
        key = unpack(packed_key, None, allocate)
        found[key] = unpack(item, nows.get(key), allocate)
    return found


def unpack(saved: Any, now: Any, allocate: Allocate) -> Any:
    """The value that was packed. `now` is the job's own, which shows where its tensors belong.

    Call it once to learn through `allocate` which tensors to fill, and again when they are filled.
    """
    if isinstance(saved, list):
        return _unpack_list(saved, now, allocate)
    if not isinstance(saved, dict):
        return saved
    for tag in saved.keys() & _SEQUENCES.keys():
        return _SEQUENCES[tag](_unpack_list(saved[tag], now, allocate))
    for tag in saved.keys() & _MAPPINGS.keys():
        return _MAPPINGS[tag](_unpack_dict(saved[tag], now, allocate))
    for tag in saved.keys() & _BYTES.keys():
        return _BYTES[tag](allocate(saved[tag], None).cpu().numpy().tobytes())
    match saved:
        case {"saved": name}:
            return allocate(name, now)
        case {"int": text}:
            return int(text, 16)
        case {"float": text}:
            return float(text)
        case {"text": digits}:
            return bytes.fromhex(digits).decode(errors="surrogatepass")
        case {"complex": parts}:
            return complex(*_unpack_list(parts, None, allocate))
        case {"tensor": numbers, "dtype": dtype}:
            return torch.tensor(
                unpack(numbers, None, allocate), dtype=dtype_named(dtype), device="cpu"
            )
        case {"array": name, "dtype": dtype, "shape": shape}:
            return np.frombuffer(allocate(name, None).cpu().numpy(), dtype).reshape(shape).copy()
        case {"scalar": digits, "dtype": dtype}:
            return np.frombuffer(bytes.fromhex(digits), dtype)[0]
        case {"dtype": dtype}:
            return dtype_named(dtype)
        case {"device": device}:
            return torch.device(device)
        case {"deque": parts, "limit": limit}:
            return deque(_unpack_list(parts, now, allocate), limit)
        case {"defaultdict": pairs, "factory": factory}:
            return defaultdict(_FACTORIES.get(factory), _unpack_dict(pairs, now, allocate))
        case {"class": [module, path], "value": fields}:
            if (kind := _class_named(module, path)) is None:
                raise Invalid(f"it holds a {module}.{path}; import that before the load")
            fields = unpack(fields, now, allocate)
            return kind(fields) if issubclass(kind, Enum) else kind._make(fields)
    raise Invalid(f"it holds a value of the unknown kind {list(saved)}; use a newer release")
