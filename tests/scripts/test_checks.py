"""The checks of scripts/test fail when they should, and count what they see."""

import contextlib
import io
import json
import sys
import tempfile
import unittest
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "scripts/lib"))

from package import record_tests  # noqa: E402
from report import Report  # noqa: E402
from suites import record_log  # noqa: E402


class Tally(unittest.TestCase):
    def tally(self, status, *results, name="t", required=()):
        """The exit status and the lines for a Meson run with these results and outputs."""
        report, printed = Report(frozenset(required)), io.StringIO()
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(printed):
            log = Path(folder, "log.json")
            entries = [{"name": name, "result": result, "stdout": text} for result, text in results]
            log.write_text("".join(json.dumps(entry) + "\n" for entry in entries))
            record_log(report, "stage", log, status, "")
            return report.finish(), printed.getvalue().splitlines()

    def test_skips_are_named_and_do_not_count_as_passed(self):
        partly = "test_a (m.C) ... skipped 'no NIC'\n\nOK (skipped=2)\n"
        status, lines = self.tally(0, ("OK", partly), ("SKIP", "skipped: no GPU\n"))
        self.assertEqual((status, lines[-1]), (0, "1 passed, 0 failed, 3 skipped"))
        self.assertIn("skipped: stage: t: no GPU", lines)
        self.assertIn("skipped: stage: t: test_a: 'no NIC'", lines)

    def test_a_skip_fails_if_all_the_devices_of_its_test_are_required(self):
        for name, required, fails in [
            ("shardvan:gpu / nccl", ["gpu"], True),
            ("shardvan:gpu / nccl", ["rdma"], False),
            ("shardvan:rdma+long / rails", ["rdma"], True),
            ("shardvan:gpu / transport-rdma-gpu", ["rdma"], False),
            ("shardvan:gpu / transport-rdma-gpu", ["gpu"], False),
            ("shardvan:gpu / transport-rdma-gpu", ["rdma", "gpu"], True),
            ("shardvan:unit / tcp-ipv6", ["rdma", "gpu"], False),
        ]:
            with self.subTest(name=name, required=required):
                results = ("OK", ""), ("SKIP", "skipped: it is absent\n")
                status, lines = self.tally(0, *results, name=name, required=required)
                self.assertEqual(status, int(fails))
                self.assertEqual("    --require forbids this skip: it is absent" in lines, fails)

    def test_failures_show_their_output(self):
        status, lines = self.tally(2, ("FAIL", "2 != 3"), ("TIMEOUT", ""), ("OK", ""))
        self.assertEqual((status, lines[-1]), (1, "1 passed, 2 failed, 0 skipped"))
        self.assertIn("    2 != 3", lines)

    def test_a_run_that_breaks_off_fails(self):
        status, lines = self.tally(125, ("OK", ""))
        self.assertEqual((status, lines[-1]), (1, "1 passed, 1 failed, 0 skipped"))

    def test_a_run_without_tests_fails(self):
        status, lines = self.tally(0)
        self.assertEqual((status, lines[-1]), (1, "0 passed, 1 failed, 0 skipped"))


class PytestTally(unittest.TestCase):
    def tally(self, status, *bodies, required=()):
        report = Report(frozenset(required))
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
            log = Path(folder, "log.xml")
            cases = (f'<testcase classname="a.b" name="t">{body}</testcase>' for body in bodies)
            log.write_text(f"<testsuite>{''.join(cases)}</testsuite>")
            record_tests(report, log, status, "")
        return report.passed, len(report.failed), report.skipped

    def test_each_test_counts(self):
        counts = self.tally(1, "", '<skipped message="no GPU"/>', "<failure/>", "<error/>")
        self.assertEqual(counts, (1, 2, ["python: b: t: no GPU"]))

    def test_a_skip_for_want_of_a_required_gpu_fails(self):
        skips = '<skipped message="there is no GPU"/>', '<skipped message="no model"/>'
        self.assertEqual(
            self.tally(0, *skips, required=["gpu"]), (0, 1, ["python: b: t: no model"])
        )

    def test_a_run_that_breaks_off_or_runs_nothing_fails(self):
        self.assertEqual(self.tally(-11, ""), (1, 1, []))
        self.assertEqual(self.tally(0), (0, 1, []))


if __name__ == "__main__":
    unittest.main(verbosity=2)
