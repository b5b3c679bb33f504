"""shardvan.torch's save and load."""

import copy
import itertools
import math
import os
import re
import resource
import shutil
import signal
import subprocess
import time
from datetime import timedelta
from pathlib import Path

import pytest
import shardvan as sv
import torch
import torch._dynamo  # an optimizer imports it, which would take each rank seconds
import torch.distributed as dist
from ranks import DEVICES, needs_gpu, run_job, run_ranks
from safetensors.torch import load_file, save_file
from shardvan.torch import _windows, load, node, save
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map_only


class Net(nn.Module):
    """It has uneven and empty shards, tied and frozen weights, a buffer, and a `module`."""

    def __init__(self, seed, width=13):
        super().__init__()
        torch.manual_seed(seed)
        self.embed, self.up, self.down = nn.Embedding(11, 13), nn.Linear(13, 64), nn.Linear(64, 13)
        self.module, self.head = nn.Linear(width, 2), nn.Linear(13, 11, bias=False)
        self.head.weight = self.embed.weight
        self.module.bias.requires_grad_(False)
        self.register_buffer("calls", torch.tensor(seed))

    def forward(self, tokens):
        self.calls += 1
        hidden = self.down(self.up(self.embed(tokens)).tanh())
        return nn.functional.cross_entropy(self.head(hidden), tokens) + self.module(hidden).mean()


def adamw(model, lr=0.5):
    groups = [{"params": [p for p in model.parameters() if p.ndim == axes]} for axes in (1, 2)]
    groups[0] |= {"weight_decay": 0.0, "betas": (0.5, 1 - lr)}
    return torch.optim.AdamW(groups, lr=lr, foreach=False)


def train(model, optimizer, steps=2):
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.arange(11, device=next(model.parameters()).device)).backward()
        optimizer.step()


def snapshot(model, optimizer):
    """Everything that a checkpoint should restore, whole and on the CPU."""

    def whole(tensor):
        return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).cpu().clone()

    names = {param: name for name, param in model.named_parameters()}
    state = {name: optimizer.state[p] for p, name in names.items() if optimizer.state.get(p)}
    state = {name: dict(sorted(each.items())) for name, each in state.items()}
    groups = [{k: v for k, v in g.items() if k != "params"} for g in optimizer.param_groups]
    tensors = tree_map_only(torch.Tensor, whole, (dict(model.state_dict()), state))
    return tensors, repr(groups)


def assert_same(got, expected):
    torch.testing.assert_close(got[0], expected[0], rtol=0, atol=0)
    assert got[1] == expected[1]


def in_backend(work, size, device="cpu"):
    def main():
        if device == "cuda":
            torch.cuda.set_device(0)
        dist.init_process_group("shardvan", timeout=timedelta(seconds=60))
        result = work()
        dist.destroy_process_group()
        return result

    return run_ranks(main, size, **({} if device == "cuda" else {"CUDA_VISIBLE_DEVICES": ""}))


def command(*arguments):
    subprocess.run(["shardvan", "checkpoint", *arguments], check=True, timeout=60)


def sharded(model, device, shape):
    mesh = init_device_mesh(device, shape, mesh_dim_names=("data", "tensor")[: len(shape)])
    model.to(device)
    if len(shape) == 2:
        plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
        parallelize_module(model, mesh["tensor"], plan)
    for part in model.up, model:
        fully_shard(part, mesh=mesh["data"])
    return model


