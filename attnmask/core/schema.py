"""Writes an op's arguments from the annotations of a class, so that the two cannot drift apart."""

from collections.abc import Sequence
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin

import torch
from torch import Tensor

_TYPES = {
    Tensor: "Tensor",
    int: "SymInt",
    float: "float",
    bool: "bool",
    str: "str",
    torch.device: "Device",
    Sequence[int | None]: "SymInt?[]",
}


def alternatives(annotation: Any) -> tuple[Any, ...]:
    return get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)


def arguments(fields: type, **overrides: str) -> list[str]:
    """Each field as "type name", with the type in `overrides` where it has one.

    A schema has no unions, so a field that is a number or a tensor becomes two, with the tensor's name in the plural.
    """
    written = []
    for name, annotation in fields.__annotations__.items():
        optional = "?" if NoneType in alternatives(annotation) else ""
        types = [_TYPES[kind] + optional for kind in alternatives(annotation) if kind is not NoneType]
        written.append(f"{overrides.get(name, types[0])} {name}")
        written += [f"{other} {name}s" for other in types[1:]]
    return written


def signature(fields: type, **overrides: str) -> str:
    return ", ".join(arguments(fields, **overrides))
