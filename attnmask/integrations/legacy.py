"""The names in pickles of models that attnmask 0.1.0 enabled. Such a model runs today's code through them.

It holds its patches as attributes, and the steps that undo them in a list. `enable` gives it today's form.
"""

import sys
from typing import Any

from attnmask.integrations import methods, redirect

UNDO = "_attnmask_undo"


def lookup(name: str) -> Any:
    """The `__getattr__` of each module that once had one of these names."""
    if name not in _NAMES:
        raise AttributeError(f"attnmask.integrations has no attribute {name!r}")
    return _NAMES[name]


def undo(module: Any) -> None:
    for step in reversed(vars(module).pop(UNDO, [])):
        step()


class _Unused(tuple[Any, ...]):
    def __new__(cls, *fields: Any) -> "_Unused":
        return super().__new__(cls)


class _Replaced:
    module: Any

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self.changed(self.module, *args, **kwargs) if self.active else self.stock(*args, **kwargs)

    def changed(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self.change(*args, **kwargs)

    def undo(self: Any) -> None:
        self.active = False
        vars(self.module).pop("_replicate_for_data_parallel", None)
        if vars(self.module).get(self.name) == self.call:
            _restore(self.module, self.name, [] if self.hooked is None else [self.hooked])


class _Redirected(_Replaced):
    def changed(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return redirect.redirected(self.change)(lambda _, *a, **k: self.stock(*a, **k))(*args, **kwargs)


class _Method:
    """A transformers model's `forward` or `generate`."""

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "method"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        name, replaced = state["__name__"], state["replaced"]

        def stock(model: Any, /, *args: Any, **kwargs: Any) -> Any:
            return getattr(type(model), name)(model, *args, **kwargs) if replaced is None else replaced(*args, **kwargs)

        vars(stock)["__signature__"], stock.__module__ = state["__signature__"], "transformers.modeling_utils"
        change = methods.adapter("transformers").CHANGES.get(name)
        vars(self).update(state, method=stock if change is None else change(stock))

    def __call__(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self.method(*args, **kwargs)


def _release(model: Any, name: str) -> None:
    method: Any = getattr(vars(model).get(name), "__func__", None)
    if isinstance(method, _Method):
        _restore(model, name, [x for x in [vars(method)["replaced"]] if x is not None])


def _restore(owner: object, name: str, previous: list[Any]) -> None:
    vars(owner).pop(name, None)
    vars(owner).update(dict.fromkeys([name] * len(previous), *previous))


def _restore_implementation(config: Any, previous: str | None) -> None:
    if config._attn_implementation == "attnmask":
        config._attn_implementation_internal = previous


def _restore_processor(module: Any, processor: object) -> None:
    if type(module.processor).__name__ == "ScaledProcessor":
        module.set_processor(processor)


def _share_configs(shared: Any) -> None:
    """The model keeps its copies: those that it once shared were pickled as copies too."""


def _replicate(module: Any) -> Any:
    raise RuntimeError("This model was pickled by attnmask 0.1.0. Call attnmask.enable(model) before nn.DataParallel.")


Family = Numbering = Traits = _Unused
_plain_redirect = redirect.plain_redirect
_NAMES = {name: x for name, x in globals().items() if callable(x) and name[0] == "_" and name[1] != "_"}
vars(methods).update({name: _NAMES[name] for name in ("_Replaced", "_Redirected", "_replicate", "_plain_redirect")})
sys.modules.update({f"{__package__}.transformers_{name}": sys.modules[__name__] for name in ("calls", "models")})
