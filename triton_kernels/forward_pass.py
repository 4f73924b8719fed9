"""Chooses and launches the forward kernels."""

from typing import NamedTuple

from triton import cdiv

from attnmask.core.call import Call, Outputs, new_outputs
from attnmask.core.gpu import gpu_of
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
from attnmask.triton_kernels.bias_kernels import attnmask_fwd_windows
from attnmask.triton_kernels.copies import Copies
from attnmask.triton_kernels.forward_kernels import attnmask_fwd, attnmask_fwd_combine
from attnmask.triton_kernels.launch import Launch, Strides, prepared


class _Schedule(NamedTuple):
    copies: Copies
    launches: list[Launch]
    split_rows: tuple[int, int, int] | None = None  # the leading shape of the splits' buffers


def forward(call: Call) -> Outputs:
    out, stats, residual = new_outputs(call)
    at = Pointers(*tensors_of(call), out, stats, residual if residual.shape[3] else None)
    copies, launches, split_rows = prepared(_prepare, strided_tensors_of(call), options_key(call), call, at)
    at = copies.made(at)
    if split_rows is not None:
        split_out, split_stats = stats.new_empty((*split_rows, out.shape[3])), stats.new_empty((*split_rows, 2))
        at = at._replace(split_out=split_out, split_stats=split_stats)
    for launch in launches:
        launch(at, out.device)
    return out, stats, residual


def _prepare(call: Call, at: Pointers) -> _Schedule:
    batch, heads, q_len, v_dim = at.out.shape
    gpu, copies = gpu_of(at.out.device), Copies(call, at)
    if (tiling := tiles.for_windows(call, backward=False)) is not None:
        programs = heads * cdiv(q_len, tiling.block_m)
        splits = tiles.member_splits(programs, batch, gpu)
        layout, config = describe(call, at.out, tiling, 1, splits, copies.strides)
        layout = layout._replace(sharing=Sharing(1, heads, 0, q_len, 1))
        config = config._replace(HOLD_BIAS=True, SPLIT=False)
        return _Schedule(copies, [Launch(attnmask_fwd_windows, programs * splits, layout, config, *tiling.options)])

    group = group_size(call)
    tiling = tiles.pick("fwd", call, group, gpu)
    slices = tiles.slices(call, v_dim)
    programs = batch * heads // group * cdiv(q_len * group, tiling.block_m) * slices
    splits = tiles.splits(programs, call.k.shape[2], call, q_len * group <= 64, gpu)
    layout, config = describe(call, at.out, tiling, group, splits, copies.strides)
    if splits > 1:
        layout = layout._replace(split_out=Strides.of_scratch((splits * batch, heads, q_len, v_dim)))
    launches = [Launch(attnmask_fwd, programs * splits, layout, config._replace(SLICES=slices), *tiling.options)]
    if splits == 1:
        return _Schedule(copies, launches)
    rows = tiles.combined_rows(v_dim)
    config = config._replace(BLOCK_M=rows, SLICED=False)
    launches.append(Launch(attnmask_fwd_combine, cdiv(batch * heads * q_len, rows), layout, config))
    return _Schedule(copies, launches, (splits * batch, heads, q_len))
