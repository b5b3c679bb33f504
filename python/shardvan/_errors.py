"""The library's failures as exceptions."""

from collections.abc import Sequence


class Error(RuntimeError):
    """A failure. `status` is the C code's name; `workers` and `servers` list the ranks at fault."""

    status = "SV_ESYSTEM"
    workers: Sequence[int] = ()
    servers: Sequence[int] = ()


class Invalid(Error, ValueError):
    """An argument, an array or a setting is wrong."""

    status = "SV_EINVAL"


class Timeout(Error):
    """A deadline passed. A task that was waited for goes on, and the wait can be repeated."""

    status = "SV_ETIMEDOUT"


class PeerLost(Error):
    """A peer that was needed has died, left or been cut off."""

    status = "SV_EPEERLOST"


class Cancelled(Error):
    """This worker or another cancelled the operation."""

    status = "SV_ECANCELED"


class Mismatch(Error):
    """Members of the job disagree."""

    status = "SV_EMISMATCH"


class VersionGone(Error):
    """That version is not stored."""

    status = "SV_EVERSION"


class Closed(Error):
    """The node, the group or an end of the channel has been closed."""

    status = "SV_ECLOSED"


_BY_STATUS = {kind.status: kind for kind in Error.__subclasses__()}


def is_failure(error: BaseException | None) -> bool:
    """Whether this exception at the end of a `with` block is a failure to tell peers of."""
    if isinstance(error, SystemExit):
        return bool(error.code)
    return error is not None and not isinstance(error, Closed)


def blaming(error: Error, workers: Sequence[int], servers: Sequence[int] = ()) -> Error:
    error.workers, error.servers = workers, servers
    return error


def from_status(status: str, text: bytes, workers: list[int], servers: list[int]) -> Error:
    error = _BY_STATUS.get(status, Error)(text.decode(errors="replace"))
    error.status = status
    return blaming(error, workers, servers)
