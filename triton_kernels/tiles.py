"""Tile shapes by card, and how far to split the streamed side. Nothing is tuned at run time."""

from typing import Literal, NamedTuple

from triton import cdiv, next_power_of_2

from attnmask.core.call import Call
from attnmask.core.gpu import GPU
from attnmask.core.plan import TAG

Kernel = Literal["forward", "by_query", "by_key"]


class Tile(NamedTuple):
    queries: int  # rows, which are (token, head) pairs
    keys: int
    warps: int
    stages: int
    registers: int | None = None  # a cap, where the rarely taken tested loop would otherwise cost a resident block

    @property
    def options(self) -> tuple[int, int, int | None]:
        return self.warps, self.stages, self.registers


def _tiles(*rows: tuple[int, ...]) -> dict[Kernel, Tile]:
    return dict(zip(("forward", "by_query", "by_key"), (Tile(*row) for row in rows), strict=True))


# Each table goes by the largest head size that an entry serves. This one fits 99 KiB of shared memory.
HALF = {
    32: _tiles((64, 64, 4, 3), (64, 32, 4, 3), (32, 64, 4, 3)),
    64: _tiles((64, 64, 4, 3), (64, 64, 4, 3), (32, 64, 4, 3)),
    128: _tiles((64, 32, 4, 3), (64, 32, 4, 2), (32, 64, 4, 2)),
    256: _tiles((64, 32, 4, 2), (32, 32, 4, 2), (32, 32, 4, 2)),
    512: _tiles((32, 32, 8, 1), (16, 16, 4, 1), (16, 16, 8, 1)),
}
SINGLE = {
    32: _tiles((64, 32, 4, 3), (64, 32, 4, 3), (32, 64, 4, 2)),
    64: _tiles((64, 32, 4, 2), (64, 32, 4, 2), (16, 64, 4, 2)),
    128: _tiles((64, 32, 4, 3), (64, 32, 4, 3), (32, 32, 8, 3)),
    256: _tiles((32, 32, 8, 3), (32, 32, 8, 3), (32, 32, 8, 3)),
    512: _tiles((16, 16, 8, 2), (16, 16, 8, 2), (16, 16, 8, 2)),
}
# Overrides for 16-bit inputs on cards with more shared memory.
AMPERE = {
    128: _tiles((128, 64, 8, 3), (64, 64, 4, 2), (32, 64, 4, 3)),
    256: _tiles((64, 32, 4, 3), (64, 32, 4, 2), (32, 32, 4, 2)),
}
HOPPER = {
    128: _tiles((128, 64, 8, 3), (128, 64, 8, 3), (64, 128, 8, 3)),
    256: _tiles((128, 64, 8, 2), (128, 32, 8, 3), (64, 64, 8, 2)),
}
HOPPER_SINGLE = {256: _tiles((128, 32, 8, 2), (64, 32, 8, 2), (32, 32, 8, 3))}
# A step of 32 wastes less on short documents.
HOPPER_PACKED = {
    64: _tiles((64, 32, 4, 3, 96), (64, 32, 4, 3, 128), (32, 64, 4, 3, 168)),
    128: _tiles((64, 32, 4, 3, 168), (64, 32, 4, 2, 168), (64, 64, 4, 2)),
}
# The host cannot see the documents. Rows longer than this are taken to hold long ones.
LONGEST_PACKED_ROW = 12288

FEW_QUERIES = 16
MOST_SPLITS = 128
# Streamed elements (tokens x head size) below which a split does not pay for joining the parts.
_LEAST_SPLIT_WORK = 2**15


def _head_class(call: Call) -> int:
    return next(size for size in HALF if size >= max(call.q.shape[3], call.v.shape[3]))


def pick(kernel: Kernel, call: Call, pack: int, gpu: GPU) -> Tile:
    size, rows, kv_len = _head_class(call), call.q.shape[2] * pack, call.k.shape[2]
    table = HALF if call.q.element_size() == 2 else SINGLE
    if table is HALF and gpu.capability == 90:
        tagged = call.queries is not None and call.queries.shape[2] > TAG
        packed = tagged and call.q.shape[2] == kv_len <= LONGEST_PACKED_ROW
        table = HALF | HOPPER | (HOPPER_PACKED if packed else {})
    elif gpu.capability == 90:
        table = SINGLE | HOPPER_SINGLE
    elif table is HALF and gpu.shared_bytes >= 160 * 1024:
        table = HALF | AMPERE
    tile = table[size][kernel]
    if not call.raw_scores or call.seed is not None:
        tile = tile._replace(registers=None)
    if kernel != "by_key" and rows <= FEW_QUERIES < tile.queries:
        return tile._replace(queries=FEW_QUERIES, warps=4)
    if kernel != "by_key" and rows <= 64 < tile.queries:
        return tile._replace(queries=64, warps=4)
    return tile


def splits(programs: int, streamed: int, call: Call, tile_is_thin: bool, gpu: GPU) -> int:
    """Into how many parts to cut the streamed side so that the card is full, from shapes alone.

    A thin tile waits on memory, so it takes several programs on each processor to keep that busy.
    """
    wanted = gpu.sms * (4 if tile_is_thin else 1) // programs
    return max(1, min(wanted, streamed * call.q.shape[3] // _LEAST_SPLIT_WORK, MOST_SPLITS))


def window_tile(call: Call, backward: bool) -> Tile | None:
    """The tile for many small windows that share a bias; None if the call is not of that kind."""
    batch, heads, q_len, _ = call.q.shape
    kv_len, single = call.k.shape[2], call.q.element_size() == 4
    shared_bias = call.table is not None if call.bias is None else call.bias.shape[0] == 1 < call.bias.shape[2]
    if not shared_bias or batch < 8 or heads != call.k.shape[1] or _head_class(call) > 32 or q_len <= FEW_QUERIES:
        return None
    if not backward:  # beyond this, a whole row of the bias no longer fits the registers beside the scores
        return Tile(64, 64 if kv_len <= 64 else 128, 4, 2 if single else 3) if kv_len <= 128 else None
    if max(q_len, kv_len) > 1024:
        return None
    return Tile(64, 64, 4, 2) if single or q_len <= 64 else Tile(128, 64, 8, 3)


def bias_gradient_tile(call: Call) -> Tile:
    row_bytes = _head_class(call) * call.q.element_size()
    return Tile(64, 64, 4, 2) if row_bytes <= 128 else Tile(32, 32, 4, 2) if row_bytes <= 512 else Tile(16, 16, 4, 1)


def shares(tiles: int, members: int, gpu: GPU) -> int:
    """Among how many programs to share out the batch rows and heads that stream past one bias tile."""
    return max(1, min(cdiv(8 * gpu.sms, tiles), members // 4))


def joined_rows(dim: int, few: bool = False) -> int:
    """The rows that one program takes when it joins a split's parts. Few rows are spread over more programs."""
    return 4 if few else min(64, 2048 // next_power_of_2(dim))
