"""The calls of torch.distributed over the backend, and the life of its node."""

import itertools
import os
import subprocess
import sys
import threading
from datetime import timedelta

import pytest
import ranks
import shardvan as sv
import shardvan.torch
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed import ReduceOp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

SIZE = 3
RANKS = range(SIZE)
FLOATS = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
INTEGERS = [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool]
COMPLEX = [torch.complex64, torch.complex128]


def value(seed, dtype=torch.float32, rows=6):
    """Whole numbers, whose sums are exact in float32 and overflow a byte."""
    generator = torch.Generator().manual_seed(seed)
    drawn = torch.randint(-100, 100, (rows, 5), generator=generator)
    if dtype.is_complex:
        return (drawn + 1j * drawn.flip(1)).to(dtype)
    return drawn > 0 if dtype is torch.bool else drawn.to(dtype)


def same(got, expected):
    torch.testing.assert_close(got.cpu(), expected.cpu(), rtol=0, atol=0)


def placers(device):
    """Ways to copy a tensor to the device: as it is, in columns, and into shardvan's buffers."""
    return [
        lambda tensor: tensor.to(device, copy=True),
        lambda tensor: tensor.t().contiguous().to(device, copy=True).t(),
        lambda tensor: shardvan.torch.empty(tensor.shape, tensor.dtype, device).copy_(tensor),
    ]


def check_ops(rank, put, dtype):
    terms = torch.stack([value(seed, dtype) for seed in RANKS])
    wide = terms.float() if dtype in FLOATS[:3] else terms
    expected = [(ReduceOp.SUM, wide.sum(0))]
    if dtype not in COMPLEX:
        expected += [(ReduceOp.MAX, wide.amax(0)), (ReduceOp.MIN, wide.amin(0))]
        expected += [(ReduceOp.PRODUCT, wide.prod(0))]
    if dtype in FLOATS:
        expected += [(ReduceOp.AVG, wide.sum(0) / SIZE)]
        expected += [(dist._make_nccl_premul_sum(0.25), wide.sum(0) / 4)]
    if dtype in INTEGERS:
        a, b, c = terms
        expected += [(ReduceOp.BAND, a & b & c), (ReduceOp.BOR, a | b | c)]
        expected += [(ReduceOp.BXOR, a ^ b ^ c)]
    for op, result in expected:
        mine = put(terms[rank])
        dist.all_reduce(mine, op)
        same(mine, result.to(dtype))
    total, mine, part = wide.sum(0).to(dtype), put(terms[rank]), put(value(9, dtype, 2))
    dist.reduce_scatter_tensor(part, mine)
    same(part, total.chunk(SIZE)[rank])
    dist.reduce(mine, 1)
    same(mine, total if rank == 1 else terms[rank])
    for rows in [2, 2, 2], [1, 0, 5]:
        part = put(value(9, dtype, rows[rank]))
        dist.reduce_scatter(part, [put(piece) for piece in terms[rank].split(rows)])
        same(part, total.split(rows)[rank])


