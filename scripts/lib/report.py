"""The tally of a test run: what passed, what failed with which output, what was skipped and why."""

import os
import shlex
import shutil
import subprocess
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

Command = Sequence[str | Path]
SHOWN_LINES = 150


def run(command: Command, env: Mapping[str, str] | None = None) -> tuple[int, str]:
    """Run a command to its end, with env added. Returns its status and all of its output."""
    try:
        done = subprocess.run(
            command,
            env={**os.environ, **(env or {})},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
    except OSError as error:
        return 127, f"cannot run {command[0]}: {error.strerror}"
    return done.returncode, done.stdout


def output_of(command: Command) -> str:
    """For a command that must succeed. Raises OSError, with its output, if it does not."""
    status, output = run(command)
    if status != 0:
        raise OSError(f"{command[0]} failed with status {status}:\n{output}")
    return output


def clang_tool(name: str) -> str:
    return shutil.which(f"{name}-14") or name


def shorten(output: str) -> str:
    """Keep the beginning, where the first error is, and the end, where the summary is."""
    lines = output.rstrip().splitlines()
    if len(lines) > 2 * SHOWN_LINES:
        lines[SHOWN_LINES:-SHOWN_LINES] = [f"[{len(lines) - 2 * SHOWN_LINES} lines left out]"]
    return "\n".join("    " + line for line in lines)


@dataclass(eq=False)  # hashable, so that a step that two stages need can be cached
class Report:
    required: frozenset[str] = frozenset()  # devices whose tests may not skip
    passed: int = 0
    failed: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)

    def record(self, name: str, ok: bool, output: str = "") -> bool:
        if ok:
            self.passed += 1
            print(f"pass  {name}", flush=True)
        else:
            self.failed.append(name)
            print(f"FAIL  {name}\n{shorten(output)}", flush=True)
        return ok

    def skip(self, name: str, reason: str, devices: Collection[str] = ()) -> None:
        """devices are those that the test needs. If all of them are required, it fails instead."""
        if devices and self.required.issuperset(devices):
            self.record(name, False, f"--require forbids this skip: {reason}")
            return
        self.skipped.append(f"{name}: {reason}")
        print(f"skip  {name}: {reason}", flush=True)

    def check(self, name: str, *commands: Command, env: Mapping[str, str] | None = None) -> bool:
        """One result: the commands succeed, one after the other."""
        for command in commands:
            status, output = run(command, env)
            if status != 0:
                line = shlex.join(map(str, command))
                return self.record(name, False, f"$ {line:.300}\n{output}\nexit status {status}")
        return self.record(name, True)

    def finish(self) -> int:
        """Print the summary, and return the exit status."""
        print()
        for line in self.skipped:
            print(f"skipped: {line}")
        for line in self.failed:
            print(f"failed: {line}")
        print(f"{self.passed} passed, {len(self.failed)} failed, {len(self.skipped)} skipped")
        return 0 if self.passed and not self.failed else 1
