"""One checked attention call, as the ops and the backends see it, and the tensors that it produces."""

from typing import NamedTuple

import torch
from torch import Tensor

from attnmask.core.plan import Plan
from attnmask.core.residual import SHIFTS
from attnmask.core.schema import alternatives

# The rows of `stats`, [B, Hq, 3, Lq]. The backward pass recomputes a weight as
# `exp2((score - ROW_MAX) * scale_log2 - LOG2_SUM)`; one rounded LSE would lose the sum beside a huge maximum.
# A query that sees no key has ROW_MAX 0, LOG2_SUM +inf and an LSE of -inf, or of its sink.
LSE, ROW_MAX, LOG2_SUM = range(3)
STAT_ROWS = 3
LOG2_E = 1.4426950408889634
# Up to this base-2 logit, rounding `ROW_MAX * scale_log2` moves a weight by under 2 ** -16, so 16-bit kernels take
# scale and shift in one FMA. Beyond it they subtract first.
HUGE_LOGIT = 256.0

Outputs = tuple[Tensor, Tensor, Tensor]


class Call(NamedTuple):
    """The arguments of `torch.ops.attnmask._fwd`, whose schema is written from these annotations.

    The order is the tensors that `Needs` names, other tensors, options. Exported programs hold the names.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor | None
    table: Tensor | None
    sinks: Tensor | None
    q_index: Tensor | None
    k_index: Tensor | None
    seed: Tensor | None
    queries: Tensor | None
    keys: Tensor | None
    query_bits: Tensor | None
    key_bits: Tensor | None
    cells: Tensor | None
    scale: float | None
    softcap: float | None
    dropout_p: float
    backend: str | None
    training: bool = False  # whether a backward pass may follow
    local: bool = True  # False if the mask has neither segments nor a short window. It guides tilings, never results.

    @property
    def plan(self) -> Plan | None:
        if self.queries is None or self.keys is None:
            return None
        return Plan(self.queries, self.keys, self.query_bits, self.key_bits, self.cells)

    @property
    def may_be_local(self) -> bool:
        """Whether the plan's intervals may be much shorter than the row."""
        return self.local and self.queries is not None

    @property
    def score_scale(self) -> float:
        return self.q.shape[3] ** -0.5 if self.scale is None else self.scale

    @property
    def raw_scores(self) -> bool:
        """Whether backends keep a score, and ROW_MAX, as the bare `q . k`, with `scale_log2 = scale * log2(e)`.

        Otherwise a score is the whole logit and `scale_log2 = log2(e)`.
        """
        return self.bias is None and self.table is None and self.softcap is None and self.score_scale > 1e-30


TENSOR_FIELDS = tuple(name for name, kind in Call.__annotations__.items() if Tensor in alternatives(kind))


class Needs(NamedTuple):
    """Which gradients a backward pass must produce."""

    q: bool
    k: bool
    v: bool
    bias: bool
    table: bool
    sinks: bool


class Saved(NamedTuple):
    """What a backward pass gets beyond the call. `out` and `grad_out` have any strides; the rest are contiguous."""

    out: Tensor
    stats: Tensor
    residual: Tensor | None
    grad_out: Tensor
    grad_lse: Tensor | None


class Gradients(NamedTuple):
    """A backend's results. Those not needed may be None; q, k and v come from `torch.empty_like`.

    A logit's gradient is `weight * (grad_out . v - delta)`. Where one key has all the weight (LOG2_SUM is 0), that
    product and the `out . grad_out` in delta are equal, and a backend drops both: their difference is only rounding.
    """

    # [B, Hq, Lq], in the dtype of `stats`: `out . grad_out - grad_lse`. Read only where `needs.sinks`, and
    # only for queries that see a key.
    delta: Tensor | None
    q: Tensor | None = None
    k: Tensor | None = None
    v: Tensor | None = None
    bias: Tensor | None = None
    table: Tensor | None = None


def accumulator_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def hides_below(dtype: torch.dtype) -> float:
    """A bias below this value hides its pair."""
    return torch.finfo(dtype).min / 2


def new_out(q: Tensor, v: Tensor) -> Tensor:
    """Unwritten, in q's memory order."""
    if v.shape[3] == q.shape[3]:
        return torch.empty_like(q)
    order = [*sorted(range(3), key=lambda axis: -q.stride()[axis]), 3]
    return torch.empty_permuted((*q.shape[:3], v.shape[3]), order, dtype=q.dtype, device=q.device)


def new_outputs(call: Call) -> Outputs:
    """Unwritten `out`, `stats` and the residual of `out`, which has no columns where it is of no use."""
    q, v = call.q, call.v
    batch, heads, q_len, _ = q.shape
    columns = v.shape[3] if call.training and q.dtype in SHIFTS else 0
    return (
        new_out(q, v),
        q.new_empty(batch, heads, STAT_ROWS, q_len, dtype=accumulator_dtype(q.dtype)),
        q.new_empty(batch, heads, q_len, columns, dtype=torch.int8),
    )
