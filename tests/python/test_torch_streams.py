"""The backend on CUDA tensors: the host goes on, and streams wait in its place."""

import itertools
import random
import time
from datetime import timedelta

import pytest
import ranks
import shardvan as sv
import torch
import torch._dynamo  # an optimizer imports it, which would take each rank seconds
import torch.distributed as dist
from cuda_calls import Calls, hear, run, stream_held, tell
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

pytestmark = [ranks.needs_gpu, pytest.mark.gpu]
MIB = 1 << 20


def check_calls_return_at_once(rank):
    calls = Calls()
    calls.check_all()  # a kernel's first launch waits for the GPU
    for name, is_async in itertools.product(calls.names, [False, True]):
        with stream_held(name):
            calls.check(name, is_async)
    calls.assert_right(4 * len(calls.names))
    large = torch.ones(25 * MIB // 4, device="cuda")
    dist.all_reduce(large)
    with stream_held("a large call"):
        work = dist.all_reduce(large, async_op=True)
        assert not work.is_completed() and work.exception() is None
        with pytest.raises(sv.Timeout):
            work.wait(timedelta(milliseconds=10))
    assert work.wait(timedelta(seconds=60)) and work.is_completed()
    assert large.eq(dist.get_world_size() ** 2).all()


def check_steps_return_at_once(rank):
    def hooked(layers):
        (model := DistributedDataParallel(layers)).register_comm_hook(None, fp16_compress_hook)
        return model

    def sharded(layers):
        for part in layers[0], layers[2], layers:
            fully_shard(part)
        return layers

    for wrap in DistributedDataParallel, hooked, sharded:
        model = wrap(nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 2)).cuda())
        optimizer, inputs = torch.optim.SGD(model.parameters(), 0.1), torch.randn(4, 8).cuda()

        def step(model=model, optimizer=optimizer, inputs=inputs):
            optimizer.zero_grad()
            model(inputs).square().mean().backward()
            optimizer.step()

        for _ in range(3):  # DDP agrees on its buckets in the second
            step()
        with stream_held(wrap.__name__):
            step()


def check_memory_is_held_until_the_wait(rank):
    def unusable_bytes():
        return torch.cuda.memory_stats()["active_bytes.all.current"]

    size, other = dist.get_world_size(), torch.cuda.Stream()
    out = torch.empty(size, 16 * MIB, device="cuda")
    dist.all_gather_into_tensor(out, out[rank])
    for waiter in torch.cuda.current_stream(), other:
        dist.barrier()
        torch.cuda.empty_cache()
        x = torch.full_like(out[0], rank)
        without_input = unusable_bytes() - x.nbytes
        with stream_held("a call whose input is dropped"):
            work = dist.all_gather_into_tensor(out, x, async_op=True)
            del x
            assert unusable_bytes() > without_input
            with torch.cuda.stream(waiter):
                work.wait()
            assert (unusable_bytes() > without_input) == (waiter is other)
        torch.cuda.synchronize()
        assert out.eq(torch.arange(size, device="cuda")[:, None]).all()
    before = torch.cuda.memory_allocated()
    for _ in range(20):  # nobody waits for these
        dist.all_reduce(torch.ones(2, MIB // 8, device="cuda").t(), async_op=True)
        dist.barrier()
    assert torch.cuda.memory_allocated() - before < 5 * MIB


def check_a_barrier_follows_the_stream(rank):
    for is_async in False, True:
        torch.cuda._sleep(200_000_000)
        if work := dist.barrier(async_op=is_async):
            work.wait()
        assert torch.cuda.current_stream().query()
    with stream_held("a call on host tensors"):
        dist.all_reduce(x := torch.ones(2))
        assert x.tolist() == [dist.get_world_size()] * 2


@pytest.mark.parametrize("hosts", ["aa", "aab"])
def test_the_host_does_not_wait_for_a_busy_stream(hosts):
    def check(rank):
        check_calls_return_at_once(rank)
        check_steps_return_at_once(rank)
        check_memory_is_held_until_the_wait(rank)
        check_a_barrier_follows_the_stream(rank)

    run(check, hosts)


def test_the_calls_of_a_lone_rank_keep_their_order():
    def check(rank):
        ones, x = torch.ones(2, MIB, device="cuda")
        first, second, third = (torch.cuda.Stream() for _ in range(3))
        for fill in x.copy_, lambda given: dist.all_gather_into_tensor(x, given, async_op=True):
            x.zero_().clone()
            torch.cuda.synchronize()
            with torch.cuda.stream(first):
                torch.cuda._sleep(100_000_000)
                fill(ones)
            with torch.cuda.stream(first if fill == x.copy_ else second):
                work = dist.all_reduce(x, async_op=True)
            with torch.cuda.stream(third):
                work.wait()
                assert x.clone().eq(1).all()

    run(check, "a")


@pytest.mark.parametrize("hosts", ["aa", "ab"])
def test_frees_new_kernels_and_late_peers_hang_nothing(hosts):
    functions = ["erf", "acos", "asin", "atan", "sinh", "cosh", "tan", "log1p", "expm1"]
    dtypes = torch.float16, torch.bfloat16, torch.float32, torch.float64

    def check(rank):
        calls, shared, own = Calls(), random.Random(0), random.Random(rank + 1)
        unlaunched = list(itertools.product(functions, dtypes))

        def disturb():
            if (chance := own.random()) < 0.05:
                torch.empty(32 * MIB, dtype=torch.uint8, device="cuda")
                torch.cuda.empty_cache()
            elif chance < 0.07 and unlaunched:
                function, dtype = unlaunched.pop(own.randrange(len(unlaunched)))
                getattr(torch, function)(torch.ones(8, dtype=dtype, device="cuda"))
            elif chance < 0.12:
                time.sleep(own.random() / 100)

        for _ in range(1000):
            disturb()
            calls.check(shared.choice(calls.names), shared.random() < 0.5, disturb)
        calls.assert_right(1000)

    run(check, hosts)


@pytest.mark.parametrize("hosts", ["aa", "ab"])
def test_with_one_connection_other_streams_run_while_a_call_waits_for_a_peer(hosts):
    def check(rank):
        other, matrix = torch.cuda.Stream(), torch.ones(512, 512, device="cuda")

        def multiply():
            with torch.cuda.stream(other):
                return (matrix @ matrix)[0, 0].item()

        torch.cuda.synchronize()
        multiply()
        for count in 16, 4 * MIB:
            x = torch.ones(count, device="cuda")
            if rank == 1:
                hear(f"multiplied {count}")
            work = dist.all_reduce(x, async_op=True)
            if rank == 0:
                assert multiply() == 512 and not work.is_completed()
                tell(f"multiplied {count}")
            work.wait()
            assert x.eq(2).all()

    run(check, hosts, CUDA_DEVICE_MAX_CONNECTIONS="1")


@pytest.mark.parametrize("local_reduce", ["auto", "on"])
def test_calls_run_beside_those_of_the_programs_own_nccl_group(local_reduce):
    def check(rank):
        groups, own = [None, dist.new_group(backend="nccl")], random.Random(rank)
        tensors = torch.zeros(2, 1 << 16, device="cuda")
        for step in range(30):
            works = []
            for index in (0, 1) if step % 2 else (1, 0):
                time.sleep(own.random() / 200)
                x = tensors[index].fill_(step + rank)
                works.append(dist.all_reduce(x, group=groups[index], async_op=True))
            for work in works:
                work.wait()
            assert tensors.eq(2 * step + 1).all()

    run(check, SHARDVAN_LOCAL_REDUCE=local_reduce)
