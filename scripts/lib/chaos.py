"""Kill, stop and cut off the processes of running jobs at random, and check what the others do.

Each job has 3 workers and 2 servers that run every kind of operation and check its result. A round
is one fault, its repair, and two passes that succeed again. It fails on a hang, a crash, a wrong
result, a write to a buffer after its task, a loss that is named late or not at all, or litter.

With --gpu the workers also post collectives on GPU memory and replay them from a graph. A fault
must then release their streams, and leave each output either right or NaN.
"""

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from chaos_job import MEMBERS, SERVERS, WORKERS, Job, Process, Violation
from hosts import NETWORKS, Cluster, Host, Unavailable

PLACES = {
    "shm": {"SHARDVAN_VAN": "shm"},
    "tcp": {"SHARDVAN_VAN": "tcp"},
    "hosts": {"SHARDVAN_VAN": "tcp"},
    "local": {"SHARDVAN_VAN": "tcp", "SHARDVAN_LOCAL_REDUCE": "on"},
    "split": {},
    "split-local": {"SHARDVAN_LOCAL_REDUCE": "on"},
    "rdma": {"SHARDVAN_VAN": "rdma"},
}
SPLIT_HOSTS = "AABAB"
"""The simulated host of each worker and then each server, in the places that are split."""
NICS = {"worker": "rxe0,rxe1", "server": "rxe2,rxe3"}
"""On rdma, which needs a guest of `scripts/rdma-vm --nics 4`."""
ROUNDS_PER_JOB = 20
SPARE_DESCRIPTORS = 12
"""For links that are being made or closed when they are counted."""


