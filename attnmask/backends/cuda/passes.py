"""Allocates each pass's results and scratch, and enqueues its kernels."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attnmask.backends.cuda import heuristics, runtime
from attnmask.backends.cuda.heuristics import NONE_NEAR, UNBOUNDED, Launch, Sizes
from attnmask.backends.cuda.support import is_readable
from attnmask.core.call import Call, Gradients, Needs, Outputs, Saved, new_outputs
from attnmask.core.gpu import gpu_of


def forward(call: Call) -> Outputs:
    kernels, address, device = runtime.extension(), runtime.address, call.q.device
    launches = heuristics.by_query(kernels.FORWARD_TILINGS, _sizes(call), gpu_of(device), kernels.MAX_SPLITS)
    splits = launches[0].splits
    out, stats, residual = new_outputs(call)
    partial_out = partial_stats = None
    if splits > 1:
        partial_out, partial_stats = _fp32(out, splits, *out.shape), _fp32(out, splits, *out.shape[:3], 2)

    kept = residual if residual.numel() else None
    tensors = kernels.Forward(_describe(out), *map(address, (kept, stats, call.sinks, partial_out, partial_stats)))
    with runtime.current_stream(device) as stream:
        described = _describe_call(call, stream)
        _run(kernels.forward, call, described, tensors, launches)
        if splits > 1:
            kernels.combine_splits(described, tensors, splits)
    return out, stats, residual


def backward(call: Call, saved: Saved, needs: Needs) -> Gradients:
    kernels, address, device = runtime.extension(), runtime.address, call.q.device
    q, k, v, sizes, gpu = call.q, call.k, call.v, _sizes(call), gpu_of(device)
    out, grad_out = _readable(saved.out), _readable(saved.grad_out)
    records = saved.stats.new_empty((*q.shape[:3], kernels.RECORD_SIZE))
    dq, dk, dv = (torch.empty_like(x) if needed else None for x, needed in ((q, needs.q), (k, needs.k), (v, needs.v)))

    by_key = heuristics.by_key(kernels.DKDV_TILINGS, sizes, gpu, kernels.MAX_SPLITS) if needs.k or needs.v else ()
    splits = by_key[0].splits if by_key else 1
    partial_dk, partial_dv = (_fp32(x, splits, *x.shape) if x is not None and splits > 1 else None for x in (dk, dv))
    # Blocks add into the buffer in any order, so deterministic mode does without it.
    may_buffer = needs.q and by_key and not torch.are_deterministic_algorithms_enabled()
    near_span = heuristics.near_span(sizes, splits) if may_buffer else UNBOUNDED
    pitch = sizes.dim + -sizes.dim % kernels.WIDE_DQ_PANEL
    wide_dq = None if near_span == UNBOUNDED else _fp32(q, *q.shape[:3], pitch)
    has_near_queries = needs.q and near_span != NONE_NEAR
    by_query = heuristics.by_query(kernels.DQ_TILINGS, sizes, gpu, max_splits=1) if has_near_queries else ()

    tensors = kernels.Backward(
        *map(_describe, (out, grad_out, dq, dk, dv)),
        *map(address, (saved.residual, saved.stats, saved.grad_lse, records)),
        near_span,
        *map(address, (wide_dq, partial_dk, partial_dv)),
    )
    with runtime.current_stream(device) as stream:
        described = _describe_call(call, stream)
        kernels.prepare_backward(described, tensors)
        _run(kernels.backward_dq, call, described, tensors, by_query)
        _run(kernels.backward_dkdv, call, described, tensors, by_key)
        kernels.finish_backward(described, tensors, splits)
    return Gradients(records[..., 0] if needs.sinks else None, dq, dk, dv)


def _run(kernel: Callable[..., None], call: Call, described: Any, tensors: Any, launches: tuple[Launch, ...]) -> None:
    for *fields, draws_tickets, sorted_tiles in launches:
        ticket = call.q.new_empty(1, dtype=torch.int32) if draws_tickets else None
        order = None
        if sorted_tiles and call.queries is not None:
            order = call.queries.new_empty((*call.queries.shape[:2], sorted_tiles))
        kernel(described, tensors, runtime.extension().Launch(*fields, runtime.address(ticket), runtime.address(order)))


def _sizes(call: Call) -> Sizes:
    batch, heads, q_len, dim = call.q.shape
    _, kv_heads, kv_len, value_dim = call.v.shape
    per_head = call.queries is not None and call.queries.shape[1] > 1
    return Sizes(batch, heads, kv_heads, q_len, kv_len, dim, value_dim, call.may_be_local, per_head)


def _fp32(beside: Tensor, *shape: int) -> Tensor:
    return beside.new_empty(shape, dtype=torch.float32)


def _readable(x: Tensor) -> Tensor:
    return x if is_readable(x) else x.clone(memory_format=torch.contiguous_format)


def _describe(x: Tensor | None) -> Any:
    layout = (0,) * 7 if x is None else (*x.shape, *x.stride()[:3])
    return runtime.extension().Tensor(runtime.address(x), *layout)


def _describe_call(call: Call, stream: int) -> Any:
    kernels = runtime.extension()
    plan = kernels.Plan(
        *map(runtime.address, (call.queries, call.keys, call.query_bits, call.key_bits, call.cells)),
        *((1, 1, 0) if call.queries is None else call.queries.shape[:3]),
    )
    return kernels.Call(
        *map(_describe, (call.q, call.k, call.v)),
        plan,
        call.q.dtype == torch.bfloat16,
        call.raw_scores,
        call.score_scale,
        call.softcap or 0.0,
        call.q.get_device(),
        stream,
    )
