"""The loop in docs/restarts.md, while a worker and then a server are killed and started again."""

import os
import re
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

STEPS = 12
MANUAL = Path(__file__).parents[2] / "docs/restarts.md"
BEFORE = f"""
import os, sys
import numpy as np
import shardvan as sv

shape, steps = (60000,), {STEPS}
initial, weights = np.zeros(shape, np.float32), np.empty(shape, np.float32)
first_life = "again" not in sys.argv

def gradient(weights, step):
    if step == 2:
        node.save("last").wait()
    if first_life and (node.rank, step) == (1, 4):
        os.kill(os.getpid(), 9)
    if node.rank == 0 and step == 7 and (pid := os.environ.pop("SERVER", None)):
        os.kill(int(pid), 9)
    return weights + np.float32(step + node.rank)
"""
AFTER = """
    whole = node.tensor("whole", shape, optimizer=w.optimizer)
    whole.assign(initial).wait()
    for step in range(steps):
        whole.push_pull(initial + np.float32(step + node.rank), out=initial).wait()
    assert weights.any() and (weights == initial).all()
    node.barrier()
"""


def test_the_manuals_loop_ends_with_the_bits_of_a_run_without_failures(tmp_path):
    loop = re.search(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)[1]
    env = os.environ | {"SHARDVAN_WORKERS": "2", "SHARDVAN_SERVERS": "2", "SHARDVAN_TIMEOUT": "60"}
    with ExitStack() as stack:

        def start(command, **more):
            process = subprocess.Popen(
                command, env=env | more, cwd=tmp_path, stdout=subprocess.PIPE, text=True
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        scheduler = start(["shardvan", "scheduler", "--listen", "127.0.0.1:0"])
        env["SHARDVAN_SCHEDULER"] = scheduler.stdout.readline().strip()
        serve, work = ["shardvan", "server"], [sys.executable, "-c", BEFORE + loop + AFTER]
        servers = [start(serve, SHARDVAN_RANK=str(rank)) for rank in range(2)]
        env["SERVER"] = str(servers[1].pid)
        workers = [start(work, SHARDVAN_RANK=str(rank)) for rank in range(2)]
        assert workers[1].wait(100) == -9
        workers[1] = start([*work, "again"], SHARDVAN_RANK="1")
        assert servers[1].wait(100) == -9
        servers[1] = start(serve, SHARDVAN_RANK="1")
        assert [process.wait(100) for process in (*workers, *servers, scheduler)] == [0] * 5
