"""Check the layers of the tree. Usage: check_layers.py BUILD [FOLDER...], from the root.

  includes  a folder includes only those before it, and of a folder of ps/ only its interface header
  symbols   the same, from what the object files define and need
  cycles    no cycle of calls in ps/ spans two folders, or more than 10 files
  fields    a struct's fields are touched only in the folder that defines it; see check_fields.py

BUILD is a configured Meson build. With FOLDERs, only the lines that mention those are shown.
"""

import json
import os
import posixpath
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from check_fields import foreign_fields
from layers import LAYERS, UNRESTRICTED, c_files, folder_of, interface_of, is_inside, may_use
from report import output_of

INCLUDE = re.compile(r'\s*#\s*include\s*["<]([^">]+)[">]')
LARGEST_CYCLE_FILES = 10

# For each source file: the other files whose symbols it needs, and those symbols.
Needs = dict[str, dict[str, list[str]]]


def resolve(root: Path, source: str, name: str) -> str | None:
    """The project's file that an include names; None for a system header."""
    for base in (posixpath.dirname(source), "include", "."):
        path = posixpath.normpath(posixpath.join(base, name))
        if (root / path).is_file():
            return path
    return None


def wrong_includes(root: Path) -> Iterator[str]:
    for path in c_files(root):
        source = path.relative_to(root).as_posix()
        folder = folder_of(source)
        if folder is None:
            yield f"{source}: its folder has no place in the order; add it to LAYERS"
            continue
        for number, line in enumerate(path.read_text(errors="replace").splitlines(), 1):
            match = INCLUDE.match(line)
            target = resolve(root, source, match[1]) if match else None
            if target is None or folder in UNRESTRICTED or (other := folder_of(target)) == folder:
                continue
            if not may_use(folder, other):
                yield f"{source}:{number}: {folder} may not include {target}"
            elif (interface := interface_of(other)) not in (None, target):
                yield f"{source}:{number}: {target} is private; include {interface}"


def objects_of(root: Path, build: Path) -> dict[str, str]:
    """For each source that the build compiles, tests apart, its object's path within the build."""
    objects: dict[str, str] = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        source = os.path.relpath(Path(entry["directory"], entry["file"]).resolve(), root.resolve())
        if source.partition("/")[0] in {layer.partition("/")[0] for layer in LAYERS}:
            objects.setdefault(source, entry["output"])
    # nvcc runs in custom targets, of which the compile commands say nothing.
    for source in (str(path.relative_to(root)) for path in c_files(root) if path.suffix == ".cu"):
        if (build / source).with_suffix(".o").exists():
            objects[source] = source.removesuffix(".cu") + ".o"
    return objects


def needs_of(build: Path, objects: dict[str, str]) -> Needs:
    sources = {str(build / path): source for source, path in objects.items()}
    listing = output_of(["nm", "--extern-only", "--portability", "--print-file-name", *sources])
    homes, needed = defaultdict(list), []
    for path, symbol, kind in re.findall(r"^(.+): (\S+) (\w)", listing, re.MULTILINE):
        if kind in "Uvw":
            needed.append((sources[path], symbol))
        else:
            homes[symbol].append(sources[path])
    needs: Needs = {source: {} for source in objects}
    for source, symbol in needed:
        for home in homes[symbol]:
            needs[source].setdefault(home, []).append(symbol)
    return needs


def wrong_symbols(root: Path, needs: Needs) -> Iterator[str]:
    """This sees what includes cannot: a function that is declared low and defined high."""
    words = {
        header.relative_to(root).as_posix(): set(re.findall(r"\w+", header.read_text()))
        for header in c_files(root)
        if header.suffix == ".h"
    }
    public = set().union(*(words[header] for header in words if is_inside(header, "include")))
    for source, homes in sorted(needs.items()):
        for home, symbols in sorted(homes.items()):
            folder, other = folder_of(source), folder_of(home)
            if folder is None or folder == other:  # wrong_includes reports a folder with no place
                continue
            if not may_use(folder, other):
                yield f"{source}: {folder} may not use {', '.join(symbols)} of {home}"
            elif interface := interface_of(other):
                if hidden := set(symbols) - public - words.get(interface, set()):
                    yield f"{source}: {interface} does not declare {', '.join(sorted(hidden))}"


def cycles(needs: Needs) -> list[list[str]]:
    """The largest sets of files of which each needs every other, directly or not."""
    reach = {}
    for source in needs:
        seen: set[str] = set()
        queue = [source]
        while queue:
            fresh = needs[queue.pop()].keys() - seen
            seen |= fresh
            queue += fresh
        reach[source] = seen
    found = {frozenset(far for far in reach[near] if near in reach[far]) for near in needs}
    return sorted(sorted(files) for files in found if files)


def wrong_cycles(needs: Needs) -> Iterator[str]:
    for files in cycles(needs):
        folders = {posixpath.dirname(file) for file in files}
        if any(is_inside(folder, "ps") for folder in folders) and (
            len(folders) > 1 or len(files) > LARGEST_CYCLE_FILES
        ):
            what = f"{len(files)} files in {len(folders)} folder(s) call each other in a cycle"
            yield f"{files[0]}: {what}: {' '.join(files)}"


def find_problems(root: Path, build: Path) -> dict[str, list[str]]:
    """What each check finds, once the objects are up to date."""
    output_of(["ninja", "-C", build, "build.ninja"])
    objects = objects_of(root, build)
    output_of(["ninja", "-C", build, *objects.values()])
    needs = needs_of(build, objects)
    sources = [source for source in objects if source.endswith(".c")]
    return {
        "includes": list(wrong_includes(root)),
        "symbols": list(wrong_symbols(root, needs)),
        "cycles": list(wrong_cycles(needs)),
        "fields": foreign_fields(root, build, sources),
    }


def main(build: str, *folders: str) -> int:
    found = find_problems(Path(), Path(build))
    problems = [f"{check}: {line}" for check, lines in found.items() for line in lines]
    if folders:
        mentions = [f" {posixpath.normpath(folder)}/" for folder in folders]
        problems = [line for line in problems if any(mention in line for mention in mentions)]
    print("\n".join(problems) or "the layers hold")
    return bool(problems)


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    try:
        sys.exit(main(*sys.argv[1:]))
    except OSError as error:
        sys.exit(str(error))
