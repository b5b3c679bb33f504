"""The items of a call to the store, and posting them."""

from __future__ import annotations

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


_SUM = _arguments.op_code("sum")


def _op_code(op: Op, layout: Layout | None) -> int:
    """Refuse an op that differs from the layout's. The library would take "sum" as no choice."""
    code = _arguments.op_code(op)
    if layout is not None and code != layout._native.op:
        raise Invalid(
            f"op is {op!r}, but {layout} has {_native.ops[layout._native.op]!r}; "
            "give the op in the layout"
        )
    return code


def _fields(
    tensor: Tensor,
    given: _native.Buffer | None,
    layout: Layout | None,
    taken: _native.Buffer | None,
    out_layout: Layout | None,
    op: Op | None = None,
    version: int = 0,
    wire_dtype: DType = None,
    assigns: bool = False,
    ordered: bool = False,
) -> _native.Item:
    return (
        tensor._handle,
        _SUM if op is None else _op_code(op, layout),
        given,
        layout._native if layout is not None else None,
        taken,
        out_layout._native if out_layout is not None else None,
        version,
        -1 if wire_dtype is None else _arrays.dtype_code(wire_dtype),
        assigns,
        ordered,
    )


# A tensor's own methods call these four too, since making an Item would add a microsecond.


def push(
    tensor: Tensor,
    array: Array,
    layout: Layout | None,
    op: Op | None,
    convert: bool,
    wire_dtype: DType,
) -> _native.Item:
    given = tensor._borrow(array, layout, False, convert)
    return _fields(tensor, given, layout, None, None, op, 0, wire_dtype)


def assign(tensor: Tensor, array: Array, layout: Layout | None, convert: bool) -> _native.Item:
    given = tensor._borrow(array, layout, False, convert)
    return _fields(tensor, given, layout, None, None, assigns=True)


def pull(
    tensor: Tensor, out: Array, layout: Layout | None, version: int | None, convert: bool
) -> _native.Item:
    number = 0 if version is None else _arguments.integer(version, "version", 1, NEWEST)
    taken = tensor._borrow(out, layout, True, convert)
    return _fields(tensor, None, None, taken, layout, version=number)


def push_pull(
    tensor: Tensor,
    array: Array,
    layout: Layout | None,
    out: Array,
    out_layout: Layout | None,
    op: Op | None,
    convert: bool,
    wire_dtype: DType,
    ordered: bool,
) -> _native.Item:
    given = taken = tensor._borrow(array if out is None else out, out_layout, True, convert)
    if out is not None:
        given = tensor._borrow(array, layout, False, convert)
        if given.gpu != taken.gpu and given.size > 0 and taken.size > 0:
            raise Invalid(f"the input and the output of {tensor.name!r} are on different devices")
    elif layout is not None and not isinstance(layout, Layout):
        raise Invalid(f"the layout is a {type(layout).__name__}; name an output with out=")
    return _fields(
        tensor, given, layout, taken, out_layout, op, 0, wire_dtype, False, bool(ordered)
    )


class Item:
    """One tensor of a `Node.post`. It borrows its arrays, and can be posted again and again."""

    __slots__ = ("_fields", "tensor")
    _fields: _native.Item
    tensor: Tensor


class Push(Item):
    """Contribute an array to the tensor's next round, which all its writers do.

    Without a layout each writer gives a whole term of `op`, by default "sum"; a layout has its
    own op. With `convert` the array may have another of float32, float16 and bfloat16 than the
    tensor. `wire_dtype` rounds it before sending.
    """

    __slots__ = ()

    def __init__(
        self,
        tensor: Tensor,
        array: Array,
        layout: Layout | None = None,
        *,
        op: Op | None = None,
        convert: bool = False,
        wire_dtype: DType = None,
    ) -> None:
        self.tensor, self._fields = tensor, push(tensor, array, layout, op, convert, wire_dtype)


class Assign(Item):
    """A `Push` that sets the value, and takes no step. Without a layout it is the first writer's.

    With `convert`, a float32 array gives a 16-bit tensor's master weights all their digits.
    """

    __slots__ = ()

    def __init__(
        self, tensor: Tensor, array: Array, layout: Layout | None = None, *, convert: bool = False
    ) -> None:
        self.tensor, self._fields = tensor, assign(tensor, array, layout, convert)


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
        self.tensor, self._fields = tensor, pull(tensor, out, layout, version, convert)


class PushPull(Item):
    """A `Push` that also receives the round's result: in `out`, or else in place.

    The result is the whole tensor, or this worker's part in `out_layout`.

    With `ordered`, on a tensor with `keep=0`, the writers promise to post such items in one order.
    GPU arrays are then handled as by a group's collective: the call is put on a stream whole, and
    can be captured in a CUDA graph. A breach of the order raises `Mismatch`.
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
        op: Op | None = None,
        convert: bool = False,
        wire_dtype: DType = None,
        ordered: bool = False,
    ) -> None:
        self.tensor = tensor
        self._fields = push_pull(
            tensor, array, layout, out, out_layout, op, convert, wire_dtype, ordered
        )


def checked(item: Item) -> _native.Item:
    """An item's fields. Its arrays are checked again, since it may have been made long ago."""
    if not isinstance(item, Item):
        raise Invalid(f"{item!r} is not a Push, Pull, PushPull or Assign")
    for buffer in item._fields[2], item._fields[4]:
        if buffer is not None:
            buffer.check_storage(item.tensor._array_names[buffer is item._fields[4]])
    return item._fields


def post(node: Node, items: list[_native.Item], stream: Stream) -> Task:
    native = node._native.post(items, _arrays.stream_handle(stream, node._gpu))
    return Task(node._running, native, items, len(items))
