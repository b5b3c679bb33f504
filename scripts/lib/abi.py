"""What a program built against the public headers relies on, and whether a later release keeps it.

The compiler gives the facts: clang lists what the headers declare, and a generated program prints
the offsets and values. A release records its own, from the root of the tree:

    python3 scripts/lib/abi.py build/libshardvan.so >include/shardvan.abi
"""

import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

Facts = dict[str, str]
RELEASED = Path("include/shardvan.abi")
HEADING = "# The last release's binary interface on 64-bit Linux, from scripts/lib/abi.py.\n"
INCLUDE = "#include <shardvan.h>\n"
PRINTING = r"""
#include <stdio.h>
#define STRUCT(s) printf("struct %s: %zu bytes\n", #s, sizeof(struct s))
#define FIELD(s, f, type) printf("field %s.%s: %zu bytes at %zu, %s\n", #s, #f, \
                                 sizeof(((struct s *)0)->f), offsetof(struct s, f), type)
#define CONSTANT(name) printf("constant %s: %lld\n", #name, (long long)(intptr_t)(name))
#define DEFAULT(init, f) print_default(#init, #f, &of_##init.f, sizeof(of_##init.f))
static void print_default(const char *init, const char *field, const void *data, size_t bytes)
{
    printf("default %s.%s: 0x", init, field);
    while (bytes > 0)
        printf("%02x", ((const unsigned char *)data)[--bytes]);
    printf("\n");
}
"""


def output_of(*command: str | Path, source: str = "") -> str:
    return subprocess.run(
        command, input=source, stdout=subprocess.PIPE, text=True, check=True
    ).stdout


def clang(include: Path, source: str, *options: str | Path) -> str:
    return output_of("clang", "-xc", "-std=c11", f"-I{include}", *options, "-", source=source)


@dataclass
class Declarations:
    structs: dict[str, dict[str, str]] = field(default_factory=dict)  # the type of each field
    functions: dict[str, str] = field(default_factory=dict)  # the type of each
    constants: list[str] = field(default_factory=list)
    initialisers: dict[str, str] = field(default_factory=dict)  # the struct of each

    def initialised(self) -> str:
        """Source that defines a variable with each initialiser."""
        lines = (f"struct {s} of_{init} = {init};\n" for init, s in self.initialisers.items())
        return INCLUDE + "".join(lines)


def declarations(include: Path) -> Declarations:
    found = Declarations()
    tree = json.loads(clang(include, INCLUDE, "-fsyntax-only", "-Xclang", "-ast-dump=json"))
    for node in tree["inner"]:
        name, inner = node.get("name", ""), node.get("inner", [])
        if node["kind"] == "EnumDecl":
            found.constants += [c["name"] for c in inner if c["kind"] == "EnumConstantDecl"]
        elif node["kind"] == "FunctionDecl" and name.startswith("sv_"):
            found.functions[name] = node["type"]["qualType"]
        elif node.get("completeDefinition") and name.startswith("sv_"):
            fields = (f for f in inner if f["kind"] == "FieldDecl")
            found.structs[name] = {f["name"]: f["type"]["qualType"] for f in fields}
    # Macros that have a value and take no arguments.
    macros = re.findall(r"^#define (SV_\w+) \S", clang(include, INCLUDE, "-E", "-dM"), re.MULTILINE)
    found.constants += sorted(name for name in macros if not name.endswith("_INIT"))
    inits = sorted(name for name in macros if name.endswith("_INIT"))
    expanded = clang(include, INCLUDE + "\n".join(inits), "-E", "-P")
    structs = re.findall(r"sizeof\(struct (\w+)\)", expanded)
    found.initialisers = dict(zip(inits, structs, strict=True))
    return found


def statements(found: Declarations) -> Iterator[str]:
    for struct, fields in found.structs.items():
        yield f"STRUCT({struct});"
        yield from (f'FIELD({struct}, {name}, "{kind}");' for name, kind in fields.items())
    yield from (f"CONSTANT({name});" for name in found.constants)
    for init, struct in found.initialisers.items():
        yield from (f"DEFAULT({init}, {name});" for name in found.structs[struct] if name != "size")


def parse(text: str) -> Facts:
    lines = (line.partition(": ") for line in text.splitlines() if not line.startswith("#"))
    return {subject: value for subject, _, value in lines}


def describe(include: Path, library: Path) -> Facts:
    found = declarations(include)
    body = "\n".join(statements(found))
    with tempfile.TemporaryDirectory() as scratch:
        program = Path(scratch, "describe")
        clang(
            include, f"{found.initialised()}{PRINTING}int main(void) {{\n{body}\n}}", "-o", program
        )
        facts = parse(output_of(program))
    facts |= {f"function {name}": kind for name, kind in found.functions.items()}
    symbols = output_of("nm", "-D", "--defined-only", library)
    for name, version in re.findall(r" (sv_\w+)@*(\S*)", symbols):
        facts[f"symbol {name}"] = version
    return facts


def sizes(facts: Facts) -> dict[str, int]:
    structs = ((s.split()[1], value) for s, value in facts.items() if s.startswith("struct "))
    return {name: int(value.split()[0]) for name, value in structs}


def extents(facts: Facts, struct: str) -> dict[str, range]:
    """The bytes that each of the struct's fields takes."""
    found = {}
    for subject, value in facts.items():
        if subject.startswith(f"field {struct}."):
            size, offset = map(int, re.findall(r"\d+", value)[:2])
            found[subject.partition(".")[2]] = range(offset, offset + size)
    return found


def may_grow(facts: Facts, struct: str) -> bool:
    return extents(facts, struct).get("size") == range(8)


def padded_ends(facts: Facts) -> list[str]:
    """A field that was appended to such a struct would lie within the size of its last release."""
    return [
        f"struct {struct} ends in padding; fill it with a field named reserved"
        for struct, size in sizes(facts).items()
        if may_grow(facts, struct) and max(e.stop for e in extents(facts, struct).values()) < size
    ]


def breaches(released: Facts, facts: Facts) -> list[str]:
    """Whatever would harm a program that was built against the release."""
    growing = {f"struct {struct}" for struct in sizes(released) if may_grow(released, struct)}
    problems = [
        f"{subject} was {value}, and is {facts.get(subject, 'gone')}"
        for subject, value in released.items()
        if facts.get(subject) != value and subject not in growing
    ]
    for struct, size in sizes(released).items():
        known = extents(released, struct)
        problems += [
            f"field {struct}.{name} lies in the padding that the release's programs leave unset"
            for name, extent in extents(facts, struct).items()
            if name not in known and extent.start < size and not name.startswith("reserved")
        ]
    return problems


if __name__ == "__main__":
    described = describe(Path("include"), Path(sys.argv[1]))
    print(HEADING + "\n".join(f"{subject}: {value}" for subject, value in described.items()))
