"""Channels, as a program uses them."""

import gc
import json
import os
import runpy
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import shardvan as sv
from ranks import free_port, needs_gpu, run_processes, torch

SIZES = {"request_bytes": 1 << 16, "answer_bytes": 1 << 16}


def run_job(work, serve, workers=1, servers=1, **options):
    """Returns the results of the workers, and then of the servers."""
    options |= {"scheduler": f"127.0.0.1:{free_port()}", "workers": workers, "servers": servers}

    def schedule():
        with sv.Scheduler(**options | {"gpu": None}) as scheduler:
            try:
                scheduler.wait()
            except sv.PeerLost:
                pass  # some tests kill a member

    def member(kind, function, rank):
        def run():
            with kind(rank=rank, **options) as opened:
                return function(opened)

        return run, {}

    members = [member(sv.Node, work, rank) for rank in range(workers)]
    members += [member(sv.Server, serve, rank) for rank in range(servers)]
    return run_processes([*members, (schedule, {})])[:-1]


@pytest.mark.parametrize("van", ["shm", "tcp"])
def test_keys_places_and_received(van, tmp_path):
    def halves(seed):
        return (torch.arange(600).reshape(20, 30) * (seed + 1)).bfloat16()

    def work(node):
        channel = node.channel("c", depth=2, trace_calls=8, **SIZES)
        assert channel.peers == (0, 1)
        sums = [np.zeros((2, 500), np.float32), node.empty((2, 500))]
        for slot in (0, 1):
            request = {1: np.full(500, 10 * slot + node.rank, np.float32), 3: np.zeros((0, 4))}
            request |= {(2, server): halves(node.rank + 2 * server) for server in (0, 1)}
            channel.call(request | {4: np.array(True)}, {1: sums[slot]}, slot=slot)
        for slot in (1, 0):
            channel.wait(slot)
            assert (sums[slot] == [[20 * slot + 1], [20 * slot + 2]]).all()
            for server in (0, 1):
                answer = channel.received(server, slot=slot, torch=True)
                assert answer[1].data_ptr() == sums[slot][server].ctypes.data
                assert torch.equal(answer[2], -halves(node.rank + 2 * server))
        with pytest.raises(sv.Invalid, match="NumPy has no bfloat16"):
            channel.received(0)

        timing = channel.timing(0, 1)
        assert (timing.worker, timing.server, timing.slot, timing.call) == (node.rank, 1, 0, 1)
        assert 0 < timing.called_ns <= timing.sent_ns <= timing.returned_ns <= timing.collected_ns
        assert timing.server_ns >= 20_000_000
        trace = tmp_path / f"{node.rank} caf\udce9.json"  # a name in Latin-1
        channel.save_trace(trace)
        events = json.loads(trace.read_text())["traceEvents"]
        assert sum(event["name"] == "server" for event in events) == 4

        kept = channel.received(1, torch=True)[2]
        channel.close()
        filler = node.empty(1 << 20, "uint8")
        filler[:] = 7
        node.close()
        del channel
        gc.collect()
        assert torch.equal(kept, -halves(node.rank + 2))

    def serve(server):
        batches = [server.empty((2, 500)), np.zeros((2, 500), np.float32)]
        with server.channel("c", depth=2, into=[{1: b} for b in batches], **SIZES) as channel:
            for slot in (0, 1):
                channel.wait(slot)
                time.sleep(0.02)
                answer = {1: batches[slot].sum(0) + server.rank}
                for worker in channel.peers:
                    request = channel.received(worker, slot=slot, torch=True)
                    assert list(request) == [1, 3, 2, 4]
                    assert request[3].shape == (0, 4) and request[4].item() is True
                    answer[2, worker] = request[2].neg_()
                channel.answer(answer, slot=slot)
            with pytest.raises(sv.Closed, match="worker . has closed"):
                channel.wait()

    run_job(work, serve, 2, 2, van=van)


