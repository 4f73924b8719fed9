"""Runs a call whose q is a DTensor: each rank attends over its own batch rows and query heads."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from attnmask.core import ops
from attnmask.core.call import STAT_ROWS, Call
from attnmask.core.plan import Plan
from attnmask.core.shards import BATCH_AXES, HEAD_AXES, kv_heads_for, seed_for_shard

_BATCH, _HEADS, _TOKENS = range(3)


class _Division:
    """Which of q's axes each dimension of the mesh divides the work by."""

    def __init__(self, q: DTensor) -> None:
        self.mesh: DeviceMesh = q.device_mesh
        self.sizes = q.shape[:_TOKENS]
        self.axes = [_work_axis(placement) for placement in q.placements]

    def splits(self, *axes: int) -> list[tuple[int, int]]:
        """The number of ranks, and this one's place among them, for each mesh dimension that divides one of `axes`."""
        dims = [dim for dim, axis in enumerate(self.axes) if axis in axes]
        return [(self.mesh.size(dim), self.mesh.get_local_rank(dim)) for dim in dims]

    def span(self, axis: int) -> tuple[int, int]:
        first, last = 0, self.sizes[axis]
        for ranks, rank in self.splits(axis):
            chunk = (last - first + ranks - 1) // ranks  # Shard splits as torch.chunk does
            first, last = min(last, first + rank * chunk), min(last, first + (rank + 1) * chunk)
        return first, last

    def local(self, x: Tensor, batch_axis: int | None, head_axis: int | None) -> Tensor:
        """This rank's part along the given axes of `x`. Ranks that use the same part sum their gradients."""
        if not torch.is_grad_enabled():
            x = x.detach()  # torch 2.11 cannot redistribute a parameter under inference_mode
        if not isinstance(x, DTensor):
            if batch_axis is None and head_axis is None and not x.requires_grad:
                return x
            x = DTensor.from_local(x, self.mesh, [Replicate()] * self.mesh.ndim, run_check=False)
        placements, grad_placements = [], []
        for axis in self.axes:
            own_axis = None if axis is None else (batch_axis, head_axis)[axis]
            placements.append(Replicate() if own_axis is None else Shard(own_axis))
            grad_placements.append(Partial() if axis is not None and own_axis is None else placements[-1])
        return _ToLocal.apply(x.redistribute(placements=placements), grad_placements)

    def whole(self, x: Tensor, shape: Sequence[int], order: list[int]) -> DTensor:
        placements = [Replicate() if axis is None else Shard(axis) for axis in self.axes]
        return _from_local(x, self.mesh, placements, shape, order)


class _ToLocal(torch.autograd.Function):
    """`to_local`, whose gradient has the same strides on all ranks.

    torch infers them from each rank's part. With uneven parts they differ, and so do the collectives that follow.
    """

    @staticmethod
    def forward(ctx: Any, x: DTensor, grad_placements: list[Placement]) -> Tensor:
        ctx.layout = x.device_mesh, grad_placements, x.shape, _memory_order(x, x.dim())
        return x.to_local().detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[DTensor, None]:
        return _from_local(grad, *ctx.layout), None


def _from_local(
    x: Tensor, mesh: DeviceMesh, placements: Sequence[Placement], shape: Sequence[int], order: list[int]
) -> DTensor:
    """The part is laid out in the same `order` as the whole, or a view that fits the one would fail on the other."""
    x = x.permute(order).contiguous().permute([order.index(axis) for axis in range(len(order))])
    stride = torch.empty_permuted(shape, order, device="meta").stride()
    return DTensor.from_local(x, mesh, placements, run_check=False, shape=torch.Size(shape), stride=stride)


def _memory_order(x: Tensor, axes: int) -> list[int]:
    strides = x.stride()
    return sorted(range(axes), key=lambda axis: -strides[axis])


def _work_axis(placement: Placement) -> int | None:
    """Shards of the sequence are exchanged for shards of the heads. Any other placement is replicated."""
    return {_BATCH: _BATCH, _HEADS: _HEADS, _TOKENS: _HEADS}.get(placement.dim) if type(placement) is Shard else None


def attend_sharded(call: Call) -> tuple[Tensor, Tensor]:
    """`ops.attend` for DTensors. A plain tensor among the operands counts as replicated."""
    return _attend_sharded(*call)


