"""Which calls the kernels serve."""

import torch
from torch import Tensor

from attnmask.core.call import Call

MAX_HEAD_SIZE = 256
_ALIGNMENT = 8  # elements in the 16 bytes that TMA moves at a time
_MAX_STRIDE = 2**39  # TMA takes 40 bits of bytes
_MAX_ROWS = 2**30  # rows and tiles are counted in 32 bits


def is_readable(x: Tensor) -> bool:
    """Whether TMA can address x as it lies."""
    return (
        x.stride(3) == 1
        and x.data_ptr() % (_ALIGNMENT * x.element_size()) == 0
        and all(
            size == 1 or (0 < stride < _MAX_STRIDE and stride % _ALIGNMENT == 0)
            for size, stride in zip(x.shape[:3], x.stride()[:3], strict=True)
        )
    )


def refusal(call: Call, backward: bool) -> str | None:
    q, k, v = call.q, call.k, call.v
    if q.dtype not in (torch.float16, torch.bfloat16):
        return f"it serves fp16 and bf16, not {q.dtype}"
    if call.bias is not None or call.table is not None:
        return "it takes no bias"
    if call.dropout_p > 0:
        return "it has no dropout"
    for size in (q.shape[3], v.shape[3]):
        if size % _ALIGNMENT or not 0 < size <= MAX_HEAD_SIZE:
            return f"it serves head sizes that are multiples of {_ALIGNMENT} up to {MAX_HEAD_SIZE}, not {size}"
    for name, x in (("q", q), ("k", k), ("v", v)):
        if x.numel() and not is_readable(x):
            return (
                f"it needs contiguous, 16-byte aligned rows that are not broadcast, and {name} has strides "
                f"{x.stride()} and storage offset {x.storage_offset()}"
            )
        if x.numel() // x.shape[3] >= _MAX_ROWS:
            return f"it serves fewer than 2**30 rows, and {name} has shape {tuple(x.shape)}"
    if backward and call.queries is not None and call.queries.shape[1] > 1 and q.shape[1] != k.shape[1]:
        return "its backward pass takes a mask per head only if every query head has its own key head"
    return None
