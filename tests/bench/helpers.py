"""Small jobs, and contenders with planted faults. They are top-level so that a worker process can import them."""

import os
import time
from dataclasses import replace

import torch

from attnmask.bench import masks, ours, runner
from attnmask.bench.contenders import CONTENDERS
from attnmask.bench.results import Result
from attnmask.bench.runner import Job, Step
from attnmask.bench.timing import Ceilings
from attnmask.bench.workloads import Workload

CPU = torch.device("cpu")
CEILINGS = Ceilings(flops_per_s=1e12, bytes_per_s=1e10)
PACKED = Workload(2, 4, 2, 64, 64, 16, masks.packed(12), dtype="fp32")
KINDS = {
    "packed": PACKED,
    "two-way": replace(PACKED, mask=masks.packed(12, causal=False)),
    "sliding": replace(PACKED, window=5),
    "causal": replace(PACKED, mask=masks.causal),
    "causal-chunk": replace(PACKED, mask=masks.causal, q_len=9),
    "unmasked": replace(PACKED, mask=masks.unmasked),
    "cross": replace(PACKED, mask=masks.padded_text(), q_len=37),
    "left-padded": replace(PACKED, mask=masks.left_padded),
    "cache": replace(PACKED, batch=3, mask=masks.left_padded, q_len=3, train=False),
    "preallocated": replace(PACKED, mask=masks.preallocated, q_len=3, train=False),
    "shared-prefix": replace(PACKED, mask=masks.shared_prefix),
    "pi0": replace(PACKED, mask=masks.pi0, q_len=111, kv_len=111),
    "swin": replace(PACKED, batch=64, mask=masks.shifted_windows, q_len=16, kv_len=16, bias="dense"),
}


def job(workload, contenders, name="w"):
    if not isinstance(contenders, dict):
        contenders = {who: CONTENDERS[who] for who in contenders}
    steps = tuple(Step(who, phase) for who in contenders for phase in workload.phases)
    return Job(name, workload, contenders, steps, CPU, CEILINGS)


def outcomes(workload, contenders):
    """Each step's result up to the pause before timing. A step that passed its check has None."""
    made = job(workload, contenders)
    found = dict.fromkeys(made.steps)
    for event in runner.run(made):
        if isinstance(event, runner.Checked):
            break
        if isinstance(event, Result):
            found[event.contender, event.phase] = event
    return found


def statuses(workload, contender):
    """Of the forward pass and, if there is one, of training."""
    found = outcomes(workload, {"x": contender})
    return [result.status if result else "ok" for step, result in found.items() if step.phase != "mask"]


def with_call(wrap, p):
    attend = ours.planned(p)
    return replace(attend, call=lambda *inputs: wrap(attend.call, *inputs))


def raises(p):
    raise RuntimeError("no kernel\nfor this")


def exits(p):
    os._exit(7)


def hangs(p):
    time.sleep(600)


def signals_and_hangs(path, p):
    path.touch()
    hangs(p)