class Chaos:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments, self.heartbeat = arguments, arguments.heartbeat
        self.random = random.Random(arguments.seed)
        self.rounds: Counter[str] = Counter()
        self.delays: defaultdict[str, list[float]] = defaultdict(list)

    def doom(self, job: Job, count: int = 1) -> list[Process]:
        victims = [job.members[name] for name in self.random.sample(job.names, count)]
        for victim in victims:
            victim.doomed = True
        return victims

    def await_naming(self, job: Job, victims: list[Process], since: float, kind: str) -> None:
        """Every other worker needs every member, and so must blame one of these in time."""
        names = {victim.name for victim in victims}

        def named(worker: Process) -> list[float]:
            failures = worker.said("failed", since)
            return [each.time for each in failures if names & set(each.rest.split()[1].split(","))]

        others = [worker for worker in job.workers() if worker not in victims]
        job.await_(f"naming {', '.join(names)}", lambda: all(map(named, others)))
        delay = max(named(worker)[0] for worker in others) - since
        self.delays[kind].append(delay)
        limit = 2 if kind == "killed" else self.heartbeat + 1
        if delay > limit and not self.arguments.no_deadlines:
            raise Violation(f"{', '.join(names)} was named after {delay:.2f} s, not {limit} s")

    def kill(self, job: Job, count: int = 1) -> None:
        victims, since = self.doom(job, count), time.monotonic()
        for victim in victims:
            victim.popen.kill()
        self.await_naming(job, victims, since, "killed")
        for victim in victims:
            job.restart(victim.name)

    def kill_two(self, job: Job) -> None:
        self.kill(job, 2)

    def kill_while_parked(self, job: Job) -> None:
        """The others' streams wait for the victim, in an eager call or in a replay."""
        victim, since = self.random.choice(job.workers()), time.monotonic()
        others = [worker for worker in job.workers() if worker is not victim]
        victim.doomed = True
        victim.popen.send_signal(signal.SIGHUP)
        job.await_("parking", lambda: all(worker.said("parked", since) for worker in others))
        job.listen(self.random.uniform(0, 0.05))
        since = time.monotonic()
        victim.popen.kill()
        self.await_naming(job, [victim], since, "killed")
        for worker in others:
            if not worker.said("released", since):
                raise Violation(f"{worker.name} found no NaN in the output of a call that failed")
        job.restart(victim.name)

    def kill_in_recovery(self, job: Job) -> None:
        """Each is restarted at once, and the next dies while the job takes it in."""
        for _ in range(3):
            (victim,) = self.doom(job)
            victim.popen.kill()
            job.restart(victim.name)
            job.listen(self.random.expovariate(1 / 0.005))

    def kill_all_workers(self, job: Job) -> None:
        for worker in job.workers():
            worker.doomed = True
            worker.popen.kill()
        for worker in job.workers():
            job.restart(worker.name)

    def replace(self, job: Job, victim: Process, wake: Callable[[], None]) -> None:
        """The earlier incarnation runs on, before or beside the process that replaces it."""
        if victim.host is not None or self.random.random() < 0.5:
            wake()
        job.restart(victim.name)
        job.await_passes(time.monotonic())
        wake()
        job.listen(0.1)
        victim.popen.kill()

    def stop(self, job: Job) -> None:
        (victim,), since = self.doom(job), time.monotonic()
        victim.popen.send_signal(signal.SIGSTOP)
        self.await_naming(job, [victim], since, "stopped")
        job.listen(max(since + 1.3 * self.heartbeat - time.monotonic(), 0))
        self.replace(job, victim, lambda: victim.popen.send_signal(signal.SIGCONT))

    def cut_off(self, job: Job) -> None:
        (victim,) = self.doom(job)
        assert victim.host is not None
        victim.host.cut()
        since = time.monotonic()
        self.await_naming(job, [victim], since, "cut off")
        job.listen(max(since + 1.3 * self.heartbeat - time.monotonic(), 0))
        self.replace(job, victim, victim.host.mend)

    def cut_link(self, job: Job) -> None:
        """Both ends still reach the scheduler, and neither is restarted."""
        worker = self.random.choice(job.workers())
        server = job.members[self.random.choice(job.names[WORKERS:])]
        assert worker.host is not None and server.host is not None
        neighbour = f"{server.host.address()} dev {NETWORKS[0]}"
        worker.host.ip(f"neigh replace {neighbour} lladdr 02:00:00:00:00:01")
        self.await_naming(job, [worker, server], time.monotonic(), "link cut")
        job.listen(self.random.uniform(0, self.heartbeat))
        worker.host.ip(f"neigh del {neighbour}")

    def expect_no_failure(self, job: Job, since: float) -> None:
        job.await_passes(time.monotonic())
        for worker in job.workers():
            for failure in worker.said("failed", since):
                raise Violation(f"{worker.name} failed though nobody was lost: {failure.rest}")

    def pause(self, job: Job) -> None:
        process, since = (
            self.random.choice([job.scheduler, *job.members.values()]),
            time.monotonic(),
        )
        process.popen.send_signal(signal.SIGSTOP)
        job.listen(self.random.uniform(0, self.heartbeat / 4))
        process.popen.send_signal(signal.SIGCONT)
        self.expect_no_failure(job, since)

    def cut_rail(self, job: Job) -> None:
        """Every member has another, so the job goes on, with the cable out and with it back."""
        cable, since = f"sw{self.random.randrange(4)}", time.monotonic()
        for state in "down", "up":
            subprocess.run(["ip", "link", "set", cable, state], check=True)
            self.expect_no_failure(job, since)

    def compute(self, job: Job) -> None:
        worker, since = self.random.choice(job.workers()), time.monotonic()
        worker.popen.send_signal(signal.SIGUSR1)
        job.await_("computing", lambda: bool(worker.said("computed", since)))
        self.expect_no_failure(job, since)

    def kill_scheduler(self, job: Job) -> None:
        since = time.monotonic()
        job.workers()[0].popen.send_signal(signal.SIGUSR2)
        job.await_passes(since, "alone")
        job.scheduler.doomed = True
        job.scheduler.popen.kill()
        job.await_passes(time.monotonic(), "alone")

    def choose(self, job: Job) -> Callable[[Job], None]:
        weights: dict[Callable[[Job], None], int] = {self.kill: 30, self.kill_two: 8}
        weights |= {self.kill_in_recovery: 12, self.kill_all_workers: 4}
        weights |= {self.stop: 10, self.pause: 6, self.compute: 1}
        if job.hosts:
            weights |= {self.cut_off: 15, self.cut_link: 10}
        if job.nics:
            weights |= {self.cut_rail: 30}
        if job.gpu:
            weights |= {self.kill_while_parked: 30}
        if only := self.arguments.only:
            weights = {fault: weight for fault, weight in weights.items() if fault.__name__ in only}
        if not weights:
            raise Violation(f"none of {', '.join(only)} is a fault that this job can have")
        return self.random.choices(list(weights), list(weights.values()))[0]

    def end(self, job: Job) -> None:
        alone = job.scheduler.doomed
        for process in job.started:
            process.doomed = True
        job.workers()[0].popen.terminate()
        job.await_ends()
        for process in [*job.members.values(), *([] if alone else [job.scheduler])]:
            if process.popen.returncode != 0:
                raise Violation(f"{process.name} ended with status {process.popen.returncode}")
        verify = [f"{job.build}/cli/shardvan", "checkpoint", "verify", f"{job.folder}/checkpoint"]
        verdict = subprocess.run(verify, capture_output=True, text=True, check=False)
        if verdict.returncode != 0:
            raise Violation(f"the checkpoint is damaged: {verdict.stderr}")
        left = os.listdir(job.folder / "tmp")
        saved = os.listdir(job.folder / "checkpoint")
        if left or (len(saved) != 1 + SERVERS and not alone):
            raise Violation(f"files are left behind: {left + saved}")

    def play(self, job: Job, rounds: int) -> None:
        job.launch()
        usual = {name: process.descriptors() for name, process in job.members.items()}
        for index in range(rounds):
            ends_alone = index == rounds - 1 and self.random.random() < min(rounds / 20, 0.5)
            ends_alone &= not self.arguments.only
            fault = self.kill_scheduler if ends_alone else self.choose(job)
            job.listen(self.random.uniform(0, 0.03))
            try:
                fault(job)
                job.await_passes(time.monotonic(), "alone" if ends_alone else "passed")
            except Violation as violation:
                raise Violation(f"{fault.__name__}: {violation}") from None
            self.rounds[fault.__name__] += 1
        for name, process in job.members.items():
            if (count := process.descriptors()) > usual[name] + SPARE_DESCRIPTORS:
                raise Violation(f"{name} has {count} descriptors, and began with {usual[name]}")
        self.end(job)

    def run_job(self, where: str, rounds: int, hosts: list[Host] | None) -> bool:
        with (
            tempfile.TemporaryDirectory(prefix="shardvan-chaos-") as folder,
            Job(self.arguments.build, Path(folder), PLACES[where], self.heartbeat, hosts) as job,
        ):
            job.nics = NICS if where == "rdma" else {}
            job.gpu = self.arguments.gpu
            if where.startswith("split"):
                job.host_ids = dict(zip(job.names, SPLIT_HOSTS, strict=True))
            try:
                self.play(job, rounds)
            except Violation as violation:
                print(f"{job.story()}\nchaos: on {where}: {violation}", file=sys.stderr)
                return False
        return True