def test_wait_any_outlives_a_dead_worker():
    def work(node):
        channel = node.channel("c", depth=3, **SIZES)
        for step in range(6 if node.rank == 0 else 1):
            channel.call({step: np.arange(step + 1) + node.rank}, slot=step % 3)
            channel.wait(step % 3)
            answer = channel.received(0, slot=step % 3)
            assert answer[step].tolist() == [2 * (i + node.rank) for i in range(step + 1)]
        if node.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)

    def serve(server):
        channel, served, lost = server.channel("c", depth=3, **SIZES), [], []
        with pytest.raises(sv.Closed):
            while True:
                try:
                    slot, worker = channel.wait_any()
                except sv.PeerLost as error:
                    lost += error.workers
                    continue
                served.append(worker)
                request = channel.received(worker, slot=slot)
                channel.answer({key: 2 * x for key, x in request.items()}, slot=slot, worker=worker)
        return sorted(served), lost

    assert run_job(work, serve, 2) == [None, -9, ([0] * 6 + [1], [1])]


def test_sending_back_what_came_keeps_no_history():
    def work(node):
        channel, arrays = node.channel("c", **SIZES), {0: np.zeros(100)}
        for _ in range(50):
            channel.call(arrays)
            channel.wait()
            arrays = channel.received(0)
        return arrays[0].tolist(), len(channel._owners)

    def serve(server):
        channel = server.channel("c", **SIZES)
        for _ in range(50):
            channel.wait()
            arrays = channel.received(0)
            arrays[0] += 1
            channel.answer(arrays)
        server.wait()
        return len(channel._owners)

    assert run_job(work, serve) == [([50] * 100, 3), 2]


def test_mistakes_leave_the_channel_usable():
    x = np.ones(4, np.float32)

    def work(node):
        with pytest.raises(sv.Mismatch, match="depth 2.*depth 1"):
            node.channel("odd", depth=2, **SIZES)
        with pytest.raises(sv.Invalid, match="depth is 0"):
            node.channel("c", depth=0, **SIZES)
        with pytest.raises(sv.Invalid, match="SHARDVAN_GPU"):
            node.channel("c", device="cuda", **SIZES)
        channel, y = node.channel("c", **SIZES), np.zeros(4, np.float32)
        for mistake, text in [
            (lambda: channel.call({0: np.ones(1 << 16)}), "raise request_bytes"),
            (lambda: channel.call({0: np.ones((4, 4)).T}), "key 0 is not contiguous"),
            (lambda: channel.call({0: x}, {0: b"abcd"}), "read-only"),
            (lambda: channel.call({0: None}), "key 0 is a NoneType"),
            (lambda: channel.call([x]), "dict of arrays"),
            (lambda: channel.call({0: x}, y), "dict of arrays"),
            (lambda: channel.call({"x": x}), "not an integer"),
            (lambda: channel.call({(0, 0, 0): x}), "not an integer"),
            (lambda: channel.call({(0, 1): x}), "server 1 is not in the channel"),
            (lambda: channel.call({0: x, (0, 0): x}), "twice"),
            (lambda: channel.call({0: x}, slot=1), "the depth is 1"),
            (lambda: channel.answer({0: x}), "cannot answer"),
            (lambda: channel.wait(), "no call to wait for"),
            (lambda: channel.wait(timeout=-1), "not a time"),
            (lambda: channel.wait_any(), "for a server"),
            (lambda: channel.wait_stream(), "needs a stream"),
            (lambda: channel.received(0), "nothing from server 0"),
            (lambda: channel.timing(), "no call has finished"),
            (lambda: channel.save_trace("never.json"), "set trace_calls"),
        ]:
            with pytest.raises(sv.Invalid, match=text):
                mistake()
        channel.call({0: x}, {5: y})
        channel.wait()
        assert (y == 1).all()
        channel.close()
        channel.close()
        channel.cancel()
        with pytest.raises(sv.Closed):
            channel.call({0: x})

    def serve(server):
        with pytest.raises(sv.Mismatch):
            server.channel("odd", **SIZES)
        with pytest.raises(sv.Invalid, match="one for each slot"):
            server.channel("c", depth=2, into=[{0: x}], **SIZES)
        with pytest.raises(sv.Invalid, match="one for each slot"):
            server.channel("c", into={0: x}, **SIZES)
        channel = server.channel("c", **SIZES)
        channel.wait()
        with pytest.raises(sv.Invalid, match="lacks key 5"):
            channel.answer({0: x})
        with pytest.raises(sv.Invalid, match="too large for its place"):
            channel.answer({5: np.ones(5, np.float32)})
        channel.answer({5: x})
        with pytest.raises(sv.Invalid, match="answered already"):
            channel.answer({5: x})
        server.wait()

    run_job(work, serve)


