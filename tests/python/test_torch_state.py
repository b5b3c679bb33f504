"""save and load restore what state_dict and load_state_dict would, or refuse."""

import copy
import enum
import io
import math
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from pathlib import Path

import numpy as np
import pytest
import shardvan as sv
import torch
import torch._dynamo  # an optimizer imports it, which would take each rank seconds
import torch.distributed as dist
from ranks import run_job, run_ranks
from shardvan.torch import load, save
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

# Written by release 0.1.0, on 2 workers and 2 servers, from `first_release_job(1)`.
FIRST_RELEASE = Path(__file__).parent / "checkpoint-0.1.0"

Pair = namedtuple("Pair", "left right")


class Phase(enum.IntEnum):
    WARM = 1
    COLD = 2


class Extra(nn.Linear):
    def __init__(self, extra=None):
        super().__init__(2, 2)
        self.extra = extra

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


def assert_identical(got, expected):
    """In type and value, all the way down."""
    assert type(got) is type(expected), (got, expected)
    if isinstance(got, DTensor):
        assert_identical(got.full_tensor(), expected.full_tensor())
    elif isinstance(got, torch.Tensor):
        torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)
    elif isinstance(got, io.BytesIO):
        assert got.getvalue() == expected.getvalue()
    elif isinstance(got, np.ndarray):
        np.testing.assert_array_equal(got, expected, strict=True)
    elif isinstance(got, dict):
        assert got.keys() == expected.keys()
        assert getattr(got, "default_factory", 0) is getattr(expected, "default_factory", 0)
        for key, value in got.items():
            assert_identical(value, expected[key])
    elif isinstance(got, list | tuple):
        for pair in zip(got, expected, strict=True):
            assert_identical(*pair)
    else:
        assert got == expected if isinstance(got, set | frozenset) else repr(got) == repr(expected)


def extra_state_of_any_type_and_size(folder):
    torch.manual_seed(0)
    nested = {
        "tensors": [torch.randn(3, 4).t(), {1: torch.tensor(math.nan)}, torch.zeros(0, 2).half()],
        "bytes": (b"\0\xff", bytearray(b"ab"), b"", io.BytesIO(b"stream")),
        "numbers": [2**127 + 1, -(2**63), -0.0, 1.0, math.inf, 1j, True, np.float32(0.1)],
        "text": ["a\0b", "\udc80", "é", "saved"],
        "random": np.random.RandomState(1).get_state(),
        "containers": [{3, 1}, frozenset("ab"), deque([1], 4), Counter("aab"), torch.Size([2])],
        "maps": [OrderedDict(b=1, a=2), defaultdict(list, a=[1]), {(1, 2): None, "saved": "x"}],
        "named": [Pair(1, torch.ones(2)), Phase.COLD, torch.bfloat16, torch.device("cpu")],
    }
    for before, saved in [
        (torch.zeros(0, dtype=torch.uint8), torch.arange(6, dtype=torch.uint8)),
        (torch.zeros(3), torch.arange(3, dtype=torch.float64) / 3),
        (None, torch.ones(2, 2)),
        (torch.ones(2), None),
        (None, nested),
        ([], ["long" * (5 << 20), 0.1]),  # more than the metadata may have
    ]:
        save(folder, Extra(saved))
        load(folder, model := Extra(before))
        if isinstance(saved, list):
            assert model.extra == saved
        else:
            assert_identical(model.extra, saved)
    for value in object(), np.array([None]), defaultdict(lambda: 1), namedtuple("Local", "a")(1):
        with pytest.raises(sv.Invalid, match="_extra_state holds a .* only pickle"):
            save(folder, Extra({"deep": [value]}))


class Growing(nn.Module):
    """Its buffers take the saved shapes, and one of them exists only once it has been used."""

    _version = 3

    def __init__(self, seen=0):
        super().__init__()
        self.inner = nn.Linear(2, 3)
        self.register_buffer("history", torch.arange(seen))
        self.register_buffer("last", torch.full((2,), seen) if seen else None)
        self.register_buffer("cache", torch.tensor(seen), persistent=False)

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        self.loaded_version = metadata["version"]
        if prefix + "old.bias" in state:
            state[prefix + "inner.bias"] = state.pop(prefix + "old.bias")
        for name in "history", "last":
            setattr(self, name, state.get(prefix + name))
        super()._load_from_state_dict(state, prefix, metadata, *rest)


