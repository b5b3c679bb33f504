"""`shardvan status` on real jobs. Arguments: shardvan, and waiter.c's program."""

import json
import os
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import time
import unittest
from pathlib import Path

SHARDVAN, WAITER = (str(Path(path).resolve()) for path in sys.argv[1:3])
PLAIN = {name: value for name, value in os.environ.items() if not name.startswith("SHARDVAN_")}
PATIENCE = 60
OWN_SERVER = ["--server-cmd", f"exec {shlex.quote(WAITER)}"]
HOLDS_UP = "awaited by others, and not waiting in shardvan"


def run_of(role, first, last=None):
    return {"party": 0, "role": role, "first": first, "last": first if last is None else last}


def waiting(status):
    return [len(member["waits"]) for member in status["members"]]


class Case(unittest.TestCase):
    def setUp(self):
        self.env = {**PLAIN, "SHARDVAN_HEARTBEAT": "600"}
        self.where = []
        self.folder = tempfile.TemporaryDirectory()
        self.addCleanup(self.folder.cleanup)

    def start(self, *command, **variables):
        env = {**self.env, **{f"SHARDVAN_{name}": str(value) for name, value in variables.items()}}
        process = subprocess.Popen(command, env=env, stdout=subprocess.PIPE, cwd=self.folder.name)
        self.addCleanup(process.__exit__, None, None, None)
        self.addCleanup(process.terminate if "launch" in command else process.kill)
        return process

    def launch(self, *actions, workers=None, options=()):
        counts = ["-w", str(workers or len(actions)), "-s", "1"]
        launcher = self.start(SHARDVAN, "launch", *counts, *options, "--", WAITER, *actions)
        self.where = ["--pid", str(launcher.pid)]

    def schedule(self, workers):
        self.env["SHARDVAN_SECRET"] = "sesame"
        counts = ["-w", str(workers), "-s", "1"]
        scheduler = self.start(SHARDVAN, "scheduler", "--listen", "127.0.0.1:0", *counts)
        self.env["SHARDVAN_SCHEDULER"] = scheduler.stdout.readline().decode().strip()

    def ask(self, *arguments):
        command = [SHARDVAN, "status", *self.where, "--timeout", str(PATIENCE), *arguments]
        return subprocess.run(command, env=self.env, capture_output=True, check=False)

    def until(self, condition, *arguments):
        deadline = time.monotonic() + PATIENCE
        while True:
            answer = self.ask("--json", *arguments)
            if answer.returncode == 0 and condition(status := json.loads(answer.stdout)):
                return status
            self.assertLess(time.monotonic(), deadline, answer)
            time.sleep(0.1)

    def until_warm(self, members):
        def warm(status):
            counters = [member["counters"] for member in status["members"]]
            done = [each.get("tasks_done") or each.get("rounds_done") for each in counters]
            return len(done) == members and all(done)

        return self.until(warm)

    def text(self):
        answer = self.ask()
        self.assertEqual((answer.returncode, answer.stderr), (0, b""))
        return answer.stdout.decode()

    def assert_fails(self, answer, status, words):
        self.assertEqual((answer.returncode, answer.stdout), (status, b""))
        self.assertIn(words, answer.stderr.decode())


