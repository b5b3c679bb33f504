"""Programs written for StepMesh."""

import os
import random
import signal
import subprocess
import sys
import threading
import time
from unittest import mock

import fserver_lib as f
import pytest
import shardvan as sv
from fserver_lib import _settings
from ranks import free_port, needs_gpu, run_processes, torch


def variables(workers=1, servers=1, **more):
    job = {"DMLC_PS_ROOT_URI": "127.0.0.1", "DMLC_PS_ROOT_PORT": str(free_port())}
    job |= {"DMLC_NUM_WORKER": str(workers), "DMLC_NUM_SERVER": str(servers)}
    return job | {"DMLC_INTERFACE": "auto", "DMLC_ENABLE_RDMA": "ibverbs", **more}


def run_job(work, serve, workers=1, servers=1, size=1, gpu=False, victim=None, **more):
    """Each function gets its group's rank and its index there. The victim dies on the way."""
    job = variables(workers, servers, DMLC_GROUP_SIZE=str(size), **more)
    job |= {} if gpu else {"CUDA_VISIBLE_DEVICES": ""}

    def process(role, function, group=0, index=0):
        def run():
            f.init()
            result = function(group, index)
            if victim is None:
                f.stop()
            else:
                with pytest.raises(sv.PeerLost, match=victim):
                    f.stop()
            return result

        place = {"DMLC_ROLE": role, "DMLC_NODE_RANK": str(group), "STEPMESH_GPU": str(index)}
        return run, job | place

    members = [
        process(role, function, group, index)
        for role, function, count in [("worker", work, workers), ("server", serve, servers)]
        for group in range(count)
        for index in range(size)
    ]
    return run_processes([*members, process("scheduler", lambda *_: None)])[:-1]


def open_channels():
    return len(f._process._part._node._channels)


