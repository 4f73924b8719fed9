"""`RelativeBias`: a bias that is looked up in a small table, so that its memory is linear in length."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from attnmask.core.errors import require_tensor
from attnmask.core.library import whole


@dataclass(frozen=True, eq=False)
class RelativeBias:
    """`bias[h, i, j] = table[h, q_index[i] + k_index[j]]`, differentiable in `table`.

    `table` is `[H|1, N]` with any strides; `q_index` is `[Lq]` and `k_index` is `[Lk]`. A sum outside the table
    raises on the CPU; on a GPU, where a check would stall the host, it reads the nearest end of the table.
    """

    table: Tensor
    q_index: Tensor
    k_index: Tensor

    @classmethod
    def window(cls, table: Tensor, size: Sequence[int]) -> "RelativeBias":
        """For a 2D or 3D window of `size`, row-major: `table` is `[H, prod(2 * size - 1)]`, by key minus query."""
        cell, centre = _window_cells(table, size, entries_axis=1)
        return cls(table, centre - cell, cell)

    @classmethod
    def swin(cls, table: Tensor, size: Sequence[int]) -> "RelativeBias":
        """As `window`, in Swin's convention: `table` is `[prod(2 * size - 1), H]`, by query minus key."""
        cell, centre = _window_cells(table, size, entries_axis=0)
        return cls(table.T, cell, centre - cell)

    @classmethod
    def t5(
        cls,
        table: Tensor,
        q_len: int,
        kv_len: int,
        *,
        bidirectional: bool = True,
        max_distance: int = 128,
        q_offset: int | Tensor | None = None,
    ) -> "RelativeBias":
        """T5's buckets: `table` is its embedding's weight, `[buckets, H]`. By default the queries are the last keys."""
        require_tensor("table", table)
        buckets = table.shape[0] // 2 if bidirectional else table.shape[0]
        exact = buckets // 2
        if table.dim() != 2 or exact < 1 or max_distance <= exact:
            raise ValueError(
                f"table must be [buckets, heads], with fewer exact buckets than max_distance={max_distance} and at "
                f"least one, got shape {list(table.shape)}. Pass the weight of T5's relative_attention_bias."
            )
        ahead, q_index, k_index = _key_minus_query(q_len, kv_len, q_offset, table.device)
        distance = ahead.abs() if bidirectional else (-ahead).clamp_min(0)
        growth = (distance.clamp_min(exact).float() / exact).log() / math.log(max_distance / exact)
        far = (exact + (growth * (buckets - exact)).long()).clamp_max(buckets - 1)
        bucket = torch.where(distance < exact, distance, far)
        if bidirectional:
            bucket = bucket + buckets * (ahead > 0)
        # Thousands of distances share the last bucket, so their gradients must be summed in at least fp32.
        wide = whole(table).to(torch.promote_types(table.dtype, torch.float32))
        return cls(wide.T.index_select(1, bucket), q_index, k_index)

    @classmethod
    def alibi(
        cls,
        slopes: Tensor | int,
        q_len: int,
        kv_len: int,
        *,
        q_offset: int | Tensor | None = None,
        device: torch.device | str | None = None,
    ) -> "RelativeBias":
        """ALiBi, `-slopes[h] * |key - query|`. `slopes` is `[H]`, or a number of heads for the paper's slopes."""
        if not isinstance(slopes, Tensor):
            slopes = _alibi_slopes(slopes, device)
        if slopes.dim() != 1:
            raise ValueError(f"slopes must be [heads], got shape {list(slopes.shape)}.")
        slopes = whole(slopes).to(device=device, dtype=torch.promote_types(slopes.dtype, torch.float32))
        ahead, q_index, k_index = _key_minus_query(q_len, kv_len, q_offset, slopes.device)
        return cls(-slopes[:, None] * ahead.abs(), q_index, k_index)

    def to_dense(self) -> Tensor:
        """The bias as `[1, H|1, Lq, Lk]`."""
        index = self.q_index.long()[:, None] + self.k_index.long()
        return self.table[None, :, index.clamp(0, self.table.shape[1] - 1)]


torch.export.register_dataclass(RelativeBias, serialized_type_name="attnmask.RelativeBias")
torch.serialization.add_safe_globals([RelativeBias])


def _window_cells(table: Tensor, size: Sequence[int], entries_axis: int) -> tuple[Tensor, int]:
    """Each token's place in the grid of displacements, and the place of displacement 0."""
    require_tensor("table", table)
    if not isinstance(size, (tuple, list)) or not size or any(side < 1 for side in size):
        raise ValueError(f"size must give the window's sides, such as (7, 7) or (2, 7, 7), got {size!r}.")
    entries = math.prod([2 * side - 1 for side in size])
    if table.dim() != 2 or table.shape[entries_axis] != entries:
        raise ValueError(
            f"A window of {tuple(size)} has {entries} displacements, but table has shape {list(table.shape)}. "
            f"RelativeBias.window takes [heads, {entries}] and RelativeBias.swin takes [{entries}, heads]."
        )
    cell = torch.zeros(1, dtype=torch.int32, device=table.device)
    for side in size:
        cell = (cell[:, None] * (2 * side - 1) + torch.arange(side, dtype=torch.int32, device=table.device)).flatten()
    return cell, entries // 2


def _key_minus_query(
    q_len: int, kv_len: int, q_offset: int | Tensor | None, device: torch.device
) -> tuple[Tensor, Tensor, Tensor]:
    """Every difference of positions that occurs, and the two indices into that list."""
    if isinstance(q_offset, Tensor) and q_offset.numel() != 1:
        raise ValueError(f"A RelativeBias has one q_offset for all rows, got shape {list(q_offset.shape)}.")
    first = kv_len - q_len if q_offset is None else q_offset
    ahead = (torch.arange(-q_len, kv_len + 1, device=device) - first).flatten()
    q_index = torch.arange(q_len, 0, -1, dtype=torch.int32, device=device)
    return ahead, q_index, torch.arange(kv_len, dtype=torch.int32, device=device)


def _alibi_slopes(heads: int, device: torch.device | str | None) -> Tensor:
    """Powers of two down to 1/256; heads beyond a power of two take the slopes in between."""
    whole = 2 ** int(math.log2(heads))
    head = torch.arange(heads, dtype=torch.float32, device=device)
    return torch.exp2(torch.where(head < whole, head + 1, head - whole + 0.5) * (-8 / whole))
