"""A rank of scripts/bench --gpu, for forker.py. Its timed lines answer with a JSON object."""

import gc
import importlib
import json
import time
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from statistics import median
from typing import Any

import collectives
import shardvan.torch  # noqa: F401
import torch
import torch.distributed as dist
from transformer import Size, Trainer

# The lengths of the kernel that keeps the stream busy: about 15 and 200 ms.
CALLS_CYCLES, STEP_CYCLES = 30_000_000, 400_000_000
CPU_SIZE = Size(layers=2, width=64, words=256, tokens=16, batch=2)
STYLES: dict[str, Callable[[Any], object]] = {
    "blocking": lambda start: start(async_op=False),
    "async": lambda start: start(async_op=True).wait(),
    "future": lambda start: start(async_op=True).get_future().then(lambda f: f.value()).wait(),
}


def load() -> None:
    """An optimizer's first use imports this, which takes seconds."""
    importlib.import_module("torch._dynamo")


@cache
def group_of(backend: str) -> Any:
    """The default group for "all", or else a group of this rank alone with that backend."""
    return dist.group.WORLD if backend == "all" else dist.new_subgroups(1, backend=backend)[0]


class Rank:
    def __init__(self, hosts: list[int], device: str) -> None:
        self.device, self.on_gpu = device, device == "cuda"
        self.calls: list[collectives.Call] = []
        self.turn = 0
        self.trainers: dict[str, Trainer] = {}
        if self.on_gpu:
            self._occupy_stream(1)  # loads that kernel

    def _finish(self) -> None:
        if self.on_gpu:
            torch.cuda.synchronize()

    def _occupy_stream(self, cycles: int) -> Callable[[], bool]:
        """Launch a long kernel. The result tells whether it has ended."""
        if not self.on_gpu:
            return lambda: False
        torch.cuda._sleep(cycles)  # type: ignore[no-untyped-call]
        has_ended: Callable[[], bool] = torch.cuda.current_stream().record_event().query
        return has_ended

    def _time_each(self, work: list[Callable[[], object]]) -> str:
        """The mean time of each, until the GPU has finished."""
        start = time.perf_counter_ns()
        for each in work:
            each()
        self._finish()
        return json.dumps({"p50_us": (time.perf_counter_ns() - start) / 1000 / len(work)})

    def describe(self) -> str:
        return (
            f"{torch.cuda.get_device_name() if self.on_gpu else 'CPU'}, torch {torch.__version__}"
        )

    def prepare(self, name: str, size: str, calls: str, style: str) -> str:
        """Make the tensors of so many calls, and make one more call first."""
        turns = range(self.turn, self.turn + int(calls) + 1)
        self.calls = [collectives.make(name, int(size) // 4, turn, self.device) for turn in turns]
        self.turn, self.style = turns.stop, STYLES[style]
        self.style(self.calls[0].start)
        self._finish()
        return "ready"

    def host_time(self) -> str:
        """The median call on a busy stream; or the slowest, if they waited for the stream."""
        has_ended, times = self._occupy_stream(CALLS_CYCLES), []
        for call in self.calls[1:]:
            start = time.perf_counter_ns()
            self.style(call.start)
            times.append((time.perf_counter_ns() - start) / 1000)
        typical = max if has_ended() else median
        self._finish()
        return json.dumps({"p50_us": typical(times), "most_us": max(times)})

    def whole_time(self) -> str:
        return self._time_each([partial(self.style, call.start) for call in self.calls[1:]])

    def check(self) -> str:
        calls, self.calls = self.calls, []
        right = all(c.expected is None or torch.equal(c.output, c.expected) for c in calls)
        return "right" if right else "a wrong result"

    def allocator(self) -> str:
        segments = torch.cuda.memory_snapshot() if self.on_gpu else []  # type: ignore[no-untyped-call]
        return "expandable" if any(each["is_expandable"] for each in segments) else "default"

    def build(self, name: str, layers: str, steps: str) -> str:
        """Make the trainer WRAPPER/GROUP, and take its first steps."""
        wrapper, backend = name.split("/")
        size = replace(Size(), layers=int(layers)) if self.on_gpu else CPU_SIZE
        self.trainers[name] = Trainer(size, self.device, wrapper, group_of(backend))
        self.step_time(name, steps)
        return "ready"

    def step_time(self, name: str, steps: str) -> str:
        return self._time_each([self.trainers[name].step] * int(steps))

    def step_waits(self, name: str) -> str:
        """The host's time in a step that follows a long kernel, and whether it outlasted that."""
        has_ended, start = self._occupy_stream(STEP_CYCLES), time.perf_counter_ns()
        self.trainers[name].step()
        found = {"p50_us": (time.perf_counter_ns() - start) / 1000, "waits": int(has_ended())}
        self._finish()
        return json.dumps(found)

    def drop(self, name: str) -> str:
        self.trainers.pop(name).check_losses()
        gc.collect()
        torch.cuda.empty_cache()  # other jobs share the GPU
        return "right"