@pytest.mark.parametrize("device", DEVICES)
def test_fsdp_saved_on_4_resumes_on_3(tmp_path, device):
    def first():
        model = sharded(Net(1), device, (4,))
        train(model, optimizer := adamw(model, 0.01))
        save(tmp_path / "1d", model, optimizer, metadata={"rank": dist.get_rank()})
        saved = snapshot(model, optimizer)
        train(model, optimizer)

        grid = sharded(Net(2), device, (2, 2))
        load(tmp_path / "1d", grid, other := adamw(grid))
        assert_same(snapshot(grid, other), saved)
        train(grid, other)
        save(tmp_path / "2d", grid, other)
        return saved, snapshot(model, optimizer), snapshot(grid, other)

    def second():
        model = sharded(Net(3), device, (3,))
        assert load(tmp_path / "1d", model, optimizer := adamw(model)) == {"rank": 0}
        assert_same(snapshot(model, optimizer), saved)
        train(model, optimizer)
        # An average over 3 ranks rounds differently from one over 4.
        torch.testing.assert_close(snapshot(model, optimizer)[0], later[0], rtol=1e-4, atol=1e-6)
        with torch.no_grad():
            model(torch.arange(3, device=device))  # which leaves the root's parameters gathered
        assert load(tmp_path / "2d", model, optimizer) == {}
        assert_same(snapshot(model, optimizer), from_grid)

    saved, later, from_grid = in_backend(first, 4, device)[0]
    weights, state = saved[0]
    assert len(state) == 6 and all(each["step"] == 2 for each in state.values())
    in_backend(second, 3, device)

    command("merge", tmp_path / "1d", tmp_path / "merged.safetensors", "--skip", "optimizer/")
    torch.testing.assert_close(load_file(tmp_path / "merged.safetensors"), weights, rtol=0, atol=0)


@needs_gpu
@pytest.mark.gpu
def test_state_from_the_cpu_suits_a_fused_optimizer_on_a_gpu(tmp_path):
    def work():
        train(model := Net(1), optimizer := torch.optim.AdamW(model.parameters(), 0.01))
        save(tmp_path, model, optimizer)
        twin = Net(2).cuda()
        load(tmp_path, twin, fused := torch.optim.AdamW(twin.parameters(), fused=True))
        saved = snapshot(model, optimizer)[0]
        torch.testing.assert_close(snapshot(twin, fused)[0], saved, rtol=0, atol=0)
        train(twin, fused)
        step = fused.state[twin.up.weight]["step"]
        assert step.is_cuda and step == 4

    in_backend(work, 1, "cuda")


def test_ddp_and_zero_resume_in_one_process_and_back(tmp_path):
    def replicas():
        model = Net(1)
        wrapped = DistributedDataParallel(model)
        train(wrapped, optimizer := adamw(model, 0.01))
        model.register_buffer("mean", torch.full((1 << 20,), 1.0 + dist.get_rank()))
        save(tmp_path / "ddp", torch.compile(wrapped, backend="eager"), optimizer)
        saved = snapshot(model, optimizer)

        twin = Net(2)
        zero = ZeroRedundancyOptimizer(adamw(twin).param_groups, torch.optim.AdamW, foreach=False)
        load(tmp_path / "ddp", twin, zero)
        owned = len(zero.optim.state)
        train(twin, zero)
        train(model, optimizer)
        save(tmp_path / "zero", twin, zero)
        del model.mean
        return saved, snapshot(model, optimizer), owned

    def alone(node):
        model = Net(3)
        model.register_buffer("mean", torch.zeros(1 << 20))
        load(tmp_path / "ddp", model, optimizer := adamw(model), node=node)
        assert_same(snapshot(model, optimizer), saved)
        del model.mean
        train(model, optimizer)
        assert_same(snapshot(model, optimizer), later)

        load(tmp_path / "zero", model := Net(4), optimizer := adamw(model), node=node)
        assert_same(snapshot(model, optimizer), later)

    (saved, later, owned), (*_, others) = in_backend(replicas, 2)
    assert 0 < owned < owned + others == 6
    run_job(alone, 1, 1)


