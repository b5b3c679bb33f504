"""Saving, loading and describing checkpoints."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from . import _arguments, _native
from ._errors import Invalid
from ._task import Task

if TYPE_CHECKING:
    from ._node import Node
    from ._store import Tensor

Folder = _arguments.PathName
Piece = tuple["Tensor | None", str, tuple[int, ...], int]


class Load(Task):
    """The task of `Node.load`."""

    __slots__ = ()

    @property
    def metadata(self) -> dict[str, Any] | None:
        """What was saved with the checkpoint; None unless the task has succeeded."""
        found: dict[str, Any] | None = json.loads(self._native.metadata())
        return found


def metadata_text(metadata: Mapping[str, Any] | None) -> str:
    if metadata is not None and not isinstance(metadata, Mapping):
        raise Invalid(f"the metadata is a {type(metadata).__name__}, not a dict")
    try:
        return json.dumps(dict(metadata or {}), allow_nan=False)
    except (TypeError, ValueError) as error:
        raise Invalid(f"the metadata is not JSON: {error}") from None


def save(node: Node, folder: Folder, metadata: Mapping[str, Any] | None, prefix: str) -> Task:
    path, prefix = _arguments.path(folder, "the folder"), _arguments.text(prefix, "the prefix")
    try:
        text = metadata_text(metadata)
    except Invalid:
        with suppress(Invalid):  # the library refuses this too, and tells the other workers
            node._native.checkpoint(path, prefix, "null")
        raise
    native = node._native.checkpoint(path, prefix, text)
    return Task(node._running, native, None, 0)


def load(node: Node, folder: Folder, prefix: str) -> Load:
    native = node._native.checkpoint(
        _arguments.path(folder, "the folder"), _arguments.text(prefix, "the prefix"), None
    )
    return Load(node._running, native, None, 0)


class Windows:
    """A save or load in `count` calls, as `sv_windows` in the C headers. Close it afterwards.

    A piece is a stored tensor, and the name, shape and first element of the saved one.
    """

    def __init__(self, node: Node, folder: Folder, count: int, generation: int = 0) -> None:
        self._node, self._path = node, _arguments.path(folder, "the folder")
        self._native, self._generation = _native.Windows(count), generation

    def _start(self, pieces: Sequence[Piece], metadata: str | None) -> Task:
        listed: list[Any] = [
            (None if t is None else t._handle, name, shape, at) for t, name, shape, at in pieces
        ]
        native = self._node._native.checkpoint_window(
            self._path, self._native, listed, metadata, self._generation
        )
        return Task(self._node._running, native, None, 0)

    def save(self, pieces: Sequence[Piece], metadata: Mapping[str, Any] | None) -> Task:
        return self._start(pieces, metadata_text(metadata))

    def load(self, pieces: Sequence[Piece]) -> Task:
        """Where the pieces have None for their tensors, the files are only checked."""
        return self._start(pieces, None)

    def close(self) -> None:
        self._native.close()


def describe_checkpoint(folder: Folder) -> dict[str, Any]:
    """What `shardvan checkpoint show --json` prints. It needs no job."""
    found: dict[str, Any] = json.loads(
        _native.describe_checkpoint(_arguments.path(folder, "the folder"))
    )
    return found