def modules_with_loaders_of_their_own(folder):
    torch.manual_seed(1)
    old = nn.Sequential(Growing(5), nn.BatchNorm1d(3))
    old[0]._version = 2
    old[0].old = nn.Module()
    old[0].old.bias, old[0].inner.bias = (bias := old[0].inner.bias), None
    save(folder, old)
    for wrap in (lambda module: module), checkpoint_wrapper:
        new = nn.Sequential(wrap(growing := Growing()), nn.BatchNorm1d(3))
        load(folder, torch.compile(DistributedDataParallel(new), backend="eager"))
        assert growing.history.tolist() == [0, 1, 2, 3, 4] and growing.last.tolist() == [5, 5]
        assert torch.equal(growing.inner.bias, bias)
        assert torch.equal(growing.inner.weight, old[0].inner.weight)
        assert (growing.loaded_version, growing.cache) == (2, 0)

    # Only rank 1's module can refuse its shape, and by then all the rest has been filled.
    def stepped(seen, width, gradient):
        model = nn.Sequential(Growing(seen), nn.BatchNorm1d(3))
        model[0].inner = nn.Linear(width, 3)
        for param in model.parameters():
            param.grad = torch.full_like(param, gradient)
        (optimizer := torch.optim.Adam(model.parameters())).step()
        return model, optimizer

    save(folder, *stepped(5, 2, 1))
    wrong = stepped(2, 3, 2) if dist.get_rank() else stepped(5, 2, 2)
    before = copy.deepcopy([each.state_dict() for each in wrong])
    with pytest.raises(sv.Invalid, match="size mismatch for 0.inner.weight"):
        load(folder, *wrong)
    assert_identical([each.state_dict() for each in wrong], before)

    class Counted(nn.Linear):
        count = 0

        def state_dict(self):
            return {"count": self.count, "double": 2 * self.weight.detach()}

        def load_state_dict(self, state):
            self.count, self.weight.data = state["count"], state["double"] / 2

    torch.manual_seed(1)
    old, new = Counted(2, 2, bias=False), Counted(2, 2, bias=False)
    old.count = 7
    save(folder, old, torch.optim.SGD(old.parameters(), lr=0.25))
    load(folder, new, optimizer := torch.optim.SGD(new.parameters()))
    assert new.count == 7 and torch.equal(new.weight, old.weight)
    assert optimizer.param_groups[0]["lr"] == 0.25


def train(model, optimizer, steps=3):
    def closure():
        optimizer.zero_grad()
        loss = model(torch.ones(2, 4, dtype=next(model.parameters()).dtype)).square().sum()
        loss.backward()
        return loss

    for _ in range(steps):
        optimizer.step(closure)


def lazy_modules(folder):
    def make():
        model = nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d())
        return model, torch.optim.Adam(model.parameters())

    torch.manual_seed(2)
    old, new = make(), make()
    with pytest.raises(sv.Invalid, match="0.weight: it is lazy"):
        save(folder, *old)
    train(*old)
    save(folder, *old)
    load(folder, *new)
    for mine, theirs in zip(new, old, strict=True):
        assert_identical(mine.state_dict(), theirs.state_dict())


class Slow(torch.optim.SGD):
    """It keeps slow weights beside `state`."""

    def __init__(self, params):
        super().__init__(params, lr=0.01, momentum=0.9)
        self.slow = [param.detach().clone() for param in self.param_groups[0]["params"]]
        self.count = 0

    def step(self, closure):
        super().step(closure)
        self.count += 1
        if self.count % 2 == 0:
            for param, slow in zip(self.param_groups[0]["params"], self.slow, strict=True):
                param.detach().copy_(slow.lerp_(param.detach(), 0.5))

    def state_dict(self):
        return super().state_dict() | {"slow": self.slow, "count": self.count}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.slow, self.count = state["slow"], state["count"]


class Wrapper(torch.optim.Optimizer):
    """Its state_dict has a form of its own, and it does not call Optimizer's __init__."""

    def __init__(self, params):
        self.optim, self.count = torch.optim.Adam(params), 0

    param_groups = property(lambda self: self.optim.param_groups)
    state = property(lambda self: self.optim.state)

    def zero_grad(self):
        self.optim.zero_grad()

    def step(self, closure):
        self.count += 1
        self.param_groups[0]["lr"] = 0.1 / self.count
        self.optim.step(closure)

    def state_dict(self):
        return {"inner": self.optim.state_dict(), "count": self.count}

    def load_state_dict(self, state):
        self.optim.load_state_dict(state["inner"])
        self.count = state["count"]


class Shared(torch.optim.SGD):
    """It has state that is no parameter's, and tensors in its group."""

    def step(self, closure):
        count = self.state["count"] = self.state.get("count", 0) + 1
        scales = self.param_groups[0].setdefault("scales", torch.ones(3)).mul_(0.5)
        self.param_groups[0]["lr"] = scales[0].item() / count / 10
        super().step(closure)