def every_optimizer(folder):
    """Each goes on as if it had not stopped, though the checkpoints differ in their tensors."""
    optim = torch.optim
    for make in [
        lambda params, lr: optim.SGD(params, lr),
        lambda params, lr: optim.SGD(params, lr, momentum=lr),
        lambda params, lr: optim.Adam(params, torch.tensor(lr), amsgrad=True),
        lambda params, lr: optim.AdamW(params, lr, fused=True),
        *(optim.NAdam, optim.Adafactor, optim.Adagrad, optim.ASGD),
    ]:
        model, twin = Net(1), Net(2)
        optimizer, other = make(model.parameters(), 0.01), make(twin.parameters(), 0.5)
        optimizer.param_groups[0] |= {"limit": math.inf, "notes": {1: (2, [None, "x"])}}
        rate = other.param_groups[0]["lr"]
        for steps in 0, 2:
            train(model, optimizer, steps)
            save(folder, model, optimizer)
            train(twin, other, 2 - steps)  # state that the checkpoint lacks must go
            load(folder, twin, other)
            assert_same(snapshot(twin, other), snapshot(model, optimizer))
        assert (other.param_groups[0]["lr"] is rate) == torch.is_tensor(rate)
        train(model, optimizer)
        train(twin, other)
        assert_same(snapshot(twin, other), snapshot(model, optimizer))


def tensors_are_saved_under_their_keys(folder):
    model = nn.Linear(3, 5)
    save(folder, model)
    load(folder, model)
    assert {t["name"] for t in sv.describe_checkpoint(folder)["tensors"]} == {"weight", "bias"}


def stages_and_computed_entries(folder):
    class Stage(nn.Linear):
        def get_extra_state(self):
            return self.extra

        def set_extra_state(self, state):
            self.extra = state

    def stages(extra, ranks):
        made = nn.ModuleDict({str(rank): Stage(2, 2) for rank in ranks})
        for stage in made.values():
            stage.extra = extra
        return made

    rank = dist.get_rank()
    mine, both = stages([{"seen": 3}, torch.arange(4)][rank], [rank]), stages(None, [0, 1])
    save(folder, mine, torch.optim.SGD(mine.parameters(), lr=0.25))
    load(folder, both, optimizer := torch.optim.SGD(both.parameters()))
    assert torch.equal(both[str(rank)].weight, mine[str(rank)].weight)
    assert both["0"].extra == {"seen": 3} and both["1"].extra.tolist() == [0, 1, 2, 3]
    assert optimizer.param_groups[0]["lr"] == 0.25


def other_dtypes_and_an_imported_file(folder):
    model, narrow = Net(1), Net(2).bfloat16()
    train(model, optimizer := adamw(model, 0.01))
    save(folder, model, optimizer)
    load(folder, narrow, other := adamw(narrow))
    moment = other.state[narrow.up.weight]["exp_avg"]
    assert torch.equal(moment, optimizer.state[model.up.weight]["exp_avg"].bfloat16())
    train(narrow, other)

    for left_out in "head.weight", "embed.weight":
        weights = narrow.state_dict()
        if dist.get_rank() == 0:
            save_file({k: v for k, v in weights.items() if k != left_out}, folder / "one")
            command("import", folder / "one", folder / left_out)
        load(folder / left_out, model := Net(3))
        torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0, check_dtype=False)


