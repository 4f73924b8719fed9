"""What the runner needs from a workload, whether it is one attention call or a whole model."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

Context = Callable[[], AbstractContextManager[Any]]
Contender = Callable[[Any], Any]  # builds, from a workload's `Arena`, what that arena makes trials of

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


class Unsupported(Exception):
    """The contender does not offer what the workload needs."""


class Work(NamedTuple):
    """The least that one pass must do."""

    flops: int
    bytes: int


class Trial(NamedTuple):
    """One contender in one phase. `check` runs it once and returns its error, if it has a result to compare."""

    call: Callable[[], Any]
    check: Callable[[], float | None]
    context: Context = nullcontext
    work: Sequence[Work] = ()
    runs_ahead: bool = True  # the host never waits for the GPU, so GPU time can be told from eager time


class Arena(Protocol):
    """A workload's inputs on a device, with the right results."""

    tolerance: float

    def trial(self, entrant: Any, phase: str) -> Trial: ...


class Benchmark(Protocol):
    @property
    def phases(self) -> tuple[str, ...]: ...
    def describe(self) -> str: ...
    def scaled_down(self) -> "Benchmark": ...
    def arena(self, device: torch.device) -> Arena: ...


def relative_error(got: Tensor, want: Tensor) -> float:
    """In the Frobenius norm. NaN counts as infinite, so that it survives `max`."""
    difference, size = (got.float() - want.float()).norm(), want.float().norm()
    return float((difference / size if size > 0 else difference).nan_to_num(torch.inf, torch.inf))
