"""Arrays: which are taken, how long they live, and that they are not copied."""

import array
import ctypes
import gc
import os
import sys
import weakref

import numpy as np
import pytest
import shardvan as sv
import torch
from ranks import assert_all_invalid, needs_gpu, run_processes, run_ranks


def alone(work):
    def main():
        with sv.init() as node:
            work(node)

    run_processes([(main, {})])


class OnlyDLPack:
    def __init__(self, values):
        self.values = values

    def __dlpack__(self, **options):
        return self.values.__dlpack__(**options)


@pytest.mark.parametrize("has_c_exchange", [True, False])
def test_any_exporter_is_taken_and_a_wrong_array_is_named(has_c_exchange):
    def work(node):
        if not has_c_exchange:  # as in older releases of PyTorch
            torch.Tensor.__dlpack_c_exchange_api__ = None
        tensor, values = node.tensor("t", (2, 3)), np.arange(6, dtype=np.float32)
        frozen = np.frombuffer(values.tobytes(), np.float32)
        tensor.push(frozen).wait()
        behind, parameter = np.zeros(6, np.float32), torch.nn.Parameter(torch.zeros(2, 3))
        for out, seen in [
            (array.array("f", bytes(24)), None),
            (memoryview(bytearray(24)).cast("f"), None),
            ((ctypes.c_float * 6)(), None),
            (torch.zeros(8)[2:], None),
            (OnlyDLPack(behind), behind),
            (parameter, parameter.detach().view(6)),
        ]:
            tensor.pull(out).wait()
            assert list(out if seen is None else seen) == list(values)

        freed = torch.zeros(1 << 20)[-6:]
        freed.untyped_storage().resize_(0)
        for wrong, why in [
            (np.zeros((3, 2), np.float32).T, "not contiguous"),
            (torch.zeros(12)[::2], "not contiguous"),
            (torch.zeros(1).expand(6), "not contiguous"),
            (np.zeros(25, np.uint8)[1:].view(np.float32), "aligned"),
            (frozen, "read-only"),
            (memoryview(bytes(24)).cast("f"), "read-only"),
            (np.zeros(6), "float64, not float32"),
            (torch.zeros(6, dtype=torch.bfloat16), "bfloat16, not float32"),
            (np.zeros(6, np.complex128), "128 bits"),
            (np.zeros(6, ">f4"), "byte order"),
            (np.zeros(6, object), "plain numbers"),
            ([0.0] * 6, "is a list"),
            (None, "NoneType"),
            (np.zeros((3, 2), np.float32), r"shape \(3, 2\), not \(2, 3\)"),
            (np.zeros(5, np.float32), "20 bytes"),
            (torch.zeros(6, device="meta"), "memory of its own"),
            (torch.zeros(6).to_sparse(), "not a dense tensor"),
            (torch.zeros(6, dtype=torch.complex64).conj(), "lazy view"),
            (torch.zeros(6)._neg_view(), "lazy view"),
            (freed, "storage"),
        ]:
            with pytest.raises(sv.Invalid, match=why) as raised:
                tensor.pull(wrong)
            assert "\n" not in str(raised.value)

        item = sv.Pull(tensor, parameter)
        parameter.untyped_storage().resize_(0)
        with pytest.raises(sv.Invalid, match="resized"):
            node.post([item])

    alone(work)


def test_wrong_arguments_raise_and_never_crash():
    def work(node):
        tensor, x = node.tensor("t", 2), np.zeros(2, np.float32)
        with sv.init() as other, sv.Scheduler(scheduler="127.0.0.1:0", workers=1, servers=0) as s:
            moved = other.tensor("t", 2)
            foreign = sv.Push(moved, x)
            moved.node = node
            assert_all_invalid(
                [
                    lambda: node.tensor("a" * 1025, 2),
                    lambda: node.tensor("a\0", 2),
                    lambda: node.tensor("\ud800", 2),
                    lambda: node.tensor("a", -1),
                    lambda: node.tensor("a", (1,) * 9),
                    lambda: node.tensor("a", (1 << 63, 4)),
                    lambda: node.tensor("a", 2, "float128"),
                    lambda: node.tensor("a", 2, writers=[]),
                    lambda: node.tensor("a", 2, writers=[1]),
                    lambda: node.empty(2, "bfloat16"),
                    lambda: node.empty(2, device="cuda"),
                    lambda: node.empty((1 << 40, 1 << 40)),
                    lambda: node.put("a", bytes(65537)),
                    lambda: node.van(1),
                    lambda: node.post([x]),
                    lambda: node.post([foreign]),
                    lambda: node.tensor_set("s").acquire(group=other.group()),
                    lambda: tensor.push(x, "0:R"),
                    lambda: tensor.push(x, sv.Layout.parse("0,1:R")),
                    lambda: tensor.pull(x, sv.Layout.boxes([sv.Box((0,), (2,), offset=1)])),
                    lambda: tensor.pull(x, version=0),
                    lambda: tensor.push(x).wait(float("nan")),
                    lambda: tensor.push(x).wait_stream("main"),
                    lambda: tensor.push(x).wait_stream(-1),
                    lambda: sv.Group(s, None),
                    lambda: sv.Node.barrier(s),
                    lambda: sv.Scheduler.wait(node),
                    lambda: node.__init__(),
                    lambda: sv.init(colour="red"),
                    lambda: sv.init(van="pigeon"),
                    lambda: sv.init(servers=2),
                    lambda: sv.init(servers="1"),
                    lambda: sv.init(rank=3, workers=1),
                ]
            )
        for forged in [lambda: sv.Tensor(node, 8), lambda: sv.TensorSet(node, "s", 8).release()]:
            with pytest.raises(TypeError):
                forged()
        for too_much in [1 << 60, (1 << 64) - 1]:
            with pytest.raises(sv.Error):
                node.empty(too_much, "uint8")
        tensor.push_pull(x).wait()

    alone(work)


