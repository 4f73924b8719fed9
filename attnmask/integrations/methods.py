"""The one way in which adapters change a module's methods and attributes, and undo that.

A patched module becomes an instance of a subclass of the same name, as under FSDP2. Nothing that it holds refers back
to it, so it is freed, copied and replicated like a stock one.

A change takes the stock method, as a function of the module and its arguments, and returns the new one. It goes by a
label such as "timm.swin": a file of this package, and a key of its `CHANGES`. Pickles hold labels, so they must stay.
"""

import functools
import importlib
import inspect
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any

from torch import nn

Method = Callable[..., Any]
Change = Callable[[Method], Method]
Patches = dict[str, tuple[str, bool]]  # each method's label, and whether it wraps the stock one
Undone = dict[nn.Module, dict[str, Any]]  # the attributes that `reset` took from each module

_PATCHES, _OVERRIDES, _CLAIMED = "_attnmask_patches", "_attnmask_overrides", "_attnmask_claimed"


def adapter(name: str) -> Any:
    return importlib.import_module(f"{__package__}.{name}")


def wrap(module: nn.Module, name: str, label: str) -> None:
    """For a change that calls the stock method. It also wraps the instance's own, whenever that is assigned."""
    _patch(module, name, label, True)
    if name in vars(module):
        setattr(module, name, vars(module)[name])


def replace(module: nn.Module, name: str, label: str) -> None:
    """For a change that does the stock method's work itself."""
    if name in vars(module):
        raise ValueError(
            f"The {name} of this {type(module).__name__} is wrapped by a hook, which attnmask would bypass. "
            "Call enable() before offloading the model or adding such hooks."
        )
    _patch(module, name, label, False)


def override(module: nn.Module, name: str, value: Any) -> None:
    """Sets a plain attribute until `reset`."""
    state = vars(module)
    _, *previous = state.get(_OVERRIDES, {}).get(name, [value, state[name]] if name in state else [value])
    state.update({name: value, _OVERRIDES: {**state.get(_OVERRIDES, {}), name: [value, *previous]}})


def reset(module: nn.Module) -> dict[str, Any]:
    """Undoes all of the above, and returns the attributes that it took. What was assigned since then stays."""
    state, undone = vars(module), {}
    state.update(_unwrapped(module))
    for name, (value, *previous) in state.pop(_OVERRIDES, {}).items():
        if name in state and state[name] is value:
            undone[name] = state.pop(name)
            if previous:
                state[name] = previous[0]
    module.__class__ = _stock_class(type(module))
    return undone


def stock_method(module: nn.Module, name: str) -> Method:
    """The method that the module's class had before it was patched."""
    return next(vars(x)[name] for x in type(module).__mro__ if name in vars(x) and "_attnmask_base" not in vars(x))


def claim(module: nn.Module) -> None:
    """Keeps later adapters away from a module and all below it."""
    override(module, _CLAIMED, True)


def unclaimed_modules(model: nn.Module) -> Iterator[nn.Module]:
    """`model.modules()`, less what an earlier adapter claimed."""
    claimed = {part for module in model.modules() if _CLAIMED in vars(module) for part in module.modules()}
    return (module for module in model.modules() if module not in claimed)


def uses(function: Method, wanted: str | Callable[[str], Any]) -> bool:
    """Whether a function's code, or that of one defined inside it, reads a global or an attribute of such a name."""
    pending = [getattr(inspect.unwrap(function), "__code__", None)]
    while pending:
        code = pending.pop()
        if any(map(wanted if callable(wanted) else wanted.__eq__, getattr(code, "co_names", ()))):
            return True
        pending.extend(getattr(code, "co_consts", ()))
    return False


def subclass(module: nn.Module, name: str, label: str, wraps: bool) -> None:
    cls: Any = type(module)
    module.__class__ = _patched_class(cls, name, label, wraps)


