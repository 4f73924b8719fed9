"""The three arguments of every attention kernel, and how a call fills them."""

from collections import namedtuple
from operator import itemgetter
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from attnmask.core import dropout
from attnmask.core.call import LOG2_E, TENSOR_FIELDS, Call, hides_below
from attnmask.core.plan import Plan
from attnmask.core.residual import SHIFTS
from attnmask.triton_kernels.launch import INTERPRETED, Int64, Strides
from attnmask.triton_kernels.tiles import Tiling, is_sliced

# Slices of a call. The plan's tensors come last and are always contiguous.
tensors_of: Any = itemgetter(slice(len(TENSOR_FIELDS)))
strided_tensors_of: Any = itemgetter(slice(TENSOR_FIELDS.index(Plan._fields[0])))

_PASS_FIELDS = (
    "out",
    "stats",
    "residual",
    # Forward: each split's acc, [splits * B, Hq, Lq, Dv], and its row_max and row_sum, [splits * B, Hq, Lq, 2].
    "split_out",
    "split_stats",
    # Backward. A gradient may be an fp32 buffer of partial sums, with the split as the outer part of its batch.
    "grad_out",
    "grad_lse",
    "records",  # [B, Hq, Lq, RECORD_SIZE]
    "dq",
    "dk",
    "dv",
    "dbias",
    "dtable",
)
if TYPE_CHECKING:
    Pointers = Any
else:  # a call's tensors, then a pass's. A kernel leaves out the code for each that is None.
    Pointers = namedtuple("Pointers", TENSOR_FIELDS + _PASS_FIELDS, defaults=[None] * len(_PASS_FIELDS))


class Sizes(NamedTuple):
    batch: int
    heads: int
    q_len: int
    kv_len: int
    plan_batch: int
    plan_heads: int
    groups: int  # heads / GROUP
    splits: int


class Numbers(NamedTuple):
    scale: float
    scale_log2: float  # turns a score into a base-2 logit
    softcap: float
    keep_scale: float
    keep_threshold: int


class TableLayout(NamedTuple):
    head: Int64
    entry: Int64
    entries: int


class Sharing(NamedTuple):
    """For kernels that hold a bias tile: its batch and heads, and the queries and key lanes that the grid covers."""

    batch: int
    heads: int
    first_query: int
    queries: int
    lanes: int


class Layout(NamedTuple):
    """Run-time numbers. Strides are named after their pointers."""

    size: Sizes
    number: Numbers
    q: Strides
    k: Strides
    v: Strides
    out: Strides
    residual: Strides
    bias: Strides | None
    table: TableLayout | None
    split_out: Strides | None = None
    grad_out: Strides | None = None
    dq: Strides | None = None
    dk: Strides | None = None
    dv: Strides | None = None
    sharing: Sharing | None = None
    end: None = None  # Triton 3.6 loses the constants of nested tuples unless one of the outer tuple's follows them


class Config(NamedTuple):
    """Compile-time choices. None of them follows a length or a batch size but through a few thresholds."""

    DIM: int
    V_DIM: int
    GROUP: int  # query heads that share a tile: row r is token r // GROUP of head r % GROUP
    GROUPS_PER_KV_HEAD: int
    BY_KEY: bool  # whether keys stay put while queries stream past, so that scores are [keys, queries]
    BLOCK_M: int  # rows that stay put
    BLOCK_N: int  # rows of one streamed block
    TESTED_N: int  # and of a tested one
    FIELDS: int  # of the plan; 0 without one
    SPLIT: bool
    FP32: bool
    PIECES: int  # that add up to an operand: see products.py
    SLICED: bool  # whether no operand is held, and products read theirs from memory
    SLICES: int  # programs that then share a tile, each with some of its result's columns
    V_LIKE_K: bool  # whether their strides are the same, so that one set of offsets serves both
    GRAD_LIKE_Q: bool
    RAW: bool
    SOFTCAP: bool
    KEY_BIAS: bool  # whether all of a tile's queries have the same bias
    BIAS_HIDES: float
    TABLE_HIDES: float
    RESIDUAL_SHIFT: int
    HOLD_BIAS: bool = False  # whether one bias tile serves all the batch rows and heads that stream past


