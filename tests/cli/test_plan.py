"""`shardvan plan`. Usage: test_plan.py SHARDVAN"""

import json
import subprocess
import sys
import unittest


def run(shape, source, destination, *more):
    command = [SHARDVAN, "plan", "--shape", shape, "--from", source, "--to", destination, *more]
    return subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)


def transfers(plan):
    return [(t["from"], t["to"], t["start"], t["shape"], t["bytes"]) for t in plan["transfers"]]


def counters(plan):
    return [(r["rank"], r["pushed_bytes"], r["pulled_bytes"]) for r in plan["ranks"]]


class Plan(unittest.TestCase):
    def plan(self, *args):
        done = run(*args, "--json")
        self.assertEqual((done.returncode, done.stderr), (0, ""))
        return json.loads(done.stdout)

    def test_every_term_reaches_every_tile(self):
        plan = self.plan("10,4", "0,1,2,3:P(sum)", "0,1/2,3:S0,S1")
        starts = [[0, 0], [0, 2], [5, 0], [5, 2]]
        expected = [(term, to, starts[to], [5, 2], 40) for to in range(4) for term in range(4)]
        self.assertEqual(transfers(plan), expected)
        self.assertEqual(counters(plan), [(rank, 160, 40) for rank in range(4)])

    def test_halves_change_places(self):
        plan = self.plan("5", "0,1:S0", "1,0:S0", "--dtype", "bfloat16")
        self.assertEqual(transfers(plan), [(1, 0, [3], [2], 4), (0, 1, [0], [3], 6)])

    def test_the_first_replica_pushes_and_later_terms_pull_nothing(self):
        plan = self.plan("3,4096", "0,1:R", "7,5:P")
        self.assertEqual(counters(plan), [(0, 49152, 0), (1, 0, 0), (5, 0, 0), (7, 0, 49152)])

    def test_scalars_and_empty_tensors(self):
        self.assertEqual(transfers(self.plan("()", "1,0:R", "2:R")), [(1, 2, [], [], 4)])
        self.assertEqual(transfers(self.plan("0,3", "0,1:S0", "0,1:S1")), [])

    def test_shapes_as_people_write_them(self):
        for shape in ("10x4", " (10, 4) ", "[10,4]", "(10, 4,)"):
            self.assertEqual(self.plan(shape, "0:R", "0:R")["shape"], [10, 4])

    def test_a_thousand_ranks(self):
        plan = self.plan("8192,8192", "0-1023:S0", "1024-1279:S1", "--summary")
        self.assertEqual(plan["transfer_count"], 1024 * 256)
        self.assertEqual(counters(plan)[1023:1025], [(1023, 2**18, 0), (1024, 0, 2**20)])
        self.assertGreater(plan["planning_us_per_rank"], 0)
        self.assertNotIn("transfers", plan)

    def test_the_table_has_boxes_and_bytes(self):
        lines = [" ".join(x.split()) for x in run("5,3", "0,1:S0", "0,1:S1").stdout.splitlines()]
        self.assertIn("1 0 16 [3:5, 0:2]", lines)
        self.assertIn("1 24 20", lines)

    def test_bad_input_is_explained(self):
        for args, words in [
            (("10,4", "0,1:S2", "0:R"), "--from: the layout 0,1:S2 cuts axis 2, but the shape (10"),
            (("10", "0:R", "0,1,0:R"), "rank 0 is in the mesh twice"),
            (("10", "0:R", "0,1:S(0,sizes=4+5)"), "add up to 9, but they cut a length of 10"),
            (("4294967296,4294967296", "0:R", "0:R"), "overflows"),
            (("10,-4", "0:R", "0:R"), "not a list of lengths"),
            (("10 4", "0:R", "0:R"), "not a list of lengths"),
            (("1," * 9, "0:R", "0:R"), "more than 8 axes"),
            (("10", "0,1:P", "0:R", "--dtype", "bool"), "bool cannot be reduced"),
            (("10", "0:R", "0:R", "--dtype", "real"), "real"),
        ]:
            with self.subTest(args):
                done = run(*args)
                self.assertEqual((done.returncode, done.stdout), (2, ""))
                self.assertIn(words, done.stderr)


if __name__ == "__main__":
    SHARDVAN = sys.argv[1]
    unittest.main(argv=sys.argv[:1])