def check_moves(rank, put, dtype):
    values = [value(seed, dtype) for seed in RANKS]

    def blank(rows=6):
        return put(value(9, dtype, rows))

    mine, whole, out = put(values[rank]), blank(6 * SIZE), blank()
    dist.all_gather_into_tensor(whole, mine)
    same(whole, torch.cat(values))
    for rows in [6, 6, 6], [2, 0, 3]:
        parts = [blank(count) for count in rows]
        dist.all_gather(parts, mine[: rows[rank]])
        same(torch.cat(parts), torch.cat([values[r][: rows[r]] for r in RANKS]))
    parts = [blank() for _ in RANKS]
    dist.gather(mine, parts if rank == 2 else None, 2)
    same(torch.cat(parts), torch.cat(values if rank == 2 else [value(9, dtype)] * SIZE))
    if hasattr(dist, "gather_single"):
        dist.gather_single(mine, whole.zero_() if rank == 2 else None, 2)
        same(whole, torch.cat(values))
    dist.scatter(out, [put(each) for each in values] if rank == 1 else None, 1)
    same(out, values[rank])
    dist.broadcast(out, 2)
    same(out, values[2])
    dist.all_to_all_single(out, mine)
    same(out, torch.cat([each.chunk(SIZE)[rank] for each in values]))
    rows = [[1, 2, 3], [0, 6, 0], [4, 1, 1]]
    received = [rows[source][rank] for source in RANKS]
    expected = torch.cat([values[source].split(rows[source])[rank] for source in RANKS])
    out, parts = blank(sum(received)), [blank(count) for count in received]
    dist.all_to_all_single(out, mine, received, rows[rank])
    same(out, expected)
    dist.all_to_all(parts, list(mine.split(rows[rank])))
    same(torch.cat(parts), expected)
    out, after, before = blank(), (rank + 1) % SIZE, (rank - 1) % SIZE
    ring = [dist.P2POp(dist.isend, mine, after), dist.P2POp(dist.irecv, out, before)]
    for work in dist.batch_isend_irecv(ring):
        work.wait()
    same(out, values[before])


def check_objects(rank):
    found = [None] * SIZE
    dist.all_gather_object(found, "x" * rank)
    assert found == ["", "x", "xx"]
    dist.gather_object({rank}, found if rank == 0 else None)
    dist.broadcast_object_list(found)
    assert found == [{0}, {1}, {2}]
    mine = [None]
    dist.scatter_object_list(mine, found)
    assert mine == [{rank}]
    if rank != 1:
        (dist.send_object_list if rank == 0 else dist.recv_object_list)(mine, 2 - rank)
        assert mine == [{0}]


def check_groups(rank, device):
    pair = dist.new_group([0, 2])
    mine = value(rank).to(device)
    if rank != 1:
        assert dist.get_backend(pair) == "shardvan"
        assert pair.group_name != dist.group.WORLD.group_name
        pair.get_group_store().set(f"from {rank}", "hello")
        assert pair.get_group_store().get(f"from {2 - rank}") == b"hello"
        dist.all_reduce(mine, group=pair)
        same(mine, value(0) + value(2))
        dist.broadcast(mine.fill_(rank), 2, pair)
        same(mine, torch.full((6, 5), 2.0))
        dist.destroy_process_group(pair)
    dist.barrier()


def check_tensors(rank, device):
    mesh, whole = init_device_mesh(device, (SIZE,)), value(7, rows=7).to(device)
    for before, after in itertools.product([Shard(0), Shard(1), Replicate()], repeat=2):
        moved = distribute_tensor(whole, mesh, [before]).redistribute(mesh, [after])
        same(moved.full_tensor(), whole)
    terms = DTensor.from_local(whole, mesh, [Partial()])
    same(terms.redistribute(mesh, [Shard(0)]).full_tensor(), whole * SIZE)
    square = torch.arange(9.0, device=device).view(3, 3)  # by a path that only GPUs take in DTensor
    column = torch.ops._dtensor.shard_dim_alltoall(
        square[[rank]], 0, 1, mesh.get_group().group_name
    )
    same(column, square[:, [rank]])
    lazy = functional.all_reduce(whole, "sum", mesh)
    dist.all_reduce(lazy)
    same(lazy + 0, whole * SIZE * SIZE)
    both = [torch.nn.Parameter(whole.clone()), torch.nn.Parameter(whole.t().clone())]
    with dist._coalescing_manager():
        for parameter in both:
            dist.all_reduce(parameter)
    same(both[0], whole * SIZE)
    same(both[1], whole.t() * SIZE)
    with dist._coalescing_manager(device=whole.device, async_ops=True) as manager:
        dist.broadcast(both[0].data.fill_(rank), 1, async_op=True)
        dist.all_reduce(both[1])
    outputs = manager.works[0].get_future().wait()
    manager.wait()
    same(outputs[0], torch.ones_like(whole))
    same(outputs[1], whole.t() * SIZE * SIZE)


