"""The folders of the tree, and which of them each may use."""

import posixpath
from pathlib import Path

# Lowest first. Each may use itself and those before it.
LAYERS = [
    "include",
    "src/base",
    "src/layout",
    "src/topo",
    "src/safetensors",
    "src/kernels",
    "src/device",
    "src/runtime",
    "transport",
    "ps/control/wire",
    "ps/control/client",
    "ps/control/status",
    "ps/control/scheduler",
    "ps/memory",
    "ps/peer",
    "ps/op",
    "ps/exec",
    "ps/local",
    "ps/store",
    "ps/store/client",
    "ps/store/server",
    "ps/collective",
    "ps/channel",
    "ps/checkpoint",
    "ps/node",
    "cli",
    "bench",
]
PUBLIC_API_ONLY = ["examples", "python"]
UNRESTRICTED = ["tests", "scripts"]
FOLDERS = LAYERS + PUBLIC_API_ONLY + UNRESTRICTED
TOP_FOLDERS = sorted({folder.split("/")[0] for folder in FOLDERS})
C_SUFFIXES = {".c", ".h", ".cu", ".cuh", ".cpp"}


def c_files(root: Path) -> list[Path]:
    return sorted(
        path for top in TOP_FOLDERS for path in (root / top).rglob("*") if path.suffix in C_SUFFIXES
    )


def is_inside(path: str, folder: str) -> bool:
    return f"{path}/".startswith(f"{folder}/")


def folder_of(path: str) -> str | None:
    """The entry of FOLDERS that has the file. Only in ps/ does a subfolder need one of its own."""
    if is_inside(path, "ps"):
        return folder if (folder := posixpath.dirname(path)) in LAYERS else None
    return next((folder for folder in FOLDERS if is_inside(path, folder)), None)


def may_use(folder: str, other: str | None) -> bool:
    if folder in LAYERS:
        return other in LAYERS[: LAYERS.index(folder) + 1]
    return folder in UNRESTRICTED or other in (folder, "include")


def interface_of(folder: str | None) -> str | None:
    """The one header of a folder of ps/ that others may include. None for any other folder."""
    if folder is None or not is_inside(folder, "ps"):
        return None
    name = "records" if folder == "ps/store" else posixpath.basename(folder)
    return f"{folder}/{name}.h"
