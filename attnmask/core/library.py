"""The `attnmask` operator namespace, and what all of its opaque ops need."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

LIBRARY = torch.library.Library("attnmask", "DEF")


def define_opaque(
    schema: str, real: Callable[..., Any], fake: Callable[..., Any], vmap: Callable[..., Any] | None = None
) -> Any:
    """An op that tracers do not look into. `define` and `impl` cost a seventh of `custom_op`'s time a call."""
    name = LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    LIBRARY.impl(name, real, "CompositeExplicitAutograd")
    op = getattr(torch.ops.attnmask, name).default
    torch.library.register_fake(op, fake, lib=LIBRARY)
    torch.library.register_vmap(op, vmap or (lambda info, dims, *args: map_one_by_one(op, info, dims, args)))
    return op


def map_one_by_one(op: Any, info: Any, dims: Sequence[Any], args: Sequence[Any]) -> tuple[Any, Any]:
    """A vmap rule that fits any op with several results."""

    def sample(index: int) -> list[Any]:
        return [x.select(dim, index) if isinstance(dim, int) else x for x, dim in zip(args, dims, strict=True)]

    results = [op(*sample(index)) for index in range(info.batch_size)]
    return stacked_on_axis_0(type(results[0])(torch.stack(parts) for parts in zip(*results, strict=True)))


def stacked_on_axis_0(results: Any) -> tuple[Any, Any]:
    return results, type(results)(0 for _ in results)


def tile_rows(tensor: Tensor, batch: int) -> Tensor:
    """`batch` rows, of which row `b` is the tensor's row `b % n`."""
    rows = tensor.shape[0]
    return tensor if rows == batch else tensor.expand(batch // rows, *tensor.shape).flatten(0, 1)


def whole(x: Any) -> Any:
    """A DTensor as a plain tensor: plans are global, and are cut for each rank when they are used."""
    return x.full_tensor() if hasattr(x, "device_mesh") else x


def unexpanded(x: Tensor, axes: Sequence[int]) -> Tensor:
    """A view of size 1 along those of the axes that `expand` made, so that they are planned once."""
    if torch.compiler.is_exporting():  # an exported program is not guarded against inputs with other strides
        return x
    for axis in axes:
        if x.stride(axis) == 0 and x.shape[axis] > 1:
            x = x.narrow(axis, 0, 1)
    return x