class Jobs(Case):
    def test_a_healthy_job(self):
        self.launch("idle", "idle", options=["--van", "tcp"])
        status = self.until_warm(3)
        self.assertEqual(status["findings"], [])
        worker, _, server = status["members"]
        self.where = ["--pid", str(worker.pop("pid"))]
        self.assertGreaterEqual(worker.pop("silent_s"), 0)
        up = {"path": "tcp", "state": "up", "why": None}
        counters = {"tasks_running": 0, "tasks_done": 1, "tasks_failed": 0, "nccl_calls": 0}
        counters |= {"pushed_bytes": 8, "pulled_bytes": 8, "staged_bytes": 0, "links_broken": 0}
        expected = {"party": 0, "group": None, "role": "worker", "rank": 0, "state": "present"}
        expected |= {"host": socket.gethostname(), "how": None, "restarted": False}
        expected |= {"answer": "full", "waits": [], "more_waits": 0, "more_links": 0}
        expected |= {"links": [run_of("server", 0) | up], "counters": counters}
        self.assertEqual(worker, expected)
        self.assertEqual(server["links"], [run_of("worker", 0, 1) | up])
        self.assertGreaterEqual(server["counters"]["stored_bytes"], 8)
        text = self.text()
        self.assertIn("nothing is stuck", text)
        self.assertIn("workers 0-1: to server 0: tcp, up", text)
        self.assertRegex(text, "pushed_bytes +16 bytes")

    def test_a_job_that_has_not_formed(self):
        self.schedule(4)
        self.start(WAITER, "idle", RANK=2)
        self.start(WAITER, "idle")
        self.start(WAITER, "idle", ATTACH="readers", WORKERS=2, RANK=1)
        status = self.until(lambda status: len(status["members"]) == 3)
        self.assertEqual([member["rank"] for member in status["members"]], [2, None, 1])
        self.assertEqual({member["state"] for member in status["members"]}, {"joining"})
        missing = [run_of("worker", 1), run_of("worker", 3), run_of("server", 0)]
        self.assertEqual(status["parties"][0]["missing"], missing)
        text = self.text()
        self.assertIn("the job has not formed: it lacks workers 1, 3 and server 0", text)
        self.assertIn('the group "readers" has not formed: it lacks attached worker 0', text)
        self.assertIn("1 unranked worker: pid", text)

        self.env["SHARDVAN_SECRET"] = "barley"
        self.assert_fails(self.ask("--json"), 1, "the job secret is wrong")

    def test_every_kind_of_wait(self):
        push, channel = "push=x\x1b[2J", b"channel=ffn\xff"
        self.launch(push, push, "barrier", "get", "save", channel, "many", "idle", workers=18)
        expected = [1, 1, 1, 1, 1, 1, 8] + [0] * 11 + [8]
        status = self.until(
            lambda status: waiting(status) == expected and status["members"][6]["more_waits"] == 992
        )
        firsts = [member["waits"][0] for member in status["members"] if member["waits"]]
        kinds = [
            "push_pull",
            "push_pull",
            "barrier",
            "get",
            "save",
            "channel",
            "push_pull",
            "round",
        ]
        self.assertEqual([wait["kind"] for wait in firsts], kinds)
        self.assertEqual((firsts[0]["name"], firsts[0]["round"]), ("x\x1b[2J", 1))
        self.assertEqual(firsts[5]["name"], "ffn\\xff")
        self.assertEqual(firsts[0]["waits_for"], [run_of("worker", 2, 17)])
        self.assertGreaterEqual(firsts[0]["age_s"], 1)
        self.assertIn(f"workers 7-17: {HOLDS_UP}", status["findings"])
        text = self.text()
        self.assertNotIn("\x1b", text)
        self.assertRegex(text, r'workers 0-1: \[\d+ s\] push_pull of "x\\x1b\[2J" \(round 1\)')
        for words in (
            "it has not been posted by workers 2-17",
            "barrier 1: workers 0, 1, 3-17 had not reached it",
            'get of "go": nobody had put a value',
            'save to "saved"',
            'channel "ffn\\xff": server 0 had not opened',
            "worker 6: 997 more",
            f"workers 0-17 and server 0: on {socket.gethostname()}, present",
        ):
            self.assertIn(words, text)

    def test_a_channel_that_lacks_a_call(self):
        self.launch("call", "channel", options=OWN_SERVER)
        texts = [
            'channel "ffn", slot 0: server 0 had not answered call 1',
            'channel "ffn", slot 0: worker 1 had not made call 1',
        ]
        status = self.until(
            lambda status: [w["text"] for m in status["members"] for w in m["waits"]] == texts
        )
        self.assertEqual(status["findings"][0], f"worker 1: {HOLDS_UP}")

    def test_a_server_whose_engine_hangs(self):
        self.launch("push=hang", options=OWN_SERVER)
        status = self.until(
            lambda status: waiting(status) == [1, 0] and status["members"][1]["answer"] == "busy",
            *("--timeout", "0.8"),
        )
        self.assertRegex(status["findings"][0], "^server 0: running, but")
        self.assertIn("server 0 does not answer", status["members"][0]["waits"][0]["text"])

    def test_members_that_stop_die_and_return(self):
        self.schedule(2)
        self.start(SHARDVAN, "server")
        self.start(WAITER, "idle", RANK=0)
        victim = self.start(WAITER, "idle", RANK=1)
        self.until_warm(3)
        victim.send_signal(signal.SIGSTOP)
        status = self.until(
            lambda status: [m["answer"] for m in status["members"]] == ["full", "silent", "full"],
            *("--timeout", "0.5"),
        )
        self.assertRegex(status["findings"][0], "^worker 1: no answer")

        victim.kill()
        status = self.until(
            lambda status: (
                status["members"][1]["state"] == "lost"
                and status["members"][2]["counters"]["links_broken"] == 1
            )
        )
        self.assertEqual(status["findings"], ["worker 1: died, or exited without leaving the job"])
        link = status["members"][2]["links"][0]
        self.assertEqual((link["first"], link["state"]), (1, "down"))
        self.assertIn("worker 1", link["why"])

        successor = self.start(WAITER, "idle", RANK=1)
        status = self.until(lambda status: status["members"][1]["restarted"])
        self.assertEqual(status["members"][1]["pid"], successor.pid)


class Usage(Case):
    def test_wrong_arguments(self):
        self.assert_fails(self.ask(), 2, "which job?")
        self.assert_fails(self.ask("--scheduler", "nonsense"), 2, "nonsense")
        self.assert_fails(self.ask("--pid", "1", "--scheduler", "127.0.0.1:1"), 2, "not both")
        self.assert_fails(self.ask("--timeout", "0"), 2, "more than 0")

    def test_a_process_of_no_job(self):
        sleeper = self.start("sleep", "100")
        self.assert_fails(self.ask("--pid", str(sleeper.pid)), 1, "SHARDVAN_SCHEDULER")

    def test_no_scheduler(self):
        with socket.socket() as reserved:
            reserved.bind(("127.0.0.1", 0))
            address = f"127.0.0.1:{reserved.getsockname()[1]}"
            answer = self.ask("--scheduler", address, "--timeout", "0.1")
        self.assert_fails(answer, 1, f"no scheduler answered at {address}")


if __name__ == "__main__":
    unittest.main(argv=[sys.argv[0], *sys.argv[3:]])
