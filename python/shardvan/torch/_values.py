"""Hyperparameters and other small Python values as JSON, and back with their types."""

import math
from typing import Any

import numpy as np
import torch

from .._errors import Invalid


def to_json(value: Any, what: str) -> Any:
    """What JSON lacks becomes an object whose first key says what it is."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list | tuple):
        parts = [to_json(part, what) for part in value]
        return parts if isinstance(value, list) else {"tuple": parts}
    if isinstance(value, dict):
        return {"dict": [to_json(list(pair), what) for pair in value.items()]}
    if isinstance(value, torch.Tensor) and value.numel() == 1:
        dtype = str(value.dtype).removeprefix("torch.")
        return {"tensor": to_json(value.tolist(), what), "dtype": dtype}
    raise Invalid(
        f"{what} holds a {type(value).__name__}; only numbers, strings, None, tensors of one "
        "element, and lists, tuples and dicts of those can be saved there"
    )


def from_json(saved: Any) -> Any:
    match saved:
        case [*parts]:
            return [from_json(part) for part in parts]
        case {"float": text}:
            return float(text)
        case {"tuple": parts}:
            return tuple(from_json(parts))
        case {"dict": pairs}:
            return dict(from_json(pairs))
        case {"tensor": numbers, "dtype": dtype}:
            return torch.tensor(from_json(numbers), dtype=getattr(torch, dtype), device="cpu")
    return saved
