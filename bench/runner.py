"""Runs one workload: checks every contender, pauses, then times those that were right."""

import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from attnmask.bench import timing
from attnmask.bench.results import Result
from attnmask.bench.trial import Benchmark, Contender, Trial, Unsupported
from attnmask.core.dispatch import Refusal


class Step(NamedTuple):
    contender: str
    phase: str


@dataclass(frozen=True)
class Job:
    name: str
    workload: Benchmark
    contenders: dict[str, Contender]
    steps: tuple[Step, ...]
    device: torch.device
    ceilings: timing.Ceilings
    seed: int = 0

    def result(self, step: Step, status: str, **fields: Any) -> Result:
        return Result(self.name, step.contender, step.phase, status, **fields)

    def failure(self, step: Step, error: Exception) -> Result:
        if isinstance(error, (Unsupported, Refusal)):
            return self.result(step, "unsupported", reason=str(error))
        return self.result(step, "failed", reason=f"{type(error).__name__}: {' '.join(str(error).split())}"[:300])


class Checked(NamedTuple):
    """All compiling is over. Whoever runs several jobs resumes them one at a time."""


Event = Step | Result | Checked


def run(job: Job) -> Iterator[Event]:
    """Yields each step as work on it begins, and one `Result` for each step."""
    if "torch._dynamo" in sys.modules:  # an earlier workload's graphs would count against the recompile limit
        torch.compiler.reset()
    torch.manual_seed(job.seed)
    try:
        arena = job.workload.arena(job.device)
    except Exception as error:
        yield from (job.failure(step, error) for step in job.steps)
        return
    timing.release(job.device)

    entrants: dict[str, Any] = {}
    out: dict[str, Result] = {}  # contenders that did not get through the forward pass
    passed: list[tuple[Step, Trial, Result]] = []
    for step in job.steps:
        if step.contender in out:
            yield replace(out[step.contender], phase=step.phase)
            continue
        yield step
        began = time.perf_counter()
        try:
            if step.contender not in entrants:
                entrants[step.contender] = job.contenders[step.contender](arena)
            trial = arena.trial(entrants[step.contender], step.phase)
            with trial.context():
                deviation = trial.check()
            if deviation is None or deviation < arena.tolerance:
                result = job.result(step, "ok", error=deviation, check_s=time.perf_counter() - began)
                passed.append((step, trial, result))
            else:
                result = job.result(step, "wrong", reason=f"error {deviation:.1e}, tolerance {arena.tolerance:.0e}")
        except Exception as error:
            result = job.failure(step, error)
        if result.status != "ok":
            if step.phase == "forward":
                out[step.contender] = result
            yield result
        timing.release(job.device)

    yield Checked()
    for step, trial, result in passed:
        yield step
        try:
            with trial.context():
                gpu_us, eager_us = timing.microseconds(trial.call, job.device, trial.runs_ahead)
                peak_bytes = timing.peak_bytes(trial.call, job.device)
            floor_us = job.ceilings.floor_us(trial.work) if trial.work else None
            result = replace(result, gpu_us=gpu_us, eager_us=eager_us, peak_bytes=peak_bytes, floor_us=floor_us)
        except Exception as error:
            result = job.failure(step, error)
        yield result
        timing.release(job.device)
