"""Node.save and Node.load, between jobs of different shapes."""

import math
import os
from dataclasses import replace

import numpy as np
import pytest
import shardvan as sv
from ranks import run_job
from safetensors.numpy import load_file

TRAINED = {
    "large": ((1300, 1021), "float32", sv.AdamW(lr=0.01)),
    "half": ((700, 1021), "float16", sv.Adam(lr=0.01, weight_decay=0.1)),
    "small": ((5, 3), "float32", sv.SGD(lr=0.01, momentum=0.9, dampening=0.2)),
    "scalar": ((), "float32", sv.Adam(lr=0.01)),
    "in a set": ((33,), "float32", sv.SGD(lr=0.01, momentum=0.9, nesterov=True)),
}
STATES = {sv.SGD: ["momentum_buffer"], sv.Adam: ["exp_avg", "exp_avg_sq"]}
STATES[sv.AdamW] = STATES[sv.Adam]


def pulled(tensor):
    out = np.empty(tensor.shape, tensor.dtype)
    tensor.pull(out).wait()
    return out


def parts(tensor):
    names = STATES[type(tensor.optimizer)] + ["master"] * (tensor.dtype == "float16")
    return [tensor, *map(tensor.state, names)]


def random(seed, tensor):
    return np.asarray(np.random.default_rng(seed).standard_normal(tensor.shape), tensor.dtype)


def open_trained(node):
    return [
        (node.tensor_set("set") if name == "in a set" else node).tensor(name, *form, optimizer=rule)
        for name, (*form, rule) in TRAINED.items()
    ]


def train(node, tensors, steps):
    """Worker 0 alone has a gradient, so any number of workers gives the same sum."""
    alone = sv.Layout.parse("0:R")
    noise = [
        random(2, tensor) if node.rank == 0 else np.empty(0, tensor.dtype) for tensor in tensors
    ]
    for step in steps:
        if step % 8 == 0:  # not at the save, so that the load must bring the rate
            for tensor in tensors:
                tensor.tune(lr=0.01 / (2 + step))
        gradients = (np.roll(each, step) for each in noise)
        task = node.post(sv.Push(*pair, alone) for pair in zip(tensors, gradients, strict=True))
        task.wait()
    return task.versions


def outcome(node, tensors, versions):
    bits = [pulled(part).tobytes() for t in tensors for part in parts(t) if node.rank == 0]
    return bits, versions, [(tensor.steps, tensor.optimizer) for tensor in tensors]


def test_training_resumes_on_2_and_on_5_servers_with_the_same_bits(tmp_path):
    metadata = {"step": 20, "note": 'ü "q" \N{SNOWMAN}', "nested": [1.0, 0.1, None, {"a": True}]}

    def begin(node, steps):
        tensors = open_trained(node)
        node.post(sv.Assign(tensor, random(1, tensor)) for tensor in tensors).wait()
        return tensors, train(node, tensors, range(steps))

    def stop(node):
        begin(node, 20)
        node.save(tmp_path, metadata if node.rank == 0 else {"not": "kept"}).wait()

    def resume(node):
        tensors = open_trained(node)
        (loading := node.load(tmp_path)).wait()
        assert loading.metadata == metadata
        for tensor, (*_, rule) in zip(tensors, TRAINED.values(), strict=True):
            assert (tensor.steps, tensor.optimizer) == (20, replace(rule, lr=0.01 / 18))
        result = outcome(node, tensors, train(node, tensors, range(20, 40)))
        node.save(tmp_path / str(node.servers)).wait()
        return result

    unbroken = run_job(lambda node: outcome(node, *begin(node, 40)), 3, 3)[0]
    assert unbroken[1] == [41] * len(TRAINED)
    run_job(stop, 3, 3)
    for servers in 2, 5:
        bits, *counts = run_job(resume, servers, servers)[0]
        assert counts == [*unbroken[1:]]
        assert [a == b for a, b in zip(bits, unbroken[0], strict=True)] == [True] * 14
    for folder, servers in (tmp_path, 3), (tmp_path / "5", 5):
        shards = [load_file(path) for path in folder.glob("*.safetensors")]
        assert sum(any("large" in name for name in shard) for shard in shards) == servers