def check_works(rank, device):
    """Rank 0 goes first, and the others follow when it says so."""
    mine, called = value(rank).to(device).t(), threading.Event()
    if rank != 0:
        shardvan.torch.node().get("go")
    work = dist.all_reduce(mine, async_op=True)
    if rank == 0:
        assert not work.is_completed()
        with pytest.raises(sv.Timeout) as caught:
            work.wait(timedelta(milliseconds=20))
        assert list(caught.value.workers) == [1, 2]
    future = work.get_future()
    future.add_done_callback(lambda _: called.set())
    shardvan.torch.node().put("go", b"")
    assert called.wait(120)
    same(future.wait()[0], sum(map(value, RANKS)).t())
    if device == "cuda":  # where a future is complete before its call
        work.wait(timedelta(seconds=120))
    assert work.is_completed() and work.is_success()

    def again(done):
        return dist.all_reduce(done.value()[0], async_op=True).get_future().wait()[0]

    chained = dist.all_reduce(torch.ones(2, device=device), async_op=True).get_future().then(again)
    assert chained.wait().tolist() == [9, 9]


def check_tags(rank, device):
    if rank == 0:
        sends = [dist.isend(value(tag).to(device), 1, tag=tag) for tag in (1, 2, (1 << 31) - 1)]
        for work in sends:
            work.wait()
    elif rank == 1:
        for tag in (1 << 31) - 1, 1, 2:
            dist.recv(out := value(0).to(device), 0, tag=tag)
            same(out, value(tag))


def check_any_source(rank, device):
    """The group's ranks are not the world's, and the second output is filled by a copy."""
    pair, out = dist.new_group([1, 2]), value(9).to(device)
    if rank == 0:
        senders = []
        for place in out, out.t().contiguous().t():
            senders.append(dist.recv(place, tag=5))
            same(place, value(senders[-1]))
        assert sorted(senders) == [1, 2]
    else:
        dist.send(value(rank).to(device), 0, tag=5)
        if rank == 1:
            assert dist.recv(out, group=pair) == 2
        else:
            dist.send(out, 1, pair)
    for work in dist.irecv(out, rank), dist.isend(value(7).to(device), rank):
        work.wait()
    same(out, value(7))


def short_overloads(group, rank):
    """What each short form leaves in its tensors. Their length is the group's size."""
    minute, found = timedelta(minutes=1), []
    for call in [
        lambda x, _: group.allreduce(x),
        lambda x, _: group.allreduce([x]),
        lambda x, _: group.allreduce([x], ReduceOp.MAX),
        lambda x, _: group.allreduce(tensor=x, op=ReduceOp.MIN, timeout=minute),
        lambda x, _: group.broadcast(x, 1),
        lambda x, _: group.broadcast([x]),
        lambda x, _: group.broadcast(tensors=[x], opts=dist.BroadcastOptions()),
        lambda x, _: group.reduce(x, 2, ReduceOp.MAX),
        lambda x, parts: group.allgather(parts, x),
        lambda x, parts: group.allgather(output_tensors=[parts], input_tensors=[x]),
        lambda x, parts: group.gather(parts if rank == 1 else [], x, root=1),
        lambda x, parts: group.scatter(x, parts if rank == 2 else [], 2, minute),
        lambda x, parts: group.reduce_scatter(x, parts, ReduceOp.MAX),
        lambda x, parts: group.alltoall_base(parts[0], x, [], [], minute),
        lambda *_: group.barrier(minute),
    ]:
        x, *parts = value(rank, rows=SIZE + 1)[:, :SIZE].contiguous()
        call(x, parts).wait()
        found.append(torch.stack([x, *parts]).tolist())
    if rank != 2:
        del found[7]  # gloo uses the tensors of the other ranks as scratch space
    return found