def bad_checkpoints(folder):
    rank, good = dist.get_rank(), folder / "good"
    train(model := Net(1), optimizer := adamw(model, 0.01))
    save(good, model, optimizer)
    save(folder / "weights", model)
    if rank == 0:
        for name in "altered", "cut", "gone":
            shutil.copytree(good, folder / name)
            shard = max((folder / name).glob("*.safetensors"), key=lambda p: p.stat().st_size)
            data = shard.read_bytes()
            shard.write_bytes(data[:-1] + bytes([data[-1] ^ 1] * (name == "altered")))
        shard.unlink()

    def with_more(seed):
        model = Net(seed)
        model.register_buffer("more", torch.ones(2))
        return model

    def one_group(model):
        return torch.optim.AdamW(model.parameters())

    tensor = r'safetensors: tensor "(calls|[\w/]+\.weight|[\w/]+\.bias)'
    for name, make_model, make_optimizer, text in [
        ("good", with_more, adamw, "more: it was not saved"),
        ("good", lambda seed: Net(seed, 14), adamw, r"module.weight: .* \(2, 13\), .* \(2, 14\)"),
        ("good", lambda seed: Net(seed).double(), adamw, "up.bias: .* does not convert"),
        ("good", Net, one_group, "up.bias: it shares a param_group with embed.weight"),
        ("good", Net, lambda model: torch.optim.SGD(model.parameters()), "the state of AdamW"),
        ("good", Net, lambda model: adamw(Net(1)), "not in the model's state_dict"),
        ("weights", Net, adamw, "it has no optimizer"),
        ("altered", Net, adamw, f"altered/.*{tensor}"),
        ("cut", Net, adamw, f"cut/.*{tensor}"),
        ("gone", Net, adamw, f"gone/.*{tensor}"),
        ("absent", Net, adamw, "absent/manifest.json"),
    ]:
        # Rank 0 has nothing wrong of its own, and has state that a load would fill in place.
        model = make_model(2) if rank == 1 else Net(2)
        optimizer = make_optimizer(model) if rank == 1 else adamw(model)
        train(model, optimizer, 1 - rank)
        before = snapshot(model, optimizer)
        with pytest.raises(sv.Error, match=text):
            load(folder / name, model, optimizer)
        assert_same(snapshot(model, optimizer), before)


def bad_saves(folder):
    rank, model = dist.get_rank(), Net(1)
    save(folder, model, metadata={"last": True})
    odd, meta = adamw(model), copy.deepcopy(model).to("meta")
    odd.param_groups[0]["schedule"] = math.cos
    for wrong, text in [
        ({"model": model.state_dict()}, "the model is a OrderedDict, not a torch.nn.Module"),
        ({"model": meta}, "embed.weight"),
        ({"model": Net(1, 14)}, r"module.weight: worker 0 has float32 \(2, 13\), but worker 1"),
        ({"optimizer": sv.Adam()}, "not a torch.optim.Optimizer"),
        ({"optimizer": odd}, "the optimizer's 'schedule' holds a builtin"),
        ({"metadata": {"loss": math.nan}}, "the metadata is not JSON"),
        ({"metadata": {"shardvan.torch": 1}}, "reserved"),
        ({"folder": None}, "not a path"),
    ]:
        with pytest.raises((sv.Invalid, sv.Mismatch), match=text):
            save(**{"folder": folder, "model": model} | (wrong if rank == 1 else {}))
    with pytest.raises(sv.Invalid, match="too big"):
        save(folder, model, metadata={"seed": 1 << 64} if rank == 0 else None)
    with pytest.raises(sv.Error, match="manifest.json/below"):
        save(folder / "manifest.json" / "below", model)
    assert load(folder, model) == {"last": True}


@pytest.mark.parametrize("device", DEVICES)
def test_tensors_of_any_sharding_pass_through_windows_smaller_than_a_row(tmp_path, device):
    def first():
        _windows.WINDOW_BYTES = 40
        model = sharded(Net(1), device, (2, 2))
        model.register_buffer("cube", torch.arange(600.0).view(2, 3, 100).transpose(0, 1))
        train(model, optimizer := torch.optim.SGD(model.parameters(), 0.01), 1)
        save(tmp_path, model, optimizer)
        return snapshot(model, optimizer)

    def second():
        _windows.WINDOW_BYTES = 300
        model = sharded(Net(2), device, (2,))
        model.register_buffer("cube", torch.zeros(100, 2, 3).permute(2, 1, 0))
        load(tmp_path, model, optimizer := torch.optim.SGD(model.parameters()))
        assert_same(snapshot(model, optimizer), saved)

    saved = in_backend(first, 4, device)[0]
    in_backend(second, 2, device)
    command("merge", tmp_path, tmp_path / "merged")
    torch.testing.assert_close(load_file(tmp_path / "merged"), saved[0][0], rtol=0, atol=0)


def peak_mib():
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) >> 10


