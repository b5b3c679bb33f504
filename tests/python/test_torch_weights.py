"""publish and fetch."""

import gc
import time
import weakref

import numpy as np
import pytest
import shardvan as sv
import torch
import torch._dynamo  # an optimizer imports it, which would take each rank seconds
import torch.distributed as dist
from ranks import DEVICES, free_port, run_processes, run_ranks
from shardvan.torch import Slice, fetch, publish
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard, distribute_tensor


def assert_same(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0, check_device=False)


def odd_state():
    torch.manual_seed(1)
    embedding = nn.Parameter(torch.randn(300, 70))
    return {
        "embedding": embedding,
        "tied": embedding,
        "transposed": torch.randn(130, 90).t(),
        "gaps": torch.randn(9, 11, 6)[1::2, 2:, ::4],
        "channels last": torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
        "expanded": torch.arange(7).expand(3, 7),
        "scalar": torch.tensor(2.7),
        "steps": torch.tensor(2**40 + 1),
        "mask": torch.rand(5, 5) > 0.5,
        "empty": torch.zeros(0, 4),
        "half": torch.randn(40).half(),
        "double": torch.randn(3, dtype=torch.float64),
        "conjugate": torch.randn(3, dtype=torch.complex64).conj(),
    }


def blank(state):
    return {key: torch.zeros(value.shape, dtype=value.dtype) for key, value in state.items()}


def every_kind_of_tensor(node):
    state = odd_state()
    assert publish(state, node=node) == 1
    targets = blank(state)
    targets["embedding"] = targets["tied"] = nn.Parameter(targets["tied"])
    before = node.stats().pulled_bytes
    assert fetch(targets, node=node) == 1
    assert_same(targets, state)
    once = sum(value.nbytes for key, value in state.items() if key != "tied")
    compared = 2 * state["tied"].nbytes
    assert 0 <= node.stats().pulled_bytes - before - once - compared < 1000

    assert publish(state, "rounded", node=node, dtype=torch.bfloat16) == 1
    fetch(targets, "rounded", node=node)
    for key, value in state.items():
        is_rounded = value.dtype in (torch.float32, torch.float16)
        assert_same(targets[key], value.bfloat16().to(value.dtype) if is_rounded else value)
    narrow = {"tied": torch.zeros(300, 70).half(), "half": torch.zeros(40).bfloat16()}
    fetch(narrow, node=node)
    assert_same(narrow, {key: state[key].to(value.dtype) for key, value in narrow.items()})


def views(node):
    torch.manual_seed(2)
    state = {name: torch.randn(128, 96) for name in "qkv"} | {"experts": torch.randn(4, 6, 8)}
    publish(state, "views", node=node)
    rows = np.s_[64 * node.rank : 64 * node.rank + 64]
    fused, flipped = torch.full((200, 96), 7.0), torch.full((100, 192), 7.0).bfloat16()
    expert, column = torch.zeros(8, 6), torch.zeros(4, 6)
    targets = {
        name: [
            Slice(fused[64 * i : 64 * i + 64], rows),
            Slice(flipped[:96, 64 * i : 64 * i + 64].t(), rows),
        ]
        for i, name in enumerate("qkv")
    }
    targets["experts"] = [Slice(expert.t(), node.rank), Slice(column, np.s_[..., -1])]
    fetch(targets, "views", node=node)
    expected = torch.cat([state[name][rows] for name in "qkv"])
    assert_same(fused[:192], expected)
    assert_same(flipped[:96], expected.t().bfloat16())
    assert (fused[192:] == 7).all() and (flipped[96:] == 7).all()
    assert_same(expert, state["experts"][node.rank].t())
    assert_same(column, state["experts"][..., -1])


def versions(node):
    out = {"w": torch.zeros(5000)}
    with pytest.raises(sv.Timeout, match="nothing has been published as 'steps' after 0.05 s"):
        fetch(out, "steps", node=node, timeout=0.05)
    tasks = [
        publish({"w": torch.full((5000,), n)}, "steps", node=node, async_op=True)
        for n in [1.0, 2.0]
    ]
    for task in tasks:
        task.wait()
    assert [task.version for task in tasks] == [1, 2]
    assert fetch(out, "steps", node=node, timeout=60) == 2 and (out["w"] == 2).all()
    with pytest.raises(sv.Timeout):
        fetch(out, "steps", node=node, newer_than=2, timeout=0.05)

    weight = torch.full((5000,), 3.0)
    task = publish({"w": weight}, "steps", node=node, async_op=True)
    assert fetch(out, "steps", node=node, newer_than=2) == 3 and (out["w"] == 3).all()
    task.wait()
    assert publish({"w": weight}, "steps", node=node) == 4
    held = [weakref.ref(tensor.untyped_storage()) for tensor in (weight, out["w"])]
    del weight, out
    gc.collect()
    assert [reference() for reference in held] == [None, None]


