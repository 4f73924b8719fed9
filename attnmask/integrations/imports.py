"""Wraps the methods of another library's classes once the user has imported it."""

import functools
import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def when_imported(name: str, callback: Callable[[ModuleType], None]) -> None:
    if name in sys.modules:
        callback(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Finder(name, callback))


def wrap_method(cls: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Makes `cls.name(...)` call `wrapper(stock, ...)`. A version of the library that lacks it is left as it is."""
    stock = getattr(cls, name, None)
    if stock is not None:
        setattr(cls, name, functools.wraps(stock)(lambda *args, **kwargs: wrapper(stock, *args, **kwargs)))


class _Finder:
    """Leaves the search to the other finders, so that their hooks fire too."""

    def __init__(self, name: str, callback: Callable[[ModuleType], None]) -> None:
        self.name, self.callback, self.searching = name, callback, False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self.name or self.searching:
            return None
        self.searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self.searching = False
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader, self.callback)
        return spec


class _Loader:
    def __init__(self, loader: Any, callback: Callable[[ModuleType], None]) -> None:
        self.stock, self.callback = loader, callback

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stock, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self.stock
        self.stock.exec_module(module)
        self.callback(module)