@pytest.mark.skipif(torch.__version__ < "2.9", reason="this PyTorch's overloads take no timeout")
@pytest.mark.usefixtures("each_base")
def test_the_short_overloads_agree_with_gloo():
    def work():
        dist.init_process_group("shardvan")
        rank, gloo = dist.get_rank(), dist.new_group(backend="gloo")
        assert short_overloads(dist.group.WORLD, rank) == short_overloads(gloo, rank)

    ranks.run_ranks(work, SIZE, CUDA_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME="lo")


def check_refusals(device):
    ones, emptied = torch.ones(3, device=device), torch.ones(6, device=device)[3:]
    emptied.untyped_storage().resize_(4)
    group, rank, grid = dist.group.WORLD, dist.get_rank(), torch.ones(6, 2, device=device)
    second = dist.BroadcastOptions()
    second.rootTensor = 1
    refused = {
        "rows make no 3 equal": lambda: dist.all_to_all_single(grid.t() + 0, grid.t()),
        "do not cut its 6 rows": lambda: dist.all_to_all_single(grid + 0, grid, [], [1, 2, 2]),
        "splits are .7, -1, 0": lambda: dist.all_to_all_single(grid + 0, grid, [7, -1, 0]),
        "no axis to split": lambda: dist.all_to_all_single(ones[0], ones[1]),
        "shape .2, 6.": lambda: dist.all_gather([grid.t()] * SIZE, grid),
        "shape .12,.": lambda: dist.reduce_scatter(grid.view(-1), [grid] * SIZE),
        "shape .2,.": lambda: dist.gather(ones, [ones[:2], ones, grid.view(-1)[:4]], rank),
        "input has .4,.": lambda: dist.scatter(ones, [ones, grid.view(-1)[:4], ones[:2]], rank),
        "input has .6, 2.": lambda: dist.all_to_all([grid.t()] * SIZE, [grid] * SIZE),
        "only the root": lambda: group.gather([ones] * SIZE, ones, (rank + 1) % SIZE),
        "2 tensors for this process": lambda: group.allreduce([ones, ones]),
        "rootTensor is 1": lambda: group.broadcast([ones], second),
        "the root is 3": lambda: group.broadcast(ones, 3),
        "the tag is -1": lambda: dist.send(ones, (rank + 1) % SIZE, tag=-1),
        "more than 0": lambda: group.set_timeout(timedelta(seconds=-1)),
        "no pg_options": lambda: dist.new_group(pg_options=object()),
        "BXOR has no meaning": lambda: dist.all_reduce(ones, ReduceOp.BXOR),
        "AVG has no meaning": lambda: dist.all_reduce(ones.bool(), ReduceOp.AVG),
        "PREMUL_SUM has no": lambda: dist.all_reduce(ones.int(), dist._make_nccl_premul_sum(0.5)),
        "cannot reduce": lambda: dist.all_reduce(ones.long().view(torch.uint64)),
        "to_dense": lambda: group._get_backend(ones.device).broadcast([ones.to_sparse()]),
        "lost its memory|out of bounds": lambda: dist.all_reduce(emptied),
        "2 tensors for 3 ranks": lambda: dist.all_gather([ones, ones], ones),
        "must have 9": lambda: dist.all_gather_into_tensor(ones.clone(), ones),
        "output has dtype": lambda: dist.reduce_scatter_tensor(ones[:1].half(), ones),
    }
    for text, call in refused.items():
        with pytest.raises(sv.Invalid, match=text):
            call()


def check_gpu(rank):
    """Calls follow the current stream, and host tensors stay exact on servers with a GPU."""
    assert shardvan.torch.node().gpu == 0
    with torch.cuda.stream(torch.cuda.Stream()):
        for step in 1, 2:
            mine = torch.zeros(1 << 20, device="cuda")[::step]
            torch.cuda._sleep(20_000_000)
            dist.all_reduce(mine.fill_(rank + 1))
            assert mine.eq(6).all()
    for dtype in torch.float32, torch.bfloat16, torch.int64:
        check_ops(rank, torch.clone, dtype)
    terms = [torch.randn(300_000, generator=torch.Generator().manual_seed(r)) for r in RANKS]
    mine = terms[rank].clone()
    dist.all_reduce(mine)
    same(mine, terms[0] + terms[1] + terms[2])