def one_writer_and_stages(node):
    """Rank 1 reads alone while rank 0 publishes alone, and never sees two versions mixed."""
    state = {str(i): torch.zeros(3000) for i in range(6)}
    if node.rank == 0:
        time.sleep(0.2)
        for step in range(1, 41):
            assert (
                publish({k: v + step for k, v in state.items()}, "solo", node=node, writers=[0])
                == step
            )
    else:
        with pytest.raises(sv.Invalid, match=r"worker 1 is not among writers \[0\]"):
            publish(state, "solo", node=node, writers=[0])
        alone, version = node.group([1]), 0
        while version < 40:
            version = fetch(state, "solo", group=alone, newer_than=version, timeout=60)
            assert all((value == version).all() for value in state.values())

    for step in (1, 2):
        publish({f"stage{node.rank}": torch.tensor(step + 10 * node.rank)}, "stages", node=node)
    both = {"stage0": torch.tensor(0), "stage1": torch.tensor(0)}
    assert fetch(both, "stages", node=node) == 2
    assert both == {"stage0": 2, "stage1": 12}


def replicas_that_differ(node):
    model = nn.Sequential(nn.Linear(512, 512), nn.BatchNorm1d(512))
    model.register_buffer("seen", torch.zeros(1 << 18))
    for value in model.state_dict().values():
        value.fill_(1 + node.rank)
    with pytest.raises(sv.Mismatch, match="0.weight: workers 0 and 1 have different") as caught:
        publish(model.state_dict(), "replicas", node=node)
    assert "seen" not in str(caught.value) and "running" not in str(caught.value)

    # Only the first publish compares. Buffers, and all of a later one, are the first writer's.
    for value in 3, 4 + node.rank:
        for param in model.parameters():
            param.data.fill_(value)
        state = model.state_dict() | {"1.running_mean": model[1].running_mean.clone()}
        publish(state, "replicas", node=node)
        fetch(found := blank(state), "replicas", node=node)
        assert (found["0.weight"] == min(value, 4)).all()
        assert (found["seen"] == 1).all() and (found["1.running_mean"] == 1).all()

    # A buffer is known in a copy too, and in a module that the collector has been told to skip.
    gc.freeze()
    publish(
        {key: value.bfloat16() for key, value in state.items() if "seen" in key}, "copy", node=node
    )
    assert gc.get_freeze_count() > 0
    gc.unfreeze()
    model.register_buffer("bias", torch.zeros(512))
    with pytest.raises(sv.Mismatch, match="0.bias: workers 0 and 1 have different"):
        publish({"0.bias": model[0].bias.clone()}, "no buffer", node=node)


def tied_targets(node):
    state = {"embed": torch.ones(40, 6), "head": torch.ones(40, 6), "bias": torch.ones(2)}
    publish(state, "ties", node=node)
    targets = blank(state)
    if node.rank == 1:
        targets["head"] = targets["embed"]
    fetch(targets, "ties", node=node)
    assert_same(targets, state)
    publish({key: 2 * value for key, value in state.items()}, "ties", node=node)
    fetch(targets, "ties", node=node)
    state["head"][-1, -1] = 5
    publish(state, "ties", node=node)
    with pytest.raises(sv.Invalid, match="head: its target is tied to that of embed"):
        fetch(targets, "ties", node=node)
    assert all((value == 2).all() for value in targets.values())
    row = torch.zeros(6)
    with pytest.raises(sv.Invalid, match="head: its target is tied"):
        fetch({"head": [Slice(row, 0), Slice(row, -1)]}, "ties", node=node)
    fetch({"head": Slice(row, 0), "embed": Slice(row, -1)}, "ties", node=node)
    assert row.all()

    whole = torch.arange(12.0).view(3, 4)
    publish({"w": whole, "t": whole.t(), "row": whole[1], "other": whole[2]}, "alias", node=node)
    out = torch.zeros(3, 4)
    fetch({"w": out, "t": out.t(), "row": out[1]}, "alias", node=node)
    assert_same(out, whole)
    for wrong in {"t": out.view(4, 3)}, {"other": out[1]}:
        with pytest.raises(sv.Mismatch, match="its target shares memory with another key's"):
            fetch({"w": out} | wrong, "alias", node=node)