def read_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/chaos", description=__doc__)
    parser.add_argument("--rounds", type=int, default=500)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument(
        "--on",
        action="append",
        choices=PLACES,
        help="a van on loopback, tcp between namespaces, local reduce, two simulated hosts "
        "without and with local reduce, or rdma in a guest of scripts/rdma-vm --nics 4; by "
        "default all in turn",
    )
    parser.add_argument(
        "--gpu",
        choices=[kind for kind in MEMBERS if kind],
        help="the workers share GPU 0, or the tests' stand-in, which needs a build with tests",
    )
    parser.add_argument(
        "--only", action="append", metavar="FAULT", help="a name from the report, such as kill_two"
    )
    parser.add_argument("--heartbeat", type=float, default=1, help="in seconds (default 1)")
    parser.add_argument(
        "--no-deadlines", action="store_true", help="on a busy machine: only a hang is too slow"
    )
    parser.add_argument("--build", type=Path, default=Path(__file__).parents[2] / "build")
    parser.add_argument("--json", action="store_true")
    return parser.parse_args()


def gpu_refusal(arguments: argparse.Namespace) -> str:
    """Why the members cannot open a GPU, or nothing."""
    probe = [arguments.build / MEMBERS[arguments.gpu], "--probe"]
    return subprocess.run(probe, capture_output=True, text=True, check=True).stdout.strip()


def main() -> int:
    arguments = read_arguments()
    arguments.build = arguments.build.resolve()
    if arguments.gpu and (refusal := gpu_refusal(arguments)):
        print(f"skipped: {refusal}")
        return 77
    chaos, places = Chaos(arguments), arguments.on or list(PLACES)
    with ExitStack() as stack:
        hosts = None
        try:
            if "hosts" in places:
                hosts = stack.enter_context(Cluster(1 + WORKERS + SERVERS)).hosts
        except Unavailable as error:
            print(f"chaos: skipping the hosts: {error}", file=sys.stderr)
            places = [place for place in places if place != "hosts"]
        if "rdma" in places and not os.environ.get("RDMA_VM_GUEST"):
            print("chaos: skipping rdma: it needs scripts/rdma-vm --nics 4", file=sys.stderr)
            places = [place for place in places if place != "rdma"]
        if not places:
            return 77
        per_job = max(min(ROUNDS_PER_JOB, arguments.rounds // len(places)), 1)
        for number, done in enumerate(range(0, arguments.rounds, per_job)):
            where, rounds = places[number % len(places)], min(per_job, arguments.rounds - done)
            if not chaos.run_job(where, rounds, hosts if where == "hosts" else None):
                return 1
            print(f"chaos: {done + rounds} rounds, the last on {where}", file=sys.stderr)
    slowest = {kind: round(max(delays), 3) for kind, delays in chaos.delays.items()}
    if arguments.json:
        print(json.dumps({"rounds": chaos.rounds, "slowest_naming_s": slowest}))
    else:
        print("rounds:", ", ".join(f"{count} {name}" for name, count in chaos.rounds.most_common()))
        print("slowest naming:", ", ".join(f"{kind} {s} s" for kind, s in slowest.items()))
    return 0


if __name__ == "__main__":
    for number in signal.SIGTERM, signal.SIGHUP:
        signal.signal(number, signal.default_int_handler)
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