# Traced below Dynamo, which cannot build a DTensor of dynamic and uneven shape.
@torch.compiler.allow_in_graph
def _attend_sharded(*args: Any) -> tuple[Tensor, Tensor]:
    call = Call(*args)
    q, k, v = call.q, call.k, call.v
    if not (isinstance(q, DTensor) and isinstance(k, DTensor) and isinstance(v, DTensor)):
        raise TypeError("q is a DTensor, so k and v must be too. Wrap them with DTensor.from_local.")
    _check_meshes(call, q.device_mesh)
    if torch._guards.TracingContext.try_get() is not None:
        _cache_graphs_by_rank()
    division = _Division(q)
    operands: dict[str, Any] = {
        name: _local_operand(division, name, getattr(call, name)) for name in (*HEAD_AXES, "q_index", "k_index")
    }
    local_call = call._replace(
        q=division.local(q, _BATCH, _HEADS),
        k=_local_kv(division, k),
        v=_local_kv(division, v),
        seed=_local_seed(division, call.seed),
        **operands,
    )
    out, stats = ops.attend(local_call)
    batch, heads, q_len, _ = q.shape
    out = division.whole(out, (batch, heads, q_len, v.shape[3]), [*_memory_order(q, 3), 3])
    stats = division.whole(stats, (batch, heads, STAT_ROWS, q_len), [0, 1, 2, 3])
    if Shard(_TOKENS) in q.placements:
        out, stats = (_by_tokens(x, q, axis) for x, axis in ((out, 2), (stats, 3)))
    return out, stats


def _cache_graphs_by_rank() -> None:
    """A traced graph holds this rank's offsets, yet torch's disk cache would hand it to any rank that calls the op."""
    config, tag = torch.compiler.config, f"-rank{torch.distributed.get_rank()}"
    if not config.cache_key_tag.endswith(tag):
        config.cache_key_tag += tag


def _check_meshes(call: Call, mesh: DeviceMesh) -> None:
    for name, x in call._asdict().items():
        if isinstance(x, DTensor) and x.device_mesh != mesh:
            raise ValueError(f"{name} is on {x.device_mesh} but q is on {mesh}. Put them on one mesh.")


def _local_operand(division: _Division, name: str, x: Tensor | None) -> Tensor | None:
    if x is None:
        return None
    batch_axis, head_axis = (
        axes[name] if name in axes and x.shape[axes[name]] == size else None
        for axes, size in zip((BATCH_AXES, HEAD_AXES), division.sizes, strict=True)
    )
    local = division.local(x, batch_axis, head_axis)
    if name in Plan._fields and batch_axis is None and x.shape[0] != 1:  # repeat_batch
        return local[torch.arange(*division.span(_BATCH), device=local.device) % x.shape[0]]
    return local


def _local_kv(division: _Division, kv: DTensor) -> Tensor:
    heads, kv_heads = division.sizes[_HEADS], kv.shape[_HEADS]
    if heads == kv_heads or kv_heads % math.prod(ranks for ranks, _ in division.splits(_HEADS)) == 0:
        return division.local(kv, _BATCH, _HEADS)
    # `int` fixes the head counts in a trace: torch 2.11 cannot compile an uneven reduce-scatter over a dynamic size.
    heads, kv_heads, _ = int(heads), int(kv_heads), int(kv._local_tensor.shape[_HEADS])
    return kv_heads_for(division.local(kv, _BATCH, None), heads // kv_heads, *division.span(_HEADS))


def _local_seed(division: _Division, seed: Tensor | None) -> Tensor | None:
    if seed is None:
        return None
    if None in division.axes:
        # Replicas must drop the same pairs, even if their generators differ.
        placements = [Partial("max") if axis is None else Replicate() for axis in division.axes]
        seed = DTensor.from_local(seed, division.mesh, placements, run_check=False).full_tensor()
    shard = 0
    for ranks, rank in division.splits(_BATCH, _HEADS):
        shard = shard * ranks + rank
    return seed_for_shard(seed, shard)


def _by_tokens(result: DTensor, q: DTensor, token_axis: int) -> DTensor:
    pairs = zip(q.placements, result.placements, strict=True)
    return result.redistribute(placements=[Shard(token_axis) if old == Shard(_TOKENS) else new for old, new in pairs])