def test_the_servers_memory_does_not_grow_with_the_model(tmp_path):
    def work(node):
        """The server is in this process."""
        _windows.WINDOW_BYTES = 4 << 20
        model = nn.ParameterList([torch.arange(float(1 << 24)).view(64, -1) for _ in range(3)])
        save(tmp_path, nn.Linear(1024, 1024), node=node)
        Path("/proc/self/clear_refs").write_text("5")
        before = peak_mib()
        save(tmp_path, model, node=node)
        model[2].data.zero_()
        load(tmp_path, model, node=node)
        assert peak_mib() - before < 48  # each tensor has 64
        assert torch.equal(model[2], model[0])

    run_job(work, 1, 1, CUDA_VISIBLE_DEVICES="")


def test_a_rank_that_dies_between_windows_leaves_the_last_checkpoint(tmp_path):
    def filled(value):
        return nn.ParameterList([torch.full((1 << 16,), value)])

    def work(node):
        _windows.WINDOW_BYTES = 1 << 16
        save(tmp_path, filled(1.0), node=node)
        files, finish, steps = sorted(tmp_path.iterdir()), _windows.finish, itertools.count()

        def finish_and_die(task):
            finish(task)
            if next(steps) == 2 and node.rank == 1:  # the second window is on the server
                os.kill(os.getpid(), signal.SIGKILL)

        _windows.finish = finish_and_die
        with pytest.raises(sv.PeerLost):
            save(tmp_path, filled(2.0), node=node)
        assert node.tensors() == [] and sorted(tmp_path.iterdir()) == files

    def resume(node):
        load(tmp_path, model := filled(0.0), node=node)
        assert (model[0] == 1).all()

    assert run_job(work, 2, 1, CUDA_VISIBLE_DEVICES="") == [None, -9]
    run_job(resume, 1, 1, CUDA_VISIBLE_DEVICES="")


def test_the_calls_after_one_that_timed_out_meet_each_other(tmp_path):
    def work():
        with sv.init(timeout=2, join_timeout=60) as own:
            model = nn.ParameterDict({f"stage{own.rank}": torch.zeros(2)})
            late = tmp_path / "late"
            while own.rank == 1 and not late.exists():
                time.sleep(0.01)
            with pytest.raises([sv.Timeout, sv.Cancelled][own.rank]):
                save(tmp_path / "saved", model, node=own)
            late.touch()
            save(tmp_path / "saved", model, metadata={"step": 2}, node=own)
            assert load(tmp_path / "saved", model, node=own) == {"step": 2}

    run_ranks(work, 2, CUDA_VISIBLE_DEVICES="")


def a_save_that_fails_halfway(folder):
    save(folder, model := Net(1), metadata={"last": True})
    files, limit = sorted(folder.iterdir()), resource.getrlimit(resource.RLIMIT_FSIZE)
    dist.barrier()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_windows, "WINDOW_BYTES", 20_000)
        model.head.register_buffer("large", torch.zeros(100_000))
        resource.setrlimit(resource.RLIMIT_FSIZE, (15_000, limit[1]))
        with pytest.raises(sv.Error, match="File too large"):
            save(folder, model)
        resource.setrlimit(resource.RLIMIT_FSIZE, limit)
    dist.barrier()
    assert sorted(folder.iterdir()) == files
    assert load(folder, Net(2)) == {"last": True}


def bad_checkpoints_in_many_windows(folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_windows, "WINDOW_BYTES", 2000)
        bad_checkpoints(folder)


def test_many_saves_and_loads_in_one_job(tmp_path):
    def work():
        for check in (
            every_optimizer,
            tensors_are_saved_under_their_keys,
            stages_and_computed_entries,
            other_dtypes_and_an_imported_file,
            bad_checkpoints,
            bad_checkpoints_in_many_windows,
            bad_saves,
            a_save_that_fails_halfway,
        ):
            check(tmp_path / check.__name__)
            assert node().tensors() == []

    in_backend(work, 2)
