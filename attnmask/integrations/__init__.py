"""Switches the models of other libraries to attnmask. No such library is imported here.

Each adapter has `switch(model)`, which changes modules through `methods` and says whether it found any. It may have
`unswitch(model, undone)`, for what restoring their methods and attributes leaves to do.
"""

import sys
from typing import Any, TypeVar

from torch import nn

from attnmask.integrations import by_name, legacy, methods

Model = TypeVar("Model", bound=nn.Module)

# lerobot goes first: it calls the attention of the transformers models that it holds in its own way.
_LIBRARIES = ("lerobot", "transformers", "diffusers", "timm")
_ROOT, _ENABLED = "_attnmask_root", "_attnmask_enabled"

by_name.offer()
__getattr__ = legacy.lookup


def enable(model: Model) -> Model:
    """Switches the attention of a transformers, diffusers, lerobot or timm model to attnmask, and returns the model."""
    _require_module(model)
    if _is_enabled_part(model):
        return model
    disable(model)  # what was enabled before may have changed since, so it is switched anew
    methods.override(model, _ROOT, True)
    try:
        found = [adapter.switch(model) for adapter in _adapters(model)]
        if not any(found):
            raise ValueError(
                f"{type(model).__name__} holds no attention that attnmask can switch. enable() serves models of "
                f"{', '.join(_LIBRARIES)}, nn.MultiheadAttention, and modules that call torch's "
                "scaled_dot_product_attention; anywhere else, call attnmask.attention."
            )
    except BaseException:
        disable(model)
        raise
    for module in model.modules():
        methods.override(module, _ENABLED, True)
    return model


def disable(model: Model) -> Model:
    """Undoes `enable`, and returns the model. One that is not enabled is left as it is."""
    _require_module(model)
    if _is_enabled_part(model):
        raise ValueError(f"This {type(model).__name__} was enabled as part of a larger model. Disable that one.")
    for module in model.modules():
        legacy.undo(module)
        if _ROOT in vars(module):
            undone = {part: methods.reset(part) for part in module.modules()}
            for adapter in _adapters(module):
                if hasattr(adapter, "unswitch"):
                    adapter.unswitch(module, undone)
    return model


def restore(cls: type[Model], patches: methods.Patches) -> Model:
    """An enabled module, not yet filled. Pickles call this function, so its name and arguments must stay."""
    module = cls.__new__(cls)
    for name, (label, wraps) in patches.items():
        methods.subclass(module, name, label, wraps)
    return module


def _adapters(model: nn.Module) -> list[Any]:
    packages = {cls.__module__.partition(".")[0] for module in model.modules() for cls in type(module).__mro__}
    libraries = [library for library in _LIBRARIES if library in packages and library in sys.modules]
    return [methods.adapter(name) for name in (*libraries, "pytorch")]  # that one takes what the others leave


def _is_enabled_part(model: nn.Module) -> bool:
    return _ENABLED in vars(model) and vars(model).keys().isdisjoint([_ROOT, legacy.UNDO])


def _require_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"model must be a torch.nn.Module, got {type(model).__name__}. Of a pipeline, pass the model that it "
            "holds, such as .model, .transformer or .unet."
        )