def hooked(params):
    """It saves its momentum negated."""

    def negate(_, state):
        momenta = {k: {"momentum_buffer": -v["momentum_buffer"]} for k, v in state["state"].items()}
        return state | {"state": momenta}

    optimizer = torch.optim.SGD(params, lr=0.01, momentum=0.9)
    optimizer.register_state_dict_post_hook(negate)
    optimizer.register_load_state_dict_pre_hook(negate)
    return optimizer


def optimizers_go_on_as_if_they_had_not_stopped(folder):
    def make(kind, seed, mesh):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(4, 5), nn.Linear(5, 3))
        if mesh is not None:
            fully_shard(model, mesh=mesh)
        return model, kind(model.parameters())

    def lbfgs(params):
        return torch.optim.LBFGS(params, lr=0.01, max_iter=2)

    mesh = init_device_mesh("cpu", (2,))
    kinds = [(kind, None) for kind in (Slow, Wrapper, Shared, lbfgs, hooked)]
    for kind, on in [(Slow, mesh), (Wrapper, mesh), *kinds]:
        old, new = make(kind, 1, on), make(kind, 2, on)
        train(*old)
        save(folder, *old)
        load(folder, *new)
        for each in old, new:
            train(*each)
        for mine, theirs in zip(new, old, strict=True):
            assert_identical(mine.state_dict(), theirs.state_dict())

    model = new[0]
    with pytest.raises(sv.Invalid, match="saved with state_dict hooks"):
        load(folder, model, torch.optim.SGD(model.parameters()))
    save(folder, model, Slow(model.parameters()))
    with pytest.raises(sv.Invalid, match="in the same groups and order"):
        load(folder, model, Slow(reversed([*model.parameters()])))

    # load_state_dict would round the first, and garble the second.
    model, state = model.bfloat16(), {"master": torch.full((5, 4), 1.001), "mode": "fast"}
    old, new = Slow(model.parameters()), Slow(model.parameters())
    old.state[model[0].weight] = state
    save(folder, model, old)
    load(folder, model, new)
    assert_identical(new.state[model[0].weight], state)


def replicas_that_differ(folder):
    rank, mesh = dist.get_rank(), init_device_mesh("cpu", (2,))

    def holding(tensor):
        return nn.ParameterDict({"w": nn.Parameter(tensor)})

    save(folder, holding(torch.ones(2)), metadata={"last": True})
    large = torch.zeros(3, 1 << 20)
    large[2, -1] = -0.0 if rank else 0.0
    halves = distribute_tensor(torch.ones(4), mesh, [Shard(0)])
    same = holding(torch.ones(2))
    stepped, tuned = torch.optim.Adam(same.parameters()), torch.optim.Adam(same.parameters())
    stepped.state[same["w"]] = {"exp_avg": torch.full((2,), 1.0 * rank)}
    tuned.param_groups[0]["lr"] = 1.0 + rank
    for arguments, what in [
        ([holding(large)], "w"),
        ([holding(DTensor.from_local(torch.ones(2) * rank, mesh, [Replicate()]))], "w"),
        ([holding(halves if rank else torch.tensor([1.0, 1, 1, 2]))], "w"),
        ([same, stepped], "optimizer/w/exp_avg"),
        ([same, tuned], "the hyperparameters of w"),
        ([nn.Sequential(Extra({"seed": rank}))], "0._extra_state"),
        ([nn.Sequential(Extra(torch.ones(2) if rank else None))], "0._extra_state"),
        ([nn.Sequential(Extra(bytes([rank])))], "0._extra_state/0"),
    ]:
        with pytest.raises(sv.Mismatch, match=f"{what}: workers 0 and 1 have different values"):
            save(folder, *arguments)
    assert load(folder, same) == {"last": True}

    # Equal values pass, however they are cut and lie in memory. Buffers are the first rank's.
    whole = torch.arange(12.0).view(4, 3)
    rows = distribute_tensor(whole, mesh, [Shard(0)])
    model, twin = holding(rows if rank else whole.t().contiguous().t()), holding(torch.zeros(4, 3))
    for each, value in (model, 1.0 + rank), (twin, 0.0):
        each.register_buffer("plain", torch.full((1 << 20,), value))
        local = torch.full((1 << 20,), value)
        each.register_buffer("replicated", DTensor.from_local(local, mesh, [Replicate()]))
    save(folder, model)
    load(folder, twin)
    assert torch.equal(twin["w"], whole)
    assert (twin.plain == 1).all() and (twin.replicated.to_local() == 1).all()


