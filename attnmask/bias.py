"""What `bias=` takes: a tensor, or a `RelativeBias`, which is looked up in a small table and so takes linear memory."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from attnmask.core.checks import check_logits
from attnmask.core.errors import require_4d, require_tensor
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
        promoted = whole(table).to(torch.promote_types(table.dtype, torch.float32))
        return cls(promoted.T.index_select(1, bucket), q_index, k_index)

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


Bias = Tensor | RelativeBias | tuple[RelativeBias | Tensor | None, ...] | None


def check_bias(bias: Bias, q: Tensor, k: Tensor) -> tuple[Tensor | None, RelativeBias | None]:
    dense, relative = None, None
    for term in bias if isinstance(bias, (tuple, list)) else (bias,):
        if isinstance(term, Tensor) and dense is None:
            dense = term
            _check_dense_bias(term, q, k)
        elif isinstance(term, RelativeBias) and relative is None:
            relative = term
            _check_relative_bias(term, q, k)
        elif term is not None:
            raise TypeError(
                f"bias must be a tensor, a RelativeBias or a tuple with one of each, got a surplus "
                f"{type(term).__name__}. Add tensors together first."
            )
    return dense, relative


def _check_dense_bias(bias: Tensor, q: Tensor, k: Tensor) -> None:
    check_logits("bias", bias, q)
    require_4d("bias", bias)
    full = [*q.shape[:3], k.shape[2]]
    if any(size != wanted and size != 1 for size, wanted in zip(bias.shape, full, strict=True)):
        raise ValueError(
            f"bias {list(bias.shape)} does not broadcast to [batch, heads, queries, keys] = {full}. Give each axis "
            "that size or 1, with no padding; the keys include cached tokens."
        )


def _check_relative_bias(bias: RelativeBias, q: Tensor, k: Tensor) -> None:
    table = bias.table
    check_logits("The RelativeBias's table", table, q)
    if table.dim() != 2 or table.shape[1] == 0 or (table.shape[0] != q.shape[1] and table.shape[0] != 1):
        raise ValueError(
            f"The RelativeBias's table must be [{q.shape[1]} or 1, entries], got {list(table.shape)}. "
            "If its heads come last, pass table.T."
        )
    for name, index, length in (("q_index", bias.q_index, q.shape[2]), ("k_index", bias.k_index, k.shape[2])):
        require_tensor(name, index)
        if index.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"{name} must be int32 or int64, got {index.dtype}.")
        if index.dim() != 1 or index.shape[0] != length or index.device != q.device:
            raise ValueError(
                f"{name} must be [{length}] on {q.device}, got {list(index.shape)} on {index.device}. "
                "Build the RelativeBias for this call's lengths."
            )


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
    power = 2 ** int(math.log2(heads))
    head = torch.arange(heads, dtype=torch.float32, device=device)
    return torch.exp2(torch.where(head < power, head + 1, head - power + 0.5) * (-8 / power))
