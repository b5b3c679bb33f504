"""How the workers of one call learn what the others have, and fail together.

A wait that times out cancels its round. A late worker then fails at that same round, so the next
call's rounds meet each other.
"""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from .._errors import Error, blaming
from .._group import Group
from .._node import Node
from . import _world
from ._transfer import finish

_KINDS = {kind.__name__: kind for kind in Error.__subclasses__()}


def chosen(node: Node | None) -> Node:
    return _world.node() if node is None else node


def group_of(node: Node, ranks: Sequence[int] | None) -> Group:
    """The group of these workers, or of all, that this package's calls share."""
    groups: dict[tuple[int, ...], Group] = vars(node).setdefault("_torch_groups", {})
    members = tuple(sorted(ranks or range(node.size)))
    if members not in groups:
        groups[members] = node.group(members)
    return groups[members]


def digest(value: Any) -> bytes:
    """16 bytes that stand for a JSON value."""
    return hashlib.sha256(json.dumps(value).encode()).digest()[:16]


def broadcast(group: Group, value: Any, root: int = 0) -> Any:
    """Give every member the root's JSON value."""
    text = bytearray(json.dumps(value).encode() if group.index == root else b"")
    size = np.array([len(text)], np.int64)
    finish(group.broadcast(size, root))
    text = text or bytearray(int(size[0]))
    finish(group.broadcast(text, root))
    return json.loads(text)


def distinct(group: Group, value: Any) -> dict[int, Any]:
    """The members' JSON values, each under the index of the first member that has it.

    Most members have the same, which then travels once.
    """
    digests = np.empty((group.size, 16), np.uint8)
    finish(group.all_gather(np.frombuffer(digest(value), np.uint8), digests))
    firsts = np.unique(digests, axis=0, return_index=True)[1]
    return {root: broadcast(group, value, root) for root in sorted(firsts.tolist())}


def _first_failure(group: Group, doing: str, error: Exception | None) -> Error | None:
    first = np.array([group.size if error is None else group.index], np.int64)
    finish(group.all_reduce(first, "min"))
    if (index := int(first[0])) == group.size:
        return None
    kind, text = broadcast(group, [type(error).__name__, str(error)], index)
    why = f" {text}".removeprefix(f" cannot {doing}:")
    failure = _KINDS.get(kind, Error)(f"worker {group.ranks[index]} failed to {doing}:{why}")
    return blaming(failure, [group.ranks[index]])


@contextmanager
def together(group: Group, doing: str) -> Iterator[None]:
    """If the block raises on one member, it raises on all, with that member's reason."""
    try:
        yield
    except Exception as error:
        with suppress(Error):
            _first_failure(group, doing, error)
        raise
    if (failure := _first_failure(group, doing, None)) is not None:
        raise failure
