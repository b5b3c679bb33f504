"""Deleting tensors, sets and keys, and what attached readers can and cannot define."""

import ctypes
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest
import shardvan as sv
from ranks import assert_all_invalid, run_job, run_processes

MIB = 1 << 20


def full(count, value):
    return np.full(count, value, np.float32)


def pulled(tensor):
    out = np.empty(tensor.shape, np.float32)
    tensor.pull(out).wait()
    return out.tolist()


def shared_mib():
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if "RssShmem" in line) / 1024


def heap_bytes():
    class Info(ctypes.Structure):
        _fields_ = [(f"field{i}", ctypes.c_size_t) for i in range(10)]

    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = Info
    info = mallinfo()
    return info.field4 + info.field7  # in mappings, and in arenas


def run_alone(work, **options):
    """Run work(node) in a job of one process, which readers can attach to."""

    def main():
        with sv.init(**options) as node:
            work(node)

    run_processes([(main, {"SHARDVAN_SECRET": os.urandom(8).hex()})])


def test_versions_and_state_go_back_to_the_system_between_tensors_that_stay():
    def work(node):
        x = full(2 * MIB, 1)
        kept, doomed = [], []
        for i in range(4):
            doomed.append(node.tensor(f"large{i}", x.shape, optimizer=sv.Adam()))
            kept.append(node.tensor(f"small{i}", (4,)))
            doomed[i].assign(x).wait()
            for _ in range(2):
                doomed[i].push(x).wait()
                kept[i].assign(full(4, i)).wait()
        assert shared_mib() > 4 * 7 * 8
        for tensor in doomed:
            tensor.delete()
        assert shared_mib() < 40
        assert [pulled(tensor) for tensor in kept] == [[i] * 4 for i in range(4)]

    run_alone(work)


def test_cycles_of_tensors_sets_groups_and_keys_grow_nothing():
    def cycle(node, number):
        x = full(4, number)
        tensor = node.tensor(f"t{number}", x.shape, optimizer=sv.Adam())
        tensor.assign(x).wait()
        tensor.state("exp_avg").assign(x).wait()
        tensor.delete()
        model = node.tensor_set(f"s{number}")
        model.tensor(f"s{number}/w", x.shape).assign(x).wait()
        model.delete()
        group = node.group()
        group.all_reduce(x).wait()
        group.close()
        node.put(f"k{number}", b"value")
        node.delete(f"k{number}")

    def work(node):
        for number in range(200):
            cycle(node, number)
        before = heap_bytes()
        for number in range(200, 2200):
            cycle(node, number)
        assert heap_bytes() - before < 2000 * 24  # less than the smallest allocation for each

    run_alone(work)


def test_a_fast_worker_reuses_a_name_that_a_slow_one_has_yet_to_open():
    def work(node):
        if node.rank == 1:
            node.get("ahead")
        for size in (3, 5, 3):
            tensor = node.tensor("w", (size,), writers=[0])
            if node.rank == 0:
                tensor.assign(full(size, size)).wait()
            assert pulled(tensor) == [size] * size
            assert node.tensors() == [tensor]
            tensor.delete()
        node.put("ahead", b"")
        node.barrier()
        assert node.tensors() == []

    run_job(work, 2, 2)


def test_tasks_in_flight_end_first_and_a_pull_that_never_could_fails():
    def work(node):
        x, out = full(MIB, node.rank + 1), full(MIB, 0)
        tensor = node.tensor("w", x.shape)
        tasks = [tensor.push(x), tensor.pull(out)]
        hopeless = tensor.pull(full(MIB, 0), version=9)
        tensor.delete()
        for task in tasks:
            task.wait(timeout=0.001)
        assert (out == 3).all()
        with pytest.raises(sv.Error, match='deleted "w" before it had ended'):
            hopeless.wait()

    run_job(work, 2, 2)


def test_handles_of_what_was_deleted_are_refused():
    def work(node):
        x = full(4, 1)
        model = node.tensor_set("model")
        weight = model.tensor("weight", x.shape, optimizer=sv.Adam())
        moment, same = weight.state("exp_avg"), node.find_set("model")
        weight.assign(x).wait()
        with pytest.raises(sv.Invalid, match='deleted with "weight"'):
            moment.delete()
        with model.holding():
            model.delete()
        new = node.tensor("weight", (2,))
        new.assign(x[:2]).wait()
        assert_all_invalid(
            [
                lambda: weight.push(x),
                lambda: weight.pull(x),
                lambda: weight.steps,
                lambda: weight.state("exp_avg_sq"),
                lambda: moment.pull(x),
                lambda: same.acquire(),
                lambda: same.tensors(),
                lambda: same.tensor("bias", (4,)),
            ]
        )
        weight.delete()
        same.delete()
        assert pulled(new) == [1, 1] and node.tensors() == [new]

    run_alone(work)