@functools.cache
def _patched_class(cls: Any, name: str, label: str, wraps: bool) -> type[Any]:
    """A wrapper stands before each class that defines the method, so that it also sees the calls of `super()`."""
    owners = [x for x in cls.__mro__ if name in vars(x) and x is not nn.Module and "_attnmask_base" not in vars(x)]
    layers = [
        _subclass((x,), {name: _changed(_of_class(x, name), name, label)}) for x in owners[: None if wraps else 1]
    ]
    first = [] if owners[0] is cls else [cls]
    known = {**getattr(cls, "_attnmask_labels", {}), name: label}
    mixin = [] if issubclass(cls, _Patched) else [_Patched]
    return _subclass((*mixin, *first, *layers), {"_attnmask_base": cls, "_attnmask_labels": known}, cls)


class _Patched:
    def __setattr__(self, name: str, value: Any) -> None:
        if name in getattr(self, "_attnmask_labels") and callable(value):  # noqa: B009
            label, wraps = getattr(self, _PATCHES, {}).get(name, ("", False))
            if wraps and not _is_changed(value):
                method: Any = _changed(_of_instance(self, value), name, label)
                method.assigned, value = value, MethodType(method, self)
        super().__setattr__(name, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        state = {**(self.__getstate__() if hasattr(self, "__getstate__") else vars(self)), **_unwrapped(self)}  # type: ignore[dict-item]
        return importlib.import_module(__package__).restore, (_stock_class(type(self)), state.get(_PATCHES, {})), state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[misc]
        for name in state.keys() & state.get(_PATCHES, {}):
            setattr(self, name, state[name])


def _patch(module: nn.Module, name: str, label: str, wraps: bool) -> None:
    override(module, _PATCHES, {**vars(module).get(_PATCHES, {}), name: (label, wraps)})
    if getattr(type(module), "_attnmask_labels", {}).get(name) != label:
        subclass(module, name, label, wraps)


def _subclass(bases: tuple[type, ...], members: dict[str, Any], like: type | None = None) -> type:
    like = like or bases[0]
    names = {key: getattr(like, key) for key in ("__module__", "__qualname__", "__doc__")}
    return type(like)(like.__name__, bases, {"_attnmask_base": like, **names, **members})


def _stock_class(cls: type) -> type:
    """A class that FSDP2 has derived since stays, and passes calls through."""
    return _stock_class(vars(cls)["_attnmask_base"]) if "_attnmask_base" in vars(cls) else cls


def _changed(stock: Method, name: str, label: str) -> Method:
    library, _, key = label.partition(".")
    new = adapter(library).CHANGES[key](stock)

    @functools.wraps(stock)
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:  # a hook may still hold it after `reset`
        return (new if name in getattr(self, _PATCHES, ()) else stock)(self, *args, **kwargs)

    vars(method)["attnmask_method"] = method
    if hasattr(new, "__signature__"):  # one step down, since `wraps` would copy it to a method that is bound already
        vars(new)["__wrapped__"], method.__wrapped__ = stock, new
        vars(method).pop("__signature__", None)
    return method


def _is_changed(value: Any) -> bool:
    function = getattr(value, "__func__", None)
    return function is not None and getattr(function, "attnmask_method", None) is function  # `wraps` copies the mark


def _unwrapped(module: Any) -> dict[str, Any]:
    methods = {name: vars(module).get(name) for name in vars(module).get(_PATCHES, ())}
    return {name: x.assigned for name, x in methods.items() if x and _is_changed(x) and hasattr(x, "assigned")}


def _of_class(owner: type, name: str) -> Method:
    """Looks the method up in each call, since another library may yet patch the class."""
    members = vars(owner)
    return functools.wraps(members[name])(lambda self, /, *args, **kwargs: members[name](self, *args, **kwargs))


def _of_instance(module: Any, method: Any) -> Method:
    if getattr(method, "__self__", None) is module:
        return method.__func__
    function: Any = lambda self, /, *args, **kwargs: method(*args, **kwargs)  # noqa: E731
    parameters = [x for x in inspect.signature(method).parameters.values() if x.name != "self"]
    function.__signature__ = inspect.Signature(
        [inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY), *parameters]
    )
    function.__module__ = getattr(method, "__module__", None)
    return function
