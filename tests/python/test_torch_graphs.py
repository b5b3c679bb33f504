"""Calls that are captured in CUDA graphs."""

import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import ranks
import shardvan as sv
import shardvan.torch
import torch
import torch.distributed as dist
from cuda_calls import PATIENCE, Calls, run
from shardvan.torch._process_group import ProcessGroup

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


class Decoder:
    """One of two ranks of a tensor-parallel model, which also computes the whole for comparison.

    Each token comes from the one before. The numbers are whole, so all sums are exact.
    """

    def __init__(self, rank, group=None):
        torch.manual_seed(0)
        shapes = (128, 256), (2, 256, 256), (2, 256, 256), (2, 256, 64)
        self.weights = [torch.randint(-2, 3, shape).float().cuda() for shape in shapes]
        self.rank, self.group, self.tokens = rank, group, torch.arange(16, device="cuda")
        self.steps, self.wrong = torch.zeros(2, dtype=torch.int64, device="cuda")

    def step(self, is_async=True, communicates=True):
        (table, up, down, head), rank, work = self.weights, self.rank, None
        x = table[self.tokens]
        hidden, logits = (x @ up[rank]).relu() @ down[rank], x.new_zeros(2, len(x), 64)
        if communicates:
            dist.all_reduce(hidden, group=self.group)
        mine = hidden % 7 @ head[rank]
        if communicates:
            work = dist.all_gather_into_tensor(logits, mine, self.group, is_async)
        whole = ((x @ up).relu() @ down).sum(0)
        expected = whole % 7 @ head
        assert work is None or work.wait()
        self.wrong.add_((hidden.ne(whole).sum() + logits.ne(expected).sum()) * communicates)
        self.tokens.copy_((expected.transpose(0, 1).flatten(1).argmax(1) + self.steps) % 128)
        self.steps.add_(1)

    def replay(self, graph, times):
        for _ in range(times):
            graph.replay()
        assert (self.steps.item(), self.wrong.item()) == (times + 1, 0)


@pytest.mark.parametrize("hosts", ["aa", "ab"])
def test_a_decode_step_replays_in_processes(hosts):
    """Processes take turns at one GPU, so each replay takes milliseconds."""

    def check(rank):
        decoder = Decoder(rank)
        decoder.replay(captured(decoder.step), 200)

    run(check, hosts)


@pytest.mark.parametrize("hosts", ["aa", "ab"])
def test_a_decode_step_replays_ten_thousand_times_in_threads(hosts):
    """Only the replays overlap: anything that waits for the GPU would hold up the other rank."""
    job = {"scheduler": f"127.0.0.1:{ranks.free_port()}", "workers": 2, "servers": 0}

    def join(rank):
        node = sv.Node(rank=rank, gpu=0, host_id=hosts[rank], timeout=PATIENCE, **job)
        return ProcessGroup(node.group(), timedelta(seconds=PATIENCE), None, "ranks")

    def meet(group, x):
        dist.all_reduce(x, group=group, async_op=True).wait(timedelta(seconds=PATIENCE))

    def replay(decoder, graph, stream):
        with torch.cuda.stream(stream):
            decoder.replay(graph, 10_000)

    def work():
        streams, graphs = [torch.cuda.Stream() for _ in hosts], []
        with sv.Scheduler(**job), ThreadPoolExecutor() as threads:
            groups = list(threads.map(join, range(2)))
            decoders = [Decoder(rank, group) for rank, group in enumerate(groups)]
            list(threads.map(meet, groups, torch.ones(2, 1, device="cuda")))
            for decoder, stream in zip(decoders, streams, strict=True):
                torch.cuda.synchronize()
                with torch.cuda.stream(stream):
                    decoder.step(communicates=False)
                with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
                    decoder.step(is_async=False)
                graphs.append(graph)
            list(threads.map(replay, decoders, graphs, streams))
            for group in groups:
                group._group.node.close()

    ranks.run_processes([(work, {"CUDA_DEVICE_MAX_CONNECTIONS": "32"})])
