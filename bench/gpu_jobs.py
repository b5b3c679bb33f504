"""The PyTorch jobs of scripts/bench --gpu. Each starts on first use, and idles between turns."""

import json
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from rows import Failure, Row
from testbed import Forker, Job, Testbed
from traffic import Shape

PATIENCE_S = 30  # for one line


class Ranks(ExitStack):
    """One job of peers/torch_gpu.py. After a failure, all rows that need it get that failure."""

    def __init__(
        self, jobs: "Jobs", name: str, backend: str, hosts: tuple[int, ...], **variables: str
    ) -> None:
        super().__init__()
        self.name, self._jobs = name, jobs
        self._backend, self._shape = backend, Shape(hosts)
        self._variables = {"SHARDVAN_LOCAL_REDUCE": "auto"} | variables  # the default
        self._job: Job | None = None
        self._failure: str | None = None

    def _started(self) -> Job:
        if self._failure:
            raise Failure(self._failure)
        if self._job is None:
            bed, forker = Testbed(self._shape, None), self._jobs.forker()
            job = bed.torch_job(forker, self._backend, self._jobs.device, **self._variables)
            self._job = self.enter_context(job)
            self._job.name = self.name
            self._jobs.description = self._job.ask("describe", PATIENCE_S)[0]
        return self._job

    def row(self, *words: object) -> Row:
        return Row(self.name, "", self._jobs.device, list(map(str, words)))

    @contextmanager
    def trial(self, row: Row) -> Iterator[None]:
        """A failure inside ends this job and marks the row, and the benchmark goes on."""
        try:
            yield
        except Failure as failure:
            if not self._failure:
                print(f"bench: {' '.join(row.command)}: {failure}", file=sys.stderr)
            row.failure = self._failure = str(failure).splitlines()[0]
            self.close()

    def expect(self, line: str, wanted: str) -> None:
        self._started().expect(line, wanted, PATIENCE_S)

    def measure(self, line: str) -> dict[str, Any]:
        """Each number is that of the rank where it is largest."""
        answers = [json.loads(answer) for answer in self._started().ask(line, PATIENCE_S)]
        return {key: max(answer[key] for answer in answers) for key in answers[0]}


class Jobs(ExitStack):
    def __init__(self, python: str | Path, device: str) -> None:
        super().__init__()
        self.device, self.description = device, device
        self._python = python
        self._forker: Forker | None = None
        self._forker_stack = self.enter_context(ExitStack())  # so that it ends after the jobs
        self.peer_backend = "nccl" if device == "cuda" else "gloo"
        self.peer = self.add("NCCL" if device == "cuda" else "gloo", self.peer_backend, (1, 1))
        self.placements = self.add_placements()

    def forker(self) -> Forker:
        if self._forker is None:
            forker = Forker(self._python, "torch_gpu", [], gpu=self.device == "cuda")
            self._forker = self._forker_stack.enter_context(forker)
        return self._forker

    def add(self, name: str, backend: str, hosts: tuple[int, ...], **variables: str) -> Ranks:
        """`hosts` has each host's count of ranks."""
        return self.enter_context(Ranks(self, name, backend, hosts, **variables))

    def add_placements(self, **variables: str) -> list[Ranks]:
        """Two ranks of shardvan, in each way that they can be placed."""
        shapes = {"one host": (2,), "two hosts": (1, 1)}
        return [self.add(name, "shardvan", hosts, **variables) for name, hosts in shapes.items()]
