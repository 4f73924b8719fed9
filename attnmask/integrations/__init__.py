"""Switches the models of other libraries to attnmask. No such library is imported here.

Each adapter module has `switch(model)`, which returns or yields the steps that undo what it switched. The steps are
kept on the model, so each is a bound method or a `functools.partial`: unlike a closure, those follow the model
through `copy.deepcopy` and pickling.
"""

import importlib
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar

from torch import nn

from attnmask.integrations import transformers_by_name

Undo = Callable[[], None]
Model = TypeVar("Model", bound=nn.Module)

# lerobot goes first: it calls the attention of the transformers models that it holds in its own way.
_LIBRARIES = ("lerobot", "transformers", "diffusers", "timm")
_UNDO, _ENABLED, _CLAIMED = "_attnmask_undo", "_attnmask_enabled", "_attnmask_claimed"

transformers_by_name.offer()


def enable(model: Model) -> Model:
    """Switches the attention of a transformers, diffusers, lerobot or timm model to attnmask, and returns the model."""
    _require_module(model)
    if _is_enabled_part(model):
        return model
    disable(model)  # what was enabled before may have changed since, so it is switched anew
    packages = {cls.__module__.partition(".")[0] for module in model.modules() for cls in type(module).__mro__}
    steps: list[Undo] = []
    try:
        for library in _LIBRARIES:
            if library in packages and library in sys.modules:
                steps.extend(importlib.import_module(f"{__name__}.{library}").switch(model))
    except BaseException:
        _undo(steps)
        raise
    if not steps:
        raise ValueError(
            f"{type(model).__name__} holds no attention that attnmask can switch. enable() serves models of "
            f"{', '.join(_LIBRARIES)}; in your own modules, call attnmask.attention."
        )
    vars(model)[_UNDO] = steps + [override(module, _ENABLED, True) for module in model.modules()]
    return model


def disable(model: Model) -> Model:
    """Undoes `enable`, and returns the model. One that is not enabled is left as it is."""
    _require_module(model)
    if _is_enabled_part(model):
        raise ValueError(f"This {type(model).__name__} was enabled as part of a larger model. Disable that one.")
    for module in model.modules():
        _undo(vars(module).pop(_UNDO, []))
    return model


def override(owner: object, name: str, value: Any) -> Undo:
    """Sets a plain attribute of one instance, and returns the step that restores it."""
    undo = partial(_restore, owner, name, [vars(owner)[name]] if name in vars(owner) else [])
    vars(owner)[name] = value
    return undo


def claim(module: nn.Module) -> Undo:
    """Keeps later adapters away from a module and all below it."""
    return override(module, _CLAIMED, True)


def unclaimed_modules(model: nn.Module) -> Iterator[nn.Module]:
    """`model.modules()`, less what an earlier adapter claimed."""
    claimed = {part for module in model.modules() if _CLAIMED in vars(module) for part in module.modules()}
    return (module for module in model.modules() if module not in claimed)


def _is_enabled_part(model: nn.Module) -> bool:
    return _ENABLED in vars(model) and _UNDO not in vars(model)


def _restore(owner: object, name: str, previous: list[Any]) -> None:
    if previous:
        vars(owner)[name] = previous[0]
    else:
        vars(owner).pop(name, None)


def _undo(steps: list[Undo]) -> None:
    for step in reversed(steps):
        step()


def _require_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"model must be a torch.nn.Module, got {type(model).__name__}. Of a pipeline, pass the model that it "
            "holds, such as .model, .transformer or .unet."
        )
