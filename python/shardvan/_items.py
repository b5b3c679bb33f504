"""The items of a call to the store, and posting them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Final

from . import _arguments, _arrays, _native
from ._arguments import Op
from ._arrays import Array, DType, Stream
from ._errors import Invalid
from ._layout import Layout
from ._task import Task

if TYPE_CHECKING:
    from ._node import Node
    from ._store import Tensor

NEWEST: Final = (1 << 64) - 1
"""In place of a version: the newest that has committed."""


class Item:
    """One tensor of a `Node.post`. It borrows its arrays, and can be posted again and again."""

    __slots__ = ("_fields", "_on_gpu", "tensor")

    def _define(
        self,
        tensor: Tensor,
        given: _native.Buffer | None,
        layout: Layout | None,
        taken: _native.Buffer | None,
        out_layout: Layout | None,
        op: Op = "sum",
        version: int = 0,
        wire_dtype: DType = None,
    ) -> None:
        given_gpu = _arrays.HOST if given is None else given.gpu
        taken_gpu = _arrays.HOST if taken is None else taken.gpu
        if given_gpu != taken_gpu and given and taken and given.size > 0 and taken.size > 0:
            raise Invalid(f"the input and the output of {tensor.name!r} are on different devices")
        self.tensor = tensor
        self._on_gpu = given_gpu != _arrays.HOST or taken_gpu != _arrays.HOST
        self._fields: _native.Item = (
            tensor._handle,
            _arguments.op_code(op),
            given,
            layout._native if layout is not None else None,
            taken,
            out_layout._native if out_layout is not None else None,
            version,
            -1 if wire_dtype is None else _arrays.dtype_code(wire_dtype),
            isinstance(self, Assign),
        )


class Push(Item):
    """Contribute an array to the tensor's next round, which all its writers do.

    Without a layout each writer gives a whole term of `op`. With `convert` the array may have
    another of float32, float16 and bfloat16 than the tensor. `wire_dtype` rounds it before sending.
    """

    __slots__ = ()

    def __init__(
        self,
        tensor: Tensor,
        array: Array,
        layout: Layout | None = None,
        *,
        op: Op = "sum",
        convert: bool = False,
        wire_dtype: DType = None,
    ) -> None:
        given = tensor._borrow(array, layout, False, convert)
        self._define(tensor, given, layout, None, None, op, 0, wire_dtype)


class Assign(Item):
    """A `Push` that sets the value, and takes no step. Without a layout each writer has the whole.

    With `convert`, a float32 array gives a 16-bit tensor's master weights all their digits.
    """

    __slots__ = ()

    def __init__(
        self, tensor: Tensor, array: Array, layout: Layout | None = None, *, convert: bool = False
    ) -> None:
        self._define(tensor, tensor._borrow(array, layout, False, convert), layout, None, None)


class Pull(Item):
    """Read a stored version into `out`: without a layout, the whole tensor.

    `version` is a number, which is waited for, or `NEWEST`. By default it is this worker's last
    push, or the newest if it has made none.
    """

    __slots__ = ()

    def __init__(
        self,
        tensor: Tensor,
        out: Array,
        layout: Layout | None = None,
        *,
        version: int | None = None,
        convert: bool = False,
    ) -> None:
        number = 0 if version is None else _arguments.integer(version, "version", 1, NEWEST)
        taken = tensor._borrow(out, layout, True, convert)
        self._define(tensor, None, None, taken, layout, version=number)


class PushPull(Item):
    """A `Push` that also receives the round's result: in `out`, or else in place.

    The result is the whole tensor, or this worker's part in `out_layout`.
    """

    __slots__ = ()

    def __init__(
        self,
        tensor: Tensor,
        array: Array,
        layout: Layout | None = None,
        *,
        out: Array = None,
        out_layout: Layout | None = None,
        op: Op = "sum",
        convert: bool = False,
        wire_dtype: DType = None,
    ) -> None:
        taken = tensor._borrow(array if out is None else out, out_layout, True, convert)
        given = taken if out is None else tensor._borrow(array, layout, False, convert)
        if layout is not None and not isinstance(layout, Layout):
            raise Invalid(f"the layout is a {type(layout).__name__}; name an output with out=")
        self._define(tensor, given, layout, taken, out_layout, op, 0, wire_dtype)


def checked(item: Item) -> Item:
    """An item of the user's, who may have made it long ago."""
    if not isinstance(item, Item):
        raise Invalid(f"{item!r} is not a Push, Pull, PushPull or Assign")
    for buffer in item._fields[2], item._fields[4]:
        if buffer is not None:
            buffer.check_storage(f"an array of {item.tensor.name!r}")
    return item


def post(node: Node, items: Iterable[Item], stream: Stream) -> Task:
    fields, on_gpu = [], False
    for item in items:
        fields.append(item._fields)
        on_gpu |= item._on_gpu
    handle = _arrays.stream_handle(stream, node._gpu) if on_gpu else 0
    return Task(node._running, node._native.post(fields, handle), fields, len(fields))
