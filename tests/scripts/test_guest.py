"""The rdma stage survives one crash of a guest, on a stand-in for scripts/rdma-vm."""

import contextlib
import io
import os
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "scripts/lib"))

from report import Report  # noqa: E402
from suites import run_in_guest  # noqa: E402

PROJECT = """project('shardvan')
foreach name : ['first', 'second', 'third']
  test(name, find_program('echo'), args: name)
endforeach
"""
# The file NAME.ends has a status for each guest that is to run a command ending in NAME.
STAND_IN = """#!/bin/bash
name=${*: -1}
echo "$name" >>boots
status=$(sed -n "$(grep -cx "$name" boots)p" "$name.ends" 2>/dev/null)
[[ -z $status ]] || { echo "$name ended with $status" >&2; exit "$status"; }
while [[ $1 != -- ]]; do shift; done
exec "${@:2}"
"""


class Crashes(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        folder = tempfile.TemporaryDirectory(prefix="with space ")
        cls.addClassCleanup(folder.cleanup)
        cls.addClassCleanup(os.chdir, os.getcwd())
        os.chdir(folder.name)
        Path("meson.build").write_text(PROJECT)
        Path("scripts").mkdir()
        Path("scripts/rdma-vm").write_text(STAND_IN)
        Path("scripts/rdma-vm").chmod(0o755)
        subprocess.run(["meson", "setup", "build"], check=True, stdout=subprocess.DEVNULL)

    def stage(self, required=(), **ends):
        """The lines of the report, and the programs that guests were started for."""
        for path in [Path("boots"), *Path().glob("*.ends")]:
            path.unlink(missing_ok=True)
        for name, statuses in ends.items():
            Path(f"{name}.ends").write_text("".join(f"{status}\n" for status in statuses))
        report, printed = Report(frozenset(required)), io.StringIO()
        with contextlib.redirect_stdout(printed):
            run_in_guest(report, "rdma", Path("build"), [])
            report.finish()
        boots = [name for name in Path("boots").read_text().split() if name != "true"]
        return printed.getvalue().splitlines(), sorted(boots)

    def test_only_the_program_whose_guest_crashed_runs_again_and_the_crash_is_shown(self):
        lines, boots = self.stage(second=[125])
        self.assertEqual(lines[-1], "3 passed, 0 failed, 0 skipped")
        self.assertEqual(boots, ["first", "second", "second", "third"])
        (at,) = (at for at, line in enumerate(lines) if line.startswith("again "))
        self.assertIn("rdma: second: its guest crashed", lines[at])
        self.assertEqual(lines[at + 1], "    second ended with 125")

    def test_a_second_crash_fails_and_the_other_results_stay(self):
        lines, boots = self.stage(second=[125, 125])
        self.assertEqual(lines[-2:], ["failed: rdma: second", "2 passed, 1 failed, 0 skipped"])
        self.assertEqual(boots, ["first", "second", "second", "third"])

    def test_a_failure_or_a_timeout_gets_no_second_try(self):
        lines, boots = self.stage(first=[1], third=[124])
        self.assertEqual(lines[-1], "1 passed, 2 failed, 0 skipped")
        self.assertEqual(boots, ["first", "second", "third"])

    def test_the_suite_is_skipped_only_if_the_guest_fails_to_start_twice(self):
        self.assertEqual(self.stage(true=[125])[0][-1], "3 passed, 0 failed, 0 skipped")
        lines, boots = self.stage(true=[125, 125])
        self.assertEqual((lines[-1], boots), ("0 passed, 0 failed, 1 skipped", []))
        self.assertIn("the guest cannot start here", lines[0])

    def test_a_guest_that_cannot_start_fails_a_run_that_requires_rdma(self):
        lines, _ = self.stage(required=["rdma"], true=[125, 125])
        self.assertEqual(
            lines[-2:], ["failed: rdma: the whole suite", "0 passed, 1 failed, 0 skipped"]
        )


if __name__ == "__main__":
    unittest.main(verbosity=2)
