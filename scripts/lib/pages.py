"""The manual's Markdown pages: their blocks, and whether what they refer to exists."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from layers import TOP_FOLDERS
from report import Report

FENCE = re.compile(r"(\s*)(```+|~~~+)\s*(\S*).*")
NOT_RUN = re.compile(r"\s*<!-- not run: (\S.*) -->")
LINK = re.compile(r"\]\(([^)\s]+)[^)]*\)|^\[[^]]+\]:\s*(\S+)", re.MULTILINE)
SOURCE_PATH = re.compile(rf"`((?:{'|'.join(TOP_FOLDERS)})/[\w./-]+)[` ]")


@dataclass
class Block:
    line: int
    language: str  # empty for a block that names none, such as an indented one
    text: str
    excuse: str | None  # why it is not run


@dataclass
class Page:
    path: Path  # from the root
    prose: str  # with an empty line for each line of a block
    blocks: list[Block]


def read_page(root: Path, path: Path) -> Page:
    lines = (root / path).read_text().splitlines()
    prose: list[str] = []
    blocks = []
    while (start := len(prose)) < len(lines):
        before, end = lines[start - 1] if start else "", start + 1
        if fence := FENCE.fullmatch(lines[start]):
            indent, mark, language = fence.groups()
            while end < len(lines) and lines[end].strip() != mark:
                end += 1
            body, end = lines[start + 1 : end], end + 1
        elif lines[start].startswith(indent := "    ") and not before.strip():
            while end < len(lines) and lines[end].startswith(indent):
                end += 1
            body, language = lines[start:end], ""
        else:
            prose.append(lines[start])
            continue
        text = "".join(line.removeprefix(indent) + "\n" for line in body)
        marked = NOT_RUN.fullmatch(before)
        blocks.append(Block(start + 1, language, text, marked[1] if marked else None))
        prose += [""] * (end - start)
    return Page(path, "\n".join(prose), blocks)


def read_manual(root: Path) -> list[Page]:
    paths = [root / "README.md", *sorted(root.glob("C*.md")), *sorted(root.glob("docs/*.md"))]
    return [read_page(root, path.relative_to(root)) for path in paths]


def anchors(page: Page) -> Iterator[str]:
    """As GitHub makes them from the headings."""
    seen: Counter[str] = Counter()
    for heading in re.findall(r"^#+ (.*)", page.prose, re.MULTILINE):
        anchor = re.sub(r"[^\w -]", "", LINK.sub("", heading).strip().lower()).replace(" ", "-")
        yield f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor
        seen[anchor] += 1


def broken_references(root: Path, manual: list[Page]) -> Iterator[str]:
    known = {(root / page.path).resolve(): set(anchors(page)) for page in manual}
    listed = set()
    for page in manual:
        for number, line in enumerate(page.prose.splitlines(), 1):
            for link in LINK.finditer(re.sub(r"`[^`]*`", "", line)):
                target = link[1] or link[2]
                if re.match(r"\w+:", target):
                    continue
                name, _, anchor = target.partition("#")
                file = (root / page.path.parent / (name or page.path.name)).resolve()
                if not file.exists() or (anchor and anchor not in known.get(file, ())):
                    yield f"{page.path}:{number}: the link {target} leads nowhere"
                if page is manual[0]:
                    listed.add(file)
            for name in SOURCE_PATH.findall(line):
                if not (root / name).exists():
                    yield f"{page.path}:{number}: there is no {name}"
    for page in manual[1:]:
        if (root / page.path).resolve() not in listed:
            yield f"{page.path}: the README does not link to it"


def check_references(report: Report, root: Path) -> None:
    problems = list(broken_references(root, read_manual(root)))
    report.record("style: the manual's links, anchors and paths", not problems, "\n".join(problems))
