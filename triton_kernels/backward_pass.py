"""Chooses and launches the backward kernels."""

from typing import Any

import torch
from torch import Tensor
from triton import cdiv

from attnmask.core.call import Call, Gradients, Needs, Saved
from attnmask.core.gpu import gpu_of
from attnmask.triton_kernels import backward_kernels as kernels
from attnmask.triton_kernels import tiles
from attnmask.triton_kernels.arguments import (
    CALL_TENSORS,
    STRIDED_TENSORS,
    Config,
    Layout,
    Pointers,
    Sharing,
    describe,
    options_key,
    packed_heads,
)
from attnmask.triton_kernels.bias_kernels import gradients_by_tile
from attnmask.triton_kernels.launch import Launch, Strides, prepared
from attnmask.triton_kernels.tiles import Tile

# In deterministic mode, a table's gradient is gathered from strips of about this many pairs.
_STRIP_PAIRS = 2**24


def backward(call: Call, saved: Saved, needs: Needs) -> Gradients:
    out, stats, residual, grad_out, grad_lse = saved
    if grad_out.stride(3) == 0:  # from `.sum()`: it would be read one element at a time, many times over
        grad_out = grad_out.contiguous()
    tensors, records = call[:CALL_TENSORS], stats.new_empty((*out.shape[:3], kernels.RECORD_SIZE.value))
    at = Pointers(*tensors, out, stats, residual, None, None, grad_out, grad_lse, records)
    found = {
        name: torch.empty_like(x)
        for name, x, needed in zip(("dq", "dk", "dv"), call[:3], needs[:3], strict=True)
        if needed
    }
    options = (*options_key(call), needs, torch.are_deterministic_algorithms_enabled())
    for stage in prepared(
        _prepare, (*call[:STRIDED_TENSORS], out, grad_out, grad_lse), options, call, at, found, needs
    ):
        stage(at, found)
    return Gradients(records[..., -1] if needs.sinks else None, *map(found.get, ("dq", "dk", "dv", "dbias", "dtable")))


def _prepare(call: Call, at: Pointers, found: dict[str, Tensor], needs: Needs) -> list[Any]:
    """Stages that each fill some of the gradients in `found`, or add one to it."""
    deterministic = torch.are_deterministic_algorithms_enabled()
    key_bias = call.bias is not None and needs.bias and call.bias.shape[2] == 1
    targets = [name for name, needed in (("dbias", needs.bias and not key_bias), ("dtable", needs.table)) if needed]
    tile = tiles.window_tile(call, backward=True)
    if tile is not None and len(found) == 3 and len(targets) == 1:
        one_tile = call.q.shape[2] <= tile.queries and call.k.shape[2] <= tile.keys
        if not deterministic or (one_tile and targets == ["dbias"]):
            return [_ByTile(call, at, targets[0], tile, found)]
    stages: list[Any] = [_Sweep(call, at, found, by_key=False, key_bias=False)]
    if needs.k or needs.v or key_bias:
        stages.append(_Sweep(call, at, found, by_key=True, key_bias=key_bias))
    for target in targets:
        by_strips = deterministic and target == "dtable"
        stages.append(
            _TableByStrips(call, at) if by_strips else _ByTile(call, at, target, tiles.bias_gradient_tile(call), {})
        )
    return stages


def _describe(call: Call, at: Pointers, tile: Tile, pack: int, splits: int, by_key: bool) -> tuple[Layout, Config]:
    layout, config = describe(call, at.out, tile, pack, splits, by_key)
    return layout._replace(grad_out=Strides.of(at.grad_out)), config


class _Partials:
    """An fp32 buffer for a gradient that several programs contribute to, and the launch that sums it."""

    def __init__(self, total: Tensor, splits: int, group: int) -> None:
        batch, heads, length, dim = total.shape
        self.shape = (splits * batch, heads * group, length, dim)
        self.strides = Strides.of_scratch(self.shape)
        layout = kernels.PartialsLayout(self.strides, Strides.of(total), batch, heads, length, splits, group)
        config = kernels.PartialsConfig(tiles.joined_rows(dim), dim)
        self.add = Launch(kernels.add_partials, cdiv(batch * heads * length, config.ROWS), layout, config)


class _Sweep:
    """By query: delta and dq. By key: dk, dv, and the gradient of a bias that has no query axis."""

    def __init__(self, call: Call, at: Pointers, found: dict[str, Tensor], by_key: bool, key_bias: bool) -> None:
        batch, heads, q_len, _ = call.q.shape
        kv_heads, kv_len = call.k.shape[1:3]
        gpu = gpu_of(call.q.device)
        pack = 1 if key_bias and at.bias.shape[1] > 1 else packed_heads(call)
        tile = tiles.pick("by_key" if by_key else "by_query", call, pack, gpu)
        self.names: list[str] = [name for name in (("dk", "dv") if by_key else ("dq",)) if name in found]
        rows, packs = q_len * pack, heads // pack
        programs = batch * packs * (cdiv(kv_len, tile.keys) if by_key else cdiv(rows, tile.queries))
        splits = tiles.splits(programs, rows if by_key else kv_len, call, False, gpu) if self.names else 1
        group = packs // kv_heads if by_key else 1
        self.partials = {name: _Partials(found[name], splits, group) for name in self.names if splits * group > 1}
        self.bias_rows = (splits, batch, packs, 1, kv_len) if key_bias else None
        layout, config = _describe(call, at, tile, pack, splits, by_key)
        strides: dict[str, Any] = {name: Strides.of(found[name]) for name in self.names}
        strides |= {name: partials.strides for name, partials in self.partials.items()}
        layout = layout._replace(**strides)
        kernel = kernels.gradients_by_key if by_key else kernels.gradients_by_query
        self.launch = Launch(kernel, programs * splits, layout, config, *tile.options)

    def __call__(self, at: Pointers, found: dict[str, Tensor]) -> None:
        device, written = at.q.device, {name: found[name] for name in self.names}
        for name, partials in self.partials.items():
            written[name] = at.stats.new_empty(partials.shape)
        if self.bias_rows is not None:
            written["dbias"] = at.stats.new_empty(self.bias_rows)
        self.launch(at._replace(**written), device)
        for name, partials in self.partials.items():
            partials.add(kernels.Partials(written[name], found[name]), device)
        if self.bias_rows is not None:
            found["dbias"] = written["dbias"].sum_to_size(at.bias.shape).to(at.bias.dtype)


