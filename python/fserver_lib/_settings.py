"""Reading StepMesh's variables."""

import ipaddress
import os
import socket
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import shardvan as sv
from shardvan import _arguments
from shardvan._member import integer_variable, variable

_ROLES = ("worker", "server", "scheduler")
_WITH_RDMA = ("on", "ibverbs", "ucx", "fabric", "multivan")
_WITHOUT_RDMA = ("off", "zmq")


class Settings(NamedTuple):
    role: str
    rank: int  # among all instances of the role, as shardvan counts
    workers: int  # the counts are of instances too
    servers: int
    group_size: int
    gpu: int
    options: sv.Options  # what every member of this process needs to reach the job

    def ranks(self, role: str, all_instances: bool = False) -> range:
        """Of a role's instances: those with this one's index in their groups, or all."""
        count = self.workers if role == "worker" else self.servers
        if all_instances:
            return range(count)
        return range(self.rank % self.group_size, count, self.group_size)


def adopt_launch() -> None:
    """Under `shardvan launch`, give the variables that StepMesh's scripts would have set."""
    address, role = variable("SHARDVAN_SCHEDULER"), variable("SHARDVAN_ROLE")
    if address is None or role is None or variable("DMLC_PS_ROOT_URI"):
        return
    host, _, port = address.removeprefix("tcp://").rpartition(":")  # IPv6 keeps its brackets
    gpu = str(_gpu("SHARDVAN_GPU"))
    adopted = {
        "DMLC_ROLE": role,
        "DMLC_PS_ROOT_URI": host,
        "DMLC_PS_ROOT_PORT": port,
        "DMLC_NUM_WORKER": variable("SHARDVAN_WORKERS"),
        "DMLC_NUM_SERVER": variable("SHARDVAN_SERVERS"),
        "DMLC_NODE_RANK": variable("SHARDVAN_RANK"),
        "DMLC_GROUP_SIZE": "1",
        "DMLC_RANK_OFFSET": f"-{gpu}",
        "STEPMESH_GPU": gpu,
    }
    os.environ.update({name: value for name, value in adopted.items() if value is not None})


def _text(name: str) -> str:
    value = variable(name)
    if value is None:
        raise sv.Invalid(f"{name} is not set; every process of the job needs it")
    return value


def _number(name: str, low: int | None, default: int | None = None) -> int:
    if default is not None and variable(name) is None:
        return default
    _text(name)  # refuses one that is not set
    number = integer_variable(name)
    if low is not None and number < low:
        raise sv.Invalid(f"{name} is {number}; it must be at least {low}")
    return number


def _choice(name: str, choices: tuple[str, ...], default: str) -> str:
    return _arguments.choice(variable(name) or default, name, choices)


def _gpu(name: str) -> int:
    """The index of the GPU that a variable names, or 0 if it names none."""
    return max(_arguments.device(variable(name) or 0, name), 0)


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host.lower() == "localhost"


def _nics_of(interface: str) -> str | None:
    """The RDMA devices behind a network interface, as a list for the option nic."""
    names = []
    for device in sorted(Path(variable("SHARDVAN_SYSFS") or "/sys").glob("class/infiniband/*")):
        interfaces = [path.name for path in device.glob("device/net/*")]
        for path in device.glob("ports/*/gid_attrs/ndevs/0"):  # a bond appears only here
            with suppress(OSError):  # InfiniBand ports have the file, and refuse to read it
                interfaces.append(path.read_text().strip())
        if interface in interfaces:
            names.append(device.name)
    return "=" + ",".join(names) if names else None


def _options() -> sv.Options:
    """A SHARDVAN_ variable overrides its StepMesh counterpart."""
    host, port = _text("DMLC_PS_ROOT_URI").strip("[]"), _number("DMLC_PS_ROOT_PORT", 1)
    options: sv.Options = {"scheduler": _arguments.join_address(host, port)}
    rdma = _choice("DMLC_ENABLE_RDMA", _WITH_RDMA + _WITHOUT_RDMA, "on")
    if rdma in _WITHOUT_RDMA and variable("SHARDVAN_VAN") is None:
        options["van"] = "tcp"
    interface = variable("DMLC_INTERFACE")
    if interface is not None and variable("SHARDVAN_NIC") is None:
        options["nic"] = _nics_of(interface)
    exists = any(name == interface for _, name in socket.if_nameindex())
    if exists and not _is_loopback(host) and variable("SHARDVAN_INTERFACE") is None:
        options["interface"] = f"={interface}"
    return options


def read() -> Settings:
    role = _choice("DMLC_ROLE", _ROLES, "server")
    size, gpu = _number("DMLC_GROUP_SIZE", 1, 1), _gpu("STEPMESH_GPU")
    workers, servers = _number("DMLC_NUM_WORKER", 1) * size, _number("DMLC_NUM_SERVER", 1) * size
    node, offset = _number("DMLC_NODE_RANK", 0, 0), _number("DMLC_RANK_OFFSET", None, 0)
    rank, count = size * node + gpu + offset, workers if role == "worker" else servers
    if role != "scheduler" and not 0 <= rank < count:
        raise sv.Invalid(
            f"this {role}'s rank is DMLC_GROUP_SIZE * DMLC_NODE_RANK + STEPMESH_GPU + "
            f"DMLC_RANK_OFFSET = {size} * {node} + {gpu} + {offset}, but DMLC_NUM_{role.upper()} "
            f"and DMLC_GROUP_SIZE allow 0 to {count - 1}"
        )
    return Settings(role, rank, workers, servers, size, gpu, _options())
