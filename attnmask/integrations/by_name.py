"""Makes `attn_implementation="attnmask"` work after `import attnmask`, without importing transformers.

Registering the name is not enough: transformers casts packed ids to bool before a registered function sees them, and
has no hook for a new model. So three methods of `PreTrainedModel` are wrapped, and do nothing more for other names.
"""

from types import ModuleType
from typing import Any

from attnmask.integrations.imports import when_imported, wrap_method
from attnmask.integrations.methods import Method, adapter

NAME = "attnmask"


def offer() -> None:
    when_imported("transformers.modeling_utils", _wrap)


def _wrap(models: ModuleType) -> None:
    if hasattr(models, "PreTrainedConfig"):  # not transformers 4
        for wrapper in (get_correct_attn_implementation, post_init, set_attn_implementation):
            wrap_method(models.PreTrainedModel, wrapper.__name__, wrapper)


def get_correct_attn_implementation(stock: Method, model: Any, requested_attention: Any, *args: Any, **kw: Any) -> Any:
    if requested_attention == NAME:
        adapter("transformers").require_interface(model)
    return stock(model, requested_attention, *args, **kw)


def post_init(stock: Method, model: Any, *args: Any, **kwargs: Any) -> None:
    stock(model, *args, **kwargs)
    adopt_if_named(model)


def set_attn_implementation(stock: Method, model: Any, attn_implementation: Any, *args: Any, **kwargs: Any) -> None:
    if attn_implementation != NAME:
        stock(model, attn_implementation, *args, **kwargs)
        adopt_if_named(model)
    elif not adapter("transformers").switch(model):
        raise ValueError(f"{type(model).__name__} holds no attention that attnmask can switch.")


def adopt_if_named(model: Any) -> None:
    if any(getattr(vars(part).get("config"), "_attn_implementation", None) == NAME for part in model.modules()):
        adapter("transformers").adopt(model)