@pytest.mark.parametrize("rdma", ["ibverbs", "0"])
def test_any_sizes_and_depths(rdma):
    steps = 200

    def pushed(worker, step):
        rng = random.Random(1000 * worker + step)
        limit = 1 << min(3 + step // (7 + 4 * worker), 17)
        sizes = [rng.randrange(limit) for _ in range(1 + step % 3)]
        dtype = rng.choice([torch.float32, torch.bfloat16, torch.int64])
        return [((torch.arange(size) + step) % 61).to(dtype).view(-1, 1) for size in sizes]

    def work(worker, _):
        rng, flying = random.Random(worker), []
        for step in range(steps):
            tensors = pushed(worker, step)
            pulls = [torch.full_like(x, -1) for _ in range(2) for x in tensors]
            keys = [(worker << 40) + step + i for i in range(len(tensors))]
            flying.append((f.push_pull(tensors, keys, pulls, [0] * len(pulls)), tensors, pulls))
            while len(flying) > (rng.randrange(12) if step < steps - 1 else 0):
                handler, tensors, pulls = flying.pop(rng.randrange(len(flying)))
                f.wait(handler, timeout_ms=100_000)
                expected = [x * (server + 2) for server in range(2) for x in tensors]
                assert all(map(torch.equal, pulls, expected))
        assert open_channels() == 1

    def serve(server, _):
        for step in range(steps):
            batch = f.get_batch()
            assert len(batch) == 2
            for worker, (comm_id, tensors, keys) in reversed(list(enumerate(batch))):
                expected = pushed(worker, step)
                assert keys == [(worker << 40) + step + i for i in range(len(expected))]
                assert [x.dtype for x in tensors] == [x.dtype for x in expected]
                assert all(map(torch.equal, tensors, expected))
                f.respond([x.mul_(server + 2) for x in tensors], comm_id)
        assert len(f._process._part._peers[0]._server._channels) <= 4

    run_job(work, serve, 2, 2, DMLC_ENABLE_RDMA=rdma)


def test_calls_do_not_wait_for_the_server():
    count = 600  # more than a channel has slots

    def work(*_):
        pulls = torch.zeros(count, 1)
        handlers = [
            f.push_pull([torch.tensor([i + 0.0])], [7], [pulls[i]], [8]) for i in range(count)
        ]
        with pytest.raises(sv.Timeout, match="server 0"):
            f.wait(handlers[0], 10)
        f.barrier(True, True)
        f.wait(handlers[0], 100_000)
        f.barrier(True, True)
        f.wait(handlers[-1])
        assert pulls.view(-1).tolist() == list(range(1, count + 1))
        f.wait(handlers[0])

    def serve(*_):
        f.barrier(True, True)
        requests = [f.get_batch()[0] for _ in range(count)]
        assert [tensors[0].item() for _, tensors, _ in requests] == list(range(count))
        for comm_id, tensors, _ in reversed(requests):
            f.respond([tensors[0] + 1], comm_id)
        f.barrier(True, True)
        with pytest.raises(sv.Closed, match="worker 0 has called stop"):
            f.get_batch()

    run_job(work, serve)


def test_groups_and_barriers(tmp_path):
    def meet(name, expected, *roles, **how):
        with open(tmp_path / name, "a") as file:
            file.write("x")
        f.barrier(*roles, **how)
        assert (tmp_path / name).stat().st_size == expected

    def work(group, index):
        f.barrier(True, False)
        meet("workers", 4, False, True)
        meet("all", 6, include_server=True, include_client=True)
        if index == 1:
            meet("workers 1", 2, False, True, instance_barrier=False)
            meet("all 1", 3, True, True, instance_barrier=False)
        pull = torch.zeros(1, dtype=torch.int64)
        f.wait(f.push_pull([torch.tensor([group, index])], [0], [pull], [0]), 100_000)
        return pull.item()

    def serve(_, index):
        meet("servers", 2, True, False)
        meet("all", 6, True, True)
        if index == 1:
            meet("all 1", 3, True, True, instance_barrier=False)
        batch = f.get_batch()
        assert [tensors[0].tolist() for _, tensors, _ in batch] == [[0, index], [1, index]]
        for comm_id, _, _ in batch:
            f.respond([torch.tensor([10 + index])], comm_id)

    assert run_job(work, serve, 2, 1, size=2)[:4] == [10, 11, 10, 11]


def test_registered_buffers_and_traces():
    def work(worker, _):
        f.barrier(True, True)
        for step in range(6):
            tensors = [torch.full((2 + worker, 8), step + 10.0 * worker + key) for key in (0, 1)]
            pull = torch.zeros(2 + worker, 8)
            before = f.get_nanosecond()
            handler = f.push_pull(tensors, [worker, 2], [pull], [9], need_event=False)
            handlers = f.get_all_handlers(handler)
            assert len(set(handlers)) == 3 and handlers[0] == handler
            f.wait(handler, 100_000)
            assert (pull == torch.arange(2 + worker).view(-1, 1) + step).all()
            for each in handlers:
                times = [before, *f.fetch_trace(each), f.get_nanosecond()]
                assert len(times) == 10 and times == sorted(times)

    def serve(*_):
        early, late = torch.zeros(2, 4, 8), torch.zeros(2, 3, 8)
        f.register_recv_buffer(early, [1, 0], [1, 0])
        f.barrier(True, True)
        for step in range(6):
            if step == 2:
                f.register_recv_buffer(late, [0, 1], [2, 2])
            batch = f.get_batch()
            for worker, (_, tensors, _) in enumerate(batch):
                rows = 2 + worker
                assert tensors[0].data_ptr() == early[1 - worker].data_ptr()
                assert (early[1 - worker, :rows] == step + 10 * worker).all()
                assert (early[1 - worker, rows:] == 0).all()
                if step >= 2:
                    assert tensors[1].data_ptr() == late[worker].data_ptr()
                    assert (late[worker, :rows] == step + 10 * worker + 1).all()
                if step >= 3:  # by now the channel itself puts it there
                    channel = f._process._part._peers[worker]._end.channel
                    assert channel.received(worker, slot=1)[2].ctypes.data == tensors[1].data_ptr()
            rows = (torch.arange(5.0).view(-1, 1) + step).repeat(1, 8)
            f.respond_vec(rows, [request[1][0] for request in batch], [r[0] for r in batch])

    run_job(work, serve, 2)


def test_a_tensor_lasts_until_its_key_comes_again():
    """Some lists of keys repeat, some overlap, and there are more than get a slot of their own."""
    rng = random.Random(1)
    calls = [[1], [1], [2], [1, 3], [2], [1, 3], [1], *([key] for key in range(150))] * 2
    calls += [rng.sample(range(6), 2) for _ in range(100)]

    def work(*_):
        for step, keys in enumerate(calls):
            tensors = [torch.tensor([step, key]) for key in keys]
            f.wait(f.push_pull(tensors, keys, [torch.zeros(1)], [0]), 100_000)
            f.barrier(True, True)

    def serve(*_):
        kept, expected = {}, {}
        for step in range(len(calls)):
            [(comm_id, tensors, keys)] = f.get_batch()
            kept |= zip(keys, tensors, strict=True)
            expected |= {key: [step, key] for key in keys}
            f.respond([torch.ones(1)], comm_id)
            assert {key: tensor.tolist() for key, tensor in kept.items()} == expected
            f.barrier(True, True)

    run_job(work, serve)


def test_keys_that_repeat_are_not_copied():
    def work(*_):
        for step in range(30):
            f.wait(f.push_pull([torch.ones(9)], [step % 3], [torch.zeros(1)], [0]), 100_000)

    def serve(*_):
        kept = []
        for _ in range(30):
            [(comm_id, [tensor], _)] = f.get_batch()
            kept.append(tensor)
            f.respond([torch.ones(1)], comm_id)
        assert len({tensor.data_ptr() for tensor in kept[15:]}) == 3

    run_job(work, serve)


def test_a_replaced_buffer_is_left_alone():
    def work(*_):
        for step in range(8):
            f.barrier(True, True)
            pushed = [torch.full((5000,), float(step)), torch.empty(0, 4)]
            f.wait(f.push_pull(pushed, [1, 2], [torch.zeros(1)], [0]), 100_000)

    def serve(*_):
        buffers = [torch.zeros(5000), torch.zeros(5000)]
        f.register_recv_buffer(torch.empty(0, 4), [0], [2])
        f.register_recv_buffer(torch.empty(0), [], [])
        for step in range(8):
            used, other = buffers[step // 3 % 2], buffers[1 - step // 3 % 2]
            f.register_recv_buffer(used, [0], [1])
            other.fill_(-1)
            f.barrier(True, True)
            [(comm_id, [_, nothing], _)] = f.get_batch()
            assert (used == step).all() and (other == -1).all() and nothing.shape == (0, 4)
            f.respond([torch.ones(1)], comm_id)

    run_job(work, serve)


def test_odd_calls_and_mistakes():
    x = torch.arange(6.0).view(2, 3)

    def refused(mistakes):
        for mistake, text in mistakes:
            with pytest.raises(sv.Invalid, match=text):
                mistake()

    def work(*_):
        refused(
            [
                (f.init, "called already"),
                (f.get_batch, "for a server"),
                (lambda: f.push_pull([x], [0, 1], [], []), "each tensor needs a key"),
                (lambda: f.push_pull([x, x], [0, 0], [], []), "must differ"),
                (lambda: f.push_pull([x], [-1], [], []), "a key is -1"),
                (lambda: f.push_pull([x], [0], [x], ["out"]), "a pull key is 'out'"),
                (lambda: f.push_pull(x, [0, 1], [], []), "pass a list"),
                (lambda: f.push_pull([x.numpy()], [0], [], []), "pass PyTorch tensors"),
                (lambda: f.push_pull([x] * 64, range(64), [], []), "at most 63"),
                (lambda: f.push_pull([x.to_sparse()], [0], [], []), "to_dense"),
                (lambda: f.push_pull([x], [0], [x[0].expand(2, 3)], [0]), "is expanded"),
                (lambda: f.wait(1 << 20), "handler"),
                (lambda: f.wait(0, None), "timeout_ms is None"),
                (lambda: f.wait(0, -1), "timeout_ms is -1"),
                (lambda: f.write_flag(x, 1), "use shardvan.Channel"),
                (lambda: f.wait_flag(x, 1), "use shardvan.Channel"),
            ]
        )
        f.wait(f.push_pull([x], [1], [], []), 100_000)
        pull, notify = torch.zeros(2, 3), f.SimpleNotify()
        notify.init()
        notify.stream_wait_event(f.push_pull([(x + 1).requires_grad_().T], [2], [pull.T], [3]))
        notify.wait_event_done()
        assert torch.equal(pull, 2 * x + 1)
        pulls = list(torch.zeros(63, 2, 3))
        f.wait(f.push_pull([x + i for i in range(63)], list(range(63)), pulls, [0] * 63), 100_000)
        assert all(torch.equal(pull, x + i) for i, pull in enumerate(pulls))
        f.wait(f.push_pull([x[:0], x[0, 1]], [0, 1], [], []), 100_000)

    def serve(*_):
        [(only_pushed, [kept], _)] = f.get_batch()
        f.respond([], only_pushed)
        notify = f.SimpleNotify()
        notify.block_now_stream_and_get_batch()
        [(comm_id, [turned], _)] = notify.get_future_batch_data()
        refused(
            [
                (lambda: f.push_pull([], [], [], []), "for a worker"),
                (lambda: f.respond([x, x], comm_id), "worker 0 pulls 1 tensors"),
                (lambda: f.respond([torch.zeros(7)], comm_id), "too large for its place"),
                (lambda: f.respond([x], 99), "comm_id 99"),
                (lambda: f.respond_vec(x, [x], []), "1 tensors for 0"),
                (lambda: f.respond_vec(x[:1], [x], [comm_id]), "has only 1"),
                (lambda: f.register_recv_buffer(x, [0, 0], [5, 5]), "given twice"),
                (lambda: f.register_recv_buffer(x, [1], [0]), "from 0 to 0"),
                (lambda: f.register_recv_buffer(x, [0] * 4, [0, 1, 2, 3]), "into 4 slices"),
            ]
        )
        slices = torch.zeros(80, 2, 3)  # more than a channel has places
        f.register_recv_buffer(slices, [0] * 80, list(range(80)))
        f.respond([(kept + turned.T).T], comm_id)
        refused([(lambda: f.respond([x], comm_id), "comm_id")])
        [(comm_id, tensors, _)] = f.get_batch()
        f.respond(tensors, comm_id)
        assert torch.equal(slices[3:63], x + torch.arange(3.0, 63).view(-1, 1, 1))
        assert [tensor.shape for tensor in f.get_batch()[0][1]] == [(0, 3), ()]
        assert slices[1, 0, 0] == 1

    run_job(work, serve)


def test_tensors_of_inference_mode_are_filled_outside_it():
    x = torch.arange(6.0).view(2, 3)

    def work(*_):
        with torch.inference_mode():
            pull = torch.zeros(3, 2).T
            handler = f.push_pull([x], [0], [pull], [0])
        f.barrier(True, True)
        f.wait(handler, 100_000)
        assert torch.equal(pull, x + 1)

    def serve(*_):
        f.barrier(True, True)  # so that the channel is older than the buffer
        with torch.inference_mode():
            buffer = torch.zeros(2, 3)
            f.register_recv_buffer(buffer, [0], [0])
        [(comm_id, _, _)] = f.get_batch()
        f.respond([buffer + 1], comm_id)

    run_job(work, serve)


def test_a_wait_that_is_interrupted_while_it_copies_can_be_repeated():
    x = torch.arange(6.0).view(2, 3)

    def work(*_):
        for _ in range(2):
            pull = torch.zeros(3, 2).T
            handler = f.push_pull([x], [0], [pull], [0])
            with mock.patch.object(torch.Tensor, "copy_", side_effect=KeyboardInterrupt):
                with pytest.raises(KeyboardInterrupt):
                    f.wait(handler, 100_000)
            f.wait(handler)
            assert torch.equal(pull, x)

    def serve(*_):
        for _ in range(2):
            [(comm_id, tensors, _)] = f.get_batch()
            f.respond(tensors, comm_id)

    run_job(work, serve)


def test_a_dead_server_is_named():
    def work(*_):
        pulls = [torch.zeros(1), torch.zeros(1)]
        with pytest.raises(sv.PeerLost, match="server 1") as caught:
            f.wait(f.push_pull([torch.ones(1)], [0], pulls, [1, 2]), 100_000)
        assert caught.value.servers == [1]

    def serve(server, _):
        if server == 1:
            f.get_batch()
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(sv.PeerLost, match="server 1") as caught:
            f.barrier(True, False)
        assert (caught.value.workers, caught.value.servers) == ([], [1])

    assert run_job(work, serve, 1, 2, victim="server 1") == [None, None, -9]


def test_get_batch_ends_only_on_ctrl_c_or_a_death():
    def work(worker, _):
        if worker == 0:
            f.push_pull([torch.ones(1)], [0], [torch.ones(1)], [1])
        f.barrier(True, True)
        if worker == 1:
            f.wait(f.push_pull([torch.ones(1)], [1], [], []), 100_000)
            f.barrier(False, True)
            os.kill(os.getpid(), signal.SIGKILL)
        f.push_pull([torch.ones(1)], [0], [torch.ones(1)], [1])
        f.barrier(False, True)

    def serve(*_):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
            f.get_batch()
        f.barrier(True, True)
        assert [keys for _, _, keys in f.get_batch()] == [[0], [1]]
        with pytest.raises(sv.PeerLost, match="worker 1") as caught:
            f.get_batch()
        assert caught.value.workers == [1]

    assert run_job(work, serve, 2, victim="worker 1") == [None, -9, None]


def test_a_worker_that_exits_without_stop_is_named():
    def serve():
        f.init()
        with pytest.raises(sv.Closed, match="worker 0 has left") as caught:
            f.get_batch()
        return caught.value.workers

    def schedule():
        f.init()
        f.stop()

    job = variables(CUDA_VISIBLE_DEVICES="")
    roles = {"worker": f.init, "server": serve, "scheduler": schedule}
    results = run_processes([(run, job | {"DMLC_ROLE": role}) for role, run in roles.items()])
    assert results == [None, [0], None]


def test_init_waits_for_a_peer_that_is_later_than_the_timeout():
    def join(delay):
        time.sleep(delay)
        f.init()
        f.stop()

    job = variables(CUDA_VISIBLE_DEVICES="")
    hasty = {"SHARDVAN_TIMEOUT": "2"}
    run_processes(
        [
            (lambda: join(0), job | hasty | {"DMLC_ROLE": "scheduler"}),
            (lambda: join(0), job | hasty | {"DMLC_ROLE": "worker"}),
            (lambda: join(4), job | {"DMLC_ROLE": "server"}),
        ]
    )


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_init_ends_when_a_waiting_peer_is_killed_or_interrupted(number):
    def signal_once_joined():
        status = ["shardvan", "status", "--json", "--scheduler", address]
        while subprocess.run(status, capture_output=True).stdout.count(b'"joining"') < 2:
            time.sleep(0.05)
        os.kill(os.getpid(), number)

    def victim():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Thread(target=signal_once_joined).start()
        with pytest.raises(KeyboardInterrupt):
            f.init()

    def survivor():
        with pytest.raises(sv.PeerLost, match="worker 1 .* gave up or died") as caught:
            f.init()
            f.stop()
        return caught.value.workers

    job = variables(2, CUDA_VISIBLE_DEVICES="")
    address = f"127.0.0.1:{job['DMLC_PS_ROOT_PORT']}"
    results = run_processes(
        [
            (survivor, job | {"DMLC_ROLE": "scheduler"}),
            (survivor, job | {"DMLC_ROLE": "worker"}),
            (victim, job | {"DMLC_ROLE": "worker", "DMLC_NODE_RANK": "1"}),
        ]
    )
    assert results[:2] == [[1], [1]]


def test_variables(monkeypatch, tmp_path):
    def read(**more):
        with monkeypatch.context() as patch:
            for name, value in variables(2, 3, SHARDVAN_SYSFS=str(tmp_path), **more).items():
                patch.setenv(name, value)
            return _settings.read()

    place = {"DMLC_NODE_RANK": " 1 ", "STEPMESH_GPU": "5", "DMLC_RANK_OFFSET": "-4"}
    settings = read(DMLC_ROLE="Worker", DMLC_GROUP_SIZE="4", **place)
    assert settings[:4] == ("worker", 5, 8, 12) and list(settings.ranks("server")) == [1, 5, 9]
    assert read(DMLC_ENABLE_RDMA="zmq").options["van"] == "tcp"
    assert read(DMLC_ENABLE_RDMA="False").options["van"] == "tcp"
    assert read(STEPMESH_GPU="cuda:2").gpu == 2
    assert read(DMLC_INTERFACE="lo", DMLC_PS_ROOT_URI="node0").options["interface"] == "=lo"
    assert "interface" not in read(DMLC_INTERFACE="lo").options
    assert "van" not in read(DMLC_ENABLE_RDMA="zmq", SHARDVAN_VAN="shm").options
    (tmp_path / "class/infiniband/mlx5_1/device/net/ib1").mkdir(parents=True)
    bond = tmp_path / "class/infiniband/mlx5_bond_0/ports/1/gid_attrs/ndevs"
    bond.mkdir(parents=True)
    (bond / "0").write_text("bond0\n")
    nics = [read(DMLC_INTERFACE=name).options["nic"] for name in ("ib1", "bond0", "eth0", "auto")]
    assert nics == ["=mlx5_1", "=mlx5_bond_0", None, None]
    for name, value in [
        ("DMLC_ROLE", "joint"),
        ("DMLC_NUM_WORKER", "two"),
        ("DMLC_NUM_SERVER", "0"),
        ("DMLC_PS_ROOT_URI", " "),
        ("DMLC_ENABLE_RDMA", "fast"),
        ("STEPMESH_GPU", "3"),
    ]:
        with pytest.raises(sv.Invalid, match=name):
            read(**{name: value})


def test_no_secret_means_loopback_only():
    def schedule():
        with pytest.raises(sv.Error, match="set SHARDVAN_SECRET"):
            f.init()
        with pytest.raises(sv.Closed, match="call init first"):
            f.barrier(True, True)

    job = variables(DMLC_ROLE="scheduler", DMLC_PS_ROOT_URI="0.0.0.0", SHARDVAN_SECRET="")
    run_processes([(schedule, job)])


def test_under_launch(tmp_path):
    program = tmp_path / "program.py"
    program.write_text(
        "import os, torch, fserver_lib as f\n"
        "works = os.environ['DMLC_ROLE'] == 'worker'\n"
        "f.init()\n"
        "if works:\n"
        "    y = torch.zeros(1)\n"
        "    f.wait(f.push_pull([torch.tensor([20.0])], [0], [y], [0]), 100_000)\n"
        "    print('got', y.item())\n"
        "else:\n"
        "    [(comm_id, [x], _)] = f.get_batch()\n"
        "    f.respond([x + 1], comm_id)\n"
        "f.stop()\n"
    )
    command = ["shardvan", "launch", "-w", "1", "-s", "1"]
    command += ["--server-cmd", f"{sys.executable} {program}", "--", sys.executable, program]
    done = subprocess.run(command, capture_output=True, text=True, timeout=180)
    assert (done.returncode, done.stdout) == (0, "[worker 0] got 21.0\n"), done.stderr


@needs_gpu
@pytest.mark.gpu
def test_cuda_tensors():
    """It waits on the host, so no stream is ever parked."""
    rows = [4, 4, 300, 7, 300, 128]

    def work(*_):
        f.barrier(True, True)
        flying = []
        for step, count in enumerate(rows):
            x = torch.full((count, 1024), step + 1, dtype=torch.bfloat16, device="cuda")
            pulls = [torch.zeros_like(x), torch.zeros(1)]
            handler = f.push_pull([x, torch.tensor([step + 0.0])], [step % 3, 9], pulls, [0, 1])
            flying.append((handler, step, pulls))
            while len(flying) > (2 if step < len(rows) - 1 else 0):
                handler, sent, pulls = flying.pop(0)
                f.wait(handler, 30_000)
                assert (pulls[0] == 2 * sent + 2).all() and pulls[1].item() == sent

    def serve(*_):
        buffer = torch.empty(300, 1024, dtype=torch.bfloat16, device="cuda")
        f.register_recv_buffer(buffer, [0], [2])
        f.barrier(True, True)
        for count in rows:
            [(comm_id, [x, step], keys)] = f.get_batch()
            assert x.is_cuda and step.is_cuda and x.shape == (count, 1024)
            assert (x.data_ptr() == buffer.data_ptr()) == (keys[0] == 2)
            f.respond([x * 2, step], comm_id)

    run_job(work, serve, gpu=True, SHARDVAN_TIMEOUT="30")
