"""Makes `attn_implementation="attnmask"` work after `import attnmask`, without importing transformers.

Registering the name is not enough: transformers casts packed ids to bool before a registered function sees them, and
has no hook for a new model. So three methods of `PreTrainedModel` are wrapped, and do nothing more for other names.
"""

import functools
import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

NAME = "attnmask"
_MODELS = "transformers.modeling_utils"


def offer() -> None:
    if _MODELS in sys.modules:
        _wrap(sys.modules[_MODELS])
    else:
        sys.meta_path.insert(0, _WrapOnImport())


class _WrapOnImport:
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name == _MODELS else None
        if spec is not None:
            loader: Any = spec.loader
            run = loader.exec_module

            def run_and_wrap(module: ModuleType) -> None:
                run(module)
                _wrap(module)

            loader.exec_module = run_and_wrap
        return spec


def _adapter() -> Any:
    return importlib.import_module("attnmask.integrations.transformers")


def _wrap(models: ModuleType) -> None:
    if not hasattr(models, "PreTrainedConfig"):  # transformers 4, or a module that is still loading
        return
    base = models.PreTrainedModel
    check, finish, change = base.get_correct_attn_implementation, base.post_init, base.set_attn_implementation

    @functools.wraps(check)
    def get_correct_attn_implementation(self: Any, requested_attention: Any, *args: Any, **kwargs: Any) -> Any:
        if requested_attention == NAME:
            _adapter().require_interface(self)
        return check(self, requested_attention, *args, **kwargs)

    @functools.wraps(finish)
    def post_init(self: Any, *args: Any, **kwargs: Any) -> None:
        finish(self, *args, **kwargs)
        _adopt_if_named(self, base)

    @functools.wraps(change)
    def set_attn_implementation(self: Any, attn_implementation: Any, *args: Any, **kwargs: Any) -> None:
        if attn_implementation != NAME:
            change(self, attn_implementation, *args, **kwargs)
            _adopt_if_named(self, base)
        elif not list(_adapter().switch(self)):
            raise ValueError(f"{type(self).__name__} holds no attention that attnmask can switch.")

    for method in (get_correct_attn_implementation, post_init, set_attn_implementation):
        setattr(base, method.__name__, method)


def _adopt_if_named(model: Any, base: type[Any]) -> None:
    if any(isinstance(part, base) and part.config._attn_implementation == NAME for part in model.modules()):
        _adapter().adopt(model)
