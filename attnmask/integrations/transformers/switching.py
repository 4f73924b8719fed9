"""Points the configs of a model at attnmask, and wraps the methods that may be given packed samples."""

import copy
import inspect

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from attnmask.integrations.by_name import NAME, adopt_if_named
from attnmask.integrations.methods import Undone, override, unclaimed_modules, wrap
from attnmask.integrations.transformers.attention import FAMILY, attention_layers
from attnmask.integrations.transformers.verdicts import forget


def switch(model: nn.Module) -> bool:
    found = False
    forget(model)
    for root in _outermost_models(model, set(unclaimed_modules(model))):
        attending = attention_layers(root)
        if not attending:
            require_interface(root)
            continue
        _unshare_configs(root, model)
        for module in root.modules():  # parts with attention of their own stay as they are
            if isinstance(vars(module).get("config"), PreTrainedConfig) and not attending.isdisjoint(module.modules()):
                module.config._attn_implementation_internal = NAME  # type: ignore[union-attr]
        adopt(root)
        found = True
    is_users = not isinstance(model, PreTrainedModel) and not type(model).__module__.startswith("peft.")
    if found and is_users and {"input_ids", "attention_mask"} <= inspect.signature(model.forward).parameters.keys():
        wrap(model, "forward", "transformers.forward")
    return found


def unswitch(model: nn.Module, undone: Undone) -> None:
    """Copies of configs that have changed, as by `resize_token_embeddings`, stay."""
    copies = [(x, name, new) for x in undone for name, new in undone[x].items() if isinstance(new, PreTrainedConfig)]
    pairs = {id(new): (vars(module)[name], new) for module, name, new in copies}.values()
    for old, new in pairs:
        if new._attn_implementation == NAME:
            new._attn_implementation_internal = old._attn_implementation
    if any((a.to_dict(), a._attn_implementation) != (b.to_dict(), b._attn_implementation) for a, b in pairs):
        for module, name, new in copies:
            vars(module)[name] = new
    for root in _outermost_models(model, set(model.modules())):
        adopt_if_named(root)


def adopt(root: PreTrainedModel) -> None:
    """Completes a model whose configs are set to attnmask."""
    attending = attention_layers(root)
    for module in root.modules():
        override(module, FAMILY, "part" if module is not root else "root" if attending else "unserved")
        is_served = module is root or (isinstance(module, PreTrainedModel) and attending & set(module.modules()))
        if is_served and type(module).forward is not nn.Module.forward:
            wrap(module, "forward", "transformers.forward")


def require_interface(model: PreTrainedModel) -> None:
    if not model._can_set_attn_implementation():
        raise ValueError(
            f"{type(model).__name__} computes attention itself, not through transformers' AttentionInterface, so "
            "attnmask cannot serve it. If it is part of a larger model, attnmask.enable() switches the other parts."
        )


def _outermost_models(module: nn.Module, unclaimed: set[nn.Module]) -> list[PreTrainedModel]:
    if isinstance(module, PreTrainedModel) and unclaimed.issuperset(module.modules()):
        return [module]
    children = [child for child in module.children() if child in unclaimed]
    return list(dict.fromkeys(model for child in children for model in _outermost_models(child, unclaimed)))


def _unshare_configs(root: PreTrainedModel, model: nn.Module) -> None:
    """Gives the model copies of its configs, since other models may use the same objects."""
    wrappers = [x for x in model.modules() if not isinstance(x, PreTrainedModel) and root in x.modules()]  # PEFT's
    copies: dict[int, object] = {}
    for module in [*root.modules(), *(x for x in wrappers if vars(x).get("config") is root.config)]:
        for name, value in list(vars(module).items()):
            if isinstance(value, PreTrainedConfig):
                override(module, name, copy.deepcopy(value, copies))
