"""A process for each workload: they compile side by side, are timed one at a time, and survive a crash or a hang."""

import math
import multiprocessing
import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from multiprocessing.connection import Connection, wait

from attnmask.bench import runner
from attnmask.bench.results import Result
from attnmask.bench.runner import Checked, Job, Step

# Shares of the time allowed. By the first, checking ends; by the second, so does checking again after a restart.
_CHECKS, _RECHECKS = 0.6, 0.8


def _serve(job: Job, parent: Connection) -> None:
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # the other cores have their own workloads
    for event in runner.run(job):
        parent.send(event)
        if isinstance(event, Checked):
            parent.recv()


class _Worker:
    def __init__(self, job: Job, limit_s: float) -> None:
        self.job, self.limit_s = job, limit_s
        self.left = list(job.steps)
        self.begun: set[Step] = set()
        self.cut_short = self.checked = False
        self.start()

    def start(self) -> None:
        spawn = multiprocessing.get_context("spawn")
        self.pipe, child = spawn.Pipe()
        self.process = spawn.Process(target=_serve, args=(replace(self.job, steps=tuple(self.left)), child))
        self.process.start()
        child.close()
        self.step: Step | None = None
        self.paused, self.deadline = False, time.monotonic() + self.limit_s

    def resume(self) -> None:
        self.paused, self.deadline = False, time.monotonic() + self.limit_s
        if self.process.is_alive():
            self.pipe.send(None)

    def stop(self) -> None:
        self.process.kill()
        self.process.join()
        self.pipe.close()

    def poll(self) -> list[Result]:
        """Takes in one event. After a crash or at the deadline, starts again without the step that was running."""
        try:
            event = self.pipe.recv() if self.pipe.poll() else None
        except (EOFError, ConnectionError):
            self.process.join(5)
            return self._give_up(f"its process died with exit code {self.process.exitcode}")
        if isinstance(event, Result):
            self.left.remove(Step(event.contender, event.phase))
            return [event]
        if isinstance(event, Step):
            self.step = event
            self.begun.add(event)
        elif isinstance(event, Checked):
            self.paused = self.checked = True
        elif time.monotonic() > self.deadline:
            return self._give_up(f"still running at the limit of {self.limit_s:g} s")
        return []

    def keep_to(self, used: float) -> list[Result]:
        """Gives up as much as it must, once this share of the time allowed has passed."""
        reason = "there was no time left for it"
        if used > (1 if self.checked else _RECHECKS):
            return self._drop(self.left, reason)
        if used > _CHECKS and not (self.checked or self.cut_short):
            self.cut_short = True
            return self._drop([x for x in self.left if x not in self.begun or x == self.step], reason)
        return []

    def _give_up(self, reason: str) -> list[Result]:
        return self._drop([step for step in self.left if self._depends_on_current(step)], reason)

    def _drop(self, lost: list[Step], reason: str) -> list[Result]:
        self.stop()
        self.left = [step for step in self.left if step not in lost]
        if self.left:
            self.start()
        return [self.job.result(step, "failed", reason=reason) for step in lost]

    def _depends_on_current(self, step: Step) -> bool:
        current = self.step
        return current in (None, step) or current == Step(step.contender, "forward")


def run_side_by_side(jobs: Sequence[Job], limit_s: float, allowed_s: float = math.inf) -> Iterator[Result]:
    """A process that starts again has `limit_s` again, but all of them together have only `allowed_s`."""
    began, workers = time.monotonic(), [_Worker(job, limit_s) for job in jobs]
    try:
        while active := [worker for worker in workers if worker.left]:
            used = (time.monotonic() - began) / allowed_s if allowed_s > 0 else math.inf
            if lost := [result for worker in active for result in worker.keep_to(used)]:
                yield from lost
                continue
            running = [worker for worker in active if not worker.paused]
            if not running:
                active[0].resume()
                continue
            wait([worker.pipe for worker in running], timeout=0.5)
            for worker in running:
                results = worker.poll()
                if not worker.left:
                    worker.stop()
                yield from results
    finally:
        for worker in workers:
            worker.stop()
