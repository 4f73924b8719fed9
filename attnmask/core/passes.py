"""Runs a pass on the chosen backend, and does the little work that is the same for all of them."""

from itertools import compress

import torch
from torch import Tensor

from attnmask.core import dispatch
from attnmask.core.call import LOG2_E, LOG2_SUM, LSE, ROW_MAX, Call, Needs, Outputs, Saved, accumulator_dtype
from attnmask.core.limits import check_sizes
from attnmask.core.plan import Plan


def _as_kernels_expect(call: Call) -> Call:
    if call.sinks is not None:
        call = call._replace(sinks=call.sinks.to(accumulator_dtype(call.q.dtype)).contiguous())
    if call.q_index is not None and call.k_index is not None:
        call = call._replace(q_index=call.q_index.contiguous(), k_index=call.k_index.contiguous())
    for name in Plan._fields:
        tensor = getattr(call, name)
        if tensor is None:
            break
        if not tensor.is_contiguous():
            call = call._replace(**{name: tensor.contiguous()})
    return call


def forward(call: Call) -> Outputs:
    check_sizes(call.q, call.k)
    if call.table is not None and call.table.is_cpu:
        _check_table_indices(call.table, call.q_index, call.k_index)
    return dispatch.backend_for(call, backward=False).forward(_as_kernels_expect(call))


def backward(call: Call, saved: Saved, needs: Needs) -> list[Tensor]:
    """The needed gradients, in the order of `Needs`."""
    out, stats, residual, grad_out, grad_lse = saved
    residual = residual.contiguous() if residual is not None and residual.shape[3] else None
    saved = Saved(out, stats.contiguous(), residual, grad_out, None if grad_lse is None else grad_lse.contiguous())
    # A bias that is the same for all keys moves the LSE and the sink's weight only, so its gradient needs no pairs.
    row_bias = call.bias is not None and needs.bias and call.bias.shape[3] == 1
    paired = needs._replace(bias=False, sinks=call.sinks is not None) if row_bias else needs
    found = dispatch.backend_for(call, backward=True).backward(_as_kernels_expect(call), saved, paired)
    by_rows: dict[str, Tensor] = {}
    if needs.sinks or row_bias:
        empty = stats[:, :, LOG2_SUM] == torch.inf
        to_sinks = stats.new_zeros(empty.shape)
        to_lse = to_sinks if grad_lse is None else grad_lse
        if call.sinks is not None:
            to_sinks = _sink_weights(call, call.sinks[:, None], stats) * to_lse.where(empty, -found.delta)
            to_sinks = to_sinks.where(call.sinks[:, None] != -torch.inf, 0)
            by_rows["sinks"] = to_sinks.sum((0, 2)).to(call.sinks.dtype)
        if call.bias is not None and row_bias:
            by_row = (to_lse - to_sinks).masked_fill(empty, 0)[..., None]
            by_rows["bias"] = by_row.sum_to_size(call.bias.shape).to(call.bias.dtype).contiguous()
    return [by_rows[name] if name in by_rows else getattr(found, name) for name in compress(Needs._fields, needs)]


def _sink_weights(call: Call, sinks: Tensor, stats: Tensor) -> Tensor:
    weights = (sinks - stats[:, :, LSE]).exp()
    if call.raw_scores:
        return weights
    row_max, log2_sum = stats[:, :, ROW_MAX], stats[:, :, LOG2_SUM]  # beside a huge bias, the LSE has lost the sum
    return weights.where((sinks > row_max) | (log2_sum == torch.inf), ((sinks - row_max) * LOG2_E - log2_sum).exp2())


def _check_table_indices(table: Tensor, q_index: Tensor | None, k_index: Tensor | None) -> None:
    if q_index is not None and k_index is not None and q_index.numel() and k_index.numel():
        first, last = int(q_index.min()) + int(k_index.min()), int(q_index.max()) + int(k_index.max())
        if first < 0 or last >= table.shape[1]:
            raise ValueError(
                f"q_index + k_index runs from {first} to {last}, but the RelativeBias's table has "
                f"{table.shape[1]} entries. Check the table against the window size or the lengths."
            )
