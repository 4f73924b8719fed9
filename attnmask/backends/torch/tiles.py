"""Walks the tiles of the score matrix that hold an allowed pair.

To know which those are, the host reads the plan. While a CUDA graph is recorded it may not, and each replay may bring
another plan, so then every tile is visited and tested.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from attnmask.core import gpu
from attnmask.core.call import Call
from attnmask.core.plan import HI, LO, SOLID, Plan, allowed_pairs

# A thread's share of a tile: enough to hide the cost of launching a dozen operations, few enough to stay in cache.
_TILE_ELEMENTS = 2**19
_MIN_KEYS = 256


class Strip(NamedTuple):
    """Some queries of some batch rows, and the keys that they can reach."""

    rows: slice
    queries: slice
    plan: Plan | None  # for these rows
    start: int
    end: int
    open_start: int  # every query sees every key from here
    open_end: int  # to here
    width: int
    blind: bool  # the host may not read the plan

    @property
    def place(self) -> tuple[slice, slice, slice]:
        return self.rows, slice(None), self.queries

    def dead_queries(self) -> Tensor | None:
        if self.plan is None or self.open_start < self.open_end:
            return None
        dead = self.plan.queries[:, :, HI, self.queries, None] == 0
        return dead if self.blind or dead.any() else None


class Tile(NamedTuple):
    keys: slice
    tested: slice = slice(0)  # the columns that may hold a hidden pair
    allowed: Tensor | None = None  # for those, [rows|1, heads|1, queries|1, keys]
    unseen: Tensor | None = None  # [rows|1, KV heads|1, keys, 1]: keys that may hold NaN; None if there are none


def strips(call: Call) -> Iterator[Strip]:
    batch, heads, q_len, _ = call.q.shape
    kv_len, plan = call.k.shape[2], call.plan
    if not (batch and heads and q_len and kv_len):
        return
    budget = _TILE_ELEMENTS * min(torch.get_num_threads(), 16) if call.q.is_cpu else _TILE_ELEMENTS * 64
    blind = gpu.driver.is_capturing(call.q.device)
    reach, moving = (kv_len, False) if plan is None or blind else _character(plan)
    if moving:  # a strip then visits about `height` keys more than its queries need, so short documents get low ones
        height = 64 if reach < 512 else 128 if reach < 2048 else 256
    else:
        height = max(128, budget // (heads * min(kv_len, 512)))
    height = -(-q_len // -(-q_len // height))  # strips of equal height
    per_key = heads * height + call.k.shape[1] * call.k.shape[3]  # its scores, and its widened or gathered copy
    together = max(1, min(batch, budget // (per_key * min(kv_len, 2 * reach + height))))
    width = max(_MIN_KEYS, budget // (together * per_key))
    for first_row in range(0, batch, together):
        rows = slice(first_row, min(batch, first_row + together))
        part = None if plan is None else _plan_rows(plan, rows)
        ranges = [(0, kv_len, 0, 0)] * -(-q_len // height) if part is None or blind else _ranges(part, height)
        for first, bounds in zip(range(0, q_len, height), ranges, strict=True):
            if bounds[0] < bounds[1]:
                yield Strip(rows, slice(first, min(q_len, first + height)), part, *bounds, width, blind)


def _character(plan: Plan) -> tuple[int, bool]:
    """The mean length of the queries' intervals, and whether they move along with the queries."""
    ends = plan.queries[:, :, LO : HI + 1]
    travel = ends.amax(3) - ends.masked_fill(ends[:, :, HI:] == 0, plan.keys.shape[3]).amin(3)
    return math.ceil(ends.diff(dim=2).float().mean()), 4 * int(travel.max()) > ends.shape[3]


def _plan_rows(plan: Plan, rows: slice) -> Plan:
    count = len(plan.queries)
    if count == 1:
        return plan
    index = rows if rows.stop <= count else torch.arange(rows.start, rows.stop, device=plan.queries.device) % count
    return Plan._make(None if tensor is None else tensor[index] for tensor in plan)


def _ranges(plan: Plan, height: int) -> list[tuple[int, int, int, int]]:
    """For each strip, the union of its queries' intervals and the part that all of them see whole."""
    queries, kv_len = plan.queries.flatten(0, 1), plan.keys.shape[3]
    lo, hi = queries[:, LO], queries[:, HI]
    open_hi = hi * queries[:, SOLID] if queries.shape[1] > SOLID else hi
    negated = torch.stack([-lo.masked_fill(hi == 0, kv_len), hi, lo, -open_hi]).amax(1)
    maxima = pad(negated, (0, -negated.shape[1] % height), value=-kv_len).unflatten(1, (-1, height)).amax(2)
    return [(-start, end, open_start, -open_end) for start, end, open_start, open_end in maxima.T.tolist()]


def tiles(strip: Strip, kv_heads: int) -> Iterator[Tile]:
    for first in range(strip.start, strip.end, strip.width):
        last = min(strip.end, first + strip.width)
        if strip.plan is None or (strip.open_start <= first and last <= strip.open_end):
            yield Tile(slice(first, last))
        elif (tile := _tested_tile(strip, strip.plan, first, last, kv_heads)) is not None:
            yield tile


def _tested_tile(strip: Strip, plan: Plan, first: int, last: int, kv_heads: int) -> Tile | None:
    """Trimmed to the keys that are seen; None if none are."""
    records = plan.queries[..., strip.queries]
    # Queries are alike under a key mask.
    alike = not strip.blind and plan.cells is None and torch.equal(records, records[..., :1].expand_as(records))
    bounds = (strip.queries.start, strip.queries.start + 1 if alike else strip.queries.stop), (first, last)
    allowed = allowed_pairs(plan, *(torch.arange(*ends, device=plan.queries.device) for ends in bounds))
    seen = allowed.view(torch.uint8).amax(2)
    if seen.shape[1] > 1:
        seen = seen.unflatten(1, (kv_heads, -1)).amax(2)
    kept, unseen = slice(0, last - first), None
    if strip.blind:
        return Tile(slice(first, last), kept, allowed, seen[..., None] == 0)
    if not seen.all():
        if (kept := _extent(seen.amax((0, 1)))).start == kept.stop:
            return None
        unseen = None if seen[..., kept].all() else seen[..., kept, None] == 0
    allowed = allowed[..., kept]
    tested = _extent(allowed.view(torch.uint8).amin((0, 1, 2)) == 0)
    return Tile(slice(first + kept.start, first + kept.stop), tested, allowed[..., tested], unseen)


def _extent(flags: Tensor) -> slice:
    found = flags.nonzero()
    return slice(int(found[0]), int(found[-1]) + 1) if len(found) else slice(0, 0)
