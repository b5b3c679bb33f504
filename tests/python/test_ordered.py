"""Ordered push_pulls. tests/store/test_ordered.c has the layouts and the faults."""

import os

import numpy as np
import pytest
import shardvan as sv
from ranks import needs_gpu, run_job, run_ranks, torch


def test_host_arrays_may_be_ordered_unless_the_tensor_is_stored():
    def work(node):
        x = np.full(4, node.rank + 1, np.float32)
        node.tensor("x", (4,), keep=0).push_pull(x, ordered=True).wait()
        stored = node.tensor("stored", (4,))
        with pytest.raises(sv.Invalid, match="keep 0"):
            stored.push_pull(x, ordered=True)
        with pytest.raises(sv.Invalid, match="keep 0"):
            node.post([sv.PushPull(stored, x, ordered=True)])
        return x.tolist()

    assert run_job(work, 2, 1) == [[3] * 4] * 2


def replay_and_breach(node):
    a, b = (node.tensor(name, (4, 6), keep=0) for name in "ab")
    x, columns = torch.zeros(4, 6, device="cuda"), torch.zeros(4, 3, device="cuda")
    items = [
        sv.PushPull(a, x, ordered=True),
        sv.PushPull(b, x, out=columns, out_layout=sv.Layout.parse("0,1:S1"), ordered=True),
    ]
    source = torch.arange(24.0, device="cuda").reshape(4, 6)

    def step():
        x.copy_(source * (node.rank + 1))
        node.post(items).wait_stream()
        return columns + 1

    def check(result):
        assert torch.equal(result, 6 * source.chunk(2, 1)[node.rank] + 1)

    check(step())
    with pytest.raises(sv.Mismatch, match='"a".*"b"|"b".*"a"'):
        (a, b)[node.rank].push_pull(x, ordered=True).wait()

    check(step())  # the first after a failure meets the other writer
    if node.rank == 1:
        node.get("waits")
    result = step()
    if node.rank == 0:  # neither the post nor the wait has held the host
        node.put("waits", b"")
    check(result)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = step()
    for turn in range(200):
        source += 1
        graph.replay()
        check(result if turn % 5 else step())
    del graph


@needs_gpu
@pytest.mark.gpu
@pytest.mark.parametrize("hosts", [1, 2])
def test_an_ordered_step_runs_ahead_replays_and_finds_a_breach(hosts):
    def work():
        torch.cuda.set_device(0)
        with sv.init(gpu=0, timeout=10, host_id=f"host {int(os.environ['RANK']) % hosts}") as node:
            replay_and_breach(node)

    run_ranks(work, 2)
