"""Keeps what the probe found out about each model, for as long as its layers and hooks stay the same."""

import ctypes
import weakref
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from attnmask.integrations.methods import Method
from attnmask.integrations.transformers.probe import Probe, Verdict, is_librarys

__all__ = ["Verdict", "forget", "judge"]

_verdicts = WeakIdKeyDictionary()  # by a model's dict of hooks, which the replicas of `nn.DataParallel` share


@torch.compiler.assume_constant_result
def judge(
    address: int, stock: Method, call: Method, ways: tuple[str, ...], device: str, fresh: bool, may_wait: bool
) -> Verdict:
    """A refusal of "" asks to be called again if the call is packed. A decoding step needs no `fresh` look."""
    model = ctypes.cast(address, ctypes.py_object).value  # Dynamo runs this as it traces, and 2.11 passes no module
    known, key = _verdicts.setdefault(model._forward_hooks, {}), (weakref.ref(stock), ways, device)
    if fresh or key not in known:
        structure, hooks = _structure(model)
        verdict = known.get((key, structure))
        if verdict is None or (verdict.refusal == "" and not may_wait):
            probe = Probe(model, stock, call, ways, torch.device(device))
            # A user's hook may record what it sees, so it is spared until there is need. Ranks must act alike.
            waits = may_wait and not torch.distributed.is_initialized() and not all(map(is_librarys, hooks))
            verdict = probe.verdict._replace(refusal="") if waits else torch.compiler.disable(probe.run)()
        known[key] = known[key, structure] = verdict
    return known[key]


def forget(model: nn.Module) -> None:
    _verdicts.pop(model._forward_hooks, None)


def _structure(model: nn.Module) -> tuple[int, list[Any]]:
    parts: list[Any] = []
    modules, hooks = [model], []
    for module in modules:
        state = vars(module)
        modules += [x for x in state["_modules"].values() if x is not None]
        parts += type(module).forward, state["training"] and "config" not in state
        if state["_forward_hooks"] or state["_forward_pre_hooks"] or "forward" in state:
            found = [*state["_forward_hooks"].values(), *state["_forward_pre_hooks"].values(), state.get("forward")]
            found = [x for x in found if x is not None and not isinstance(x, Probe)]
            parts += [getattr(x, "__code__", type(x)) for x in found]
            hooks += found
    return hash(tuple(parts)), hooks
