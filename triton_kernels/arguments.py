"""The three arguments of every attention kernel, and how a call fills them."""

from typing import Any, Final, NamedTuple

import torch
from torch import Tensor

from attnmask.core import dropout
from attnmask.core.call import LOG2_E, Call, hides_below
from attnmask.core.residual import SHIFTS
from attnmask.triton_kernels.launch import Int64, Strides
from attnmask.triton_kernels.tiles import Tile

# How many of a call's arguments are tensors, and how many come before the plan's, which are always contiguous.
CALL_TENSORS: Final = 14
STRIDED_TENSORS: Final = 9


class Pointers(NamedTuple):
    """A call's tensors, then a pass's. A kernel leaves out the code for each that is None."""

    q: Any
    k: Any
    v: Any
    bias: Any
    table: Any
    sinks: Any
    q_index: Any
    k_index: Any
    seed: Any
    queries: Any
    keys: Any
    query_bits: Any
    key_bits: Any
    cells: Any
    out: Any
    stats: Any
    residual: Any
    # Forward: each split's weighted values, [splits * B, Hq, Lq, Dv], and its ROW_MAX and sum, [splits * B, Hq, Lq, 2].
    split_out: Any = None
    split_stats: Any = None
    # Backward. A gradient may be an fp32 buffer of partial sums, with the split as the outer part of its batch.
    grad_out: Any = None
    grad_lse: Any = None
    records: Any = None  # [B, Hq, Lq, RECORD_SIZE]
    dq: Any = None
    dk: Any = None
    dv: Any = None
    dbias: Any = None
    dtable: Any = None


class Sizes(NamedTuple):
    batch: int
    heads: int
    q_len: int
    kv_len: int
    plan_batch: int
    plan_heads: int
    packs: int  # heads / PACK
    splits: int


class Numbers(NamedTuple):
    scale: float
    unit: float  # turns a difference of scores into a power of two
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
    PACK: int  # query heads that share a tile: row r is token r // PACK of head r % PACK
    PACKS_PER_KV_HEAD: int
    BY_KEY: bool  # whether keys stay put while queries stream past, so that tiles are [keys, queries]
    OWN: int  # rows that stay put
    STREAMED: int  # rows of one step
    FIELDS: int  # of the plan; 0 without one
    SPLIT: bool
    SLICED: bool  # whether no operand is held, and products read theirs from memory
    RAW: bool
    SOFTCAP: bool
    KEY_BIAS: bool  # whether all of a tile's queries have the same bias
    BIAS_HIDES: float
    TABLE_HIDES: float
    PRECISION: str
    RESIDUAL_SHIFT: int
    HOLD_BIAS: bool = False  # whether one bias tile serves all the batch rows and heads that stream past
    ONE_QUERY_TILE: bool = False
    ONE_KEY_TILE: bool = False


def precision(call: Call) -> str:
    """fp32 takes three tensor-core products, which keeps its accuracy, unless the user has switched TF32 on."""
    if call.q.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision != "tf32":
        return "tf32x3"
    return "tf32"


def options_key(call: Call) -> tuple[Any, ...]:
    """What decides a launch, beyond the layouts of the strided tensors."""
    plan = None if call.queries is None else call.queries.shape
    return (
        call.q.device,
        plan,
        call.cells is None,
        call.training,
        call.scale,
        call.softcap,
        call.dropout_p,
        precision(call),
    )


def packed_heads(call: Call) -> int:
    """A plan that differs by head gives the heads of a group different intervals, so they cannot share a tile."""
    per_head = call.queries is not None and call.queries.shape[1] > 1
    return 1 if per_head else call.q.shape[1] // call.k.shape[1]


def describe(
    call: Call, out: Tensor, tile: Tile, pack: int, splits: int, by_key: bool = False
) -> tuple[Layout, Config]:
    q, k, v, bias, table = call[:5]
    batch, heads, q_len, dim = q.shape
    plan_batch, plan_heads, fields = (1, 1, 0) if call.queries is None else call.queries.shape[:3]
    packs, scale = heads // pack, float(call.score_scale)
    bias_strides = None if bias is None else Strides.of(bias)
    layout = Layout(
        Sizes(batch, heads, q_len, k.shape[2], plan_batch, plan_heads, packs, splits),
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
    config = Config(
        DIM=dim,
        V_DIM=v.shape[3],
        PACK=pack,
        PACKS_PER_KV_HEAD=packs // k.shape[1],
        BY_KEY=by_key,
        OWN=tile.keys if by_key else tile.queries,
        STREAMED=tile.queries if by_key else tile.keys,
        FIELDS=fields,
        SPLIT=splits > 1,
        SLICED=q.element_size() == 4 and max(dim, v.shape[3]) > 64,
        RAW=call.raw_scores,
        SOFTCAP=call.softcap is not None,
        KEY_BIAS=bias_strides is not None and bias_strides.token == 0 and (pack == 1 or bias_strides.head == 0),
        BIAS_HIDES=0.0 if bias is None else hides_below(bias.dtype),
        TABLE_HIDES=0.0 if table is None else hides_below(table.dtype),
        PRECISION=precision(call),
        RESIDUAL_SHIFT=SHIFTS.get(q.dtype, 0),
    )
    return layout, config
