"""Check that a folder includes only the folders below it. Usage: include_order.py ROOT"""

import posixpath
import re
import sys
from collections.abc import Iterator
from pathlib import Path

# Lowest first. Each may include itself and those before it.
LAYERS = [
    "include",
    "src/base",
    "src/layout",
    "src/topo",
    "src/device",
    "src/kernels",
    "src/safetensors",
    "src/runtime",
    "transport",
    "ps",
    "cli",
]
PUBLIC_API_ONLY = ["examples", "python"]
UNRESTRICTED = ["bench", "tests", "scripts"]
FOLDERS = LAYERS + PUBLIC_API_ONLY + UNRESTRICTED
TOP_FOLDERS = sorted({folder.split("/")[0] for folder in FOLDERS})
C_SUFFIXES = {".c", ".h", ".cu", ".cuh", ".cpp"}
INCLUDE = re.compile(r'\s*#\s*include\s*["<]([^">]+)[">]')


def c_files(root: Path) -> list[Path]:
    return sorted(
        path for top in TOP_FOLDERS for path in (root / top).rglob("*") if path.suffix in C_SUFFIXES
    )


def folder_of(path: str) -> str | None:
    return next((folder for folder in FOLDERS if path.startswith(folder + "/")), None)


def may_include(folder: str, other: str | None) -> bool:
    if folder in LAYERS:
        return other in LAYERS[: LAYERS.index(folder) + 1]
    return folder in UNRESTRICTED or other in (folder, "include")


def resolve(root: Path, source: str, name: str) -> str | None:
    """The project's file that an include names; None for a system header."""
    for base in (posixpath.dirname(source), "include", "."):
        path = posixpath.normpath(posixpath.join(base, name))
        if (root / path).is_file():
            return path
    return None


def violations(root: Path) -> Iterator[str]:
    for path in c_files(root):
        source = path.relative_to(root).as_posix()
        folder = folder_of(source)
        if folder is None:
            yield f"{source}: its folder has no place in the order; add it to LAYERS"
            continue
        for number, line in enumerate(path.read_text(errors="replace").splitlines(), 1):
            match = INCLUDE.match(line)
            target = resolve(root, source, match[1]) if match else None
            if target and not may_include(folder, folder_of(target)):
                yield f"{source}:{number}: {folder} may not include {target}"


if __name__ == "__main__":
    sys.exit("\n".join(violations(Path(sys.argv[1]))) or 0)
