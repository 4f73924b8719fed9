"""A mask of `[B, H, 1, Lk]` fits any number of queries. Kernels read one entry a query, so its plan is repeated."""

import torch

from attnmask.core.plan import Plan
from attnmask.mask import planning

_MOST_LENGTHS = 8


class AnyQueries:
    """Keeps the plans of the last few lengths, so that a model's layers share one."""

    def __init__(self, plan: Plan) -> None:
        self._one_query = plan
        self._plans: dict[tuple[int, object], Plan] = {}

    def plan_for(self, q_len: int) -> Plan:
        device = self._one_query.keys.device
        if not _may_keep(device):
            return planning.repeat_query(self._one_query, q_len)
        # Another stream might read a plan before it is written.
        key = q_len, torch.cuda.current_stream(device) if device.type == "cuda" else None
        plan = self._plans.get(key)
        if plan is None:
            if len(self._plans) >= _MOST_LENGTHS:
                self._plans = {}
            plan = self._plans[key] = planning.repeat_query(self._one_query, q_len)
        return plan


def _may_keep(device: torch.device) -> bool:
    """Whatever traces, transforms, replays or captures a call must see the same operations in each."""
    if torch.compiler.is_compiling():
        return False
    if torch._C._len_torch_dispatch_stack() or torch._C._are_functorch_transforms_active():
        return False
    return device.type == "cpu" or (device.type == "cuda" and not torch.cuda.is_current_stream_capturing())