def test_arrays_from_empty_are_not_copied_and_outlive_the_node():
    def work():
        count = 1 << 18
        with sv.init() as node:
            assert node.van(0) == "shm"
            tensor = node.tensor("t", count)
            kept = [node.empty(count), node.empty(count, torch.float32)]
            assert [type(x) for x in kept] == [np.ndarray, torch.Tensor]
            for x in kept:
                x[:] = node.rank + 1
                tensor.push_pull(x).wait()
            assert node.stats() == sv.Stats(8 * count, 8 * count, 0, 0)
            assert node.empty((0, 2)).shape == node.empty((0, 2), torch.int64).shape == (0, 2)

            plain = np.ones(count, np.float32)
            with node.register(plain) as registration:
                with pytest.raises(sv.Invalid, match="overlaps"):
                    node.register(plain[5:])
                tensor.push_pull(plain).wait()
                assert (plain == 2).all()
                task = tensor.pull(plain, version=99)
                with pytest.raises(sv.Invalid, match="still"):
                    registration.release()
                task.cancel()
                with pytest.raises(sv.Cancelled):
                    task.wait()
            registration = node.register(plain)
            plain = weakref.ref(plain)
            node.barrier()  # a writer that left would end the other's pull
        del node, tensor, task
        gc.collect()
        assert plain() is not None
        registration.release()
        assert plain() is None and all((x == 3).all() for x in kept)

    run_ranks(work, 2)


def test_a_task_keeps_its_arrays_and_goes_on_when_dropped():
    def work():
        with sv.init(servers=1) as node:
            count = 1 << 24  # so large that the allocator unmaps it
            tensor = node.tensor("t", count, keep=1)
            small = node.tensor("small", 1)
            if node.rank == 0:
                x, swapped = np.ones(1, np.float32), torch.ones(count)
                small.push(x)
                x = weakref.ref(x)
                tensor.push(swapped)
                swapped.data = torch.zeros(1)
                gc.collect()
                assert x() is not None
            node.barrier()
            if node.rank == 1:
                small.push(np.ones(1, np.float32))
                tensor.push(torch.ones(count))
            ends, out = sv.Layout.boxes([sv.Box((count - 1,), (1,))]), np.empty(1, np.float32)
            for source, layout in (small, None), (tensor, ends):
                source.pull(out, layout).wait()
                assert out[0] == 2
            for _ in range(8):
                small.pull(out)
            assert node.rank == 1 or x() is None

            with pytest.warns(RuntimeWarning, match="a task has failed"):
                for _ in range(20):
                    small.pull(out, version=9).cancel()
                    small.pull(out).wait()

    run_ranks(work, 2)


class MallocInfo(ctypes.Structure):
    _fields_ = [(f"field{index}", ctypes.c_size_t) for index in range(10)]


def usage():
    """Python's blocks, malloc's bytes in use, descriptors and threads."""
    gc.collect()
    libc = ctypes.CDLL(None)
    libc.mallinfo2.restype = MallocInfo
    info, held = libc.mallinfo2(), [len(os.listdir(f"/proc/self/{of}")) for of in ("fd", "task")]
    return np.array([sys.getallocatedblocks(), info.field4 + info.field7, *held])


def test_many_calls_and_many_nodes_leak_nothing():
    def calls(node, tensor, group):
        x = node.empty(64)
        tensor.push_pull(x, sv.Layout.parse("0:P(sum)"), out=torch.empty(64)).wait()
        group.all_reduce(x)
        group.barrier().wait()
        node.register(np.empty(64)).release()
        try:
            tensor.push(x[:1])
        except sv.Invalid:
            pass

    def growth(step, count):
        for _ in range(count // 2):
            step()
        before = usage()
        for _ in range(count):
            step()
        return usage() - before

    def work(node):
        gc.freeze()
        tensor, group = node.tensor("t", 64), node.group()
        grown = growth(lambda: calls(node, tensor, group), 2000)
        assert (grown <= [500, 30000, 0, 0]).all(), grown

        def job():
            with sv.init() as another:
                calls(another, another.tensor("t", 64), another.group())

        grown = growth(job, 6)
        assert (grown <= [500, 100000, 0, 1]).all(), grown

    alone(work)


@needs_gpu
@pytest.mark.gpu
def test_cuda_tensors_are_ordered_on_the_current_stream():
    def work():
        torch.cuda.set_device(0)
        torch.cuda.init()
        with sv.init() as node, torch.cuda.stream(torch.cuda.Stream()):
            assert node.gpu == 0
            count = 1 << 20
            tensor = node.tensor("t", count, torch.bfloat16)
            own = node.empty(count, torch.bfloat16, "cuda")
            assert (own.device, own.dtype) == (torch.device("cuda:0"), torch.bfloat16)
            for x in own, torch.empty(count, dtype=torch.bfloat16, device="cuda"):
                # Loading a kernel waits for the whole GPU, so each runs once beforehand.
                torch.cuda._sleep(1)
                result = x.fill_(-1).clone()
                torch.cuda.synchronize()
                node.barrier()
                torch.cuda._sleep(200_000_000)  # an unordered push would take the -1
                x.fill_(node.rank + 1)
                task = tensor.push_pull(x)
                task.wait_stream()
                result.copy_(x)
                task.wait()
                assert result.cpu().unique().tolist() == [3]
            with pytest.raises(sv.Invalid, match="different devices"):
                tensor.push_pull(own, out=torch.empty(count, dtype=torch.bfloat16))

    run_ranks(work, 2)