def held_versions(node):
    def step(value):
        return publish({"a": torch.tensor(value), "b": torch.tensor(value)}, "held", node=node)

    step(1)
    out, weights = torch.tensor(0), node.find_set("held")
    with weights.holding(group=node.group()) as held:
        assert fetch({"a": out}, "held", node=node) == held == out == 1
        step(2)
        assert fetch({"b": out}, "held", node=node) == out == 1
        with pytest.raises(sv.Invalid, match="version 1 is held, which is not newer than 1"):
            fetch({"b": out}, "held", node=node, newer_than=1)
        if node.rank == 1:
            weights.release()
        with pytest.raises(sv.Mismatch, match="one worker holds version 1, and another none"):
            fetch({"b": out}, "held", node=node)
    assert fetch({"b": out}, "held", node=node) == out == 2

    weights.delete()
    assert publish({"c": torch.tensor(3)}, "held", node=node) == 1
    assert fetch({"c": out}, "held", node=node) == 1 and out == 3


def a_step_waits_for_a_publish(node):
    weight, other = nn.Parameter(torch.ones(1 << 16)), nn.Parameter(torch.ones(1))
    weight.grad, other.grad = torch.ones_like(weight), torch.ones(1)
    publish({"w": weight.detach()}, "stepped", node=node)
    if node.rank == 1:  # until it publishes too, the servers cannot read rank 0's weight
        node.get("has published")
        time.sleep(0.3)
    task = publish({"w": weight.detach()}, "stepped", node=node, async_op=True)
    torch.optim.SGD([other]).step()  # which has no reason to wait
    node.put("has published", b"")
    torch.optim.SGD([weight], lr=1).step()
    task.wait()
    fetch({"w": weight}, "stepped", node=node)
    assert (weight == 1).all()


def mistakes(node):
    state = {"layer.weight": torch.ones(4, 6), "layer.bias": torch.ones(4), "n": torch.tensor(1)}
    for value, text in [
        ({"lr": 1}, "extra: it is a dict, not a tensor"),
        (torch.ones(2, device="meta"), "extra "),
        (torch.ones(2).to_sparse(), "extra: it is torch.sparse_coo"),
        (torch.ones(2, dtype=torch.complex128), "extra has a dtype of 128 bits"),
    ]:
        with pytest.raises(sv.Invalid, match=text if node.rank == 1 else "worker 1 failed"):
            publish(state | {"extra": value} if node.rank == 1 else state, "bad", node=node)
    with pytest.raises(sv.Invalid, match="the state_dict is empty"):
        publish({}, "bad", node=node)
    with pytest.raises(sv.Invalid, match="dtype is torch.int8"):
        publish(state, "bad", node=node, dtype=torch.int8)
    with pytest.raises(sv.Error, match=r"\(1\).*\(2\)|\(2\).*\(1\)|worker . failed"):
        publish({"x": torch.ones(1 + node.rank)}, "unequal", node=node)
    assert publish(state, "bad", node=node) == 1
    for call, given in [(publish, nn.Linear(1, 1)), (fetch, nn.Linear(1, 1).named_parameters())]:
        with pytest.raises(sv.Invalid, match=r"such as model.state_dict\(\)"):
            call(given, "bad", node=node)
    for changed, text in [
        ({"n": state["n"]}, "layer.weight: it is missing"),
        (state | {"more": state["n"]}, "more: it is new"),
        (state | {"layer.bias": torch.ones(5)}, r"was torch.float32 \(4,\), and is now .* \(5,\)"),
    ]:
        with pytest.raises(sv.Invalid, match=text):
            publish(changed, "bad", node=node)

    good, out = {"layer.bias": torch.zeros(4)}, torch.zeros(4, 3)
    for wrong, text in [
        ({"layer.wieght": out}, "layer.wieght: it was not published, but layer.weight was"),
        ({"layer.weight": out}, r"published with shape \(4, 6\), but the target has \(4, 3\)"),
        ({"layer.weight": Slice(out, np.s_[:, 4:7])}, r"slice of \(4, 6\) has shape \(4, 2\)"),
        ({"layer.weight": Slice(out, np.s_[:, ::2])}, "is no box of the shape"),
        ({"layer.weight": Slice(out, np.s_[0, 0, 0])}, "is no box of the shape"),
        ({"layer.weight": Slice(out, 4)}, "is no box of the shape"),
        ({"layer.weight": torch.zeros(6).expand(4, 6)}, "overlap"),
        ({"layer.weight": torch.zeros(4, 6, device="meta")}, "layer.weight: "),
        ({"n": torch.zeros(())}, "torch.int64, which does not convert to torch.float32"),
        ({"n": 3}, "n: the target is a int"),
        ({str(i): out for i in range(13)}, "9: it was not published\n  and 3 more"),
    ]:
        with pytest.raises(sv.Invalid, match=text if node.rank == 0 else "worker 0 failed"):
            fetch(good | wrong if node.rank == 0 else good, "bad", node=node)
        assert not good["layer.bias"].any() and not out.any()

    bias = nn.Parameter(torch.zeros(4))
    loss = (bias * bias).sum()
    assert fetch({"layer.bias": bias}, "bad", node=node) == 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with torch.inference_mode():
        frozen = torch.zeros(6, 4)
    fetch({"layer.weight": frozen.t()}, "bad", node=node)
    assert frozen.all()


