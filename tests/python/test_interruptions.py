"""Jobs in which a process dies with a forked child or stalls, or all are suspended."""

import os
import re
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest
from ranks import free_port

PATIENCE = 60
MANUAL = Path(__file__).parents[2] / "docs/restarts.md"
PRELUDE = """
import os, sys, time
import numpy as np
import shardvan as sv

def fork_a_sleeper():
    if os.fork() == 0:
        time.sleep(1000)
        os._exit(0)

def say(*words):
    print(*words, flush=True)
"""


class Job(ExitStack):
    """No test waits as long as its heartbeat or timeout, unless it shortens them."""

    def __init__(self, **settings):
        super().__init__()
        self.settings = {"scheduler": f"127.0.0.1:{free_port()}", "heartbeat": 900, "timeout": 900}
        self.settings |= settings

    def start(self, *command, **settings):
        given = self.settings | settings
        env = os.environ | {f"SHARDVAN_{name.upper()}": str(given[name]) for name in given}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        process = subprocess.Popen(command, env=env, text=True, start_new_session=True, **pipes)
        self.enter_context(process)

        @self.callback
        def kill_with_its_children():
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)

        return process

    def python(self, program, **settings):
        return self.start(sys.executable, "-c", PRELUDE + program, **settings)


def tell(process):
    process.stdin.write("\n")
    process.stdin.flush()


def last_words(process):
    assert process.wait(PATIENCE) == 0
    return process.stdout.readline().strip()


@pytest.mark.parametrize("van", ["shm", "tcp"])
def test_a_worker_with_a_forked_child_is_missed_at_once_and_restarts_on_its_ports(van):
    program = """
with sv.init() as node:
    group, x = node.group(), np.ones(1 << 16, np.float32)
    if not node.restarted:
        group.all_reduce(x).wait()
        if node.rank == 1:
            fork_a_sleeper()
            say("forked")
            input()
        try:
            group.all_reduce(x).wait()
        except sv.PeerLost:
            say("missed")
    node.recover()
    x[:] = node.rank + 1
    group.all_reduce(x).wait()
    say(x.min(), x.max())
"""
    first_port = free_port()  # for the worker, and the next for its server
    fixed = {"rank": 1, "ports": f"{first_port}-{first_port + 1}"}
    with Job(workers=2, servers=2, embed="server", van=van) as job:
        job.start("shardvan", "scheduler")
        witness, victim = job.python(program, rank=0), job.python(program, **fixed)
        assert victim.stdout.readline() == "forked\n"
        victim.kill()
        victim.wait()
        assert last_words(job.python(program, **fixed)) == "3.0 3.0"
        assert last_words(witness) == "missed"


@pytest.mark.parametrize("van", ["shm", "tcp"])
def test_an_embedded_scheduler_and_server_with_a_forked_child_are_missed_and_free_the_port(van):
    program = """
node = sv.init()
group, x = node.group(), np.ones(4, np.float32)
group.all_reduce(x).wait()
node.barrier()
if node.rank == 0:
    fork_a_sleeper()
    say("forked")
    input()
say("past the barrier")
missed = 0
for call in lambda: group.all_reduce(x).wait(), node.barrier:
    try:
        call()
    except sv.PeerLost:
        missed += 1
say(missed)
"""
    with Job(workers=2, servers=1, embed="all", van=van) as job:
        victim, witness = job.python(program, rank=0), job.python(program, rank=1)
        assert victim.stdout.readline() == "forked\n"
        assert witness.stdout.readline() == "past the barrier\n"
        victim.kill()
        victim.wait()
        assert last_words(witness) == "2"
        assert last_words(job.python("with sv.init(): say('up')", rank=0, workers=1)) == "up"


def test_a_forked_child_keeps_the_programs_own_descriptors():
    program = """
import socket
with sv.init() as node:
    node.tensor("x", (4,)).push(np.ones(4, np.float32)).wait()
pairs = [socket.socketpair() for _ in range(50)]  # these take the numbers of the node's sockets
if os.fork() == 0:
    for pair in pairs:
        pair[0].send(b"a"), pair[1].send(b"b")
    os._exit(0)
say(os.wait()[1])
"""
    with Job(workers=1, rank=0, embed="all") as job:
        assert last_words(job.python(program)) == "0"