def ties(folder):
    def make(first, second=None):
        model = nn.Sequential(nn.Linear(2, 4), nn.Linear(2, 4))
        for layer, value in zip(model, (first, second or first), strict=True):
            nn.init.constant_(layer.weight, first), nn.init.constant_(layer.bias, first)
            layer.weight.data[-1, -1] = value
        if second is None:
            model[1].weight = model[0].weight
        return model

    save(folder, make(1, 2))
    model = make(5) if dist.get_rank() else make(5, 5)
    with pytest.raises(sv.Invalid, match="1.weight: its target is tied to that of 0.weight"):
        load(folder, model)
    assert all((param == 5).all() for param in model.parameters())
    save(folder, make(1, 1))
    load(folder, model)
    assert all((param == 1).all() for param in model.parameters())

    whole, out = torch.arange(6.0).view(2, 3), torch.zeros(2, 3)
    transposed = nn.ParameterList([out, out.t()])
    save(folder, nn.ParameterList([whole, whole.t().clone()]))
    load(folder, transposed)
    assert torch.equal(out, whole)
    save(folder, nn.ParameterList([whole, -whole.t()]))
    with pytest.raises(sv.Mismatch, match="its target shares memory with another key's"):
        load(folder, transposed)


class Blending(nn.Linear):
    """Its loader reads what it has now: it keeps its bias, and goes halfway to the saved weight."""

    def _load_from_state_dict(self, state, prefix, *rest):
        state[prefix + "bias"] = self.bias
        state[prefix + "weight"] = (state[prefix + "weight"] + self.weight) / 2
        super()._load_from_state_dict(state, prefix, *rest)


def same_as_load_state_dict(folder):
    def tied():
        model = nn.Sequential(Blending(2, 2), nn.Linear(2, 2))
        model[1].bias = model[0].bias
        return model

    def conjugate():
        model = nn.Linear(2, 2)
        model.register_buffer("phase", torch.randn(3, dtype=torch.complex64).conj())
        return model

    def keep_momentum(optimizer, state):
        state["state"][0] = optimizer.state[optimizer.param_groups[0]["params"][0]]

    def job(make, seed):
        torch.manual_seed(seed)
        model = make()
        groups = [{"params": model.parameters()}, {"params": [], "lr": seed}]
        optimizer = torch.optim.SGD(groups, lr=0.1, momentum=0.9)
        if make is conjugate:
            optimizer.register_load_state_dict_pre_hook(keep_momentum)
        model(torch.randn(2)).sum().backward()
        optimizer.step()
        return model, optimizer

    for make in lambda: Blending(2, 2), tied, conjugate:
        saved, expected, got = job(make, 1), job(make, 2), job(make, 2)
        save(folder, *saved)
        load(folder, *got)
        for source, judge, loaded in zip(saved, expected, got, strict=True):
            judge.load_state_dict(source.state_dict())
            assert_identical(loaded.state_dict(), judge.state_dict())


def test_state_of_every_kind(tmp_path):
    def work():
        dist.init_process_group("shardvan")
        torch.manual_seed(0)
        for check in (
            extra_state_of_any_type_and_size,
            modules_with_loaders_of_their_own,
            lazy_modules,
            optimizers_go_on_as_if_they_had_not_stopped,
            replicas_that_differ,
            ties,
            same_as_load_state_dict,
        ):
            check(tmp_path / check.__name__)
        dist.destroy_process_group()

    run_ranks(work, 2, CUDA_VISIBLE_DEVICES="")


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has no TorchScript")
def test_a_torchscript_module(tmp_path):
    def work():
        old, new = (torch.jit.trace(nn.Sequential(nn.Linear(2, 2)), torch.ones(2)) for _ in "ab")
        with sv.init() as node:
            save(tmp_path, old, node=node)
            load(tmp_path, new, node=node)
        assert_identical(new.state_dict(), old.state_dict())

    run_ranks(work, 1, CUDA_VISIBLE_DEVICES="")


def first_release_job(scale):
    """Values that no random generator or kernel decides. With a scale of 0 it is a new job."""
    model = nn.Sequential(Extra({"seen": (3, math.inf)} if scale else None), Extra(), Extra())
    model[1].weight, model[2].extra = model[0].weight, torch.arange(3) * scale
    model.register_buffer("steps", torch.tensor(7 * scale))
    optimizer = torch.optim.Adam(model.parameters(), torch.tensor(0.25 + scale), (0.5, scale / 4))
    for at, param in enumerate(model.parameters()):
        param.data = (torch.arange(param.numel()).view_as(param) + at) * 0.5 * scale
        if scale:
            moments = {"exp_avg": param.data + 1, "exp_avg_sq": param.data + 2}
            optimizer.state[param] = {"step": torch.tensor(4.0), "note": ["x", at], **moments}
    return model, optimizer


def test_a_checkpoint_of_the_first_release_loads_whole():
    def work(node):
        new = first_release_job(0)
        assert load(FIRST_RELEASE, *new, node=node) == {"epoch": 3}
        for mine, theirs in zip(new, first_release_job(1), strict=True):
            assert_identical(mine.state_dict(), theirs.state_dict())

    run_job(work, 1, 1)
