"""Run the examples of the README and docs/ as a reader would, each page in a folder of its own.

    c, python   a whole program, whose first line is a comment that begins with its file's name.
                A later command of the page must use it
    sh          commands, which must succeed
    console     the same, each behind "$ ", and all that they print. Lines may come in any order,
                and "..." stands for any text, or on a line of its own for any other lines
    json, text  no example: data, which must parse, and diagrams or samples of output

Any other block fails, unless the line before it is "<!-- not run: REASON -->". The manual's
port, 9400, is replaced by a free one.
"""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path

from pages import Block, Page, read_manual
from report import Report

LIMIT_S = 180  # for one block; above the library's own deadline, whose error says more
FILE_NAME = re.compile(r"(?:/\*|#) (\w+\.(?:c|py))\b")
MANUALS_PORT = re.compile(r":9400\b")
TIMINGS = Path("docs/performance.md")
# The manual's `cc` is the real one, with the warnings that a careful reader has.
PRELUDE = 'cc() { command cc -std=c11 -Wall -Wextra -Wpedantic -Werror "$@"; }\n'
MPI_ANYWHERE = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}


def split_console(text: str) -> tuple[str, list[str]]:
    """The commands of a transcript, and the lines that they print."""
    script, printed = "", []
    for line in text.splitlines():
        if script.endswith("\\\n"):
            script += line + "\n"
        elif line.startswith("$ "):
            script += line[2:] + "\n"
        else:
            printed.append(line)
    return script, printed


def differences(expected: list[str], output: str) -> list[str]:
    left = [line.rstrip() for line in output.splitlines() if line.strip()]
    problems = []
    # Exact lines choose first, so that a pattern does not take what one of them needs.
    for line in sorted(expected, key=lambda line: "..." in line):
        if line.strip() in ("", "..."):
            continue
        pattern = ".*".join(map(re.escape, line.rstrip().split("...")))
        if found := next((given for given in left if re.fullmatch(pattern, given)), None):
            left.remove(found)
        else:
            problems.append(f"not printed: {line}")
    if "..." not in map(str.strip, expected):
        problems += [f"not in the manual: {line}" for line in left]
    return problems


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def run_script(script: str, folder: Path, env: Mapping[str, str]) -> tuple[str | None, str]:
    """Returns how it failed, if it did, and its output. Nothing that it started outlives it."""
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        shell = subprocess.Popen(
            ["bash", "-euo", "pipefail", "-c", PRELUDE + script],
            cwd=folder,
            env={**os.environ, **MPI_ANYWHERE, **env},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            failure = f"exit status {shell.returncode}" if shell.wait(LIMIT_S) else None
        except subprocess.TimeoutExpired:
            failure = f"still running after {LIMIT_S} s"
        finally:
            # Launchers end their own children, which are in other groups, if they are given time.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGTERM)
            shell.wait()
        log.seek(0)
        return failure, log.read()


class Walkthrough:
    """One page's blocks, in order. Later ones see the files that earlier ones have left."""

    def __init__(self, report: Report, page: Page, folder: Path, env: Mapping[str, str]) -> None:
        self.report, self.page, self.folder, self.env = report, page, folder, env
        self.unused: dict[str, Block] = {}
        self.port = free_port()

    def text(self, block: Block) -> str:
        return MANUALS_PORT.sub(f":{self.port}", block.text)

    def name(self, block: Block) -> str:
        return f"docs: {self.page.path}:{block.line}"

    def fail(self, block: Block, why: str) -> None:
        self.report.record(self.name(block), False, why)

    def save(self, block: Block) -> None:
        named = FILE_NAME.match(block.text)
        if not named or (self.folder / named[1]).exists():
            self.fail(block, "its first line must be a comment that begins with a new file name")
            return
        (self.folder / named[1]).write_text(self.text(block))
        self.unused[named[1]] = block

    def execute(self, block: Block) -> None:
        is_console, text = block.language == "console", self.text(block)
        script, expected = split_console(text) if is_console else (text, ["..."])
        words = set(re.findall(r"[\w./-]+", re.sub(r"(^|\s)#.*", "", script)))
        if not words:
            self.fail(block, "it has no command")
            return
        used = [file for file in self.unused if file in words]
        for file in used:
            del self.unused[file]
        failure, output = run_script(script, self.folder, self.env)
        self.port = free_port()  # a scheduler of this block may still be on its way out
        problems = [failure] if failure else differences(expected, output)
        name = self.name(block) + (f" ({', '.join(used)})" if used else "")
        self.report.record(name, not problems, "\n".join([script, output, *problems]))

    def take(self, block: Block) -> None:
        if block.excuse:
            self.report.skip(self.name(block), block.excuse)
        elif block.language == "json":
            try:
                json.loads(block.text)
            except ValueError as error:
                self.fail(block, f"it is not JSON: {error}")
        elif block.language == "text":
            pass
        elif self.page.path == TIMINGS:
            self.report.skip(self.name(block), "it is a benchmark, and needs an idle machine")
        elif block.language in ("c", "python"):
            self.save(block)
        elif block.language in ("sh", "console"):
            self.execute(block)
        else:
            self.fail(block, "it is neither run nor marked; see scripts/lib/walkthrough.py")

    def run(self) -> None:
        for block in self.page.blocks:
            self.take(block)
        for file, block in self.unused.items():
            self.fail(block, f"no later command of the page uses {file}")


def check_examples(report: Report, root: Path, build: Path, env: Mapping[str, str]) -> None:
    """env finds an installed copy. A page's folder has examples/ and build/ of the checkout."""
    for page in read_manual(root):
        with tempfile.TemporaryDirectory(prefix="shardvan-docs-") as folder:
            Path(folder, "examples").symlink_to((root / "examples").absolute())
            Path(folder, "build").symlink_to(build.absolute())
            Walkthrough(report, page, Path(folder), env).run()