def test_state_moves_from_owned_4_to_flat_3_to_owned_2(tmp_path):
    shapes = [(100,), (30, 10), (10,), (7, 11, 13), (), (0, 4), (400, 401)]
    counts = [math.prod(shape) for shape in shapes]

    def job(kind, source, target):
        """Pull from one checkpoint, and make the next of nothing but what was pulled."""

        def work(node):
            ranks, held = range(node.size), 0
            layouts = sv.Layout.owned(ranks, [4 * count for count in counts])
            layouts = layouts if kind == "owned" else sv.Layout.flat(ranks, counts, 128)
            old, new = (
                [node.tensor(f"{side}{i}", s, optimizer=sv.Adam()) for i, s in enumerate(shapes)]
                for side in ("old/", "new/")
            )
            if source is not None:
                node.load(tmp_path / source, prefix="old/").wait()
            for index, (was, now, layout) in enumerate(zip(old, new, layouts, strict=True)):
                place = layout.local_part(now.shape, node.rank)
                for seed, (read, written) in enumerate(zip(parts(was), parts(now), strict=True)):
                    wanted = random([index, seed], now).ravel()[place.first :][: place.elements]
                    mine = wanted if source is None else np.full_like(wanted, np.nan)
                    if source is not None:
                        read.pull(mine, layout).wait()
                        assert mine.tobytes() == wanted.tobytes() and was.steps == 7 + index
                    written.assign(mine, layout).wait()
                now.steps = 7 + index if source is None else was.steps
                held += place.elements
            node.save(tmp_path / target, prefix="new/").wait()
            return held

        return work

    for work, workers in [
        (job("owned", None, "a"), 4),
        (job("flat", "a", "b"), 3),
        (job("owned", "b", "c"), 2),
    ]:
        held = run_job(work, workers, workers - 1)
        assert sum(held) == sum(counts) and min(held) > 0


def test_any_path_and_any_name_and_what_is_neither(tmp_path):
    names = ["a/b", "../up", "/root", 'say "hi"\\', "línea\n\N{SNOWMAN}\U0001f600", "__metadata__"]
    folders = [tmp_path / "a b" / "données 模型", os.fsencode(tmp_path) + b"/\xff", "relative"]

    def work(node):
        os.chdir(tmp_path)
        tensors = [node.tensor(name, 3, optimizer=sv.Adam()) for name in names]
        for seed, folder in enumerate(folders):
            node.post(sv.Assign(t, random([seed, i], t)) for i, t in enumerate(tensors)).wait()
            node.save(folder).wait()
        for seed, folder in enumerate(folders):
            (loading := node.load(folder)).wait()
            assert loading.metadata == {}
            assert all((pulled(t) == random([seed, i], t)).all() for i, t in enumerate(tensors))
            assert {t["name"] for t in sv.describe_checkpoint(folder)["tensors"]} == set(names)

        for metadata, text in [
            ({"a": {1, 2}}, "not JSON: .* set "),
            ({"a": np.zeros(2)}, "not JSON: .* ndarray "),
            ({"loss": math.nan}, "not JSON"),
            ({"seed": 1 << 64}, "beyond 64 signed bits; save it as a string"),
            ([1], "is a list, not a dict"),
            ("{}", "is a str, not a dict"),
        ]:
            with pytest.raises(sv.Invalid, match=f"the metadata.*{text}"):
                node.save("refused", metadata)
        for call in node.save, node.load, sv.describe_checkpoint:
            for folder in None, 3, "a\0b", "\ud800", "":
                with pytest.raises(sv.Invalid, match="folder"):
                    call(folder)
        with pytest.raises(sv.Invalid, match="the prefix is None"):
            node.save("refused", prefix=None)
        with pytest.raises(sv.Error, match="absent/manifest.json"):
            (loading := node.load("absent")).wait()
        assert loading.metadata is None

    run_job(work, 2, 2)
    assert sorted(os.listdir(os.fsencode(tmp_path))) == [b"a b", b"relative", b"\xff"]
