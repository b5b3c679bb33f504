"""The store: named tensors, their sets, and the items of a call."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Final

from . import _arguments, _arrays, _native, _optimizer
from ._arguments import Op, Shape
from ._arrays import Array, DType, Stream
from ._errors import Closed, Invalid
from ._layout import Layout
from ._optimizer import Optimizer
from ._task import Task

if TYPE_CHECKING:
    from ._group import Group
    from ._node import Node

NEWEST: Final = (1 << 64) - 1
"""In place of a version: the newest that has committed."""


class Tensor:
    """A named tensor that is sharded over the servers. `Node.tensor` opens one."""

    def __init__(self, node: Node, handle: _native.Tensor) -> None:
        described = node._native.describe_tensor(handle)
        name, shape, self._dtype, nbytes, keep, writers, self._has_optimizer = described
        self._handle = handle
        self.node = node
        self.name = name.decode(errors="replace")
        self.shape = tuple(shape)
        self.dtype = _arrays.DTYPE_NAMES[self._dtype]
        self.nbytes = nbytes
        self.keep = keep
        self.writers = None if writers is None else tuple(writers)
        self._array_names = f"the input of {self.name!r}", f"the output of {self.name!r}"

    def __repr__(self) -> str:
        return f"<Tensor {self.name!r}: {self.dtype} {self.shape}>"

    def _borrow(
        self, array: Array, layout: Layout | None, writes: bool, convert: bool
    ) -> _native.Buffer:
        name = self._array_names[writes]
        if layout is not None and not isinstance(layout, Layout):
            raise Invalid(f"the layout of {name} is a {type(layout).__name__}, not a Layout")
        buffer = _arrays.borrow(array, name, writes, self.node._gpu)
        if buffer.dtype != self._dtype and not convert:
            raise Invalid(
                f"{name} has dtype {_arrays.DTYPE_NAMES[buffer.dtype]}, not {self.dtype}; between "
                "float32, float16 and bfloat16, convert=True has the servers convert it"
            )
        # An array of other axes is taken as a flat buffer, and only its size is checked.
        local = self.shape
        has_box = len(local) > 1 and (layout is None or layout._one_box)
        if has_box and len(shape := buffer.shape) == len(local):
            if layout is not None:
                local = layout._native.local_part(local, self.node.rank)[2]
            if shape != local and buffer.size > 0:
                raise Invalid(f"{name} has shape {shape}, not {local}")
        return buffer

    def push(
        self,
        array: Array,
        layout: Layout | None = None,
        *,
        op: Op = "sum",
        convert: bool = False,
        wire_dtype: DType = None,
        stream: Stream = None,
    ) -> Task:
        """Contribute to the next round. See `Push`."""
        item = Push(self, array, layout, op=op, convert=convert, wire_dtype=wire_dtype)
        return post(self.node, (item,), stream)

    def pull(
        self,
        out: Array,
        layout: Layout | None = None,
        *,
        version: int | None = None,
        convert: bool = False,
        stream: Stream = None,
    ) -> Task:
        """Read a stored version. See `Pull`."""
        item = Pull(self, out, layout, version=version, convert=convert)
        return post(self.node, (item,), stream)

    def push_pull(
        self,
        array: Array,
        layout: Layout | None = None,
        *,
        out: Array = None,
        out_layout: Layout | None = None,
        op: Op = "sum",
        convert: bool = False,
        wire_dtype: DType = None,
        stream: Stream = None,
    ) -> Task:
        """Contribute, and receive that round's result. See `PushPull`."""
        item = PushPull(
            self,
            array,
            layout,
            out=out,
            out_layout=out_layout,
            op=op,
            convert=convert,
            wire_dtype=wire_dtype,
        )
        return post(self.node, (item,), stream)

    def assign(
        self,
        array: Array,
        layout: Layout | None = None,
        *,
        convert: bool = False,
        stream: Stream = None,
    ) -> Task:
        """Set the value, where a push would step the optimizer. See `Assign`."""
        return post(self.node, (Assign(self, array, layout, convert=convert),), stream)

    @property
    def optimizer(self) -> Optimizer | None:
        """Its optimizer, with the numbers that this worker's next push will use."""
        if not self._has_optimizer:
            return None
        return _optimizer.from_native(self.node._native.optimizer(self._handle))

    def tune(self, **numbers: Any) -> None:
        """Change `lr` or other numbers of the optimizer. All writers do so before the same push."""
        now = _optimizer.from_native(self.node._native.optimizer(self._handle))
        if unknown := [name for name in numbers if name not in vars(now)]:
            raise Invalid(f"{type(now).__name__} has no {unknown[0]}, but {', '.join(vars(now))}")
        self.node._native.tune(self._handle, _optimizer.to_native(replace(now, **numbers)))

    @property
    def steps(self) -> int:
        """How many steps the optimizer has taken. Set it for state that comes from elsewhere."""
        return self.node._native.steps(self._handle)

    @steps.setter
    def steps(self, steps: int) -> None:
        self.node._native.set_steps(self._handle, _arguments.size(steps, "steps"))

    def state(self, name: str) -> Tensor:
        """A part of the optimizer's state, or a 16-bit tensor's "master" weights.

        It is a float32 tensor without versions, which writers `assign` and `pull` in any layout.
        """
        native = self.node._native
        return self.node._tensor_at(
            native.open_state(self._handle, _arguments.text(name, "the name"))
        )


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


class TensorSet:
    """Tensors that are published together, as one version. `Node.tensor_set` opens one.

    A call that pushes one of them must push them all, and the pulls of one call read one version.
    """

    def __init__(self, node: Node, name: str, handle: _native.Set) -> None:
        self.node, self.name, self._handle = node, name, handle

    def tensor(
        self,
        name: str,
        shape: Shape,
        dtype: DType = "float32",
        *,
        optimizer: Optimizer | None = None,
    ) -> Tensor:
        """Open a tensor of the set, which decides its `keep` and `writers`."""
        return self.node._open_tensor(name, shape, dtype, 2, None, self._handle, optimizer)

    def tensors(self) -> list[Tensor]:
        """Those that any worker has opened so far, in that order."""
        return self.node._list_tensors(self._handle)

    def acquire(
        self, newer_than: int = 0, *, group: Group | None = None, timeout: float | None = None
    ) -> int:
        """Wait for a version above `newer_than`, and hold it for pulls that name it.

        With a group, every member calls this, and all get the same version or all fail. It is held
        until `release` or the next acquire, or until writers have waited for it for one lease.
        """
        return self.node._native.acquire(
            self._handle,
            None if group is None else group._handle,
            _arguments.size(newer_than, "newer_than"),
            _arguments.milliseconds(timeout),
        )

    def release(self) -> None:
        """Let the writers drop the version that was acquired."""
        self.node._native.release(self._handle)

    @contextmanager
    def holding(
        self, newer_than: int = 0, *, group: Group | None = None, timeout: float | None = None
    ) -> Iterator[int]:
        """`acquire` and `release` around a `with` block, which gets the version."""
        version = self.acquire(newer_than, group=group, timeout=timeout)
        try:
            yield version
        finally:
            with suppress(Closed):
                self.release()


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
