"""For tests of the backend on CUDA tensors: jobs, a way to hold a stream, and a call of each kind.

The calls are checked on the GPU, so that the host never has to wait and a graph can capture it all.
"""

import ctypes
import threading
from contextlib import contextmanager
from datetime import timedelta

import ranks
import shardvan.torch
import torch
import torch.distributed as dist

PATIENCE = 20  # seconds


def run(check, hosts="aa", destroys=True, **variables):
    """Run check(rank) in ranks that share GPU 0. Each letter is a rank's host."""

    def work():
        torch.cuda.set_device(0)
        dist.init_process_group("shardvan", timeout=timedelta(seconds=PATIENCE))
        dist.all_reduce(torch.ones(1, device="cuda"))  # the first call meets the others on the host
        result = check(dist.get_rank())
        if destroys:
            dist.destroy_process_group()
        return result

    # NCCL takes several ranks on one GPU only if each seems to be a host of its own.
    variables |= {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    works = [
        (work, env | {"SHARDVAN_HOST_ID": hosts[rank], "NCCL_HOSTID": f"rank-{rank}"})
        for rank, env in enumerate(ranks.torchrun_variables(len(hosts), **variables))
    ]
    return ranks.run_processes(works)


def tell(key):
    shardvan.torch.node().put(key, b"")


def hear(key):
    shardvan.torch.node().get(key)


@contextmanager
def stream_held(what):
    """Keep the current stream from running during the block, which fails if it waits for that."""
    word, driver = torch.zeros(1, dtype=torch.int32).pin_memory(), ctypes.CDLL("libcuda.so.1")
    stream, view = torch.cuda.current_stream(), word.numpy()
    place = ctypes.c_void_p(stream.cuda_stream), ctypes.c_uint64(word.data_ptr())
    assert driver.cuStreamWaitValue32_v2(*place, 1, 0) == 0  # until it is at least 1
    (rescue := threading.Timer(PATIENCE / 4, view.fill, [1])).start()
    try:
        yield
        assert view[0] == 0, f"the host waited for the stream in {what}"
    finally:
        rescue.cancel()
        view.fill(1)
        stream.synchronize()


class Calls:
    """Each `post_` method starts a call on new values. It returns the handles, a function that
    gives the result once they have been waited for, and what that must be."""

    def __init__(self, group=None):
        self.group, self.rank, self.size = group, dist.get_rank(group), dist.get_world_size(group)
        self.names = [name.removeprefix("post_") for name in dir(self) if name.startswith("post_")]
        self._terms = torch.arange(self.size**2 * 12.0, device="cuda").view(self.size, -1, 6)
        self._wrong = torch.zeros(len(self.names), device="cuda")
        self._checked = torch.zeros((), device="cuda")

    def check(self, name, is_async, meanwhile=lambda: None):
        terms = self._terms.add_(1).remainder_(31).clone()
        options = {"group": self.group, "async_op": is_async}
        works, result, expected = getattr(self, f"post_{name}")(terms, options)
        meanwhile()
        for work in works:
            assert work is None or work.wait()
        self._wrong[self.names.index(name)].add_(result().ne(expected).sum())
        self._checked.add_(1)

    def check_all(self):
        for name in self.names:
            self.check(name, False)
            self.check(name, True)

    def assert_right(self, count):
        assert [name for name, n in zip(self.names, self._wrong.tolist(), strict=True) if n] == []
        assert self._checked.item() == count

    def _mine(self, terms):
        return terms[self.rank].clone()

    def _part(self, whole):
        return whole.chunk(self.size, -2)[self.rank]

    def post_all_reduce(self, terms, options):
        x = self._mine(terms)
        return [dist.all_reduce(x, **options)], lambda: x, terms.sum(0)

    def post_empty(self, terms, options):
        x = terms[0, :0]
        return [dist.all_reduce(x, **options)], lambda: x, x

    def post_strided_then_direct(self, terms, options):
        x = self._mine(terms)
        works = [dist.all_reduce(each, **options) for each in (x, x.t(), x)]
        return works, lambda: x, terms.sum(0) * self.size**2

    def post_widened(self, terms, options):
        x = self._mine(terms).to(torch.int8)
        return [dist.all_reduce(x, **options)], lambda: x, terms.sum(0)

    def post_premul_sum(self, terms, options):
        x, op = self._mine(terms), dist._make_nccl_premul_sum(0.5)
        return [dist.all_reduce(x, op, **options)], lambda: x, terms.sum(0) / 2

    def post_future(self, terms, options):
        works = [dist.all_reduce(self._mine(terms), group=self.group, async_op=True) for _ in "ab"]
        first, second = (work.get_future() for work in works)
        doubled = second.then(lambda done: done.value()[0] * 2)
        assert first.done() and doubled.done()
        return [], lambda: first.wait()[0] + doubled.wait(), terms.sum(0) * 3

    def post_coalesced(self, terms, options):
        both = [self._mine(terms), self._mine(terms)]
        with dist._coalescing_manager(self.group, terms.device, options["async_op"]) as manager:
            dist.all_reduce(both[0], group=self.group)
            dist.all_reduce(both[1].t(), group=self.group)
        return manager.works, lambda: both[0] + both[1], terms.sum(0) * 2

    def post_reduce(self, terms, options):
        x = self._mine(terms)
        expected = terms.amax(0) if self.rank == 1 else terms[self.rank]
        return [dist.reduce(x, 1, dist.ReduceOp.MAX, **options)], lambda: x, expected

    def post_broadcast(self, terms, options):
        x = self._mine(terms)
        return [dist.broadcast(x, 1, **options)], lambda: x, terms[1]

    def post_all_gather(self, terms, options):
        out = torch.empty_like(terms)
        return [dist.all_gather_into_tensor(out, self._mine(terms), **options)], lambda: out, terms

    def post_all_gather_list(self, terms, options):
        out = torch.empty_like(terms)
        return [dist.all_gather(list(out), self._mine(terms), **options)], lambda: out, terms

    def post_reduce_scatter(self, terms, options):
        out, total = torch.empty_like(terms[0, :2]), self._part(terms.sum(0))
        return [dist.reduce_scatter_tensor(out, self._mine(terms), **options)], lambda: out, total

    def post_reduce_scatter_list(self, terms, options):
        out, parts = torch.empty_like(terms[0, :2]), list(self._mine(terms).chunk(self.size))
        return [dist.reduce_scatter(out, parts, **options)], lambda: out, self._part(terms.sum(0))

    def post_all_to_all(self, terms, options):
        out, expected = torch.empty_like(terms[0]), self._part(terms).flatten(0, 1)
        return [dist.all_to_all_single(out, self._mine(terms), **options)], lambda: out, expected

    def post_uneven_all_to_all(self, terms, options):
        """Everything goes to rank 0, so the others' outputs are empty."""
        rows, gets = terms.shape[1], self.rank == 0
        expected = terms.flatten(0, 1)[: None if gets else 0]
        out, splits = torch.empty_like(expected), [rows] + [0] * (self.size - 1)
        received = [rows * gets] * self.size
        work = dist.all_to_all_single(out, self._mine(terms), received, splits, **options)
        return [work], lambda: out, expected

    def post_gather(self, terms, options):
        out = torch.zeros_like(terms)
        work = dist.gather(self._mine(terms), list(out) if self.rank == 0 else None, 0, **options)
        return [work], lambda: out, terms * (self.rank == 0)

    def post_scatter(self, terms, options):
        out = torch.empty_like(terms[0])
        work = dist.scatter(out, list(terms) if self.rank == 0 else None, 0, **options)
        return [work], lambda: out, terms[self.rank]

    def post_ring(self, terms, options):
        """With `async_op`, the receive is into a tensor that needs a copy."""
        after, before = (self.rank + 1) % self.size, (self.rank - 1) % self.size
        out = torch.empty_like(terms[0])
        out = out.t().contiguous().t() if options["async_op"] else out
        receive = dist.P2POp(dist.irecv, out, before, self.group)
        send = dist.P2POp(dist.isend, self._mine(terms), after, self.group)
        return dist.batch_isend_irecv([receive, send]), lambda: out, terms[before]