def the_manuals_loop():
    """It prints the status of the error that ends it."""
    loop = re.search(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)[1]
    return f"""
shape, steps = (4,), 10**9
initial, weights = np.zeros(shape, np.float32), np.empty(shape, np.float32)

def gradient(weights, step):
    if step == 3:
        say("training")
    time.sleep(0.01)
    return initial

try:
    exec({loop!r})
except sv.Error as error:
    say(error.status)
"""


@pytest.mark.parametrize("fault", ["stalled", "all others died", "scheduler died"])
def test_the_manuals_loop_ends_in_a_worker_that_cannot_recover(fault):
    with Job(workers=2, servers=1) as job:
        scheduler, server = job.start("shardvan", "scheduler"), job.start("shardvan", "server")
        quick = {"heartbeat": 2} if fault == "stalled" else {}
        worker = job.python(the_manuals_loop(), rank=0, **quick)
        other = job.python(the_manuals_loop(), rank=1)
        assert worker.stdout.readline() == "training\n"
        if fault == "stalled":
            worker.send_signal(signal.SIGSTOP)
            time.sleep(4)
            worker.send_signal(signal.SIGCONT)
        else:
            scheduler.kill()
            other.kill()
        if fault == "all others died":
            server.kill()
        assert last_words(worker) == "SV_ENOJOB"


def test_a_suspension_counts_against_no_deadline():
    program = """
with sv.init() as node:
    group, x = node.group(), np.ones(4, np.float32)
    late = node.tensor("late", (4,))
    node.barrier()
    if node.rank == 0:
        say("up")
        input()
        node.put("key", b"value")
        late.push(x).wait()
    else:
        from concurrent.futures import ThreadPoolExecutor
        waits = [lambda: node.get("key"), lambda: late.push(x).wait(), node.barrier]
        with ThreadPoolExecutor() as pool:
            futures = [pool.submit(wait) for wait in waits]
            say("up")
        assert futures[0].result() == b"value"
        [future.result() for future in futures]
    if node.rank == 0:
        node.barrier()
    group.all_reduce(x).wait()
    say(x[0])
"""
    with Job(workers=2, embed="all") as job:
        workers = [job.python(program, rank=0), job.python(program, rank=1, timeout=5, heartbeat=4)]
        assert [worker.stdout.readline() for worker in workers] == ["up\n"] * 2
        time.sleep(0.2)
        for number, pause in (signal.SIGSTOP, 6), (signal.SIGCONT, 0.3):
            for worker in workers:
                worker.send_signal(number)
            time.sleep(pause)
        tell(workers[0])
        assert [last_words(worker) for worker in workers] == ["2.0"] * 2


def test_a_suspension_counts_neither_while_ranks_meet_nor_against_pytorchs_timeout(tmp_path):
    program = f"""
from datetime import timedelta
import torch, torch.distributed as dist, shardvan.torch
rank, x = int(os.environ.pop("SHARDVAN_RANK")), torch.ones(2)
del os.environ["SHARDVAN_SCHEDULER"]

def go_on():
    say("here")
    input()

go_on()
store = dist.FileStore("{tmp_path}/store", 2)
dist.init_process_group("shardvan", store=store, rank=rank, world_size=2, timeout=timedelta(0, 3))
go_on()
dist.all_reduce(x)
dist.barrier()
say(x.tolist())
"""
    with Job() as job:
        early, late = (job.python(program, rank=rank) for rank in range(2))
        for _ in "meeting", "all_reduce":
            assert early.stdout.readline() == late.stdout.readline() == "here\n"
            tell(early)
            time.sleep(0.5)
            early.send_signal(signal.SIGSTOP)
            time.sleep(3)
            early.send_signal(signal.SIGCONT)
            time.sleep(0.3)
            tell(late)
        assert last_words(early) == last_words(late) == "[2.0, 2.0]"
