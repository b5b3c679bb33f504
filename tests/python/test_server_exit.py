"""When servers end, and with which status."""

import os
import signal
import subprocess
import sys
from contextlib import ExitStack

import pytest

PATIENCE = 100  # seconds; servers that wait for a restart would take far longer
PRELUDE = """
import os
import numpy as np
import shardvan as sv

node = sv.init()
x = np.ones(4, np.float32)
"""
STORE = 'node.tensor("w", (4,)).assign(x).wait()\n'
DIE = "os.kill(os.getpid(), 9)\n"
BUILT_IN = ["shardvan", "server"]
IN_PYTHON = [sys.executable, "-c", "import shardvan\nwith shardvan.Server() as s: s.wait()"]


class Job:
    """A scheduler and two servers for one worker, each started by hand."""

    def __init__(self, stack, serve, variables):
        self.stack = stack
        self.env = os.environ | {"SHARDVAN_WORKERS": "1", "SHARDVAN_SERVERS": "2"}
        self.env |= {"SHARDVAN_TIMEOUT": "1000", "SHARDVAN_SECRET": "a test's"} | variables
        self.scheduler = self.start(["shardvan", "scheduler", "--listen", "127.0.0.1:0"])
        self.env["SHARDVAN_SCHEDULER"] = self.scheduler.stdout.readline().strip()
        self.servers = [self.start([*serve], SHARDVAN_RANK=str(rank)) for rank in range(2)]

    def start(self, command, **variables):
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        process = subprocess.Popen(command, env=self.env | variables, text=True, **pipes)
        self.stack.enter_context(process)
        self.stack.callback(process.kill)
        return process

    def work(self, program):
        return self.start([sys.executable, "-c", PRELUDE + program])

    def server_statuses(self):
        return [server.wait(PATIENCE) for server in self.servers]


@pytest.fixture
def start_job():
    with ExitStack() as stack:
        yield lambda serve=BUILT_IN, **variables: Job(stack, serve, variables)


@pytest.mark.parametrize("end", [DIE, "with node: raise ValueError", "raise ValueError"])
def test_all_servers_wait_for_the_last_workers_restart(start_job, end):
    job = start_job()
    assert job.work(STORE + end).wait(PATIENCE) != 0
    for server in job.servers:  # one of them has nothing of the tensor
        assert "waiting 1000 s for a restart" in server.stderr.readline()
    again = job.work('x *= 0\nnode.recover()\nnode.tensor("w").pull(x).wait()\nprint(x.sum())')
    assert again.communicate(timeout=PATIENCE)[0] == "4.0\n"
    assert job.server_statuses() == [0, 0]


@pytest.mark.parametrize(
    "program, variables",
    [
        ('node.tensor("g", (4,), keep=0).push_pull(x).wait()\n', {}),
        (STORE + 'node.tensor("w").delete()\n', {}),
        (STORE, {"SHARDVAN_REJOIN": "0"}),
        (STORE, {"SHARDVAN_TIMEOUT": "5"}),
    ],
)
def test_servers_end_after_a_death_if_there_is_no_reason_to_wait(start_job, program, variables):
    job = start_job(**variables)
    assert job.work(program + DIE).wait(PATIENCE) == -9
    assert job.server_statuses() == [0, 0]
    assert job.scheduler.wait(PATIENCE) == 1


def test_launch_does_not_wait_for_a_worker_that_exits_without_leaving():
    command = ["shardvan", "launch", "-w", "1", "-s", "1", "--", sys.executable, "-c"]
    env = os.environ | {"SHARDVAN_TIMEOUT": "1000"}
    subprocess.run(
        [*command, PRELUDE + STORE + "os._exit(0)"], env=env, timeout=PATIENCE, check=True
    )


@pytest.mark.parametrize("serve", [BUILT_IN, IN_PYTHON])
def test_a_server_that_was_declared_lost_fails_while_its_worker_runs(start_job, serve):
    job = start_job(serve, SHARDVAN_HEARTBEAT="3")
    worker = job.work("print(flush=True)\ninput()")
    worker.stdout.readline()
    job.servers[0].send_signal(signal.SIGSTOP)
    assert "was silent" in job.scheduler.stderr.readline()
    job.servers[0].send_signal(signal.SIGCONT)
    assert job.servers[0].wait(PATIENCE) == 1
    assert "gone on without this server" in job.servers[0].stderr.read()
    assert worker.poll() is None


def test_servers_whose_scheduler_has_died_serve_on_and_then_fail(start_job):
    job = start_job()
    worker = job.work(
        "x = np.ones(1 << 20, np.float32)\n"
        't = node.tensor("w", x.shape)\n'
        "t.assign(x).wait()\nprint(flush=True)\ninput()\nt.pull(x).wait()"
    )
    worker.stdout.readline()
    job.scheduler.kill()
    job.scheduler.wait()
    worker.communicate("\n", timeout=PATIENCE)
    assert worker.returncode == 0 and job.server_statuses() == [1, 1]
    assert "the scheduler died" in job.servers[0].stderr.read()
