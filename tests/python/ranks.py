"""Jobs for tests. Ranks are forked, which spares each the seconds that importing PyTorch takes.

So the test's own process must not start CUDA, a thread pool or a node.
"""

import multiprocessing.connection
import os
import pickle
import socket
import sys
import time
import traceback
from contextlib import suppress

import pytest

os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # the other way to ask starts CUDA

import torch  # noqa: E402
from shardvan import _errors, _member, init  # noqa: E402

torch.set_num_threads(1)
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=[needs_gpu, pytest.mark.gpu])]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def assert_all_invalid(calls):
    """Each of these lambdas raises shardvan.Invalid."""
    for call in calls:
        with suppress(_errors.Invalid):
            call()
            pytest.fail(f"line {call.__code__.co_firstlineno} was not refused")


def _main(work, env, pipe):
    os.environ.update(env)
    # PyTorch rebuilds a forked thread pool without a lock, so do it before autograd's threads race.
    torch.set_num_threads(1)
    try:
        result = work()
        _member._close_all()  # a forked child runs no exit handlers
    except BaseException:
        pipe.send_bytes(pickle.dumps((False, traceback.format_exc())))
        sys.exit(1)
    pipe.send_bytes(pickle.dumps((True, result)))


def run_processes(works, timeout=180):
    """Run each (function, variables) in a process, and return their results.

    An exception in one fails the test. One that SIGKILL ends gives -9.
    """
    context = multiprocessing.get_context("fork")
    started = []
    for work, env in works:
        reader, writer = context.Pipe(duplex=False)
        process = context.Process(target=_main, args=(work, env, writer))
        process.start()
        writer.close()
        started.append((process, reader))
    results, waiting = {}, {reader: index for index, (_, reader) in enumerate(started)}
    deadline = time.monotonic() + timeout
    try:
        while waiting:
            ready = multiprocessing.connection.wait(waiting, deadline - time.monotonic())
            assert ready, f"processes {sorted(waiting.values())} had not ended after {timeout} s"
            for reader in ready:
                index = waiting.pop(reader)
                try:
                    succeeded, results[index] = pickle.loads(reader.recv_bytes())
                except EOFError:
                    started[index][0].join()
                    succeeded, results[index] = started[index][0].exitcode == -9, -9
                    if not succeeded:
                        results[index] = f"it ended with status {started[index][0].exitcode}"
                assert succeeded, f"process {index}: {results[index]}"
    finally:
        for process, _ in started:
            process.join(0 if waiting else 10)
            process.kill()
            process.join()
    return [results[index] for index in range(len(started))]


def torchrun_variables(size, **more):
    """What torchrun would give each of that many ranks."""
    shared = {"WORLD_SIZE": str(size), "LOCAL_WORLD_SIZE": str(size), "MASTER_ADDR": "127.0.0.1"}
    shared |= {"MASTER_PORT": str(free_port()), **more}
    return [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(size)]


def run_ranks(work, size, **variables):
    """Run work() in each rank of a job, as under torchrun."""
    return run_processes([(work, env) for env in torchrun_variables(size, **variables)])


def run_job(work, workers, servers, **variables):
    """Run work(node) in each worker of a job whose first workers host the servers."""

    def main():
        with init(servers=servers) as node:
            return work(node)

    return run_ranks(main, workers, **variables)


def skip_without_distilgpt2():
    def download():
        from huggingface_hub import hf_hub_download

        try:
            hf_hub_download("distilbert/distilgpt2", "config.json")
        except OSError as error:
            return str(error)

    if problem := run_processes([(download, {})])[0]:
        pytest.skip(f"distilgpt2 cannot be downloaded: {problem}")
