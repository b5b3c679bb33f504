"""`shardvan bench exchange`. Usage: test_bench_exchange.py SHARDVAN CASE [VAN]

OnStandIns and Spoilt need the build of the command that has the stand-in GPU and spoil.c.
"""

import json
import sys
import unittest
from pathlib import Path

import test_bench
from test_bench import SKIPPED, shardvan

WAYS = [], ["--graph"], ["--kernel"], ["--graph", "--kernel"]


class Case(test_bench.Case):
    BENCH = "exchange"

    def exchange(self, workers, servers, *args, rounds=20):
        report = self.report("-w", workers, "-s", servers, "--van", VAN, "--rounds", rounds, *args)
        shape = [report[key] for key in ("workers", "servers", "van", "rounds")]
        self.assertEqual(shape, [workers, servers, VAN, rounds])
        self.assertEqual(sum(bucket["count"] for bucket in report["histogram"]), rounds)
        self.assertIn(report["straggler"], range(servers))
        self.assertGreater(report["network_ns"], 0)
        return report


class Small(Case):
    def test_two_workers_with_two_calls_in_flight(self):
        self.exchange(2, 1, "--send", 5000, "--recv", 9000, "--depth", 2, rounds=4)


class OnHost(Case):
    def test_the_default_sizes(self):
        report = self.exchange(1, 1)
        self.assertEqual((report["send_bytes"], report["recv_bytes"]), (917504, 1835008))

    def test_tiny_payloads(self):
        for send, recv in (0, 0), (8, 8), (0, 1), (13, 0):
            with self.subTest(send=send, recv=recv):
                self.exchange(2, 1, "--send", send, "--recv", recv)

    def test_many_ends_with_calls_in_flight(self):
        for memory in "shared", "plain":
            sizes = ["--send", 70001, "--recv", "300K"]
            report = self.exchange(3, 2, *sizes, "--depth", 3, "--memory", memory)
            self.assertEqual((report["depth"], report["memory"]), (3, memory))

    def test_both_ends_compute_in_every_round(self):
        """A busy machine can only make a round longer."""
        for depth in 1, 3:
            report = self.exchange(1, 1, "--send", 8, "--compute", 5000, "--depth", depth, rounds=6)
            self.assertEqual(report["compute_us"], 5000)
            self.assertGreaterEqual(report["p50_us"], 2 * 5000)

    def test_fewer_rounds_than_slots(self):
        self.exchange(1, 2, "--send", 8, "--recv", 8, "--depth", 5, rounds=1)


class OnStandIns(Case):
    def test_every_way_of_driving_a_round(self):
        for way in WAYS:
            with self.subTest(way=way):
                report = self.exchange(1, 1, "--device", "cuda", *way, rounds=5)
                self.assertEqual(report["graph"], "--graph" in way)
                self.assertEqual(report["kernel"], "--kernel" in way)

    def test_many_ends_with_calls_in_flight(self):
        args = ["--device", "cuda", "--send", 70001, "--recv", 3000, "--depth", 3]
        for way in WAYS:
            with self.subTest(way=way):
                self.exchange(2, 2, *args, *way, rounds=7)

    def test_plain_memory_and_empty_payloads(self):
        self.exchange(1, 1, "--device", "cuda", "--graph", "--memory", "plain", rounds=3)
        self.exchange(1, 1, "--device", "cuda", "--graph", "--send", 0, "--recv", 0, rounds=3)


class OnGpu(OnStandIns):
    pass


class Spoilt(Case):
    """With 4 timed rounds, sends 0 and 1 are checked whole, 2 to 9 warm up and read the stages,
    10 to 13 are timed, and 14 and 15 are checked whole."""

    def spoilt(self, plan, words, *args):
        job = ["-w2", "-s2", "--send", 300000, "--recv", 1000, "--rounds", 4, "--json"]
        done = shardvan("bench", "exchange", *job, *args, SPOIL=plan)
        self.assertEqual(done.returncode, 1, done.stderr)
        self.assertIs(json.loads(done.stdout)["verified"], False)
        self.assertIn(words, done.stderr)
        return done.stderr

    def test_one_bit_of_a_request_before_or_after_the_timed_rounds(self):
        for send in 0, 15:
            words = f"server 1, in the request of worker 1 in round {send}: byte 280000 is wrong"
            said = self.spoilt(f"worker 1 {send} 280000", words)
            self.assertIn("[worker 0] shardvan bench exchange: server 0 got a wrong request", said)

    def test_one_bit_of_an_answer_to_another_worker(self):
        words = "worker 1, in the answer of server 1 in round 14: byte 500 is wrong"
        self.spoilt("server 1 14 500", words)

    def test_either_stamp_of_a_timed_round(self):
        for plan in "worker 0 11 0", "worker 0 11 299999", "server 0 11 7", "server 0 11 992":
            with self.subTest(plan=plan):
                self.spoilt(plan, "in round 11: the stamp")

    def test_one_bit_on_the_gpu(self):
        self.spoilt("server 0 15 999", "round 15: byte 999", "--device", "cuda")
        for role in "worker", "server":
            self.spoilt(f"{role} 1 0 77", "round 0: byte 77", "--device", "cuda", *WAYS[-1])


