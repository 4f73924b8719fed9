"""Finds the methods of a module that call torch's attention, themselves or through helper functions."""

import contextlib
import functools
import inspect
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType
from typing import Any

from torch import nn
from torch.nn.functional import multi_head_attention_forward, scaled_dot_product_attention

_ATTENTION = scaled_dot_product_attention, multi_head_attention_forward
# These have adapters of their own, which decide what to leave alone.
_ADAPTED = ("lerobot", "transformers", "diffusers", "timm")


def library_of(*definitions: Any) -> str | None:
    packages = {str(getattr(x, "__module__", "")).partition(".")[0] for x in definitions}
    return next((library for library in (*_ADAPTED, "attnmask", "torch") if library in packages), None)


def methods_that_attend(module: nn.Module) -> set[str]:
    """Each is wrapped by itself, so that a checkpoint which calls one again gets the same attention.

    One that checkpoints its own helper is left out: that would be recomputed outside the wrapper, with other dropout.
    """
    found = set()
    for cls in type(module).__mro__:
        for name, method in vars(cls).items() if library_of(cls) is None else ():
            if isinstance(method, FunctionType) and not name.startswith("__") and not is_switched(module, name):
                names = _names_reached(method, module)
                if "checkpoint" not in names and not names.isdisjoint(function.__name__ for function in _ATTENTION):
                    found.add(name)
    return found


def is_switched(module: nn.Module, name: str) -> bool:
    return hasattr(getattr(type(module), name), "attnmask_method")


def _names_reached(method: FunctionType, module: nn.Module) -> set[str]:
    """The names that a method reads, and those that the functions which it names read, at any depth."""
    reached: set[str] = set()
    seen: set[int] = set()
    pending: list[tuple[Any, object]] = [(method, module)]  # each with what `self` would be there
    while pending:
        value, owner = pending.pop()
        if id(value) in seen or isinstance(value, (type, nn.Module)):
            continue
        seen.add(id(value))
        if any(value is function for function in _ATTENTION):
            reached.add(value.__name__)
        elif isinstance(value, (staticmethod, classmethod)):
            pending.append((value.__func__, owner))
        elif isinstance(value, MethodType):
            pending.append((value.__func__, value.__self__))
        elif isinstance(value, functools.partial):
            pending.append((value.func, owner))
        elif not isinstance(value, FunctionType):
            if callable(value) and library_of(type(value)) is None:  # such as an attention processor
                pending.append((inspect.getattr_static(type(value), "__call__", None), value))
        elif library_of(value) in ("torch", "attnmask"):
            reached.add(value.__name__)
        else:
            names = list(_names_in(value.__code__))
            reached.update(names)
            pending += _values_of(names, value, owner)
    return reached


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _values_of(names: list[str], function: FunctionType, owner: object) -> list[tuple[Any, object]]:
    """What the names may stand for, each with its owner: globals, attributes of `self`, and what those hold."""
    values = [function.__globals__[name] for name in names if name in function.__globals__]
    for cell in function.__closure__ or ():  # a decorator holds its function there
        with contextlib.suppress(ValueError):  # an empty one
            values.append(cell.cell_contents)
    found = [(value, owner) for value in values + _members(owner, names)]
    for holder, _ in list(found):
        if type(holder) in (dict, list, tuple):  # such as a table of implementations
            found += [(x, owner) for x in (holder.values() if type(holder) is dict else holder) if callable(x)]
        elif not isinstance(holder, (nn.Module, FunctionType)) and library_of(type(holder)) is None:
            found += [(member, holder) for member in _members(holder, names)]
    return found


def _members(holder: object, names: list[str]) -> list[Any]:
    """An `nn.Module`'s methods are left out, since they are looked at themselves."""
    members = {name: inspect.getattr_static(holder, name, None) for name in names}
    if isinstance(holder, nn.Module):
        members = {name: x for name, x in members.items() if name in vars(holder) or not isinstance(x, FunctionType)}
    return [member for member in members.values() if member is not None]
