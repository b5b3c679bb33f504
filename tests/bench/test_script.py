"""scripts/bench's options, ratios and verdicts, on programs that print a given time."""

import contextlib
import io
import json
import math
import sys
import tempfile
import unittest
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "bench"))

import main as bench
import models
import mpi
import plot
import sums
import verdicts
from rows import Failure, Row


def timed(*times_us, program="", van="shm", memory="shared"):
    results = [{"p50_us": us, "p99_us": us} for us in times_us]
    return Row(program, van, memory, [], results)


def printing(**result):
    return Row("echo", "shm", "shared", ["echo", json.dumps({"verified": True} | result)])


def judged(figure):
    found = verdicts.judge(figure)
    return found.get("value"), found["verdict"]


class Case(unittest.TestCase):
    def setUp(self):
        self.said = io.StringIO()
        stack = contextlib.ExitStack()
        self.addCleanup(stack.close)
        stack.enter_context(contextlib.redirect_stderr(self.said))
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))


class Ratios(Case):
    def test_a_speed_is_against_the_fastest_peer_and_has_a_floor(self):
        rows = [timed(10), timed(80), timed(40)]
        self.assertEqual(judged(verdicts.speed("", "", rows, 4)), (4, "met"))
        self.assertEqual(judged(verdicts.speed("", "", rows, 4.01)), (4, "missed"))

    def test_a_cost_is_against_the_fastest_peer_and_has_a_ceiling(self):
        rows = [timed(50), timed(100), timed(40)]
        self.assertEqual(judged(verdicts.cost("", "", rows, 1.25)), (1.25, "met"))
        self.assertEqual(judged(verdicts.cost("", "", rows, 1.24)), (1.25, "missed"))

    def test_each_side_is_the_median_of_its_runs(self):
        rows = [timed(1, 900, 30), timed(20, 10, 5)]
        self.assertEqual(judged(verdicts.cost("", "", rows, 3)), (3, "met"))

    def test_growth_is_relative_to_the_loops(self):
        figure = verdicts.growth("", [timed(4), timed(48)], [timed(1), timed(8)], 1.2)
        self.assertEqual(judged(figure), (1.5, "missed"))

    def test_overlap_counts_calls_and_not_their_latency(self):
        deep, single = timed(600), timed(400)
        deep.results[0]["calls_per_s"], single.results[0]["calls_per_s"] = 5000, 2500
        figure = verdicts.cost("", "", [deep, single], 0.7, verdicts.call_us)
        self.assertEqual(judged(figure), (0.5, "met"))

    def test_a_sum_is_compared_with_the_peers_of_its_van_and_with_gloo(self):
        rows = [timed(10, program="shardvan"), timed(50, program=sums.MPI)]
        rows += [timed(90, program=sums.MPI, van="tcp"), timed(70, program="gloo", van="tcp")]
        found = sums.summarise(rows[0], rows, 4)
        speeds = [found[f"speed_vs_{peer}"] for peer in ("mpi", "gloo", "loop")]
        self.assertEqual(speeds, [5, 7, None])


class Runs(Case):
    def test_a_program_that_fails_costs_only_its_own_figures(self):
        for broken in [
            printing(p50_us=1, verified=False),
            printing(p50_us=1, van="tcp"),
            Row("", "shm", "", ["false"]),
            Row("", "shm", "", [str(self.folder / "none")]),
        ]:
            peers = broken, printing(p50_us=6)
            figures = [verdicts.speed("", "", [printing(p50_us=2), peer], 1) for peer in peers]
            verdicts.measure(figures, 2)
            self.assertEqual(list(map(judged, figures)), [(None, "failed"), (3, "met")])

    def test_a_command_runs_once_for_all_figures_that_need_it(self):
        figures = [verdicts.latency("", printing(p50_us=2), limit) for limit in (1, 3)]
        verdicts.measure(figures, 3)
        self.assertEqual(list(map(judged, figures)), [(2, "missed"), (2, "met")])
        self.assertEqual(len(self.said.getvalue().splitlines()), 3)

    def test_nothing_runs_for_a_figure_that_lacks_a_peer(self):
        ours, peer = printing(p50_us=2), printing(p50_us=3)
        peer.absent = "there is no GPU"
        figure = verdicts.cost("", "", [ours, peer], 1)
        verdicts.measure([figure], 1)
        found = verdicts.judge(figure)
        self.assertEqual((found["verdict"], found["reason"]), ("skipped", "there is no GPU"))
        self.assertEqual(ours.results, [])

    def test_a_program_that_hangs_is_ended(self):
        with self.assertRaisesRegex(Failure, "no result after"):
            Row("", "shm", "", ["sleep", "1000"]).measure(0.01)


