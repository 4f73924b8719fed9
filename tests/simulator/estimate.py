"""Estimates an H200's time from the counts of launches.

The seven weights were fitted to 94 times of prototype kernels, measured on an H200. With each workload left out of the
fit, the median error was 6%, nine in ten were within 24%, and the worst, in fp32, was a factor of two. It is blind to
spills, serialised wgmma, uneven blocks, L2 misses, atomics and overlap, so it flatters a kernel with those faults.
"""

import math
from typing import Any

from attnmask.core.gpu import H100

# An SM's cycles and tensor-core operations in a microsecond, and the whole GPU's bytes.
_CYCLES, _TENSOR_FLOPS, _BYTES = 1755, 7.2e6, 4.3e6
_REGISTERS, _SHARED_BYTES, _THREADS, _SCHEDULERS = 2**16, 228 * 1024, 2048, 4  # of an SM

_LAUNCH = 3.06  # microseconds
_ISSUE = 0.78
_LATENCY = 2.54  # of an instruction, which more resident warps hide
_TENSOR = 0.66
_SHARED = 1.03
_MEMORY = 1.11
_OVERLAP = 4.86  # the norm that joins the SMs' time and the memory's


def microseconds(launch: dict[str, Any], factor: float = 1) -> float:
    """For `factor` times the launch's blocks. It needs the registers that `assembled` finds."""
    blocks, threads = launch["blocks"] * factor, launch["threads"]
    registers = math.ceil(launch["registers"] / 8) * 8 * threads
    fit = min(_REGISTERS // registers, _SHARED_BYTES // (launch["shared_bytes"] + 1024), _THREADS // threads)
    warps_per_scheduler = max(1, min(fit, blocks / H100.sms)) * threads / 32 / _SCHEDULERS
    per_sm = factor / min(H100.sms, blocks)
    issue = per_sm * launch["instructions"] / _SCHEDULERS / _CYCLES
    tensor = per_sm * launch["tensor_flops"] / _TENSOR_FLOPS
    core = issue * (_ISSUE + _LATENCY / warps_per_scheduler) + tensor * _TENSOR
    core += per_sm * launch["shared_passes"] / _CYCLES * _SHARED
    memory = factor * launch["bytes_touched"] / _BYTES * _MEMORY
    return _LAUNCH + sum(x**_OVERLAP for x in (core, tensor, memory)) ** (1 / _OVERLAP)
