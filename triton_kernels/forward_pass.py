"""Chooses and launches the forward kernels."""

import torch
from torch import Tensor
from triton import cdiv

from attnmask.core.call import Call, Outputs, new_outputs
from attnmask.core.gpu import gpu_of
from attnmask.triton_kernels import tiles
from attnmask.triton_kernels.arguments import (
    CALL_TENSORS,
    STRIDED_TENSORS,
    Pointers,
    Sharing,
    describe,
    options_key,
    packed_heads,
)
from attnmask.triton_kernels.bias_kernels import attend_windows
from attnmask.triton_kernels.forward_kernels import attend, merge_splits
from attnmask.triton_kernels.launch import Launch, Strides, prepared


def forward(call: Call) -> Outputs:
    out, stats, residual = new_outputs(call)
    launches, split_rows = prepared(_prepare, call[:STRIDED_TENSORS], options_key(call), call, out)
    at = Pointers(*call[:CALL_TENSORS], out, stats, residual if residual.shape[3] else None)
    if split_rows is not None:
        split_out, split_stats = stats.new_empty((*split_rows, out.shape[3])), stats.new_empty((*split_rows, 2))
        at = at._replace(split_out=split_out, split_stats=split_stats)
    for launch in launches:
        launch(at, out.device)
    return out, stats, residual


def _prepare(call: Call, out: Tensor) -> tuple[list[Launch], torch.Size | None]:
    """The launches, and the leading shape of the splits' buffers if there are any."""
    batch, heads, q_len, v_dim = out.shape
    gpu = gpu_of(out.device)
    if (tile := tiles.window_tile(call, backward=False)) is not None:
        programs = heads * cdiv(q_len, tile.queries)
        shares = tiles.shares(programs, batch, gpu)
        layout, config = describe(call, out, tile, 1, shares)
        layout, config = (
            layout._replace(sharing=Sharing(1, heads, 0, q_len, 1)),
            config._replace(HOLD_BIAS=True, SPLIT=False),
        )
        return [Launch(attend_windows, programs * shares, layout, config, *tile.options)], None

    pack = packed_heads(call)
    tile = tiles.pick("forward", call, pack, gpu)
    programs = batch * heads // pack * cdiv(q_len * pack, tile.queries)
    splits = tiles.splits(programs, call.k.shape[2], call, q_len * pack <= 64, gpu)
    layout, config = describe(call, out, tile, pack, splits)
    if splits == 1:
        return [Launch(attend, programs, layout, config, *tile.options)], None
    layout = layout._replace(split_out=Strides.of_scratch((splits * batch, heads, q_len, v_dim)))
    rows = tiles.joined_rows(v_dim, few=q_len <= tiles.FEW_QUERIES)
    launches = [
        Launch(attend, programs * splits, layout, config, *tile.options),
        Launch(merge_splits, cdiv(batch * heads * q_len, rows), layout, config._replace(OWN=rows)),
    ]
    return launches, torch.Size((splits * batch, heads, q_len))
