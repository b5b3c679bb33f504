"""What only a real GPU shows: waits that CUDA's own calls could block, and memory coming back."""

import os
import signal
import time

import pytest
import shardvan as sv
from ranks import free_port, needs_gpu, run_processes, torch, torchrun_variables

pytestmark = [needs_gpu, pytest.mark.gpu]

MIB = 1 << 20
# Each of these waits for every stream of the process.
BLOCKING_CALLS = {
    "free": lambda: torch.cuda.empty_cache(),
    "first kernel": lambda: torch.ones(8, device="cuda").erfinv(),
}


def run_on_gpu(work, size=2, servers="embedded", **options):
    """Run work(node) in each rank, with "embedded" servers or a separate "gpu" or "cpu" one."""

    def main():
        torch.cuda.set_device(0)
        with sv.init(gpu=0, timeout=20, **options) as node:
            return work(node)

    def serve():
        with sv.Scheduler(), sv.Server(gpu=0 if servers == "gpu" else None) as server:
            server.wait()

    variables, others = torchrun_variables(size), []
    if servers != "embedded":
        job = {"SHARDVAN_SCHEDULER": f"127.0.0.1:{free_port()}", "SHARDVAN_SECRET": "a test's"}
        job |= {"SHARDVAN_WORKERS": str(size), "SHARDVAN_SERVERS": "1"}
        variables = [job | {"SHARDVAN_RANK": str(rank)} for rank in range(size)]
        others = [(serve, job)]
    # NCCL takes several ranks on one GPU only if each seems to be a host of its own.
    nccl = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    ranks = [(main, env | nccl | {"NCCL_HOSTID": f"rank-{i}"}) for i, env in enumerate(variables)]
    return run_processes(ranks + others, timeout=25)[:size]


def cache_a_block():
    torch.empty(64 * MIB, dtype=torch.uint8, device="cuda")


@pytest.mark.parametrize("servers", ["embedded", "gpu", "cpu"])
@pytest.mark.parametrize("call", BLOCKING_CALLS)
def test_a_call_that_waits_for_the_gpu_may_follow_wait_stream(call, servers):
    def work(node):
        group, x = node.group(), torch.ones(MIB, device="cuda")
        group.all_reduce(x).wait()
        cache_a_block()
        if node.rank == 1:
            time.sleep(0.5)
        task = group.all_reduce(x)
        task.wait_stream()
        BLOCKING_CALLS[call]()
        assert x.cpu().unique().tolist() == [4]
        task.wait()

    run_on_gpu(work, servers=servers)


@pytest.mark.parametrize("meanwhile", [None, *BLOCKING_CALLS])
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "stopped"])
def test_a_lost_rank_ends_nccl_calls_on_two_groups(how, meanwhile):
    """NCCL sees a killed rank's sockets close. Of a stopped one it learns nothing, as on NVLink."""
    heartbeat = 1

    def work(node):
        node.put(f"pid {node.rank}", str(os.getpid()).encode())
        victim = int(node.get("pid 1"))
        groups = [node.group(), node.group()]
        tensors = [torch.ones(64 * MIB, device="cuda") for _ in groups]
        for group, x in zip(groups, tensors, strict=True):
            group.all_reduce(x).wait()
        cache_a_block()
        node.barrier()
        if node.rank == 1:
            node.get("nothing")
        tasks = [group.all_reduce(x) for group, x in zip(groups, tensors, strict=True)]
        os.kill(victim, how)
        start = time.monotonic()
        if meanwhile is not None:
            BLOCKING_CALLS[meanwhile]()
        for task in tasks:
            with pytest.raises(sv.PeerLost, match=" 1"):
                task.wait()
        seconds = time.monotonic() - start
        if how == signal.SIGSTOP:
            os.kill(victim, signal.SIGKILL)
        return seconds

    seconds, status = run_on_gpu(work, local_reduce="on", heartbeat=heartbeat)
    print(f"PeerLost came after {seconds:.2f} s")
    assert status == -9
    assert seconds < 2 + (heartbeat if how == signal.SIGSTOP else 0)


def free_bytes():
    return torch.cuda.mem_get_info()[0]


def await_free_bytes(least):
    deadline = time.monotonic() + 5
    while free_bytes() < least:
        assert time.monotonic() < deadline, f"{(least - free_bytes()) // MIB} MiB are still taken"
        time.sleep(0.001)


TEMPORARIES = {
    "torch": lambda node: torch.empty(1024 * MIB, device="cuda"),
    "shardvan": lambda node: node.empty(1024 * MIB, torch.float32, "cuda"),
}


@pytest.mark.parametrize("servers", ["embedded", "gpu"])
@pytest.mark.parametrize(("owner", "uses"), [("torch", 1), ("torch", 3), ("shardvan", 1)])
def test_freed_memory_comes_back_from_the_servers(owner, uses, servers):
    def work(node):
        group = node.group()
        group.all_reduce(torch.ones(MIB, device="cuda")).wait()
        node.barrier()
        before = free_bytes()
        node.barrier()
        x = TEMPORARIES[owner](node).fill_(1)
        for _ in range(uses):
            group.all_reduce(x).wait()
        assert x[-1].item() == 2**uses
        del x
        torch.cuda.empty_cache()
        await_free_bytes(before - 256 * MIB)
        node.barrier()

    run_on_gpu(work, servers=servers)
