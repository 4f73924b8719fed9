"""Chooses and launches the backward kernels."""

from collections.abc import Callable

import torch
from torch import Tensor
from triton import cdiv

from attnmask.core.call import Call, Gradients, Needs, Saved
from attnmask.core.gpu import gpu_of
from attnmask.triton_kernels import backward_kernels as kernels
from attnmask.triton_kernels import tiles
from attnmask.triton_kernels.arguments import (
    Pointers,
    Sharing,
    describe,
    group_size,
    options_key,
    strided_tensors_of,
    tensors_of,
)
from attnmask.triton_kernels.bias_kernels import attnmask_bwd_dbias
from attnmask.triton_kernels.copies import Copies, Partials
from attnmask.triton_kernels.launch import Launch, Strides, prepared
from attnmask.triton_kernels.tiles import Tiling

# In deterministic mode, a table's gradient is gathered from strips of about this many pairs.
_STRIP_PAIRS = 2**24

Found = dict[str, Tensor]  # gradients, by their names in `Pointers`
Stage = Callable[[Call, Pointers, Found], None]  # fills some of them, or adds one


def backward(call: Call, saved: Saved, needs: Needs) -> Gradients:
    out, stats, residual, grad_out, grad_lse = saved
    if grad_out.stride(3) == 0:  # from `.sum()`: it would be read one element at a time, many times over
        grad_out = grad_out.contiguous()
    records = stats.new_empty((*out.shape[:3], kernels.RECORD_SIZE.value))
    at = Pointers(*tensors_of(call), out, stats, residual, grad_out=grad_out, grad_lse=grad_lse, records=records)
    inputs = ("dq", call.q, needs.q), ("dk", call.k, needs.k), ("dv", call.v, needs.v)
    found = {name: torch.empty_like(x) for name, x, needed in inputs if needed}
    strided = (*strided_tensors_of(call), out, grad_out, grad_lse)
    options = (*options_key(call), needs, torch.are_deterministic_algorithms_enabled())
    copies, stages = prepared(_prepare, strided, options, call, at, found, needs)
    at = copies.made(at)
    for stage in stages:
        stage(call, at, found)
    delta = records[..., kernels.Record._fields.index("delta")] if needs.sinks else None
    return Gradients(delta, *map(found.get, ("dq", "dk", "dv", "dbias", "dtable")))


def _prepare(call: Call, at: Pointers, found: Found, needs: Needs) -> tuple[Copies, list[Stage]]:
    copies, deterministic = Copies(call, at), torch.are_deterministic_algorithms_enabled()
    key_bias = call.bias is not None and needs.bias and call.bias.shape[2] == 1
    targets = [name for name, needed in (("dbias", needs.bias and not key_bias), ("dtable", needs.table)) if needed]
    windows = tiles.for_windows(call, backward=True)
    adds_in_any_order = deterministic and targets == ["dtable"]
    if windows is not None and len(found) == 3 and len(targets) == 1 and not (key_bias or adds_in_any_order):
        return copies, [_BiasGradient(call, at, copies, targets[0], windows, found)]
    stages: list[Stage] = [_Sweep(call, at, copies, found, by_key=False, key_bias=False)]
    if needs.k or needs.v or key_bias:
        stages.append(_Sweep(call, at, copies, found, by_key=True, key_bias=key_bias))
    for target in targets:
        if deterministic and target == "dtable":
            stages.append(_TableByStrips(call, at, copies))
        else:
            stages.append(_BiasGradient(call, at, copies, target, tiles.for_bias_gradient(call), {}))
    return copies, stages


class _Sweep:
    """By query: the records and dq. By key: dk, dv, and the gradient of a bias that has no query axis."""

    def __init__(self, call: Call, at: Pointers, copies: Copies, found: Found, by_key: bool, key_bias: bool) -> None:
        batch, heads, q_len, _ = call.q.shape
        kv_heads, kv_len = call.k.shape[1:3]
        gpu = gpu_of(call.q.device)
        group = 1 if key_bias and at.bias.shape[1] > 1 else group_size(call)
        tiling = tiles.pick("dkdv" if by_key else "dq", call, group, gpu)
        totals: Found = {name: found[name] for name in (("dk", "dv") if by_key else ("dq",)) if name in found}
        rows, groups = q_len * group, heads // group
        programs = batch * groups * cdiv(kv_len if by_key else rows, tiling.block_m)
        splits = (
            tiles.splits(programs * tiles.slices(call, call.q.shape[3]), rows if by_key else kv_len, call, False, gpu)
            if totals
            else 1
        )
        groups_per_total = groups // kv_heads if by_key else 1
        self.partials = Partials(totals, splits, groups_per_total) if totals and splits * groups_per_total > 1 else None
        self.bias_rows = (splits, batch, groups, 1, kv_len) if key_bias else None
        strides = self.partials.strides if self.partials else {name: Strides.of(x) for name, x in totals.items()}
        layout, config = describe(call, at.out, tiling, group, splits, copies.strides | strides, by_key)
        names = [*totals, *["dbias"] * key_bias]
        apart = len(totals) == 2 and tiles.sums_dk_and_dv_apart(call)
        kernel = kernels.attnmask_bwd_dkdv if by_key else kernels.attnmask_bwd_dq
        self.launches = []
        for written in [[name for name in names if name != "dv"], ["dv"]] if apart else [names]:
            slices = max((tiles.slices(call, totals[name].shape[3]) for name in written if name in totals), default=1)
            launch = Launch(kernel, programs * splits * slices, layout, config._replace(SLICES=slices), *tiling.options)
            self.launches.append((launch, written))

    def __call__(self, call: Call, at: Pointers, found: Found) -> None:
        device, targets = at.out.device, found
        if self.partials is not None:
            targets = {name: at.stats.new_empty(shape) for name, shape in self.partials.shapes.items()}
        if self.bias_rows is not None:
            targets["dbias"] = at.stats.new_empty(self.bias_rows)
        for launch, written in self.launches:
            launch(at._replace(**{name: targets[name] for name in written}), device)
        if self.partials is not None:
            self.partials.add_up(targets, found, device)
        if self.bias_rows is not None:
            found["dbias"] = targets["dbias"].sum_to_size(at.bias.shape).to(at.bias.dtype)


