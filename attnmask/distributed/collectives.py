"""Differentiable collectives along axis 0, for parts of any lengths."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from attnmask.core.call import accumulator_dtype


class AllToAll(NamedTuple):
    """Sends `sent[r]` consecutive rows to each rank `r`, and joins the `received[r]` rows from each."""

    group: dist.ProcessGroup
    sent: list[int]
    received: list[int]

    def reverse(self) -> "AllToAll":
        return AllToAll(self.group, self.received, self.sent)

    def forward(self, rows: Tensor) -> Tensor:
        joined = rows.new_empty((sum(self.received), *rows.shape[1:]))
        dist.all_to_all_single(joined, rows.contiguous(), self.received, self.sent, self.group)
        return joined

    def backward(self, grad: Tensor) -> Tensor:
        return self.reverse().forward(grad)


class AllGather(NamedTuple):
    """Joins every rank's rows. These collectives need parts of one size, so shorter ones travel padded."""

    group: dist.ProcessGroup
    lengths: list[int]

    def forward(self, rows: Tensor) -> Tensor:
        padded = self._padded([rows], rows.dtype)
        slots = rows.new_empty((len(self.lengths), *padded.shape[1:]))
        dist.all_gather_into_tensor(slots, padded, self.group)
        return torch.cat([slot[:length] for slot, length in zip(slots, self.lengths, strict=True)])

    def backward(self, grad: Tensor) -> Tensor:
        # Summed in 16 bits, the error would grow with the number of ranks.
        slots = self._padded(grad.split(self.lengths), accumulator_dtype(grad.dtype))
        total = torch.empty_like(slots[:1])
        dist.reduce_scatter_tensor(total, slots, group=self.group)
        return total[0, : self.lengths[self.group.rank()]].to(grad.dtype)

    def _padded(self, parts: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        slots = parts[0].new_zeros((len(parts), max(self.lengths), *parts[0].shape[1:]), dtype=dtype)
        for slot, part in zip(slots, parts, strict=True):
            slot[: len(part)] = part
        return slots


Route = AllToAll | AllGather


class _Exchange(torch.autograd.Function):
    """One node for all the tensors, so that ranks issue the same collectives whichever results each of them uses."""

    @staticmethod
    def forward(ctx: Any, routes: Sequence[Route], *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.routes = routes
        results = tuple(route.forward(x) for route, x in zip(routes, tensors, strict=True))
        ctx.mark_non_differentiable(
            *(x for x, needed in zip(results, ctx.needs_input_grad[1:], strict=True) if not needed)
        )
        return results

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        wanted = zip(ctx.routes, grads, ctx.needs_input_grad[1:], strict=True)
        return None, *(route.backward(grad) if needed else None for route, grad, needed in wanted)


def exchange(routes: Sequence[Route], tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    return _Exchange.apply(routes, *tensors)
