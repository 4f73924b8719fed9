"""From the chosen workloads to jobs, and from jobs to results."""

import math
import platform
import time
from collections.abc import Iterator, Sequence
from datetime import datetime, timezone
from typing import Any, NamedTuple

import torch

from attnmask.bench import contenders, models, pool, runner, timing
from attnmask.bench.results import Report, Result, matches
from attnmask.bench.runner import Job, Step
from attnmask.bench.suites import Entry
from attnmask.core.installed import version_of

_PACKAGES = ("attnmask", "triton", "flash-attn-3", "fa3-fwd", "flash-attn-4", "transformers", "timm")
NAMES = tuple(contenders.CONTENDERS | models.CONTENDERS)


def check_contenders(patterns: Sequence[str]) -> None:
    for pattern in patterns:
        if not any(matches(name, [pattern]) for name in NAMES):
            raise ValueError(f"No contender matches {pattern!r}. The contenders are {', '.join(NAMES)}.")


class Field(NamedTuple):
    """Who races, as the command line says it. `only` and `skip` are shell patterns."""

    only: Sequence[str] = ()
    skip: Sequence[str] = ()
    interfaces: bool = False
    quick: bool = False

    def names(self, entry: Entry, device: torch.device) -> list[str]:
        whole_model = isinstance(entry.workload, models.Model)
        wanted = [*(self.only or (models.CONTENDERS if whole_model else contenders.defaults(device, self.quick)))]
        if self.interfaces:
            wanted += contenders.INTERFACES
        if entry.suite == "features" and not self.only and not self.quick:
            wanted += [*contenders.INTERFACES, "plain"]  # on a CPU, the only peer that trains every feature
        known = models.CONTENDERS if whole_model else contenders.CONTENDERS
        return [name for name in known if matches(name, wanted) and not matches(name, self.skip)]


def prepare(
    entries: dict[str, Entry], field: Field, device: torch.device, *, full: bool, forward_only: bool, seed: int
) -> tuple[Report, list[Job]]:
    """An empty report, and the jobs that fill it."""
    ceilings = timing.measure_ceilings(device)
    timing.release(device)
    report, jobs, absent = Report(_machine(device, ceilings), {}), [], {}
    for name, entry in entries.items():
        scaled = device.type != "cuda" and not full and entry.suite not in ("cpu", "custom")
        workload = entry.workload.scaled_down() if scaled else entry.workload
        known, reasons = (
            contenders.CONTENDERS,
            {who: contenders.absence(who, device) for who in field.names(entry, device)},
        )
        if isinstance(workload, models.Model):
            known = models.CONTENDERS
            if reason := contenders.missing_module(workload.library):
                absent[name] = f"{reason}; run `pip install 'attnmask[{workload.library}]'`"
                continue
        absent |= {who: reason for who, reason in reasons.items() if reason}
        present = {who: known[who] for who, reason in reasons.items() if not reason}
        phases = [phase for phase in workload.phases if phase != "train" or not forward_only]
        if steps := tuple(Step(who, phase) for who in present for phase in phases):
            jobs.append(Job(name, workload, present, steps, device, ceilings, seed))
            facts = {"suite": entry.suite, "shape": workload.describe(), "scaled_down": scaled, "seed": seed}
            report.workloads[name] = facts
    if not jobs:
        why = "".join(f" {name}: {reason}." for name, reason in absent.items())
        raise ValueError(f"None of these contenders can run on these workloads.{why}")
    report.machine["absent"] = absent
    return report, jobs


def results(jobs: Sequence[Job], processes: int, limit_s: float, deadline: float = math.inf) -> Iterator[Result]:
    """With 0 processes, everything runs in this one. The deadline is by `time.monotonic`."""
    if processes == 0:
        yield from (event for job in jobs for event in runner.run(job) if isinstance(event, Result))
        return
    # A whole model needs much of the GPU's memory and compiles little, so it runs alone.
    alone = [[job] for job in jobs if isinstance(job.workload, models.Model)]
    shared = [job for job in jobs if not isinstance(job.workload, models.Model)]
    waves = [shared[first : first + processes] for first in range(0, len(shared), processes)] + alone
    for done, wave in enumerate(waves):
        yield from pool.run_side_by_side(wave, limit_s, (deadline - time.monotonic()) / (len(waves) - done))


def _machine(device: torch.device, ceilings: timing.Ceilings) -> dict[str, Any]:
    versions = {"python": platform.python_version(), "torch": torch.__version__}
    if device.type == "cuda":
        name = torch.cuda.get_device_name(device)
        versions |= {"cuda": str(torch.version.cuda), "cudnn": str(torch.backends.cudnn.version())}
    else:
        kind = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
        name = f"{kind} CPU, {torch.get_num_threads()} thread(s)"
    return {
        "device": name,
        "gpu": device.type == "cuda",
        "versions": versions | {package: version for package in _PACKAGES if (version := version_of(package))},
        "date": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        **ceilings._asdict(),
    }
