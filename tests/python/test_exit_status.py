"""A worker that hosts a server ends before the others. They need it, unless it has failed."""

import os
import subprocess
import sys
import time
from contextlib import ExitStack

import numpy as np
import pytest
import shardvan as sv
import shardvan.torch  # noqa: F401
import torch
import torch.distributed as dist
from ranks import free_port, run_processes, run_ranks, torchrun_variables

OPENING = """
import atexit, os, sys
import shardvan as sv
node = sv.init()
node.barrier()
if node.rank == 1:
    sys.stdin.read()
    x = node.empty(1 << 20)
    x[:] = 1
    node.tensor("x", x.shape, writers=[1]).push_pull(x).wait()
    sys.exit()
"""
ENDINGS = {
    "": 0,
    "node.close(); os._exit(0)": 0,
    "try: 1 / 0\nexcept ZeroDivisionError: node.close()": 0,
    "raise SystemExit(3)": 3,
    "node.close(); sys.exit(3)": 3,
    "atexit.register(node.close); sys.exit('failed')": 1,
    "try: 1 / 0\nfinally: node.close()": 1,
}


def embedded_job():
    job = {"SHARDVAN_SCHEDULER": f"127.0.0.1:{free_port()}", "SHARDVAN_EMBED": "all"}
    return [job | {"SHARDVAN_RANK": rank, "SHARDVAN_WORKERS": "2"} for rank in "01"]


@pytest.mark.parametrize("ending", ENDINGS)
def test_only_a_worker_that_succeeds_waits_for_the_others(ending):
    command = [sys.executable, "-c", OPENING + ending]
    with ExitStack() as stack:
        started = []
        for env in embedded_job():
            process = subprocess.Popen(command, env=os.environ | env, stdin=subprocess.PIPE)
            started.append(stack.enter_context(process))
            stack.callback(process.kill)
        first, busy = started
        if ENDINGS[ending] == 0:
            with pytest.raises(subprocess.TimeoutExpired):
                first.wait(3.5 if "_exit" in ending else 1.5)
            busy.stdin.close()
            assert busy.wait(60) == 0
        assert first.wait(60) == ENDINGS[ending]


def test_a_rank_that_destroys_its_group_first_neither_waits_nor_breaks_the_others(tmp_path):
    def work():
        dist.init_process_group("shardvan")
        pair, x = dist.new_group([1, 2]), torch.ones(1 << 20)
        if dist.get_rank() != 0:
            store.get("destroyed")
            time.sleep(0.5)  # for that rank to reach its exit
            dist.all_reduce(x, group=pair)
        dist.destroy_process_group()
        store.set("destroyed", "")
        return x[-1].item()

    store = dist.FileStore(str(tmp_path / "store"), -1)
    assert run_ranks(work, 3, CUDA_VISIBLE_DEVICES="") == [1, 2, 2]


@pytest.mark.parametrize("backend", [False, True])
def test_a_new_job_waits_for_the_end_of_the_last(backend, monkeypatch):
    def work():
        for late, port in enumerate(ports):
            if backend:
                os.environ["MASTER_PORT"] = str(port)
                dist.init_process_group("shardvan")
            node, x = shardvan.torch.node() if backend else sv.init(), np.ones(1)
            assert not sv._linger._hosted
            node.group().all_reduce(x).wait()
            assert x[0] == 2
            time.sleep(0.5 * (node.rank == late))
            dist.destroy_process_group() if backend else node.close()

    monkeypatch.setattr(sv._linger, "_GRACE", 0)
    ports, job = [free_port(), free_port()], torchrun_variables(2) if backend else embedded_job()
    run_processes([(work, env | {"CUDA_VISIBLE_DEVICES": ""}) for env in job])
