"""Calls that are captured in CUDA graphs."""

import time

import pytest
import ranks
import shardvan as sv
import shardvan.torch
import torch
import torch.distributed as dist
from cuda_calls import Calls, run

pytestmark = [ranks.needs_gpu, pytest.mark.gpu]


def captured(step):
    """A graph of the step, which also runs once before."""
    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    return graph


def check_every_call(rank):
    calls = Calls()
    graph = captured(calls.check_all)
    for turn in range(6):
        # A replay also meets the same calls of a rank that posts them.
        (calls.check_all if turn % 3 == rank else graph.replay)()
        calls.check("all_reduce", True)
    calls.assert_right(7 * 2 * len(calls.names) + 6)


def check_the_plain_interface(rank):
    group, x = shardvan.torch.node().group(), torch.zeros(64, device="cuda")
    out = torch.zeros(group.size, 64, device="cuda")

    def step():
        group.all_reduce(x.add_(1), "max").wait_stream()
        group.all_gather(x, out).wait_stream()

    graph = captured(step)
    for _ in range(3):
        graph.replay()
    assert out.eq(4).all()
    del graph
    group.barrier().wait()
    group.close()


def check_refusals(rank):
    """The capture outlasts several rounds of the watchdog, which has a call to look at."""
    x = torch.ones(4, device="cuda")
    sparse, earlier = x.to_sparse(), dist.all_reduce(torch.ones(2, 2).cuda().t(), async_op=True)
    earlier.get_future_result()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for call in dist.barrier, lambda: dist.recv(x), lambda: dist.all_reduce(sparse):
            with pytest.raises(sv.Invalid, match="cannot be captured"):
                call()
        earlier.wait()
        work = dist.all_reduce(x, async_op=True)
        time.sleep(0.3)
        work.wait()
    graph.replay()
    work.wait()
    assert x.eq(dist.get_world_size()).all()


@pytest.mark.parametrize("hosts", ["aa", "aab"])
def test_every_call_can_be_captured_and_mixed_with_eager_ones(hosts):
    def check(rank):
        check_every_call(rank)
        check_the_plain_interface(rank)
        check_refusals(rank)

    run(check, hosts)


@pytest.mark.parametrize("hosts", ["aa", "ab"])
def test_a_tensor_parallel_decode_step_replays_with_every_result_right(hosts):
    """Each token comes from the one before. The numbers are whole, so all sums are exact."""
    replays, words, width = 10_000, 128, 256

    def check(rank):
        torch.manual_seed(0)
        shapes = (words, width), (2, width, width), (2, width, width), (2, width, words // 2)
        table, up, down, head = (torch.randint(-2, 3, shape).float().cuda() for shape in shapes)
        tokens = torch.arange(16, device="cuda")
        steps, wrong = torch.zeros(2, dtype=torch.int64, device="cuda")

        def step():
            x = table[tokens]
            hidden = (x @ up[rank]).relu() @ down[rank]
            dist.all_reduce(hidden)
            logits = x.new_empty(2, len(x), words // 2)
            work = dist.all_gather_into_tensor(logits, hidden % 7 @ head[rank], async_op=True)
            whole = ((x @ up).relu() @ down).sum(0)
            expected = whole % 7 @ head
            work.wait()
            wrong.add_(hidden.ne(whole).sum() + logits.ne(expected).sum())
            tokens.copy_((logits.transpose(0, 1).flatten(1).argmax(1) + steps.add_(1)) % words)

        graph = captured(step)
        for _ in range(replays):
            graph.replay()
        assert (steps.item(), wrong.item()) == (replays + 1, 0)

    run(check, hosts)
