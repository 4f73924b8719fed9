"""The backend of calls that name none: `use_backend`, or else ATTNMASK_BACKEND, or else dispatch's own choice."""

import os
import threading

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

BACKENDS = ("cuda", "triton", "torch")


def check_backend(name: str | None, what: str = "backend") -> str | None:
    if name is not None and name not in BACKENDS:
        raise ValueError(f"{what} must be one of {BACKENDS} or None, got {name!r}.")
    return name


class _Thread(threading.local):
    def __init__(self) -> None:
        self.in_block = False
        self.backend: str | None = None


_FROM_ENVIRONMENT = check_backend(os.environ.get("ATTNMASK_BACKEND") or None, "ATTNMASK_BACKEND")
_settings: list["use_backend"] = []  # oldest first
_newest = _FROM_ENVIRONMENT
_thread, _lock = _Thread(), threading.Lock()


def default_backend() -> str | None:
    return _thread.backend if _thread.in_block else _newest


def default_to_keep(q: Tensor) -> str | None:
    """The default to write into a call, so that its backward pass has it too.

    Dynamo compiles again when it changes. Other tracers would keep it for good, so their ops look it up as they run.
    """
    if (name := default_backend()) is None or _is_exporting():
        return None
    return name if torch.compiler.is_dynamo_compiling() or not is_fake(q) else None


def _is_exporting() -> bool:
    """In torch 2.11, Dynamo takes `is_exporting()` to be true whenever it traces. Later versions lack the flag."""
    return getattr(torch.compiler, "_is_exporting_flag", True) and torch.compiler.is_exporting()


class use_backend:
    """Sets the backend of every call that names none, from now on or, in a `with` statement, for its block.

    It governs the planning of masks and enabled models too. A call that the backend cannot serve raises, as it does
    with `backend=`. Threads follow the newest setting, unless they are in a block of their own.

    Args:
        name: "cuda", "triton" or "torch". With None, attnmask chooses, whatever ATTNMASK_BACKEND says.
    """

    def __init__(self, name: str | None) -> None:
        _leave_the_graph()
        self._name, self._owner, self._entered = check_backend(name), threading.get_ident(), False
        with _lock:
            for replaced in self._plain_calls(_settings)[:-1]:  # a block returns only to the last of them
                _settings.remove(replaced)
            _settings.append(self)
            _publish()

    def __enter__(self) -> None:
        _leave_the_graph()
        with _lock:
            if self in _settings:
                _settings.remove(self)
            self._owner, self._entered = threading.get_ident(), True
            _settings.append(self)
            _publish()

    def __exit__(self, *exception: object) -> None:
        _leave_the_graph()
        with _lock:
            for ended in (self, *self._plain_calls(_settings[_settings.index(self) :])):
                _settings.remove(ended)
            self._entered = False
            _publish()

    def _plain_calls(self, settings: list["use_backend"]) -> list["use_backend"]:
        """This thread's, since it last entered a block."""
        own = [setting for setting in settings if setting._owner == self._owner]
        return own[max((at + 1 for at, setting in enumerate(own) if setting._entered), default=0) :]


def _publish() -> None:
    """Keeps the look-up of each call to two attributes, which Dynamo can guard."""
    global _newest
    _newest = _settings[-1]._name if _settings else _FROM_ENVIRONMENT
    own = [setting for setting in _settings if setting._owner == threading.get_ident()]
    _thread.in_block = any(setting._entered for setting in own)
    _thread.backend = own[-1]._name if own else None


def _leave_the_graph() -> None:
    """A graph's ops run after its Python, so they would miss a setting that is made and undone inside it."""
    if torch.compiler.is_dynamo_compiling():
        torch._dynamo.graph_break()