def later_options(node):
    state = {"x": torch.ones(2)}
    assert publish(state, "fixed", node=node, keep=3) == 1
    for other in {"keep": 2}, {"lease": 5}, {"writers": [node.rank]}:
        with pytest.raises(sv.Invalid, match=f"{next(iter(other))} is .*first publish"):
            publish(state, "fixed", node=node, **other)
    assert publish(state, "fixed", node=node) == 2
    assert publish(state, "fixed", node=node, keep=3, writers=[1, 0]) == 3


@pytest.mark.parametrize("van", ["shm", "tcp"])
def test_publish_and_fetch(van):
    def work():
        with sv.init(van=van) as node:
            for check in (
                every_kind_of_tensor,
                views,
                versions,
                one_writer_and_stages,
                replicas_that_differ,
                tied_targets,
                held_versions,
                a_step_waits_for_a_publish,
                mistakes,
                later_options,
            ):
                check(node)

    run_ranks(work, 2)


def test_an_attached_reader_follows_a_name_that_is_deleted_and_published_again():
    address, secret = f"127.0.0.1:{free_port()}", {"SHARDVAN_SECRET": "s" * 32}

    def trainer():
        with sv.init(listen=address) as node:
            publish({"w": torch.ones(2)}, node=node)
            node.get("fetched")
            node.find_set("model").delete()
            publish({"w": torch.full((3,), 2.0)}, node=node)
            node.put("published", b"")
            node.get("done")

    def reader():
        with sv.connect(address) as node:
            fetch({"w": torch.zeros(2)}, node=node)
            node.put("fetched", b"")
            node.get("published")
            with pytest.raises(sv.Invalid, match="deleted"):
                fetch({"w": torch.zeros(2)}, node=node)
            assert fetch({"w": (out := torch.zeros(3))}, node=node) == 1 and (out == 2).all()
            node.put("done", b"")

    run_processes([(trainer, secret), (reader, secret)])


@pytest.mark.parametrize("device", DEVICES)
def test_dtensors_fill_a_fused_weight(device):
    def work():
        if device == "cuda":
            torch.cuda.set_device(0)
        dist.init_process_group("shardvan")
        torch.manual_seed(3)
        model = nn.ModuleDict({name: nn.Linear(256, 301) for name in ("gate", "up")})
        whole, mesh = model.state_dict(), DeviceMesh(device, [0, 1])
        state = {
            key: distribute_tensor(
                value.to(device, copy=True), mesh, [Shard(-1)], src_data_rank=None
            )
            for key, value in whole.items()
        }
        state["step"] = torch.tensor(0)
        fused = torch.zeros(256, 304, dtype=torch.bfloat16, device=device)
        bias = distribute_tensor(
            torch.zeros(301, device=device), mesh, [Shard(0)], src_data_rank=None
        )
        step = torch.tensor(-1)
        rows = np.s_[150 * dist.get_rank() : 150 * dist.get_rank() + 150]
        targets = {
            "gate.weight": Slice(fused[:, :150].t(), rows),
            "up.weight": Slice(fused[:, 150:300].t(), rows),
            "up.bias": bias,
            "step": step,
        }
        for version in (1, 2):
            for value in state.values():
                value.mul_(2)
            state["step"].fill_(version)
            assert publish(state, dtype=torch.bfloat16) == version
            assert fetch(targets, newer_than=version - 1) == version == step
            now = {key: (value * 2**version).bfloat16() for key, value in whole.items()}
            expected = [now["gate.weight"][rows], now["up.weight"][rows], torch.zeros(4, 256)]
            assert_same(fused.cpu(), torch.cat(expected).bfloat16().t())
            assert_same(bias.to_local().cpu(), now["up.bias"].float().chunk(2)[dist.get_rank()])
        dist.destroy_process_group()

    run_ranks(work, 2)
