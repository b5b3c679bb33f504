"""A worker's membership of a job."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakValueDictionary

from . import _arguments, _arrays, _checkpoint, _items, _linger, _native, _optimizer
from ._arguments import Shape
from ._arrays import DType, Stream
from ._checkpoint import Folder, Load
from ._errors import Invalid, Mismatch
from ._exchange import Channel
from ._group import Group
from ._items import Item
from ._member import WORKER, Options, Peer, variable
from ._optimizer import Optimizer
from ._service import Scheduler
from ._store import SetNotes, Tensor, TensorSet
from ._task import Running, Task

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Stats(NamedTuple):
    """Counters since the node opened."""

    pushed_bytes: int
    pulled_bytes: int
    staged_bytes: int
    """Copied by this node, because a van could not reach them."""
    nccl_calls: int


class Node(Peer):
    """One worker of a job, which has `size` of them. `init` and `connect` open one.

    Opening one directly needs a scheduler's address, and returns when the whole job has joined.
    """

    def _prepare(self) -> None:
        super()._prepare()
        self._hosted: Scheduler | None = None
        self._has_joined = self._is_ending = False
        self._patience = math.inf  # seconds for which an exit waits for the other workers
        self._tensors: WeakValueDictionary[int, Tensor] = WeakValueDictionary()
        self._set_notes: dict[str, SetNotes] = defaultdict(SetNotes)
        self._running = Running(self._native)
        self._before_close: set[Callable[[bool], None]] = set()  # each is told if it is `failing`

    def __init__(self, **options: Unpack[Options]) -> None:
        super().__init__(WORKER, options)
        self.size = self.workers
        self.restarted = self._native.restarted()
        """Whether it has joined a running job, in place of an earlier process of its rank."""
        self.scheduler = options.get("scheduler") or variable("SHARDVAN_SCHEDULER")
        self._running.gpu = self._gpu
        self._has_joined = True

    def __repr__(self) -> str:
        return f"<Node: worker {self.rank} of {self.size}, with {self.servers} servers>"

    def _close(self, failing: bool) -> None:
        if self._native.is_called_here() or self._is_ending:  # in a signal's handler
            self._leave(failing)
            return
        self._is_ending = True
        hosted = self._hosted
        with ExitStack() as steps:
            if hosted is not None:
                steps.callback(hosted._close, failing)
            with ExitStack() as ending:
                ending.callback(self._native.end_embedded)
                try:
                    for prepare in list(self._before_close):
                        prepare(failing)
                finally:
                    self._leave(failing)
                if failing or not self._has_joined:
                    return
                scheduler = None if hosted is None else hosted._native
                lingering = _linger.begin(self._native, scheduler, self.scheduler, self._patience)
                ending.pop_all()
            _linger.await_briefly(lingering)

    def _leave(self, failing: bool) -> None:
        if failing and self._has_joined:
            self._native.mark_failed()
        super()._close(failing)
        if self._native.calls == 0:
            self._running.tasks.clear()
            self._tensors.clear()

    def _tensor_at(self, handle: _native.Tensor) -> Tensor:
        known = self._tensors.get(handle.address)
        return known or self._tensors.setdefault(handle.address, Tensor(self, handle))

    def _open_tensor(
        self,
        name: str,
        shape: Shape | None,
        dtype: DType,
        keep: int,
        writers: Iterable[int] | None,
        set_handle: _native.Set | None,
        optimizer: Optimizer | None,
    ) -> Tensor:
        if optimizer is not None and shape is None:
            raise Invalid(f"{name!r} has an optimizer but no shape; give both, or neither")
        handle = self._native.open_tensor(
            _arguments.text(name, "the name"),
            None if shape is None else _arguments.sizes(shape, "the shape"),
            _arrays.dtype_code(dtype),
            _arguments.integer(keep, "keep"),
            _arguments.ranks(writers),
            set_handle,
            None if optimizer is None else _optimizer.to_native(optimizer),
        )
        return self._tensor_at(handle)

    def _list_tensors(self, set_handle: _native.Set | None) -> list[Tensor]:
        return [self._tensor_at(handle) for handle in self._native.list_tensors(set_handle)]

    def tensor(
        self,
        name: str,
        shape: Shape | None = None,
        dtype: DType = None,
        *,
        keep: int | None = None,
        writers: Iterable[int] | None = None,
        optimizer: Optimizer | None = None,
    ) -> Tensor:
        """Open a tensor by name. The first worker defines it; without a shape, wait for that.

        By default it is float32, servers store 2 versions, and every worker is a writer. With
        `keep` 0 only `push_pull` gives results. With an `optimizer`, `assign` sets the weights and
        a push is a gradient.
        """
        writers = _arguments.ranks(writers)
        options = "float32" if dtype is None else dtype, 2 if keep is None else keep, writers
        tensor = self._open_tensor(name, shape, *options, None, optimizer)
        if shape is None and (
            (dtype is not None and _arrays.dtype_code(dtype) != tensor._dtype)
            or keep not in (None, tensor.keep)
            or (writers is not None and sorted(writers) != [*(tensor.writers or range(self.size))])
        ):
            raise Mismatch(
                f"{name!r} is {tensor.dtype} with keep {tensor.keep} and writers "
                f"{tensor.writers or 'all'}; open it alike everywhere, or by its name alone"
            )
        return tensor

    def tensors(self) -> list[Tensor]:
        """All that any worker has opened so far, in that order."""
        return self._list_tensors(None)

    def tensor_set(
        self,
        name: str,
        *,
        keep: int = 2,
        writers: Iterable[int] | None = None,
        lease: float | None = None,
    ) -> TensorSet:
        """Define a set, or open it with the same options.

        `lease` is how many seconds a reader can hold up its writers.
        """
        handle = self._native.open_set(
            _arguments.text(name, "the name"),
            _arguments.integer(keep, "keep"),
            _arguments.ranks(writers),
            _arguments.milliseconds(lease),
        )
        return TensorSet(self, name, handle)

    def find_set(self, name: str) -> TensorSet:
        """Wait until another worker has defined a set, and open it."""
        handle = self._native.open_set(_arguments.text(name, "the name"), None, None, 0)
        return TensorSet(self, name, handle)

    def post(self, items: Iterable[Item], *, stream: Stream = None) -> Task:
        """Start any number of `Push`, `Pull`, `PushPull` and `Assign` items as one task.

        GPU arrays are used after the work now on `stream`, by default PyTorch's current one.
        """
        return _items.post(self, list(map(_items.checked, items)), stream)

    def save(
        self, folder: Folder, metadata: Mapping[str, Any] | None = None, *, prefix: str = ""
    ) -> Task:
        """Save the stored tensors and their optimizers, as they are after the pushes so far.

        All workers call this. Later pushes wait for it. Worker 0's `metadata` is kept, as JSON.
        A `prefix` chooses the tensors whose names begin with it, and the saved names lack it.
        """
        return _checkpoint.save(self, folder, metadata, prefix)

    def load(self, folder: Folder, *, prefix: str = "") -> Load:
        """Load the stored tensors that are open, or those with the `prefix`, from a checkpoint.

        All workers call this, and wait for it before they push or open tensors again. If the
        checkpoint is at fault, nothing changes.
        """
        return _checkpoint.load(self, folder, prefix)

    def group(self, ranks: Iterable[int] | None = None) -> Group:
        """Open a group of these workers, or of all. Only members call this, and none waits.

        A worker's n-th group of a list meets the others' n-th.
        """
        return Group(self, ranks)

    def channel(
        self,
        name: str,
        *,
        request_bytes: int,
        answer_bytes: int,
        depth: int = 1,
        workers: Iterable[int] | None = None,
        servers: Iterable[int] | None = None,
        device: Any = "cpu",
        spin: float | None = None,
        trace_calls: int = 0,
    ) -> Channel:
        """Open this worker's end of a channel, and wait for its servers to open theirs.

        All ends agree on the capacities, the `depth` and the members, which by default are all.
        `spin` is how many seconds this end polls before it sleeps.
        """
        sizes = depth, request_bytes, answer_bytes
        return Channel(self, name, sizes, workers, servers, device, None, spin, trace_calls)

    def barrier(self) -> None:
        """Wait until every worker has called this as many times."""
        self._native.barrier()

    def recover(self) -> None:
        """Start afresh after a failure, with all workers, once those that died are restarted.

        It fails this worker's tasks and channels. Then each one's next push meets the others' next.
        """
        self._native.recover()

    def put(self, key: str, value: bytes) -> None:
        """Set an entry of the job's key-value table, of up to 64 KiB."""
        self._native.put(_arguments.text(key, "the key"), bytes(memoryview(value)))

    def get(self, key: str) -> bytes:
        """Wait until the key has a value, and return it."""
        return self._native.get(_arguments.text(key, "the key"))

    def delete(self, key: str) -> None:
        """Remove a key from the table, if it is there. One worker's call does so for all."""
        self._native.delete_key(_arguments.text(key, "the key"))

    def van(self, server: int) -> str:
        """The van that leads to a server: "shm", "rdma" or "tcp"."""
        if self.servers == 0:
            raise Invalid("the job has no servers")
        return self._native.van(_arguments.integer(server, "the server", 0, self.servers - 1))

    def stats(self) -> Stats:
        """What this node has moved so far."""
        return Stats(*self._native.stats())
