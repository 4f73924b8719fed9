"""Tells `FlopCounterMode` what the ops cost. As for SDPA, every pair counts: the host does not know the mask."""

import sys
from typing import Any

import torch


def _forward_flops(q: torch.Size, k: torch.Size, v: torch.Size, *rest: Any, **unused: Any) -> int:
    return 2 * q[0] * q[1] * q[2] * k[2] * (q[3] + v[3])


def _backward_flops(q: torch.Size, k: torch.Size, v: torch.Size, *rest: Any, **unused: Any) -> int:
    return 2 * q[0] * q[1] * q[2] * k[2] * (3 * q[3] + 2 * v[3])


def register() -> None:
    """Called under any dispatch mode, not at import: torch's counter takes 200 ms to import."""
    counter = sys.modules.get("torch.utils.flop_counter")
    formulas = {torch.ops.attnmask._fwd: _forward_flops, torch.ops.attnmask._bwd: _backward_flops}
    if counter is None:
        return
    for op, formula in formulas.items():
        if op not in counter.flop_registry:
            counter.register_flop_formula(op)(formula)
        for mode in torch.utils._python_dispatch._get_current_dispatch_mode_stack():
            if isinstance(mode, counter._FlopCounterMode):  # it copied the registry when it was made
                mode.counter.flop_registry.setdefault(op, counter.flop_registry[op])
