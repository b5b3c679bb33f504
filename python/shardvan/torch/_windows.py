"""Passing a checkpoint through the servers one window at a time, and leaving nothing on them.

A window is a set of stored tensors, each of which stands for a piece of a saved tensor. It is
opened, filled, read and deleted before the next one.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from typing import Any, NamedTuple

from .._checkpoint import Piece, Windows
from .._errors import Error
from .._group import Group
from .._items import Assign, Pull
from .._store import Tensor
from ._agreement import distinct, together
from ._parts import Form, Part, Sizes, cut, no_part
from ._transfer import Filling, check_kept, finish, refuse

WINDOW_BYTES = 64 << 20  # for each server
_SET = "shardvan.torch/window"


class _Piece(NamedTuple):
    name: str
    whole: Form
    start: Sizes
    shape: Sizes

    @property
    def first(self) -> int:
        shape = self.whole.shape
        return sum(at * math.prod(shape[i + 1 :]) for i, at in enumerate(self.start) if at)

    @property
    def stored_name(self) -> str:
        return f"{_SET}/{self.first}/{self.name}"

    def of(self, part: Part) -> Part:
        return part if self.shape == self.whole.shape else part.within(self.start, self.shape)


def _pieces(name: str, form: Form, elements: int) -> list[_Piece]:
    return [_Piece(name, form, *box) for box in cut(form.shape, elements)]


def _pack(forms: Mapping[str, Form], limit: int) -> list[list[_Piece]]:
    """Cut the tensors into pieces, and put those into windows of at most `limit` bytes."""
    windows, room = list[list[_Piece]](), -1
    for name, form in forms.items():
        for piece in _pieces(name, form, limit // form.dtype.itemsize):
            size = Form(piece.shape, form.dtype).nbytes
            if size > room:
                windows.append([])
                room = limit
            windows[-1].append(piece)
            room -= size
    return windows


def _limit(group: Group) -> int:
    return WINDOW_BYTES * max(group.node.servers, 1)


@contextmanager
def _stored(group: Group, pieces: Sequence[_Piece], doing: str) -> Iterator[list[Tensor]]:
    """A window's stored tensors. Each opening asks the scheduler, so the workers share them out."""
    window = group.node.tensor_set(_SET, keep=1)
    try:
        with together(group, doing):
            for piece in pieces[group.index :: group.size]:
                window.tensor(piece.stored_name, piece.shape, piece.whole.dtype)
        with together(group, doing):
            tensors = {tensor.name: tensor for tensor in window.tensors()}
        yield [tensors[piece.stored_name] for piece in pieces]
    except BaseException:
        with suppress(Error):  # the first error says more
            window.delete()
        raise
    window.delete()


def _placed(tensors: Iterable[Tensor], pieces: Iterable[_Piece]) -> list[Piece]:
    return [(t, p.name, p.whole.shape, p.first) for t, p in zip(tensors, pieces, strict=True)]


def write(
    group: Group,
    path: str,
    forms: Mapping[str, Form],
    parts: Mapping[str, Part],
    everywhere: set[str],
    metadata: Mapping[str, Any],
) -> None:
    """Save the tensors `forms`. The workers take turns to send those that are `everywhere`."""
    node, windows, turn = group.node, _pack(forms, _limit(group)), 0
    with closing(Windows(node, path, len(windows))) as files:
        for pieces in windows:
            with _stored(group, pieces, "save") as tensors:
                with together(group, "save"):
                    assigns = []
                    for tensor, piece in zip(tensors, pieces, strict=True):
                        turn = (turn + 1) % group.size
                        if piece.name not in parts or (
                            piece.name in everywhere and turn != group.index
                        ):
                            part = no_part(len(piece.shape), piece.whole.dtype)
                        else:
                            part = piece.of(parts[piece.name])
                        assigns.append(Assign(tensor, part.array, part.layout))
                with together(group, "save"):
                    finish(node.post(assigns))
                last = pieces is windows[-1]
                finish(files.save(_placed(tensors, pieces), metadata if last else None))


def _pack_ties(
    pairs: Iterable[tuple[str, str]], forms: Mapping[str, Form], limit: int
) -> list[list[_Piece]]:
    """Windows that each have the same piece of two tied tensors, to compare them."""
    windows: list[list[_Piece]] = []
    for pair in pairs:
        elements = limit // sum(forms[name].dtype.itemsize for name in pair)
        pieces = (_pieces(name, forms[name], elements) for name in pair)
        windows += map(list, zip(*pieces, strict=True))
    return windows


def read(
    group: Group, path: str, generation: int, forms: Mapping[str, Form], filling: Filling
) -> None:
    """Fill each worker's targets from the checkpoint, which has the tensors `forms`.

    Before any target changes, the servers check all that is wanted, and tied targets are compared.
    """
    node, doing = group.node, f"load {path}"
    overlapping = filling.overlapping()
    mine = [list(filling.parts), sorted(overlapping), [tie[:2] for tie in filling.ties]]
    requests, limit = distinct(group, mine).values(), _limit(group)
    wanted, shared = ({name for each in requests for name in each[at]} for at in (0, 1))
    windows = _pack({name: form for name, form in forms.items() if name in wanted}, limit)
    # The tensors whose targets overlap are read a second time, to check what was filled.
    again = _pack({name: form for name, form in forms.items() if name in shared}, limit)
    pairs = sorted({(first, second) for each in requests for first, second in each[2]})
    ties = _pack_ties(pairs, forms, limit)
    checks = len(windows) > 1  # a single window is checked as it is read
    if not windows:
        filling.begin()
        return
    count = checks + len(ties) + len(windows) + len(again)
    with closing(Windows(node, path, count, generation)) as files:
        if checks:
            finish(files.load([(None, name, (), 0) for name in sorted(wanted)]))
        for first, second in ties:
            with _stored(group, [first, second], doing) as tensors:
                finish(files.load(_placed(tensors, [first, second])))
                with together(group, doing):
                    problems = [
                        tie.problem("saved")
                        for tie in filling.ties
                        if (tie.first, tie.second) == (first.name, second.name)
                        and not tie.within(first.start, first.shape).holds(tensors[0], tensors[1])
                    ]
                    refuse(problems, doing)
        for index, pieces in enumerate(windows + again):
            with _stored(group, pieces, doing) as tensors:
                finish(files.load(_placed(tensors, pieces)))
                with together(group, doing):
                    parts = [
                        (piece.name, tensor, part)
                        for tensor, piece in zip(tensors, pieces, strict=True)
                        for part in map(piece.of, filling.parts.get(piece.name, ()))
                        if part.boxes
                    ]
                    if index < len(windows):
                        pulls = [Pull(t, p.array, p.layout, convert=True) for _, t, p in parts]
                        filling.begin()
                        finish(node.post(pulls))
                    else:
                        check_kept((each for each in parts if each[0] in overlapping), None, doing)
