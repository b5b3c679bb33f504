"""The store: named tensors and their sets."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from . import _arguments, _arrays, _items, _native, _optimizer
from ._arguments import Op, Shape
from ._arrays import Array, DType, Stream
from ._errors import Closed, Invalid
from ._layout import Layout
from ._optimizer import Optimizer
from ._task import Task

if TYPE_CHECKING:
    from ._group import Group
    from ._node import Node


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
        buffer = _native.borrow(array, name, writes, self.node._gpu)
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
        op: Op | None = None,
        convert: bool = False,
        wire_dtype: DType = None,
        stream: Stream = None,
    ) -> Task:
        """Contribute to the next round. See `Push`."""
        item = _items.push(self, array, layout, op, convert, wire_dtype)
        return _items.post(self.node, [item], stream)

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
        item = _items.pull(self, out, layout, version, convert)
        return _items.post(self.node, [item], stream)

    def push_pull(
        self,
        array: Array,
        layout: Layout | None = None,
        *,
        out: Array = None,
        out_layout: Layout | None = None,
        op: Op | None = None,
        convert: bool = False,
        wire_dtype: DType = None,
        ordered: bool = False,
        stream: Stream = None,
    ) -> Task:
        """Contribute, and receive that round's result. See `PushPull`."""
        item = _items.push_pull(
            self, array, layout, out, out_layout, op, convert, wire_dtype, ordered
        )
        return _items.post(self.node, [item], stream)

    def assign(
        self,
        array: Array,
        layout: Layout | None = None,
        *,
        convert: bool = False,
        stream: Stream = None,
    ) -> Task:
        """Set the value, where a push would step the optimizer. See `Assign`."""
        return _items.post(self.node, [_items.assign(self, array, layout, convert)], stream)

    def delete(self) -> None:
        """Free it on the servers, with its optimizer's state. Every worker of the job calls this.

        It waits for this worker's tasks on the tensor, but for no other worker. The name can be
        opened again at once. An attached worker gives up only its own handle.
        """
        self.node._native.delete_tensor(self._handle)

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


@dataclass
class SetNotes:
    """What a node remembers of a set, until that is deleted."""

    held: int = 0  # the version that was acquired
    weight_sync: Any = None  # what shardvan.torch.publish and fetch keep between calls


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

    def delete(self) -> None:
        """Delete the set and all its tensors, as `Tensor.delete` does."""
        self.node._native.delete_set(self._handle)
        self.node._set_notes.pop(self.name, None)

    def acquire(
        self, newer_than: int = 0, *, group: Group | None = None, timeout: float | None = None
    ) -> int:
        """Wait for a version above `newer_than`, and hold it for pulls that name it.

        With a group, every member calls this, and all get the same version or all fail. It is held
        until `release` or the next acquire, or until writers have waited for it for one lease.
        """
        limits = _arguments.size(newer_than, "newer_than"), _arguments.milliseconds(timeout)
        notes, members = self.node._set_notes[self.name], None if group is None else group._handle
        notes.held = 0
        notes.held = self.node._native.acquire(self._handle, members, *limits)
        return notes.held

    def release(self) -> None:
        """Let the writers drop the version that was acquired."""
        self.node._set_notes[self.name].held = 0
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
