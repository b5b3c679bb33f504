"""What becomes of calls that only streams wait for, when a rank dies, is late or leaves."""

import os
import signal
import time
from datetime import timedelta

import pytest
import ranks
import shardvan as sv
import shardvan.torch
import torch
import torch.distributed as dist
from cuda_calls import hear, run, tell

pytestmark = [ranks.needs_gpu, pytest.mark.gpu]


def ones():
    return torch.ones(2, 1 << 12, device="cuda")


@pytest.mark.parametrize("hosts", ["aa", "ab"])
@pytest.mark.parametrize("replays", [False, True], ids=["parked", "replaying"])
def test_a_death_releases_the_streams_with_nan_and_the_next_call_raises(replays, hosts):
    def check(rank):
        node, direct, strided = shardvan.torch.node(), ones(), ones().t()

        def step():
            dist.all_reduce(direct.fill_(1))
            (work := dist.all_reduce(strided.fill_(1), async_op=True)).wait()
            return work

        node.put(f"pid {rank}", str(os.getpid()).encode())
        step()
        if replays:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                step()
            graph.replay()
        dist.barrier()
        if rank == 1:
            hear("nothing")
        works = [graph.replay() if replays else step() for _ in range(5)]
        victim, began = int(node.get("pid 1")), time.monotonic()
        os.kill(victim, signal.SIGKILL)
        torch.cuda.synchronize()
        seconds = time.monotonic() - began
        assert direct.isnan().all() and strided.isnan().all()
        if not replays:
            with pytest.raises(sv.PeerLost):
                works[0].wait(timedelta(seconds=60))
            assert works[0].is_completed() and isinstance(works[0].exception(), sv.PeerLost)
        with pytest.raises(sv.PeerLost) as caught:
            dist.all_reduce(direct)
        assert list(caught.value.workers) == [1]
        torch.cuda.empty_cache()
        assert ones().cumsum(0).sum().item() == 3 << 12
        return seconds

    seconds, status = run(check, hosts)
    assert status == -signal.SIGKILL and seconds < 2


def warm_group(**options):
    dist.all_reduce(ones(), group=(group := dist.new_group(**options)))
    dist.barrier(group)
    return group


def check_the_timeout_ends_a_call_that_nobody_waits_for(rank):
    group, x = warm_group(), ones()
    if rank == 0:
        group.set_timeout(timedelta(seconds=0.3))
        dist.all_reduce(x, group=group)
        assert x.isnan().all()
        with pytest.raises(sv.Timeout, match="after 0.3 s") as caught:
            for _ in range(2):  # the stream can be released a moment before the host hears of it
                dist.all_reduce(x, group=group)
                dist.barrier(group)
        assert list(caught.value.workers) == [1]
    dist.barrier()
    dist.destroy_process_group(group)


def check_destroying_lets_calls_finish(rank):
    for replays in False, True:
        group, x = warm_group(), ones().t()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            dist.all_reduce(x.add_(0), group=group) if replays else x.add_(0)
        torch.cuda._sleep(300_000_000 * rank)
        graph.replay() if replays else dist.all_reduce(x, group=group, async_op=True)
        del graph
        dist.destroy_process_group(group)
        assert x.eq(2).all()


def check_aborting_does_not(rank):
    group, x = warm_group(), ones()
    if rank == 0:
        (work := dist.all_reduce(x, group=group, async_op=True)).wait()
    dist.all_reduce(torch.ones(1))
    if rank == 0:
        dist.distributed_c10d._abort_process_group(group)
        assert x.isnan().all() and isinstance(work.exception(), sv.Closed)
        with pytest.raises(sv.Closed):
            group.allreduce([x.t()])
        tell("aborted")
    hear("aborted")


@pytest.mark.parametrize("hosts", ["aa", "ab"])
def test_timeouts_destroying_aborting_and_an_exit(hosts):
    def check(rank):
        check_the_timeout_ends_a_call_that_nobody_waits_for(rank)
        check_destroying_lets_calls_finish(rank)
        check_aborting_does_not(rank)
        x = ones()
        if rank == 0:
            tell("leaving")
        else:
            hear("leaving")
            time.sleep(0.3)
        dist.all_reduce(x)
        assert rank == 0 or x.eq(2).all()  # and rank 0 exits with its call enqueued

    run(check, hosts, destroys=False)
