"""Clocks and memory gauges, and the two ceilings of the machine."""

import os
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from attnmask.bench.trial import Work

_SAMPLES = 5
_SAMPLE_US = 4e3
_MOST_CALLS = 20
_SLEEP_CYCLES_PER_US = 2e3


class Ceilings(NamedTuple):
    """Measured: a large matrix product, and a large copy with the bytes read and written both counted."""

    flops_per_s: float
    bytes_per_s: float

    def floor_us(self, passes: Sequence[Work]) -> float:
        return 1e6 * sum(max(work.flops / self.flops_per_s, work.bytes / self.bytes_per_s) for work in passes)


def microseconds(call: Callable[[], Any], device: torch.device, runs_ahead: bool = True) -> tuple[float | None, float]:
    """GPU time and eager time of a call that has run before. The first is None where it cannot be told apart."""
    if device.type != "cuda":
        return None, _median(_host_sample, call, _calls_per_sample(_host_sample(call, 1), fewest=1))
    _gpu_sample(call, 2)
    calls = _calls_per_sample(_gpu_sample(call, 2), fewest=2)
    eager = _median(_gpu_sample, call, calls)
    head_start_us = 1e3 + 1.5 * calls * min(eager, 1500)
    return _median(_gpu_sample, call, calls, head_start_us) if runs_ahead else None, eager


def _calls_per_sample(estimate_us: float, fewest: int) -> int:
    return max(fewest, min(_MOST_CALLS, int(_SAMPLE_US / max(estimate_us, 1))))


def _median(sample: Callable[..., float], *arguments: Any) -> float:
    return statistics.median(sample(*arguments) for _ in range(_SAMPLES))


def _host_sample(call: Callable[[], Any], calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        call()
    return (time.perf_counter() - start) * 1e6 / calls


def _gpu_sample(call: Callable[[], Any], calls: int, head_start_us: float = 0) -> float:
    """The GPU spins through the head start while the host queues the calls, so the host's time drops out."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda.synchronize()
    torch.cuda._sleep(int(head_start_us * _SLEEP_CYCLES_PER_US))
    start.record()
    for _ in range(calls):
        call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e3 / calls


def peak_bytes(call: Callable[[], Any], device: torch.device) -> int:
    """The most tensor memory that the call holds at once, its results included and its inputs not."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler logs each start and stop
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        call()
    assert profile.kineto_results is not None
    changes = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    held = torch.tensor([0, *(event.nbytes() for event in sorted(changes, key=lambda event: event.start_ns()))])
    return int(held.cumsum(0).max())


def release(device: torch.device) -> None:
    """Leaves the GPU's memory to other processes. Raises if a kernel has faulted, which no later call survives."""
    if device.type == "cuda":
        torch.cuda.synchronize()
        torch.cuda.empty_cache()


def measure_ceilings(device: torch.device) -> Ceilings:
    side, dtype, copied = (8192, torch.bfloat16, 2**31) if device.type == "cuda" else (768, torch.float32, 2**26)
    a, b = torch.randn(2, side, side, device=device, dtype=dtype)
    source, target = torch.ones(2, copied // 4, device=device)
    calls = (lambda: a @ b, lambda: target.copy_(source))
    product_us, copy_us = (gpu or eager for gpu, eager in (microseconds(call, device) for call in calls))
    return Ceilings(2 * side**3 / product_us * 1e6, 2 * copied / copy_us * 1e6)