def pieces(call: Call) -> int:
    """Three bf16 pieces keep fp32's accuracy. Where the user has switched TF32 on, two exceed what that promises."""
    if call.q.dtype != torch.float32 or INTERPRETED:  # the interpreter multiplies fp32 as it is, and bf16 wrongly
        return 1
    return 2 if torch.backends.cuda.matmul.fp32_precision == "tf32" else 3


def options_key(call: Call) -> tuple[Any, ...]:
    """What decides a launch, beyond the layouts of the strided tensors."""
    plan = None if call.queries is None else call.queries.shape
    return call.q.device, plan, call.cells is None, call[len(TENSOR_FIELDS) :], pieces(call)


def group_size(call: Call) -> int:
    """A plan that differs by head gives the heads of a GQA group different intervals, so they cannot share a tile."""
    per_head = call.queries is not None and call.queries.shape[1] > 1
    return 1 if per_head else call.q.shape[1] // call.k.shape[1]


def _same(a: Strides | None, b: Strides) -> bool:
    return a is not None and all(getattr(x, "value", x) == getattr(y, "value", y) for x, y in zip(a, b, strict=True))


def describe(
    call: Call, out: Tensor, tiling: Tiling, group: int, splits: int, copies: dict[str, Any], by_key: bool = False
) -> tuple[Layout, Config]:
    """`copies` has the strides of the operands that the kernel reads from a copy, and of `grad_out`."""
    q, k, v, bias, table = call.q, call.k, call.v, call.bias, call.table
    batch, heads, q_len, dim = q.shape
    plan_batch, plan_heads, fields = (1, 1, 0) if call.queries is None else call.queries.shape[:3]
    groups, scale = heads // group, float(call.score_scale)
    bias_strides = None if bias is None else Strides.of(bias)
    layout = Layout(
        Sizes(batch, heads, q_len, k.shape[2], plan_batch, plan_heads, groups, splits),
        Numbers(
            scale,
            scale * LOG2_E if call.raw_scores else LOG2_E,
            float(call.softcap or 1),
            float(dropout.keep_scale(call.dropout_p)),
            dropout.keep_threshold(call.dropout_p),
        ),
        Strides.of(q),
        Strides.of(k),
        Strides.of(v),
        Strides.of(out),
        Strides.of_scratch(out.shape, element_bytes=1),
        bias_strides,
        None if table is None else TableLayout(table.stride(0) * (len(table) > 1), table.stride(1), table.shape[1]),
    )
    layout = layout._replace(**copies)
    config = Config(
        DIM=dim,
        V_DIM=v.shape[3],
        GROUP=group,
        GROUPS_PER_KV_HEAD=groups // k.shape[1],
        BY_KEY=by_key,
        BLOCK_M=tiling.block_m,
        BLOCK_N=tiling.block_n,
        TESTED_N=min(tiling.block_n, tiling.tested_n),
        FIELDS=fields,
        SPLIT=splits > 1,
        FP32=q.dtype == torch.float32,
        PIECES=pieces(call),
        SLICED=is_sliced(call),
        SLICES=1,
        V_LIKE_K=not by_key and _same(layout.v, layout.k),
        GRAD_LIKE_Q=by_key and _same(layout.grad_out, layout.q),
        RAW=call.raw_scores,
        SOFTCAP=call.softcap is not None,
        KEY_BIAS=bias_strides is not None and bias_strides.token == 0 and (group == 1 or bias_strides.head == 0),
        BIAS_HIDES=0.0 if bias is None else hides_below(bias.dtype),
        TABLE_HIDES=0.0 if table is None else hides_below(table.dtype),
        RESIDUAL_SHIFT=SHIFTS.get(q.dtype, 0),
    )
    return layout, config
