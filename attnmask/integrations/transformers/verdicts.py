"""Keeps what the probe found out about each model, for as long as its layers and hooks stay the same."""

import ctypes
import functools
import weakref
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary
from transformers import PreTrainedModel

from attnmask.integrations.methods import Method
from attnmask.integrations.transformers.probe import Probe, Verdict, is_librarys

__all__ = ["Verdict", "doubt", "forget", "judge"]

_CHANGED = (
    "its hooks or the flags of its own layers changed after it was sharded, perhaps on this rank alone. Call "
    "attnmask.enable(model) again on every rank"
)
_verdicts = WeakIdKeyDictionary()  # by a model's dict of hooks, which the replicas of `nn.DataParallel` share


@torch.compiler.assume_constant_result
def judge(
    address: int, stock: Method, call: Method, ways: tuple[str, ...], device: str, fresh: bool, may_wait: bool
) -> Verdict:
    """A refusal of "" asks to be called again if the call is packed. A decoding step needs no `fresh` look."""
    model = ctypes.cast(address, ctypes.py_object).value  # Dynamo runs this as it traces, and 2.11 passes no module
    known, key = _verdicts.setdefault(model._forward_hooks, {}), (weakref.ref(stock), ways, device)
    if not fresh and key in known:
        return known[key]
    layers, hooks, flags = _structure(model)
    cases, case = known.setdefault((key, layers), {}), (*[getattr(x, "__code__", type(x)) for x in hooks], *flags)
    verdict = cases.get(case)
    if verdict is None or (verdict.refusal == "" and not may_wait):
        probe = Probe(model, stock, call, ways, torch.device(device))
        is_sharded = _is_sharded(model)  # then each run takes all ranks
        if torch.compiler.is_exporting() and not torch.compiler.is_dynamo_compiling():
            return probe.verdict._replace(refusal="it has no values while it is exported. Call it once before that")
        if is_sharded and cases:
            verdict = probe.verdict._replace(refusal=_CHANGED)
        elif hooks and may_wait and not is_sharded:  # they may record what they see, so spare them until there is need
            verdict = probe.verdict._replace(refusal="")
        else:
            verdict = torch.compiler.disable(probe.run)()
    known[key] = cases[case] = verdict
    return verdict


def forget(model: nn.Module) -> None:
    for module in model.modules():
        _verdicts.pop(module._forward_hooks, None)


def doubt(model: nn.Module) -> None:
    """After a refusal, whose cause the user may mend in a way that the structure does not show."""
    if not _is_sharded(model):
        _verdicts.pop(model._forward_hooks, None)


def _is_sharded(model: nn.Module) -> bool:
    parts: list[Any] = [*model.modules(), *model.parameters()]
    return any(hasattr(x, mark) for x in parts for mark in ("_is_fsdp_managed_module", "placements", "ds_id"))


def _structure(model: nn.Module) -> tuple[int, list[Any], list[str]]:
    """A hash of the layers, and the hooks and flags that are the user's own."""
    layers: list[Any] = []
    modules, hooks, flags = [model], [], []
    for module in modules:
        state, cls, is_layer = vars(module), type(module), not isinstance(module, PreTrainedModel)
        modules += [x for x in state["_modules"].values() if x is not None]
        layers += id(state["_forward_hooks"]), cls.forward, state["training"] and is_layer
        if state["_forward_hooks"] or state["_forward_pre_hooks"] or "forward" in state:
            found = [*state["_forward_hooks"].values(), *state["_forward_pre_hooks"].values(), state.get("forward")]
            hooks += [x for x in found if x is not None and not isinstance(x, Probe) and not is_librarys(x)]
        if not _is_stock(cls) and is_layer:
            flags += [f"{len(layers)}.{name}" for name, x in state.items() if x is True and name != "training"]
    return hash(tuple(layers)), hooks, flags


_is_stock: Any = functools.cache(is_librarys)
