"""The order in which the backend's calls take effect, and what is left of those that fail."""

import gc
import itertools
import os
import random
import signal
import threading
import time
import weakref
from datetime import timedelta

import pytest
import ranks
import shardvan as sv
import shardvan.torch
import torch
import torch.distributed as dist
from shardvan.torch._overlap import Footprint

SHORT = timedelta(milliseconds=50)
_turns = itertools.count()


def in_turn(first, second=lambda: None):
    """Rank 0 runs `first`, and only then rank 1 runs `second`."""
    key, node = f"turn {next(_turns)}", shardvan.torch.node()
    if dist.get_rank() == 1:
        node.get(key)
        return second()
    result = first()
    node.put(key, b"")
    return result


def run(check, device="cpu"):
    def work():
        dist.init_process_group("shardvan", timeout=timedelta(seconds=60))
        check(dist.get_rank(), device)
        dist.destroy_process_group()

    ranks.run_ranks(work, 2, **({"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}))


def test_footprints_conflict_exactly_where_a_written_element_is_shared():
    draw, memory = random.Random(1), torch.zeros(6, 8)
    numbers = torch.arange(48).view(6, 8)

    def slices():
        return tuple(slice(draw.randrange(n), None, draw.randint(1, 4)) for n in memory.shape)

    def elements(indices):
        return {number for index in indices for number in numbers[index].flatten().tolist()}

    seen = set()
    for _ in range(300):
        a, b, c, d = lists = [[slices() for _ in range(draw.randrange(3))] for _ in range(4)]
        views = [[memory[index] for index in indices] for indices in lists]
        expected = bool(elements(b) & elements(c + d) or elements(d) & elements(a))
        assert Footprint(*views[:2]).conflicts(Footprint(*views[2:])) == expected
        seen.add(expected)
    assert seen == {False, True}


def links(rank):
    """Calls that each change a (2, 4) tensor, with what each makes of the ranks' two tensors."""
    doubled = dist._make_nccl_premul_sum(2.0)

    def start(call, *arguments):
        return call(*arguments, async_op=True)

    def summed(a, b):
        return a + b, a + b

    return [
        (lambda x: start(dist.all_reduce, x), summed),
        (lambda x: start(dist.all_reduce, x.t()), summed),
        (lambda x: start(dist.all_reduce, x, doubled), lambda a, b: summed(2 * a, 2 * b)),
        (lambda x: start(dist.broadcast, x.t(), 1), lambda a, b: (b, b)),
        (
            lambda x: start(dist.all_gather, list(x), x[rank]),
            lambda a, b: [torch.stack([a[0], b[1]])] * 2,
        ),
        (
            lambda x: start(dist.reduce_scatter, x[rank], list(x)),
            lambda a, b: (torch.stack([a[0] + b[0], a[1]]), torch.stack([b[0], a[1] + b[1]])),
        ),
        (
            lambda x: start(dist.all_to_all, list(x), list(x)),
            lambda a, b: (torch.stack([a[0], b[0]]), torch.stack([a[1], b[1]])),
        ),
    ]


def check_chains(rank, device):
    """Rank 0 posts each chain whole before rank 1 begins, and only a barrier follows."""
    small, whole = torch.ones(4, dtype=torch.int8, device=device), torch.zeros(8, device=device)
    # A group's first call on a GPU, and a kernel's first launch, would wait for the other rank.
    dist.all_reduce(small.clone())
    for call, _ in links(rank):
        call(whole.view(2, 4)).wait()

    for chain in itertools.product(links(rank), repeat=2):
        values = [torch.arange(8.0).view(2, 4) * (1 + 10 * each) for each in range(2)]
        x = values[rank].to(device, copy=True)

        def post(chain=chain, x=x):
            for call, _ in chain * 2:
                call(x)

        in_turn(post, post)
        dist.barrier()
        for _, effect in chain * 2:
            values = effect(*values)
        assert x.tolist() == values[rank].tolist()

    def widened():
        dist.all_reduce(small, async_op=True)
        return dist.all_gather_into_tensor(whole.view(torch.int8)[:8], small, async_op=True)

    in_turn(widened, widened).wait()
    assert whole.view(torch.int8)[:8].tolist() == [2] * 8


def check_messages(rank, device):
    """Messages overtake deferred collectives, unless their tensors overlap."""
    x, note = torch.ones(2, 2, device=device), torch.full((1,), 7.0 * (1 - rank), device=device)
    more, got = note + 1, (torch.zeros_like(x), torch.zeros_like(note))
    if rank == 1:
        dist.recv(note, 0)
    works = [dist.all_reduce(x.t(), async_op=True) for _ in range(2)]
    if rank == 0:
        works.append(dist.isend(x, 1, tag=1))
        works.append(dist.isend(more, 1, tag=1))
        dist.send(note, 1)
    else:
        works += [dist.irecv(each, 0, tag=1) for each in got]
    for work in works:
        work.wait()
    assert note.item() == 7
    assert rank == 0 or [each.sum().item() for each in got] == [16, 8]

    grid = torch.full((3, 2), rank + 1.0, device=device)  # its columns interleave
    for work in [dist.irecv(grid[:, 0], 1 - rank), dist.isend(grid[:, 1], 1 - rank)]:
        work.wait()
    assert grid.tolist() == [[2 - rank, rank + 1]] * 3

    late = dist.irecv(grid[:, 0], 1) if rank == 0 else None
    dist.barrier()
    (late or dist.isend(grid[:, 1], 0)).wait()


@pytest.mark.parametrize("device", ranks.DEVICES)
def test_calls_take_effect_in_the_order_of_posting(device):
    run(lambda *place: [check(*place) for check in (check_chains, check_messages)], device)


def test_what_depends_on_a_failed_call_fails():
    def check(rank, device):
        group, x = dist.new_group(), torch.ones(2, 2 + rank)

        def post():
            return dist.all_reduce(x.t(), group=group, async_op=True)

        works = in_turn(lambda: [post(), post()], lambda: [post()])
        for work in reversed(works):
            with pytest.raises(sv.Mismatch):
                work.wait()
        assert x.eq(1).all()
        if rank == 0:
            with pytest.raises(sv.Mismatch, match="out of step"):
                dist.all_reduce(torch.ones(1), group=group)
        dist.all_reduce(x.t(), async_op=True)
        with pytest.raises(sv.Mismatch):
            dist.barrier()
        dist.barrier()

    run(check)


def blocking_calls(rank, group):
    return [
        lambda x: dist.all_reduce(x, group=group),
        lambda x: dist.all_reduce(x.t(), group=group),
        lambda x: dist.broadcast(x, 1, group),
        lambda x: dist.all_gather(list(x), x[rank], group),
        lambda x: (dist.send if rank else dist.recv)(x, 1 - rank, group),
        lambda x: (dist.recv if rank else dist.send)(x, 1 - rank, group),
    ]


def test_a_blocking_call_ends_when_it_times_out_or_is_interrupted():
    def check(rank, device):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        for index, error in itertools.product(range(6), [sv.Timeout, KeyboardInterrupt]):
            group, x = dist.new_group(), torch.full((2, 1 << 12), rank + 1.0, device=device)
            call = blocking_calls(rank, group)[index]

            def give_up(group=group, x=x, call=call, error=error):
                with pytest.raises(error):
                    if error is sv.Timeout:
                        group.set_timeout(SHORT)
                    else:
                        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
                    call(x)
                x.fill_(100)

            def come_late(x=x, call=call):
                with pytest.raises(sv.Cancelled):
                    call(x)

            in_turn(give_up, come_late)
            dist.barrier()
            assert x.eq(100).all() if rank == 0 else x.lt(100).all()
            dist.destroy_process_group(group)

    run(check)


def test_a_group_that_is_aborted_or_destroyed_lets_go_of_everything():
    def check(rank, device):
        for end in dist.distributed_c10d._abort_process_group, dist.destroy_process_group:
            group, tensors = dist.new_group(), [torch.ones(2, 2) for _ in range(3)]
            parts = [torch.zeros(1), torch.zeros(1)]
            ended = dist.all_gather(parts, torch.tensor([rank + 1.0]), group, async_op=True)
            # Below the backend, so nothing is copied back yet.
            group._get_backend(torch.device("cpu"))._group.barrier().wait()

            def abandon(group=group, tensors=tensors, end=end):
                a, b, c = tensors
                works = [dist.all_reduce(x, group=group, async_op=True) for x in (a, b.t(), b)]
                works.append(dist.irecv(c, 1, group))
                future = works[1].get_future()
                end(group)
                for wait in [*(work.wait for work in works), future.wait, group.barrier]:
                    with pytest.raises(RuntimeError, match="aborted|destroyed|closed"):
                        wait()

            def come_late(group=group, tensors=tensors, end=end):
                with pytest.raises(sv.Error):
                    dist.all_reduce(tensors[0], group=group)
                with pytest.raises(sv.Error):
                    dist.send(torch.zeros(2, 2), 0, group)
                end(group)

            in_turn(abandon, come_late)
            dist.barrier()
            assert rank == 1 or all(tensor.eq(1).all() for tensor in tensors)
            assert ended.wait() and torch.cat(parts).tolist() == [1, 2]

    run(check)


def test_calls_that_nobody_waits_for_release_their_tensors():
    def check(rank, device):
        gc.disable()
        dropped = []
        for _ in range(50):
            x = torch.ones(2, 2).t()
            dropped.append(weakref.ref(x))
            dist.all_reduce(x, async_op=True)
            dist.all_reduce(torch.ones(1))
        assert sum(each() is not None for each in dropped) < 25

    run(check)


def test_an_output_that_cannot_be_written_fails_its_own_call_alone():
    def check(rank, device):
        expanded, x = torch.ones(1).expand(4), torch.ones(2)
        with pytest.raises(sv.Error, match="single memory location"):
            dist.all_reduce(expanded)
        work = dist.all_reduce(torch.ones(1).expand(4), async_op=True)
        while not work.is_completed():
            time.sleep(0.01)
        dist.all_reduce(x)
        assert x.tolist() == [2, 2]
        with pytest.raises(sv.Error, match="single memory location"):
            work.wait()
        dist.barrier()

    run(check)


def test_a_wait_at_the_end_of_a_long_chain_names_the_late_rank():
    def check(rank, device):
        x = torch.full((2, 2), rank).t()

        def post():
            return [dist.all_reduce(x, dist.ReduceOp.MAX, async_op=True) for _ in range(1100)][-1]

        def give_up():
            with pytest.raises(sv.Timeout) as caught:
                (last := post()).wait(SHORT)
            assert list(caught.value.workers) == [1]
            return last

        in_turn(give_up, post).wait()
        assert x.eq(1).all()

    run(check)


def test_a_blocking_call_whose_group_is_destroyed_raises_closed():
    def check(rank, device):
        group, options = dist.new_group(), dist.AllreduceOptions()
        options.asyncOp = False

        def block():
            (timer := threading.Timer(0.2, dist.destroy_process_group, [group])).start()
            with pytest.raises(sv.Closed):
                group.allreduce([torch.ones(2)], options)
            timer.join()

        in_turn(block)

    run(check)


@pytest.mark.parametrize("sources", [(None, 1), (1, None)])
def test_a_receive_does_not_overtake_a_deferred_one_that_could_take_its_message(sources):
    def check(rank, device):
        first, second = torch.zeros(2, 2), torch.zeros(2, 2)

        def receive():
            works = [dist.irecv(first.t(), 1, tag=9)]  # so the next has to wait for a copy
            return [*works, dist.irecv(first, sources[0]), dist.irecv(second, sources[1])]

        def send():
            works = [dist.isend(torch.full((2, 2), float(number)), 0) for number in (1, 2)]
            return [*works, dist.isend(torch.zeros(2, 2), 0, tag=9)]

        for work in in_turn(receive, send):
            work.wait()
        assert rank == 1 or (first.eq(1).all() and second.eq(2).all())

    run(check)


def test_every_timeout_is_obeyed():
    def check(rank, device):
        x, options = torch.ones(2), dist.AllreduceOptions()
        options.timeout, options.asyncOp = SHORT, False

        def polled(group):
            work = group.allreduce(x, timeout=SHORT)
            while not work.is_completed():
                time.sleep(0.01)
            raise work.exception()

        def by_setting(group):
            getattr(dist, "set_timeout", dist.distributed_c10d._set_pg_timeout)(SHORT, group)
            dist.barrier(group)

        for call in [
            lambda group: group.allreduce([x], options),
            lambda group: group.barrier(SHORT).wait(),
            lambda group: group.broadcast(x, 1, SHORT).wait(timedelta(hours=1)),
            lambda group: group.allgather([x.clone(), x.clone()], x, SHORT).wait(),
            polled,
            by_setting,
        ]:
            group = dist.new_group(timeout=timedelta(hours=1))

            def give_up(call=call, group=group):
                with pytest.raises(sv.Timeout) as caught:
                    call(group)
                assert list(caught.value.workers) == [1]

            in_turn(give_up)
        group = dist.new_group(timeout=SHORT)
        time.sleep(0.3 * rank)
        group.allreduce(x, timeout=timedelta(minutes=1)).wait()
        assert x.tolist() == [2, 2]

    run(check)