class Command(Case):
    def test_it_chooses_rounds_and_van(self):
        report = self.report("-w1", "-s1", "--send", 8, "--recv", 8)
        self.assertGreaterEqual(report["rounds"], 5)
        self.assertEqual(report["van"], "shm")
        below = 0
        for bucket in report["histogram"]:
            if below < report["rounds"] / 2 <= below + bucket["count"]:
                self.assertTrue(bucket["from_us"] <= report["p50_us"] < bucket["to_us"], report)
            below += bucket["count"]
        self.assertEqual(below, report["rounds"])
        # One call at a time: at least half of the rounds took p50 or more.
        self.assertTrue(0 < report["calls_per_s"] <= 2e6 / report["p50_us"], report)

    def test_the_text_has_bars_and_the_trace_has_events(self):
        trace = self.folder / "trace.json"
        done = shardvan("bench", "exchange", "-w2", "-s2", "--rounds", 9, "--trace", trace)
        self.assertEqual(done.returncode, 0, done.stderr)
        for words in "917504 bytes out and 1835008 back", "straggler server", "#" * 40:
            self.assertIn(words, done.stdout)
        self.assertGreaterEqual(len(json.loads(trace.read_text())["traceEvents"]), 2 * 9)

    def join(self, server_args, worker_args):
        """Two workers and a server of a job that the benchmark did not start."""
        command = f'exec "{SHARDVAN}" bench exchange --recv 64 --json'
        worker = f'{command} {worker_args} >"{self.folder}/$SHARDVAN_RANK"'
        server = ["--server-cmd", f"{command} {server_args}"]
        return shardvan("launch", "-w2", "-s1", *server, "--", "sh", "-c", worker)

    def test_it_joins_a_job_and_worker_0_leads(self):
        done = self.join("--send 8", "--send 8 --rounds $((3 + SHARDVAN_RANK))")
        self.assertEqual(done.returncode, 0, done.stderr)
        report = json.loads((self.folder / "0").read_text())
        self.assertEqual((report["workers"], report["rounds"], report["verified"]), (2, 3, True))
        self.assertEqual((self.folder / "1").read_text(), "")

    def test_ends_with_other_sizes_are_told_so(self):
        done = self.join("--send 8", "--send 16")
        self.assertEqual(done.returncode, 1)
        self.assertIn("with the same options", done.stderr)

    def test_wrong_usage(self):
        for words, args in {
            "give -w": "-s1",
            "--send is": "-w1 -s1 --send lots",
            "--recv is": "-w1 -s1 --recv -1",
            "fits in memory": "-w1 -s1 --send 1000000G",
            "1 to 256": "-w1 -s1 --depth 0",
            "--depth is": "-w1 -s1 --depth 257",
            "--graph needs --device cuda": "-w1 -s1 --graph",
            "--kernel needs --device cuda": "-w1 -s1 --kernel",
            "--compute is": "-w1 -s1 --compute -1",
            "--compute needs --device cpu": "-w1 -s1 --compute 5 --device cuda",
            "--trace needs a file name": "-w1 -s1 --trace=",
            "unknown option --bytes": "-w1 -s1 --bytes 4",
        }.items():
            with self.subTest(args=args):
                self.refused(2, words, *args.split())

    def test_a_trace_that_cannot_be_written_costs_no_run(self):
        said = self.refused(
            1, "none/out: No such", "-w2", "-s1", "--trace", self.folder / "none/out"
        )
        self.assertEqual(len(said.splitlines()), 1, said)

    def test_cuda_with_no_gpu_says_so(self):
        self.refused(1, "CUDA", "-w1", "-s1", "--device", "cuda", CUDA_VISIBLE_DEVICES="")


if __name__ == "__main__":
    test_bench.SHARDVAN = SHARDVAN = str(Path(sys.argv[1]).resolve())
    test_bench.VAN = VAN = sys.argv[3] if len(sys.argv) > 3 else None
    test_bench.DEVICE = "cuda" if sys.argv[2] == "OnGpu" else "cpu"
    if test_bench.why_not_here():
        print(f"skipped: {test_bench.why_not_here()}")
        sys.exit(SKIPPED)
    unittest.main(argv=[sys.argv[0], "-v", sys.argv[2]])
