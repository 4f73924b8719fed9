"""Switches transformers models, through its registries of attention and mask functions."""

import copy
from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig, PreTrainedModel

from attnmask.integrations import Undo, override, unclaimed_modules
from attnmask.integrations.transformers_attention import attend
from attnmask.integrations.transformers_by_name import NAME
from attnmask.integrations.transformers_calls import intercept
from attnmask.integrations.transformers_masks import plan_mask
from attnmask.integrations.transformers_models import FAMILY, TRAITS, Family, calls_interface, traits_of
from attnmask.integrations.transformers_packing import token_log_probs

__all__ = ["switch", "token_log_probs"]

AttentionInterface.register(NAME, attend)
AttentionMaskInterface.register(NAME, plan_mask)


def switch(model: nn.Module) -> Iterator[Undo]:
    unclaimed = set(unclaimed_modules(model))
    for root in _outermost_models(model, unclaimed):
        attending = _attending(root)
        if not attending:
            require_interface(root)
            continue
        yield _unshare_configs(root, model)
        for config in _configs_to_switch(root, attending):
            yield partial(_restore_implementation, config, config._attn_implementation)
            config._attn_implementation_internal = NAME
        yield from _adopt(root, attending)


def adopt(model: PreTrainedModel) -> None:
    """Completes a model whose configs transformers has set to attnmask."""
    list(_adopt(model, _attending(model)))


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


def _attending(model: nn.Module) -> set[nn.Module]:
    samples = {type(module): module for module in model.modules()}
    classes = {cls for cls, module in samples.items() if calls_interface(module)}
    return {module for module in model.modules() if type(module) in classes}


def _unshare_configs(root: PreTrainedModel, model: nn.Module) -> Undo:
    """Gives the model copies of its configs, since other models may use the same objects."""
    wrappers = [x for x in model.modules() if not isinstance(x, PreTrainedModel) and root in x.modules()]  # PEFT's
    holders = [*root.modules(), *(x for x in wrappers if vars(x).get("config") is root.config)]
    shared = [
        (x, name, value) for x in holders for name, value in vars(x).items() if isinstance(value, PreTrainedConfig)
    ]
    copies: dict[int, Any] = {}
    for module, name, config in shared:
        vars(module)[name] = copy.deepcopy(config, copies)
    return partial(_share_configs, shared)


def _share_configs(shared: list[tuple[nn.Module, str, PreTrainedConfig]]) -> None:
    """Copies that have changed, as by `resize_token_embeddings`, stay."""
    pairs = {id(config): (config, getattr(module, name)) for module, name, config in shared}.values()
    if all(
        old.to_dict() == new.to_dict() and old._attn_implementation == new._attn_implementation for old, new in pairs
    ):
        for module, name, config in shared:
            vars(module)[name] = config


def _configs_to_switch(root: PreTrainedModel, attending: set[nn.Module]) -> list[PreTrainedConfig]:
    """Those of the attention layers and of all that holds one. Parts with attention of their own stay as they are."""
    holders = [x for x in root.modules() if "config" in vars(x) and not attending.isdisjoint(x.modules())]
    return list({id(x.config): x.config for x in holders if isinstance(x.config, PreTrainedConfig)}.values())


def _restore_implementation(config: PreTrainedConfig, previous: str | None) -> None:
    if config._attn_implementation == NAME:
        config._attn_implementation_internal = previous


def _adopt(root: PreTrainedModel, attending: set[nn.Module]) -> Iterator[Undo]:
    family = Family()
    for module in root.modules():
        yield override(module, FAMILY, family)
        if module is root or (isinstance(module, PreTrainedModel) and not attending.isdisjoint(module.modules())):
            yield override(module, TRAITS, traits_of(module, attending))
            yield from intercept(module)
