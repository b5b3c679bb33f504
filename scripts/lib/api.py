"""Checks of what users get: the public headers, the library's exports, and an installed copy."""

import os
import re
import shlex
import tempfile
from pathlib import Path

import abi
from report import Report, run

HEADERS = sorted(Path("include").rglob("*.h"))
STRICT = ["-Wall", "-Wextra", "-Wpedantic", "-Werror"]


def check_headers(report: Report) -> None:
    for language, compiler in (
        ("C", ["gcc", "-xc", "-std=c11"]),
        ("C++", ["g++", "-xc++", "-std=c++11"]),
    ):
        report.check(
            f"api: each header compiles alone as {language}",
            [*compiler, *STRICT, "-fsyntax-only", "-Iinclude", *HEADERS],
        )


def check_initialisers(report: Report) -> None:
    """C++20 refuses labels that are out of order or missing; earlier C++ goes by position."""
    with tempfile.NamedTemporaryFile("w") as source:
        print(abi.declarations(Path("include")).initialised(), file=source, flush=True)
        report.check(
            "api: the initialisers compile as C11, C++11 and C++20",
            *(
                [
                    "gcc",
                    f"-x{language}",
                    f"-std={language}{year}",
                    *STRICT,
                    "-fsyntax-only",
                    "-Iinclude",
                    source.name,
                ]
                for language, year in (("c", 11), ("c++", 11), ("c++", 20))
            ),
        )


def check_abi(report: Report, build: Path) -> None:
    facts = abi.describe(Path("include"), build / "libshardvan.so")
    problems = abi.padded_ends(facts)
    report.record("api: no struct that may grow ends in padding", not problems, "\n".join(problems))
    released = abi.parse(abi.RELEASED.read_text())
    problems = abi.breaches(released, facts)
    name = "api: the binary interface of the last release holds"
    report.record(name, bool(released) and not problems, "\n".join(problems))


def check_exports(report: Report, build: Path) -> None:
    name = "api: the library exports what the headers declare"
    status, source = run(["gcc", "-E", "-P", "-Iinclude", *HEADERS])
    nm_status, symbols = run(["nm", "-D", "--defined-only", build / "libshardvan.so"])
    if status != 0 or nm_status != 0:
        report.record(name, False, source if status != 0 else symbols)
        return
    declared = set(re.findall(r"\b(sv_\w+)\s*\((?!\*)", source))
    # Type A is the name of the symbol version itself.
    exported = set(re.findall(r"^\w+ [^A] ([^@\s]+)", symbols, re.MULTILINE))
    problems = [f"{symbol} is declared but not exported" for symbol in sorted(declared - exported)]
    problems += [f"{symbol} is exported but not declared" for symbol in sorted(exported - declared)]
    report.record(name, bool(declared) and not problems, "\n".join(problems))


def install(report: Report, stage: str, build: Path, scratch: str) -> dict[str, str] | None:
    """Install under scratch. Returns the variables with which a user would find that copy."""
    status, output = run(["meson", "install", "-C", build, "--no-rebuild", "--destdir", scratch])
    variables = {"PKG_CONFIG_SYSROOT_DIR": scratch}
    for variable, file in (
        ("PKG_CONFIG_LIBDIR", "shardvan.pc"),
        ("LD_LIBRARY_PATH", "libshardvan.so"),
        ("PATH", "bin/shardvan"),
    ):
        if found := next(Path(scratch).rglob(file), None):
            after = os.environ.get(variable)
            variables[variable] = f"{found.parent}{os.pathsep + after if after else ''}"
        else:
            status, output = 1, f"{output}\nnot installed: {file}"
    return variables if report.record(f"{stage}: meson install", status == 0, output) else None


def check_install(report: Report, build: Path) -> None:
    with tempfile.TemporaryDirectory(prefix="shardvan-install-") as scratch:
        env = install(report, "api", build, scratch)
        if env is None:
            return
        status, flags = run(["pkg-config", "--cflags", "--libs", "shardvan"], env)
        if not report.record("api: pkg-config finds the installed copy", status == 0, flags):
            return
        program = Path(scratch, "program")
        for language, compiler, source in (
            ("C", ["gcc", "-std=c11"], "examples/sum.c"),
            ("C++", ["g++", "-std=c++11"], "examples/average.cpp"),
        ):
            report.check(
                f"api: a {language} program built that way runs under the installed command",
                [*compiler, *STRICT, source, "-o", program, *shlex.split(flags)],
                ["shardvan", "launch", "-w", "2", "-s", "1", "--", program],
                env=env,
            )
