"""Find where a struct's fields are touched outside the folder that defines it, from clang's AST.

A subfolder counts as inside: a van may touch what transport/van.h defines, but not another van's
structs. The public structs of include/ are open to all, and so is what plain_data.txt lists.
"""

import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from layers import c_files, is_inside
from report import clang_tool, output_of

PLAIN_DATA = "scripts/lib/plain_data.txt"
FILES_PER_RUN = 8  # clang-query keeps the AST of each in memory
BINDING = re.compile(r'^(.+):(\d+):\d+: note: "(\w+)" binds here\n(.*)', re.MULTILINE)
OFFSET = re.compile(r"\b(?:offsetof\(|SV_CONTAINER_OF\([^;]*?,)\s*struct (\w+),")

Touch = tuple[str, int, str, str]  # a file and its line; the struct and its header


def read_plain_data(root: Path) -> list[str]:
    return re.sub(r"#.*", "", (root / PLAIN_DATA).read_text()).split()


def headers_of_structs(root: Path) -> dict[str, list[str]]:
    headers = defaultdict(list)
    for path in (path for path in c_files(root) if path.suffix == ".h"):
        for struct in re.findall(r"\b(?:struct|union) (\w+) \{", path.read_text()):
            headers[struct].append(path.relative_to(root).as_posix())
    return dict(headers)


def queries(entries: list[str]) -> list[str]:
    def named(names: list[str]) -> str:
        quoted = (f'"{name.replace(".", "::")}"' for name in names)
        return f"hasAnyName({', '.join(quoted)})" if names else "unless(anything())"

    plain = named([entry for entry in entries if "." not in entry])
    readable = named([entry for entry in entries if "." in entry])
    return [
        "set bind-root false",
        "set output diag",
        "let private recordDecl(unless(isExpansionInSystemHeader()), "
        f'unless(isExpansionInMainFile()), unless({plain})).bind("struct")',
        # What a write may not have as its target: a field, or a member or an element of one.
        "let whole memberExpr(member(fieldDecl(hasParent(private))))",
        "let inner memberExpr(unless(isArrow()), hasObjectExpression(whole))",
        "let array expr(whole, hasType(arrayType()))",
        "let element arraySubscriptExpr(hasBase(ignoringImpCasts(array)))",
        "let field ignoringParenImpCasts(expr(anyOf(whole, inner, element)))",
        f'match memberExpr(member(fieldDecl(hasParent(private), unless({readable})))).bind("use")',
        'match binaryOperator(isAssignmentOperator(), hasLHS(field)).bind("use")',
        'match unaryOperator(hasAnyOperatorName("++", "--"), hasUnaryOperand(field)).bind("use")',
        # An initialiser that gives some field a value other than zero.
        "match initListExpr(hasType(hasUnqualifiedDesugaredType(recordType(hasDeclaration(private"
        ")))), has(expr(unless(anyOf(implicitValueInitExpr(), initListExpr(), "
        'ignoringImplicit(integerLiteral(equals(0)))))))).bind("use")',
    ]


def touches(root: Path, build: Path, output: str) -> Iterator[Touch]:
    """Read clang-query's output."""

    def from_root(path: str) -> str:
        return os.path.relpath(build.resolve() / path, root.resolve())

    for match in output.split("\nMatch #")[1:]:
        bound = {name: (path, line, text) for path, line, name, text in BINDING.findall(match)}
        (file, line, _), (header, _, definition) = bound["use"], bound["struct"]
        name = re.search(r"\b(struct|union) \w+", definition)
        # A struct with no name inside another is reached through a field of that one.
        if name or not definition.startswith(" "):
            yield from_root(file), int(line), name[0] if name else "a struct", from_root(header)


def offsets(root: Path, sources: list[str], headers: dict[str, list[str]]) -> Iterator[Touch]:
    """clang-query has no matcher for offsetof, so this searches the text."""
    for source in sources:
        text = (root / source).read_text()
        for match in OFFSET.finditer(text):
            homes = headers.get(match[1], [])
            if len(homes) == 1 and f"struct {match[1]} {{" not in text:
                yield source, text.count("\n", 0, match.start()) + 1, f"struct {match[1]}", homes[0]


def foreign_fields(root: Path, build: Path, sources: list[str]) -> list[str]:
    entries = read_plain_data(root)
    command = [clang_tool("clang-query"), "-p", str(build), "--extra-arg=-w"]
    command += [f"-c={query}" for query in queries(entries)]
    paths = [root / source for source in sources]
    batches = [paths[at : at + FILES_PER_RUN] for at in range(0, len(paths), FILES_PER_RUN)]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        output = "".join(pool.map(lambda batch: output_of([*command, *batch]), batches))
    # It succeeds even if a file does not parse, and then sees only a part of that file.
    problems = re.findall(r"^\S+:\d+:\d+: (?:fatal )?error: .*", output, re.MULTILINE)
    headers = headers_of_structs(root)
    private = {struct: homes for struct, homes in headers.items() if struct not in entries}
    lines = defaultdict(set)
    for file, line, struct, header in (
        *touches(root, build, output),
        *offsets(root, sources, private),
    ):
        if not is_inside(header, "include") and not is_inside(file, posixpath.dirname(header)):
            lines[file, struct, header].add(line)
    for (file, struct, header), numbers in sorted(lines.items()):
        where = ",".join(map(str, sorted(numbers)))
        problems.append(f"{file}:{where}: touches {struct} of {header}")
    gone = {entry.partition(".")[0] for entry in entries} - headers.keys()
    return problems + [f"{PLAIN_DATA}: no header defines {struct}" for struct in sorted(gone)]
