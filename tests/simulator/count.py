"""Counts the work of the kernels on one of the benchmark's workloads.

A large workload runs with fewer rows and heads, on as small a share of the GPU, and its counts are scaled back up.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from attnmask import reference
from attnmask.bench import ours
from attnmask.bench.workloads import Workload
from attnmask.core.dispatch import Refusal
from attnmask.core.gpu import H100
from tests.simulator.assembler import assembled
from tests.simulator.driver import launches, simulating
from tests.simulator.estimate import microseconds

_PAIRS_AT_ONCE = 2**24
_ROWS_UNDER_A_BIAS = 64  # fewer would overstate the share of a bias that all rows read


def sample_of(w: Workload, most_flops: float) -> tuple[Workload, float]:
    """The workload with as few KV heads, and then batch rows, as it takes; and the factor between the two."""
    torch.manual_seed(0)
    rules = w.mask(w.batch, w.q_len, w.kv_len)
    pairs = _pairs_by_row(w, rules | ({"window": (w.window - 1, 0)} if w.window else {}))
    flops = 4 * w.heads * max(w.dim, 64) * int((pairs + 64 * max(w.q_len, w.kv_len // 2)).sum())
    kv_heads = max(1, min(w.kv_heads, int(w.kv_heads * most_flops / flops)))
    batch = math.ceil(w.batch * most_flops * w.kv_heads / kv_heads / flops)
    batch = min(w.batch, max(batch, _ROWS_UNDER_A_BIAS if w.bias in ("dense", "t5", "window") else 1))
    kept = {name: x[:batch] if isinstance(x, torch.Tensor) else x for name, x in rules.items()}
    sample = replace(w, batch=batch, heads=kv_heads * w.group, kv_heads=kv_heads, mask=lambda *sizes: kept)
    weights = pairs + 32 * w.q_len
    return sample, w.kv_heads / kv_heads * float(weights.sum() / weights[:batch].sum())


def _pairs_by_row(w: Workload, rules: dict[str, Any]) -> torch.Tensor:
    pairs, step = torch.zeros(w.batch, dtype=torch.long), max(1, _PAIRS_AT_ONCE // (w.batch * w.kv_len))
    for first in range(0, w.q_len, step):
        offset = rules.get("kv_lengths", w.kv_len) - w.q_len + first
        allowed = reference.allowed(min(step, w.q_len - first), w.kv_len, q_offset=offset, **rules)
        pairs += torch.stack([row.count_nonzero() for row in allowed])
    return pairs


def count(
    workload: Workload, backends: Sequence[str], phases: Sequence[str], most_flops: float
) -> Iterator[tuple[str, str, dict[str, Any] | Refusal]]:
    """Yields each backend and phase, with its result. The launches' counts are the sample's."""
    sample, factor = sample_of(workload, most_flops)
    problem = sample.arena(torch.device("cpu"))
    for backend in backends:
        with simulating(H100._replace(sms=max(2, round(H100.sms / factor)))):
            attend = ours.on_backend(backend, problem)
            for phase in (phase for phase in phases if phase in workload.phases):
                trial = problem.trial(attend, phase)
                launches()  # the planner's: as in the benchmark, the mask is built off the clock
                try:
                    with trial.context():
                        error = trial.check()
                except Refusal as refusal:
                    yield backend, phase, refusal
                    break
                found = [launch | assembled(launch) for launch in launches()]
                found = [launch | {"microseconds": microseconds(launch, factor)} for launch in found]
                total = sum(launch["microseconds"] for launch in found)
                result = {"microseconds": total, "error": error, "right": error <= problem.tolerance}
                yield backend, phase, result | {"factor": factor, "launches": found}