def test_a_set_goes_on_without_a_deleted_tensor_and_a_save_leaves_it_out(tmp_path):
    def work(node):
        model = node.tensor_set("model")
        a, b = (model.tensor(name, (4,)) for name in "ab")
        node.post([sv.Assign(a, full(4, 1)), sv.Assign(b, full(4, 2))]).wait()
        saving = node.save(tmp_path / "both")
        a.delete()
        saving.wait()
        assert pulled(b) == [2] * 4
        b.assign(full(4, 3)).wait()
        node.save(tmp_path / "one").wait()
        node.load(tmp_path / "both").wait()
        assert pulled(b) == [2] * 4
        node.tensor("a", (4,))
        with pytest.raises(sv.Error, match='lacks the tensor "a"'):
            node.load(tmp_path / "one").wait()

    run_job(work, 2, 2)


def test_other_threads_get_an_error_or_the_value_while_one_deletes():
    def work(node):
        done = threading.Event()

        def read():
            while not done.is_set():
                for tensor in node.tensors():
                    with suppress(sv.Error):
                        assert set(pulled(tensor)) == {tensor.shape[0]}

        with ThreadPoolExecutor() as pool:
            reader = pool.submit(read)
            try:
                for size in range(1, 300):
                    tensor = node.tensor("w", (size,))
                    tensor.assign(full(size, size)).wait()
                    tensor.delete()
            finally:
                done.set()
            reader.result()

    run_alone(work)


def test_other_threads_may_list_tensors_while_one_deletes_their_set():
    def work(node):
        done = threading.Event()

        def list_names():
            while not done.is_set():
                assert all(tensor.name.startswith("w") for tensor in node.tensors())

        with ThreadPoolExecutor() as pool:
            listers = [pool.submit(list_names) for _ in range(2)]
            try:
                for _ in range(200):
                    model = node.tensor_set("model")
                    for i in range(8):
                        model.tensor(f"w{i}", (4,))
                    model.delete()
            finally:
                done.set()
            for lister in listers:
                lister.result()

    run_alone(work)


def test_a_deleted_key_has_no_value():
    def work(node):
        node.put("key", b"old")
        node.delete("key")
        node.delete("key")
        with pytest.raises(sv.Timeout, match="nobody had put a value"):
            node.get("key")
        node.put("key", b"new")
        assert node.get("key") == b"new"

    run_alone(work, timeout=2)


def test_a_reader_is_told_of_a_delete_and_opens_the_name_again():
    def work(job):
        model = job.tensor_set("model")
        model.tensor("w", (4,)).assign(full(4, 1)).wait()
        with sv.connect(job.scheduler) as reader:
            old_set = reader.find_set("model")
            [old] = old_set.tensors()
            old_set.acquire()
            waiting = old.pull(full(4, 0), version=2)
            model.delete()
            job.tensor_set("model").tensor("w", (2,)).assign(full(2, 5)).wait()
            for call in waiting.wait, lambda: pulled(old), old_set.acquire:
                with pytest.raises(sv.Invalid, match="the job has deleted it"):
                    call()
            [new] = reader.find_set("model").tensors()
            assert pulled(new) == [5, 5]
            new.delete()
            assert pulled(reader.tensor("w")) == [5, 5]

    run_alone(work)


def test_a_reader_that_comes_first_defines_nothing(tmp_path):
    def work(job):
        with sv.connect(job.scheduler) as reader:
            right = reader.tensor_set("model").tensor("w", (4,))
            reader.tensor_set("model").tensor("misspelt", (4,))
            wrong = reader.tensor("ema", (8,))
            reader.tensor_set("other", keep=7).tensor("v", (3,))
            out = full(4, 0)
            early, doomed = right.pull(out), wrong.pull(full(8, 0))
            assert job.tensors() == []

            model = job.tensor_set("model")
            model.tensor("w", (4,)).assign(full(4, 1)).wait()
            job.tensor("ema", (4,)).assign(full(4, 2)).wait()
            job.tensor_set("other").tensor("v", (3,)).assign(full(3, 3)).wait()
            assert [tensor.name for tensor in model.tensors()] == ["w"]
            assert [tensor.name for tensor in job.tensors()] == ["w", "ema", "v"]
            job.save(tmp_path).wait()
            job.load(tmp_path).wait()

            early.wait()
            assert out.tolist() == [1] * 4
            with pytest.raises(sv.Invalid, match="opened its name with other options"):
                doomed.wait()
            assert pulled(reader.tensor("ema")) == [2] * 4
            assert pulled(reader.tensor("v")) == [3] * 3

    run_alone(work)
