"""The order of calls in flight, tags, and closing groups."""

import threading

import numpy as np
import pytest
import shardvan as sv
import torch
from ranks import DEVICES, run_job


@pytest.mark.parametrize("device", DEVICES)
def test_a_call_sees_the_output_of_an_earlier_one_that_is_still_in_flight(device):
    def work(node):
        group, count, wrong = node.group(), 1 << 16, 0
        for turn in range(1000 if device == "cuda" else 50):
            whole = torch.full((2 * count,), float(turn + node.rank), device=device)
            mine, out = torch.zeros(count, device=device), torch.zeros_like(whole)
            tasks = group.reduce_scatter(whole, mine), group.all_gather(mine, out)
            group.barrier().wait()
            assert all(task.done() for task in tasks)
            wrong += not bool((out == 2 * turn + 1).all())
        return wrong

    gpu = {"SHARDVAN_GPU": "0"} if device == "cuda" else {}
    assert run_job(work, 2, 2, **gpu) == [0, 0]


def test_a_group_has_a_timeout_of_its_own():
    def work(node):
        group = node.group()
        if node.rank == 0:
            group.set_timeout(0.05)
            task = group.barrier()
            with pytest.raises(sv.Timeout, match=r"after 0\.05 s.*worker 1"):
                task.wait()
            group.set_timeout(None)
        node.barrier()
        (task if node.rank == 0 else group.barrier()).wait()

    run_job(work, 2, 1)


def test_messages_meet_by_tag():
    def work(node):
        group = node.group()
        if node.rank == 0:
            for task in [group.send(np.float32([tag]), 1, tag=tag) for tag in (1, 2)]:
                task.wait()
            with pytest.raises(sv.Invalid, match="the tag"):
                group.send(np.float32([0]), 1, tag=-1)
            return None
        got = np.zeros(2, np.float32)
        group.receive(got[:1], 0, tag=2).wait()
        group.receive(got[1:], 0, tag=1).wait()
        return got.tolist()

    assert run_job(work, 2, 1)[1] == [2, 1]


def test_a_receive_from_any_member_names_its_sender_by_index():
    def work(node):
        group = node.group([2, 0, 1])
        send = group.send(np.int32([node.rank]), 0, tag=5)
        got = {}
        for _ in range(group.size if group.index == 0 else 0):
            out = np.zeros(1, np.int32)
            task = group.receive(out, tag=5)
            task.wait()
            got[task.sender] = int(out[0])
        send.wait()
        assert send.sender is None

        task = group.receive(np.zeros(1, np.int32), tag=6)
        with pytest.raises(sv.Timeout, match="a send with tag 6 from any member"):
            task.wait(0.01)
        assert task.sender is None
        node.barrier()
        group.close()
        return got

    assert run_job(work, 3, 1) == [{}, {}, {0: 2, 1: 0, 2: 1}]


def test_closing_a_group_ends_a_wait_on_another_thread_and_refuses_later_calls():
    def work(node):
        x = np.ones(4, np.float32)
        with node.group() as group:
            if node.rank == 0:
                task = group.all_reduce(x)
                watchdog = threading.Timer(0.1, group.close)
                watchdog.start()
                with pytest.raises(sv.Cancelled):
                    task.wait()
                watchdog.join()
                x[:] = 5
            node.barrier()
            with pytest.raises(sv.Closed if node.rank == 0 else sv.Cancelled):
                group.all_reduce(x.copy()).wait()
        with pytest.raises(sv.Closed, match="the group has been closed"):
            group.barrier()
        node.group().all_reduce(x).wait()
        return x.tolist()

    assert run_job(work, 2, 1) == [[6] * 4] * 2


def test_options_beside_a_name_alone_are_checked():
    def work(node):
        tensor = node.tensor("t", 4, "float16", keep=1)
        assert node.tensor("t", dtype=torch.float16, keep=1, writers=[0]) is tensor
        for options in {"dtype": "float32"}, {"keep": 2}, {"writers": [1]}:
            with pytest.raises(sv.Mismatch, match="'t' is float16 with keep 1"):
                node.tensor("t", **options)

    run_job(work, 1, 1)


def test_an_op_beside_a_layout_must_be_the_layouts_own():
    def work(node):
        tensor, x = node.tensor("t", 2, keep=0), np.full(2, node.rank + 1, np.float32)
        highest, whole = sv.Layout.parse("0,1:P(max)"), sv.Layout.boxes([sv.Box((0,), (2,))])
        for layout, op in (highest, "sum"), (highest, "avg"), (whole, "sum"):
            with pytest.raises(sv.Invalid, match=f"op is '{op}', but"):
                tensor.push_pull(x, layout, op=op)
        for op in None, "max":
            out = np.zeros(2, np.float32)
            node.post([sv.PushPull(tensor, x, highest, out=out, op=op)]).wait()
            assert out.tolist() == [2, 2]

    run_job(work, 2, 1)


def test_errors_are_runtime_errors():
    assert issubclass(sv.Error, RuntimeError) and issubclass(sv.Invalid, ValueError)
