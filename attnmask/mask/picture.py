"""Pictures of masks. Pairs are counted from the plan, so no picture builds the dense mask."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.nn.functional import pad

from attnmask.core.plan import ALT, HI, LO, TAG, WORD, Plan, allowed_pairs

_MAX_SIDE = 40
_MAX_PICTURES = 4
_PAIRS = ("· ", "■ ")
_SHADES = ("· ", "░░", "▒▒", "▓▓", "██")


def draw(plan: Plan) -> list[str]:
    """Queries run down and keys across. Beyond 40 tokens a cell is shaded, and only an empty cell is a dot."""
    batch, heads = plan.shape[:2]
    if plan.keys.is_meta or is_fake(plan.keys) or 0 in plan.shape:
        return []
    cell = cell_size(plan, _MAX_SIDE)
    glyphs = _PAIRS if cell == (1, 1) else _SHADES
    lines = []
    if cell != (1, 1):
        lines.append(f"A cell is {cell[0]} x {cell[1]} pairs; allowed: · none, ░ ▒ ▓ some to most, █ all")
    for at in range(min(batch * heads, _MAX_PICTURES)):
        row, head = divmod(at, heads)
        if batch * heads > 1:
            lines.append(f"row {row}, head {head}:" if heads > 1 else f"row {row}:")
        fraction = allowed_fractions(plan, row, head, cell)
        levels = ((fraction * (len(glyphs) - 2)).ceil() + (fraction == 1)).long()
        lines += ["".join(glyphs[level] for level in line).rstrip() for line in levels.tolist()]
    if batch * heads > _MAX_PICTURES:
        lines.append(f"and {batch * heads - _MAX_PICTURES} more")
    return lines


def cell_size(plan: Plan, max_side: int) -> tuple[int, int]:
    """The fewest queries and keys to a cell that keep a picture within `max_side` cells each way."""
    return math.ceil(plan.shape[2] / max_side), math.ceil(plan.shape[3] / max_side)


def allowed_fractions(plan: Plan, row: int, head: int, cell: tuple[int, int]) -> Tensor:
    """The exact fraction of allowed pairs in each cell, fp64 `[bands, columns]`. A band is a line of cells."""
    return torch.stack(list(band_fractions(plan, row, head, cell)))


def band_fractions(
    plan: Plan, row: int, head: int, cell: tuple[int, int], bands: list[int] | None = None
) -> Iterator[Tensor]:
    (q_len, kv_len), (height, width) = plan.shape[2:], cell
    plan = Plan(*(tensor[row : row + 1, head : head + 1].cpu() for tensor in plan if tensor is not None))
    count = _rule_counter(plan, width) if plan.query_bits is None else _bit_counter(plan, width)
    widths = _sum_by_column(torch.ones(kv_len, dtype=torch.float64), width)
    firsts = range(0, q_len, height) if bands is None else [band * height for band in bands]
    spans = [(first, min(first + height, q_len)) for first in firsts]
    return (count(first, last) / ((last - first) * widths) for first, last in spans)


def _sum_by_column(by_key: Tensor, width: int) -> Tensor:
    return pad(by_key, (0, -len(by_key) % width)).view(-1, width).sum(1)


def _bit_counter(plan: Plan, width: int) -> Callable[[int, int], Tensor]:
    """A function that counts, by column, the pairs of the queries from `first` to `last`."""
    keys = torch.arange(plan.keys.shape[3])

    def count(first: int, last: int) -> Tensor:
        chunks = torch.arange(first, last).split(WORD)
        by_key = (allowed_pairs(plan, queries, keys)[0, 0].sum(0) for queries in chunks)
        return _sum_by_column(sum(by_key, torch.zeros_like(keys)), width)

    return count


def _rule_counter(plan: Plan, width: int) -> Callable[[int, int], Tensor]:
    """As `_bit_counter`. With the keys sorted by tag, each of a query's tags gives it one run of them."""
    queries, keys = plan.queries[0, 0].long(), plan.keys[0, 0].long()
    fields, kv_len = keys.shape
    key_tags = keys[TAG] if fields > TAG else torch.zeros_like(keys[LO])
    query_tags = queries[TAG :: ALT - TAG] if fields > TAG else torch.zeros_like(queries[:1])
    members, order = (key_tags * (kv_len + 1) + torch.arange(kv_len)).sort()
    starts, ends = (torch.searchsorted(members, query_tags * (kv_len + 1) + queries[end]) for end in (LO, HI))
    counted = ends > starts
    counted[1:] &= query_tags[1:] != query_tags[0]
    column = order // width

    def count(first: int, last: int) -> Tensor:
        by_column = order.new_zeros(math.ceil(kv_len / width))
        start, end = (bound[:, first:last][counted[:, first:last]] for bound in (starts, ends))
        if not len(start):
            return by_column
        low, high = int(start.min()), int(end.max())
        steps = (start - low).bincount(minlength=high - low + 1) - (end - low).bincount()
        return by_column.index_add_(0, column[low:high], steps.cumsum(0)[:-1])

    return count