@pytest.mark.parametrize("device", ranks.DEVICES)
@pytest.mark.usefixtures("each_base")
def test_calls(device):
    def work():
        dist.init_process_group("shardvan", timeout=timedelta(seconds=120))
        rank, (plain, strided, shared) = dist.get_rank(), placers(device)
        dtypes = FLOATS + INTEGERS + COMPLEX if device == "cpu" else [torch.bfloat16, torch.bool]
        for put, dtype in [*itertools.product([plain, strided], dtypes), (shared, torch.float32)]:
            check_ops(rank, put, dtype)
            check_moves(rank, put, dtype)
        check_objects(rank)
        check_groups(rank, device)
        check_tensors(rank, device)
        check_works(rank, device)
        check_tags(rank, device)
        check_any_source(rank, device)
        check_refusals(device)
        if device == "cuda":
            check_gpu(rank)
        dist.destroy_process_group()

    ranks.run_ranks(work, SIZE, **({"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}))


def summed(group=None):
    total = torch.tensor(dist.get_rank() + 1)
    dist.all_reduce(total, group=group)
    return total.item()


def test_futures_share_their_threads_and_keep_the_groups_timeout():
    def work():
        dist.init_process_group("shardvan")
        rank, node = dist.get_rank(), shardvan.torch.node()
        brief = dist.new_group()
        brief.set_timeout(timedelta(seconds=0.5))
        if rank == 1:
            node.get("go")
        before, chained = threading.active_count(), torch.ones(2, 2)
        # All but the first of the transposed sums are deferred, and the barrier follows them.
        tensors = [torch.ones(1) for _ in range(20)] + [chained.t()] * 5
        works = [dist.all_reduce(tensor, async_op=True) for tensor in tensors]
        futures = [work.get_future() for work in [*works, dist.barrier(async_op=True)]]
        if rank == 0:
            assert threading.active_count() <= before + 2  # for callbacks, and for deferred posts
            assert not any(future.done() for future in futures)
            node.put("go", b"")
        torch.futures.wait_all(futures)
        assert all(tensor.item() == 2 for tensor in tensors[:20]) and chained.eq(32).all()
        if rank == 0:
            with pytest.raises(RuntimeError, match="timed out after 0.5 s.*worker 1"):
                dist.all_reduce(tensors[0], group=brief, async_op=True).get_future().wait()
        dist.barrier()

    ranks.run_ranks(work, 2)


def test_a_new_group_can_follow_a_destroyed_one():
    def work():
        store, rank, size = next(dist.rendezvous("env://"))  # as torchrun's, it outlives them
        nodes = []
        for _ in range(3):
            dist.init_process_group("shardvan", store=store, rank=rank, world_size=size)
            nodes.append(shardvan.torch.node())
            assert (nodes[-1].rank, nodes[-1].size, summed()) == (rank, size, 6)
            dist.destroy_process_group()
            for call in shardvan.torch.node, nodes[-1].barrier:
                with pytest.raises(sv.Closed):
                    call()
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
        pair = dist.new_group([1, 2], backend="shardvan")
        if rank != 0:
            assert summed(pair) == 5
        dist.barrier()
        dist.destroy_process_group()

    ranks.run_ranks(work, SIZE, CUDA_VISIBLE_DEVICES="")


def test_groups_that_do_not_lie_within_another_have_their_own_nodes():
    def work():
        dist.init_process_group("gloo")
        rank = dist.get_rank()
        for _ in range(2):
            groups = {tuple(pair): dist.new_group(pair, backend="shardvan") for pair in pairs}
            for pair, group in groups.items():
                assert rank not in pair or summed(group) == sum(pair) + 2
            for group in groups.values():
                dist.destroy_process_group(group)
        dist.destroy_process_group()

    pairs = [0, 1], [1, 2]
    ranks.run_ranks(work, SIZE, CUDA_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME="lo")


def test_a_group_with_its_own_store_joins_two_jobs_whose_settings_differ(tmp_path):
    def send_weights(index, weights):
        store, c10d = dist.FileStore(str(tmp_path / "side"), 2), dist.distributed_c10d
        side, _ = c10d._new_process_group_helper(
            2, index, [], "shardvan", store, "side", timeout=timedelta(seconds=60)
        )
        c10d._world.pg_group_ranks[side] = {0: 0, 1: 1}
        dist.broadcast(weights, 0, side)
        return side, store

    def trainer():
        dist.init_process_group("shardvan")
        own = shardvan.torch.node()
        if dist.get_rank() == 1:
            side, store = send_weights(0, torch.full((4,), 7.0))
            dist.destroy_process_group(side)  # while the engine keeps it
            store.set("destroyed", "")
        assert shardvan.torch.node() is own
        return summed()

    def engine():
        dist.init_process_group("shardvan")
        _, store = send_weights(1, weights := torch.zeros(4))
        store.get("destroyed")
        return weights.tolist(), summed()

    cpu = {"CUDA_VISIBLE_DEVICES": ""}
    job = {"SHARDVAN_SCHEDULER": f"127.0.0.1:{ranks.free_port()}", "SHARDVAN_EMBED": "all"}
    trainers = ranks.torchrun_variables(2, SHARDVAN_SECRET="theirs", **job, **cpu)
    (alone,) = ranks.torchrun_variables(1, TORCHELASTIC_RESTART_COUNT="2", **cpu)
    works = [*((trainer, env) for env in trainers), (engine, alone)]
    assert ranks.run_processes(works) == [3, 3, ([7] * 4, 1)]


def test_device_id_chooses_the_gpu_of_the_node(monkeypatch):
    def work():
        with pytest.raises(sv.Error, match="GPU|CUDA"):
            dist.init_process_group("shardvan", device_id=torch.device("cuda", 5))
        dist.init_process_group("shardvan")
        with pytest.raises(sv.Invalid, match="device_id is cuda:5, but the node .* has no GPU"):
            dist.new_group(device_id=torch.device("cuda", 5))

    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 8)
    ranks.run_ranks(work, 1, CUDA_VISIBLE_DEVICES="")


@pytest.mark.parametrize(
    ("variables", "current", "expected"),
    [
        ({"SHARDVAN_GPU": "1", "LOCAL_RANK": "2"}, 3, None),  # which the library then reads
        ({"LOCAL_RANK": "2"}, 3, 3),
        ({"LOCAL_RANK": " 6"}, None, 2),
        ({}, None, 0),
    ],
)
def test_the_choice_of_a_gpu(monkeypatch, variables, current, expected):
    monkeypatch.setattr(os, "environ", variables)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: current is not None)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: current)
    assert shardvan.torch._world._gpu(None) == expected
    assert shardvan.torch._world._gpu(torch.device("cuda", 1)) == 1


LAUNCHED = """
import shardvan.torch, socket, torch, torch.distributed as dist
dist.init_process_group("shardvan")
total = torch.tensor(dist.get_rank() + 1)
dist.all_reduce(total, async_op=True).get_future().wait()
dist.all_reduce(total, group=dist.new_group(backend="gloo"))
port = int(shardvan.torch.node().get("torch/store").split()[1])
assert socket.socket().connect_ex(("127.0.0.2", port)) != 0, "the store listens everywhere"
print(f"sum {total.item()} on {shardvan.torch.node().servers} server")
"""


def test_under_shardvan_launch():
    command = ["shardvan", "launch", "-w", "2", "-s", "1", "--", sys.executable, "-c", LAUNCHED]
    variables = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=180)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("sum 6 on 1 server") == 2