def _launch_by_tile(
    call: Call, at: Pointers, tile: Tile, shared: tuple[int, int], queries: range, most_splits: int | None = None
) -> Launch:
    """`gradients_by_tile` over some queries, for a bias whose batch and heads are `shared`."""
    batch, heads = call.q.shape[:2]
    gpu, key_tiles = gpu_of(call.q.device), cdiv(call.k.shape[2], tile.keys)
    strips = shared[0] * shared[1] * cdiv(len(queries), tile.queries)
    lanes = min(key_tiles, cdiv(16 * gpu.sms, strips))
    splits = most_splits or tiles.shares(strips * lanes, batch * heads // (shared[0] * shared[1]), gpu)
    layout, config = _describe(call, at, tile, 1, splits, by_key=False)
    terms = [x.shape[:2] for x in (call.bias, None if call.table is None else call.table[None]) if x is not None]
    hold = all(term[0] <= shared[0] and term[1] <= shared[1] for term in terms)
    layout = layout._replace(sharing=Sharing(*shared, queries.start, len(queries), lanes))
    config = config._replace(HOLD_BIAS=hold, SPLIT=False)
    return Launch(gradients_by_tile, strips * lanes * splits, layout, config, *tile.options)


class _ByTile:
    """The gradient of the bias or of the table; and, for small windows, all of `qkv` in the same pass."""

    def __init__(self, call: Call, at: Pointers, target: str, tile: Tile, qkv: dict[str, Tensor]) -> None:
        q_len, kv_len = call.q.shape[2], call.k.shape[2]
        shared = tuple(at.bias.shape[:2]) if target == "dbias" else (1, len(at.table))
        self.target, self.launch = target, _launch_by_tile(call, at, tile, shared, range(q_len))
        self.names, self.added = list(qkv), []
        if qkv:
            one_query_tile, one_key_tile = q_len <= tile.queries, kv_len <= tile.keys
            self.added = ["dq"] * (not one_key_tile) + ["dk", "dv"] * (not one_query_tile)
            self.launch.config = self.launch.config._replace(ONE_QUERY_TILE=one_query_tile, ONE_KEY_TILE=one_key_tile)
            wide = {
                name: torch.empty_like(x, dtype=torch.float32) if name in self.added else x for name, x in qkv.items()
            }
            self.launch.layout = self.launch.layout._replace(**{name: Strides.of(x) for name, x in wide.items()})

    def __call__(self, at: Pointers, found: dict[str, Tensor]) -> None:
        written = {name: found[name] for name in self.names}
        for name in self.added:
            written[name] = torch.zeros_like(found[name], dtype=torch.float32)
        learned, splits = at.bias if self.target == "dbias" else at.table, self.launch.layout.size.splits
        if self.target == "dtable":
            total = at.stats.new_zeros(learned.shape)
        else:
            total = learned.new_zeros(learned.shape) if splits == 1 else at.stats.new_zeros((splits, *learned.shape))
        self.launch(at._replace(**written, **{self.target: total}), at.q.device)
        found[self.target] = total.sum_to_size(learned.shape).to(learned.dtype)
        for name in self.added:
            found[name] = written[name].to(at.q.dtype)


class _TableByStrips:
    """The table's gradient with no atomics: dense for a strip of queries at a time, then torch's ordered scatter."""

    def __init__(self, call: Call, at: Pointers) -> None:
        q_len, tile, heads = call.q.shape[2], tiles.bias_gradient_tile(call), len(at.table)
        height = max(1, _STRIP_PAIRS // (heads * call.k.shape[2] * tile.queries)) * tile.queries
        strips = [range(first, min(q_len, first + height)) for first in range(0, q_len, height)]
        self.strips = [(queries, _launch_by_tile(call, at, tile, (1, heads), queries, 1)) for queries in strips]

    def __call__(self, at: Pointers, found: dict[str, Tensor]) -> None:
        total = at.stats.new_zeros(at.table.shape)
        for queries, launch in self.strips:
            entries = (at.q_index[queries.start : queries.stop, None] + at.k_index).clamp_(0, total.shape[1] - 1)
            dense = total.new_zeros((len(total), entries.numel()))
            launch(at._replace(dbias=dense), total.device)
            total.index_add_(1, entries.flatten(), dense)
        found["dtable"] = total.to(at.table.dtype)
