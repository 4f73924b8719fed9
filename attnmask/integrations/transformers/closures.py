"""Reads a transformers mask closure by calling it on symbols. Only exact matches count: the rest gets evaluated.

A closure's cells would be easier to read, but they are private, and torch 2.11 cannot compile reading them.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

Closure = Callable[[Any, Any, Any, Any], Any]


def _recorded(op: str) -> Any:
    return lambda *operands: _Term(op, *operands)


class _Term:
    """An operation on the indices of a pair, recorded instead of run."""

    device = None

    def __init__(self, op: str, *operands: Any) -> None:
        self.op, self.operands = op, operands

    __le__, __gt__, __ge__, __eq__ = _recorded("<="), _recorded(">"), _recorded(">="), _recorded("==")
    __sub__, __floordiv__, __abs__ = _recorded("-"), _recorded("//"), _recorded("abs")
    __lt__ = __ne__ = __add__ = __radd__ = __rsub__ = __mul__ = __rmul__ = __mod__ = __invert__ = _recorded("other")

    def __and__(self, other: Any) -> Any:
        return other if self.op == "true" else _Term("&", self, other)

    def __or__(self, other: Any) -> Any:
        return other if self.op == "false" else _Term("|", self, other)

    def __bool__(self) -> bool:
        raise TypeError("A recorded term has no value.")

    def new_ones(self, shape: tuple[int, ...], dtype: torch.dtype) -> "_Term":
        return _Term("true" if dtype == torch.bool else "other")

    def new_zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> "_Term":
        return _Term("false" if dtype == torch.bool else "other")

    def to(self, device: Any) -> "_Term":
        return self if device is None else _Term("other")

    @classmethod
    def __torch_function__(cls, *call: Any) -> "_Term":
        return _Term("other")


class _RecordLookups(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> _Term:
        if func == Tensor.__getitem__:
            return _Term("at", args[0], *(args[1] if isinstance(args[1], tuple) else (args[1],)))
        return _Term("other")


def _int(name: str) -> _Term:
    return _Term("any int", name)


def _table(name: str, *indices: _Term) -> _Term:
    return _Term("at", _Term("any tensor", name), *indices)


_B, _H, _Q, _K = _Term("batch"), _Term("head"), _Term("query"), _Term("key")
_CAUSAL = _K <= _Q
_ONE_BLOCK = (_table("blocks", _B, _Q) == _table("blocks", _B, _K)) & (_table("blocks", _B, _Q) >= 0)
# Each form, and whether it makes the mask causal outside its blocks.
_FORMS = (
    (_Q >= 0, False),
    (_CAUSAL, True),
    (_Term(">", _K, _Q - _int("window")), False),
    (abs(_Q - _K) <= _int("radius"), False),
    ((_K - _table("left_padding", _B)) // _int("chunk") == (_Q - _table("left_padding", _B)) // _int("chunk"), False),
    (_table("segments", _B, _Q) == _table("segments", _B, _K), False),
    (_CAUSAL | _ONE_BLOCK, True),
    ((_Term(">", _K, _Q - _int("window_outside_blocks")) & _CAUSAL) | _ONE_BLOCK, True),
)


def read(closure: Closure) -> dict[str, Any] | None:
    """The values that fill the forms above, and "causal"; None unless the closure is a conjunction of such forms."""
    try:
        with _RecordLookups():
            whole = closure(_B, _H, _Q, _K)
    except Exception:  # it needs real indices, and any error of its own returns when it gets them
        return None
    found: dict[str, Any] = {"causal": False}
    for term in _conjuncts(whole):
        for form, causal in _FORMS:
            values = dict(found)
            if _matches(form, term, values):
                if causal and found["causal"]:  # of two causal forms, one may undo the other's blocks
                    return None
                found = {**values, "causal": causal or found["causal"]}
                break
        else:
            return None
    return found


def _conjuncts(term: Any) -> list[Any]:
    if isinstance(term, _Term) and term.op == "&":
        return _conjuncts(term.operands[0]) + _conjuncts(term.operands[1])
    return [term]


def _matches(form: Any, term: Any, values: dict[str, Any]) -> bool:
    if not isinstance(form, _Term):
        return isinstance(term, int) and term == form
    if form.op == "any int":
        return isinstance(term, int) and values.setdefault(form.operands[0], term) == term
    if form.op == "any tensor":
        return isinstance(term, Tensor) and values.setdefault(form.operands[0], term) is term
    if not isinstance(term, _Term) or term.op != form.op or len(term.operands) != len(form.operands):
        return False
    return all(_matches(part, other, values) for part, other in zip(form.operands, term.operands, strict=True))