def test_waits_end_on_ctrl_c_closing_and_death():
    def work(node):
        first, second, third = (node.channel(name, **SIZES) for name in "abc")
        for channel in (first, second):
            channel.call({})
        with pytest.raises(sv.Timeout, match="server 0 had not answered") as caught:
            first.wait(timeout=0.01)
        assert caught.value.servers == [0]
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
            first.wait()
        first.check()

        with ThreadPoolExecutor(3) as pool:
            waiting = pool.submit(first.wait)
            while first._native.calls == 0:
                time.sleep(0.001)
            for closing in [pool.submit(first.close), pool.submit(first.close)]:
                closing.result()
            assert isinstance(waiting.exception(), sv.Cancelled)

        third.call({})
        with pytest.raises(sv.PeerLost, match="server 0") as caught:
            second.wait()
        assert caught.value.servers == [0]
        with pytest.raises(sv.PeerLost):
            second.check()

    def serve(server):
        first, _, third = (server.channel(name, **SIZES) for name in "abc")
        third.wait()
        with pytest.raises(sv.Cancelled, match="worker 0"):
            first.wait()
            first.answer({})
            first.wait()
        os.kill(os.getpid(), signal.SIGKILL)

    assert run_job(work, serve) == [None, -9]


def test_the_afd_example():
    port, script = free_port(), Path(__file__).parents[2] / "examples/python/afd.py"
    job = {"SHARDVAN_SCHEDULER": f"127.0.0.1:{port}"}
    job |= {"SHARDVAN_WORKERS": "2", "SHARDVAN_SERVERS": "3"}

    def run():
        runpy.run_path(str(script), run_name="__main__")

    roles = ["worker"] * 2 + ["server"] * 3
    members = [(run, job | {"SHARDVAN_ROLE": role}) for role in roles]
    run_processes([*members, (lambda: sv.Scheduler().wait(), job)])


@needs_gpu
@pytest.mark.gpu
def test_streams_and_a_graph():
    """No kernel is loaded, and no memory allocated, while a stream of that process waits."""
    options = {"device": "cuda", "request_bytes": 1 << 20, "answer_bytes": 1 << 20}
    eager, replays = 3, 5

    def work(node):
        torch.cuda.set_device(0)
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        x, y, total = (torch.zeros(64, 1024, device="cuda") for _ in range(3))
        x.add_(1)
        total.add_(y)
        torch.cuda.synchronize()
        channel = node.channel("c", **options)

        def step():
            channel.call({0: x}, {1: y})
            channel.wait_stream()
            total.add_(y)
            x.add_(1)

        with torch.cuda.stream(stream):
            for _ in range(eager):
                step()
        stream.synchronize()
        channel.check()
        assert (total.cpu() == sum(2 * n for n in range(1, eager + 1))).all()
        with torch.cuda.graph(graph, stream=stream):
            step()
        with torch.cuda.stream(stream):
            for _ in range(replays):
                graph.replay()
        stream.synchronize()
        channel.check()
        assert (total.cpu() == sum(2 * n for n in range(1, eager + replays + 1))).all()
        channel.close()

    def serve(server):
        torch.cuda.set_device(0)
        with server.channel("c", **options) as channel:
            for _ in range(eager + replays):
                channel.wait()
                x = channel.received(0)[0]
                assert x.is_cuda and x.shape == (64, 1024)
                channel.answer({1: 2 * x})
            torch.cuda.synchronize()
            with pytest.raises(sv.Closed):
                channel.wait()

    run_job(work, serve, gpu=0, timeout=30)