def _bias_launch(
    call: Call,
    at: Pointers,
    strides: dict[str, Strides],
    tiling: Tiling,
    shared: tuple[int, int],
    queries: range,
    may_split: bool,
) -> Launch:
    """`attnmask_bwd_dbias` over some queries, for a bias whose batch and heads are `shared`."""
    batch, heads = call.q.shape[:2]
    gpu, key_blocks = gpu_of(call.q.device), cdiv(call.k.shape[2], tiling.block_n)
    strips = shared[0] * shared[1] * cdiv(len(queries), tiling.block_m)
    lanes = min(key_blocks, cdiv(16 * gpu.sms, strips))
    splits = tiles.member_splits(strips * lanes, batch * heads // (shared[0] * shared[1]), gpu) if may_split else 1
    layout, config = describe(call, at.out, tiling, 1, splits, strides)
    terms = [x.shape[:2] for x in (call.bias, None if call.table is None else call.table[None]) if x is not None]
    hold = all(term[0] <= shared[0] and term[1] <= shared[1] for term in terms)
    layout = layout._replace(sharing=Sharing(*shared, queries.start, len(queries), lanes))
    config = config._replace(HOLD_BIAS=hold, SPLIT=False)
    return Launch(attnmask_bwd_dbias, strips * lanes * splits, layout, config, *tiling.options)


class _BiasGradient:
    """The gradient of the bias or of the table; and, for small windows, all of `qkv` in the same pass."""

    def __init__(self, call: Call, at: Pointers, copies: Copies, target: str, tiling: Tiling, qkv: Found) -> None:
        shared = tuple(at.bias.shape[:2]) if target == "dbias" else (1, len(at.table))
        strides = copies.strides | {name: Strides.of(x) for name, x in qkv.items()}
        self.target, self.names = target, list(qkv)
        self.launch = _bias_launch(call, at, strides, tiling, shared, range(call.q.shape[2]), may_split=True)

    def __call__(self, call: Call, at: Pointers, found: Found) -> None:
        learned, splits = call.bias if self.target == "dbias" else call.table, self.launch.layout.size.splits
        assert learned is not None
        if self.target == "dtable":
            total = at.stats.new_zeros(learned.shape)
        else:
            total = learned.new_zeros(learned.shape) if splits == 1 else at.stats.new_zeros((splits, *learned.shape))
        self.launch(at._replace(**{name: found[name] for name in self.names}, **{self.target: total}), at.out.device)
        found[self.target] = total.sum_to_size(learned.shape).to(learned.dtype)


class _TableByStrips:
    """The table's gradient with no atomics: dense for a strip of queries at a time, then torch's ordered scatter."""

    def __init__(self, call: Call, at: Pointers, copies: Copies) -> None:
        q_len, tiling, heads = call.q.shape[2], tiles.for_bias_gradient(call), len(at.table)
        height = max(1, _STRIP_PAIRS // (heads * call.k.shape[2] * tiling.block_m)) * tiling.block_m
        strips = [range(first, min(q_len, first + height)) for first in range(0, q_len, height)]
        self.strips = [
            (queries, _bias_launch(call, at, copies.strides, tiling, (1, heads), queries, may_split=False))
            for queries in strips
        ]

    def __call__(self, call: Call, at: Pointers, found: Found) -> None:
        total = at.stats.new_zeros(at.table.shape)
        for queries, launch in self.strips:
            entries = (at.q_index[queries.start : queries.stop, None] + at.k_index).clamp_(0, total.shape[1] - 1)
            dense = total.new_zeros((len(total), entries.numel()))
            launch(at._replace(dbias=dense), total.device)
            total.index_add_(1, entries.flatten(), dense)
        found["dtable"] = total.to(at.table.dtype)