class Tuning(Case):
    def test_it_keeps_what_helps_and_survives_what_is_refused(self):
        times = {"": 10, "a": 8, "b": 6, "bc": 7, "be": 5}

        def time_us(tuning):
            if "".join(tuning) not in times:
                raise Failure("unknown setting")
            return times["".join(tuning)]

        knobs = [[("a",), ("b",)], [("c",)], [("d",), ("e",)]]
        self.assertEqual(mpi.climb(knobs, time_us), ("b", "e"))

    def test_ranks_that_share_cores_are_not_bound(self):
        self.assertNotIn([("--bind-to", "core")], mpi.knobs(4, 2))


class Inputs(Case):
    def test_gpt2_has_the_size_of_the_published_file(self):
        shapes = models.gpt2_file()
        self.assertEqual((len(shapes), sum(map(math.prod, shapes.values()))), (160, 137022720))

    def test_a_chart_has_speeds_in_order_of_size_and_over_shm_alone(self):
        rows = [timed(500, program="shardvan").summary(size) for size in (4_000_000, 1_000_000)]
        rows.append(timed(1, program="shardvan", van="tcp").summary(8))
        (line,) = plot.chart_of({"rows": rows, "workers": 4, "cores": 2, "cpu": ""})["lines"]
        self.assertEqual(line["points"], [(1_000_000, 2), (4_000_000, 8)])

    def test_other_json_is_no_chart(self):
        for text in "", "[]", '{"rows": []}', '{"targets": []}':
            (self.folder / "run").write_text(text)
            with self.subTest(text=text), self.assertRaisesRegex(Failure, "is not from"):
                plot.read_run(self.folder / "run", "--plot", plot.chart_of)


class Options(Case):
    def test_each_mode_has_its_defaults(self):
        for words, expected in {
            "": (4, 2, [64 << 20]),
            "--reshard": (6, 2, [256 << 20]),
            "--torch -w 3": (3, 3, [64 << 20]),
            "--train": (4, 2, None),
            "--targets": (4, 2, [64 << 20, 512 << 20]),
            "--server-memory --in-place -s 1 --bytes 4K,8": (4, 1, [4096, 8]),
        }.items():
            _, args = bench.parse_arguments(words.split())
            self.assertEqual((args.workers, args.servers, args.bytes), expected, words)

    def test_wrong_usage(self):
        for words, message in {
            "--reshard --in-place": "--in-place does not go with --reshard",
            "--exchange -w 4": "--workers does not go with --exchange",
            "--exchange --rdma": "not allowed with",
            "--targets --train": "not allowed with",
            "--targets fast": "invalid choice",
            "--device cpu": "--device needs --exchange or --torch or --gpu or --finetune",
            "--send 0 --recv 0": "--send needs --exchange",
            "--exchange --send 8": "both --send and --recv",
            "--from-json run": "--from-json needs --plot or --network",
            "--network --clusters 4x0": "is not a cluster",
            "--network --seeded": "--seeded does not go with --network",
        }.items():
            with self.subTest(words=words), self.assertRaises(SystemExit) as caught:
                bench.parse_arguments(words.split())
            self.assertEqual(caught.exception.code, 2)
            self.assertIn(message, self.said.getvalue().splitlines()[-1])


if __name__ == "__main__":
    unittest.main()
