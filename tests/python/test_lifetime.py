"""Signals, threads, forks and exits."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import shardvan as sv
import torch
from ranks import free_port, run_processes, run_ranks, torchrun_variables

LONG = {"SHARDVAN_TIMEOUT": "600"}  # beyond the rig's patience, so a deaf wait fails the test


def signal_soon():
    """The thread that sends it can run only if the wait has let go of the GIL."""
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()


def interrupt(wait):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        signal_soon()
        wait()


def test_waits_answer_ctrl_c_and_can_be_repeated():
    def work():
        node = sv.init()
        tensor, x, group = node.tensor("t", 1), np.ones(1, np.float32), node.group()
        if node.rank == 1:
            node.get("go on")
            tensor.push(x).wait()
            node.barrier()
            with pytest.raises(sv.PeerLost):
                node.get("never")
            return
        task, model = tensor.push_pull(x), node.tensor_set("s")
        interrupt(task.wait)
        interrupt(node.barrier)
        interrupt(lambda: node.get("never"))
        interrupt(lambda: node.tensor("undefined"))
        interrupt(lambda: node.find_set("undefined"))
        interrupt(lambda: model.acquire(group=group))
        node.put("go on", b"")
        task.wait()
        node.barrier()
        assert x[0] == 2
        interrupt(node.close)

    run_ranks(work, 2, **LONG)


def test_opening_answers_ctrl_c_and_leaves_no_thread():
    def work():
        interrupt(sv.init)
        interrupt(lambda: sv.init(scheduler=f"127.0.0.1:{free_port()}"))
        store = torch.distributed.HashStore()
        met = {"host": "127.0.0.1", "key": sv._native.KeyPair().public_key.hex()}
        store.set("shardvan/0/1/worker/1", json.dumps(met))  # and it never joins
        interrupt(lambda: sv.init(store=store, rank=0, workers=2))
        assert not [thread for thread in threading.enumerate() if "shardvan" in thread.name]

    # Two jobs, in each of which the other worker never comes.
    run_processes([(work, torchrun_variables(2, **LONG)[rank]) for rank in range(2)])


def test_closing_ends_other_threads_waits_and_refuses_later_calls():
    def work():
        node = sv.init()
        tensor, x, model = node.tensor("t", 1), node.empty(1), node.tensor_set("s")
        task, group = tensor.pull(x), node.group()
        busy = node.tensor("busy", 1)

        def churn():
            while True:
                busy.push_pull(node.empty(1))

        waits = [task.wait, lambda: node.get("never"), model.acquire, model.acquire, churn, churn]
        with ThreadPoolExecutor(8) as pool:
            waiting = [pool.submit(wait) for wait in waits]
            time.sleep(0.3)
            for closing in [pool.submit(node.close), pool.submit(node.close)]:
                closing.result()
            assert {type(wait.exception()) for wait in waiting} == {sv.Closed}
        later = [task.done, task.cancel, node.barrier, node.tensors, node.stats, group.barrier]
        for call in [*waits, *later, model.release, lambda: node.register(np.ones(1))]:
            with pytest.raises(sv.Closed):
                call()
        node.close()

    run_ranks(work, 1, **LONG)


def test_a_signal_handler_can_close_the_node_that_it_interrupts():
    def work():
        with sv.init() as node:
            signal.signal(signal.SIGINT, lambda *_: node.close())
            task = node.tensor(str(node.rank), 1, writers=[node.rank]).pull(node.empty(1))
            with pytest.raises(sv.Closed):
                signal_soon()
                task.wait()

    run_ranks(work, 2, **LONG)


def test_forked_children_leave_the_node_alone():
    def work():
        with sv.init() as node:
            tensor, x = node.tensor("t", 1), node.empty(1)
            pending = tensor.pull(x)

            def load(index):
                with pytest.raises(sv.Invalid, match="forked child"):
                    pending.wait()
                node.close()
                with sv.init() as own:
                    return index[0] + own.size

            loader = torch.utils.data.DataLoader(range(2), num_workers=2, collate_fn=load)
            assert list(loader) == [1, 2]
            tensor.push(np.full(1, 7, np.float32)).wait()
            pending.wait()
            assert x[0] == 7

    run_ranks(work, 1)


def test_a_killed_worker_is_named_with_its_server():
    def work():
        with sv.init() as node:
            tensor, x = node.tensor("t", 1 << 20), np.ones(1 << 20, np.float32)
            tensor.push(x).wait()
            node.barrier()
            if node.rank == 1:
                node.get("die")
                os.kill(os.getpid(), signal.SIGKILL)
            node.put("die", b"")
            with pytest.raises(sv.PeerLost) as lost:
                tensor.push(x).wait()
            assert set(lost.value.workers) | set(lost.value.servers) == {1}

    assert run_ranks(work, 2) == [None, -9]


OPENING = """
import os, sys, threading, time
import shardvan as sv
node = sv.init()
tensor, x = node.tensor("t", 1), node.empty(1)
task = tensor.pull(x)
"""
DAEMONS = """
def forever(step):
    def run():
        while True:
            try:
                step()
            except sv.Error:
                pass
    threading.Thread(target=run, daemon=True).start()

class Slow:
    def __del__(self, sleep=time.sleep):
        sleep(0.3)  # so that the threads wake up in an interpreter that is ending

sys.modules["slow"] = Slow()
forever(task.wait)
forever(node.barrier)
forever(lambda: tensor.pull(x, version=9).cancel() or time.sleep(0.01))
forever(lambda: node.empty(1))
forever(lambda: time.sleep(0.05) or sv.Node(scheduler="127.0.0.1:PORT"))
time.sleep(0.2)
"""
CALLBACKS = """
task.on_end(lambda _: threading.Event().wait())
task.on_end(lambda _: time.sleep(0.1) or print("called", file=sys.stderr))
"""
ENDINGS = {
    "callbacks": (CALLBACKS, 0, "called"),
    "without close": ("", 0, ""),
    "exception": ("1 / 0", 1, "ZeroDivisionError: division by zero"),
    "sys.exit": ("with node: sys.exit(3)", 3, ""),
    "daemon threads": (DAEMONS, 0, ""),
    "forked child": ("if os.fork(): assert os.wait()[1] == 0; node.barrier()", 0, ""),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_program_exits_cleanly(ending):
    code, status, last_line = ENDINGS[ending]
    program = OPENING + code.replace("PORT", str(free_port()))
    command = [sys.executable, "-W", "ignore", "-c", program]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr.strip().rpartition("\n")[2]) == (status, last_line)
