"""The caches of `flash_attn_with_kvcache`: where a sequence's slots lie, and how new tokens get there."""

from typing import NamedTuple

import torch
from torch import Tensor

from attnmask.core.call import accumulator_dtype
from attnmask.core.errors import require
from attnmask.flash_attn.arguments import per_sequence, require_axes, require_integers

PAGED_AXES = ("pages", "page size", "heads", "head size")


def gather_pages(cache: Tensor, pages: Tensor) -> Tensor:
    """A copy of each sequence's pages, `[B, slots, H, D]`: the kernels read no page table."""
    return cache[pages].flatten(1, 2)


def check_block_table(block_table: Tensor, batch: int, device: torch.device) -> Tensor:
    require_integers("block_table", block_table, device)
    if block_table.dim() != 2 or block_table.shape[0] != batch:
        raise ValueError(f"block_table must be [{batch}, pages of a sequence], got shape {list(block_table.shape)}.")
    return block_table


def used_pages(name: str, table: Tensor, cache: Tensor, filled: Tensor) -> Tensor:
    """The table with page 0 for the entries past each sequence's end, which may hold anything."""
    count, page_size = cache.shape[:2]
    _require_within(filled, table.shape[1] * page_size)
    table = table * (torch.arange(table.shape[1], device=table.device) * page_size < filled[:, None])
    require((table >= 0) & (table < count), f"{name} points outside the cache.")
    return table


def _require_within(lengths: Tensor | int, capacity: int) -> None:
    message = "A sequence's length, new tokens included, must lie between 0 and its capacity in the cache."
    if isinstance(lengths, Tensor):
        require((lengths >= 0) & (lengths <= capacity), message)
    elif not 0 <= lengths <= capacity:
        raise ValueError(f"{message} Got {lengths} for {capacity} slots.")


class Cache(NamedTuple):
    """`cache_batch_idx` is a table of one page for each sequence, as long as a row. With no table, b has row b."""

    k: Tensor
    v: Tensor
    table: Tensor | None
    table_name: str

    @staticmethod
    def checked(k: Tensor, v: Tensor, q: Tensor, batch_idx: Tensor | None, block_table: Tensor | None) -> "Cache":
        batch = q.shape[0]
        axes = ("rows", "capacity", "heads", "head size") if block_table is None else PAGED_AXES
        require_axes(axes, k_cache=k, v_cache=v)
        if k.shape[:3] != v.shape[:3]:
            raise ValueError(f"k_cache {list(k.shape)} and v_cache {list(v.shape)} may differ only in head size.")
        if block_table is not None:
            if batch_idx is not None:
                raise ValueError("block_table and cache_batch_idx exclude each other. Pick block_table's rows.")
            return Cache(k, v, check_block_table(block_table, batch, q.device), "block_table")
        if batch_idx is not None:
            return Cache(k, v, per_sequence("cache_batch_idx", batch_idx, batch, q.device)[:, None], "cache_batch_idx")
        if k.shape[0] < batch:
            raise ValueError(f"q has {batch} sequences but the cache has {k.shape[0]} rows.")
        return Cache(k, v, None, "")

    def check_new(self, k: Tensor, v: Tensor, batch: int) -> None:
        require_axes(("batch", "new tokens", "heads", "head size"), k=k, v=v)
        for name, new, cache in (("k", k, self.k), ("v", v, self.v)):
            wanted = [batch, k.shape[1], *cache.shape[2:]]
            if list(new.shape) != wanted:
                raise ValueError(f"{name} must be {wanted} to fit q and the cache, got shape {list(new.shape)}.")
            if new.dtype != cache.dtype:
                raise TypeError(f"{name} is {new.dtype} but its cache is {cache.dtype}. Cast it with .to().")

    @property
    def capacity(self) -> int:
        return self.k.shape[1] * (1 if self.table is None else self.table.shape[1])

    def lengths(self, cache_seqlens: int | Tensor, k: Tensor | None, q: Tensor) -> Tensor:
        """An int is checked here, on the host, where an error does not end the process."""
        if isinstance(cache_seqlens, int):
            for length in (cache_seqlens, cache_seqlens + (0 if k is None else k.shape[1])):
                _require_within(length, self.capacity)
        return per_sequence("cache_seqlens", cache_seqlens, q.shape[0], q.device)

    def up_to(self, filled: Tensor | None, before: Tensor | None = None) -> "Cache":
        """The cache, once `filled` slots of each sequence are known to lie inside it. None is all of them."""
        if before is not None:
            require(before >= 0, "cache_seqlens must be 0 or more.")
        if self.table is None:
            if filled is not None:
                _require_within(filled, self.capacity)
            return self
        if filled is None:
            filled = self.table.new_full(self.table.shape[:1], self.capacity)
        return Cache(self.k, self.v, used_pages(self.table_name, self.table, self.k, filled), self.table_name)

    def write(self, k: Tensor, v: Tensor, first: Tensor) -> None:
        slot = first[:, None] + torch.arange(k.shape[1], device=k.device)
        if self.table is None:
            page = torch.arange(k.shape[0], device=k.device)[:, None]
        else:
            page, slot = self.table.gather(1, slot // self.k.shape[1]), slot % self.k.shape[1]
        self.k.index_put_((page, slot), k)
        self.v.index_put_((page, slot), v)

    def rows(self, batch: int) -> tuple[Tensor, Tensor]:
        if self.table is None:
            return self.k[:batch], self.v[:batch]
        return gather_pages(self.k, self.table), gather_pages(self.v, self.table)


class Rotary(NamedTuple):
    cos: Tensor
    sin: Tensor
    interleaved: bool

    @staticmethod
    def checked(cos: Tensor | None, sin: Tensor | None, interleaved: bool, q: Tensor) -> "Rotary | None":
        if cos is None and sin is None:
            return None
        if cos is None or sin is None:
            raise ValueError("rotary_cos and rotary_sin need each other.")
        require_axes(("positions", "rotated size / 2"), rotary_cos=cos, rotary_sin=sin)
        if cos.shape != sin.shape or 2 * cos.shape[1] > q.shape[3]:
            raise ValueError(
                f"rotary_cos {list(cos.shape)} and rotary_sin {list(sin.shape)} must have one shape, with at most "
                f"half the head size of {q.shape[3]} as columns."
            )
        return Rotary(cos, sin, interleaved)

    def rotate(self, x: Tensor, first: Tensor, advance: bool = True) -> Tensor:
        """`[B, L, H, D]` at the positions from `first` on, or without `advance` all at `first`."""
        position = first[:, None] + torch.arange(x.shape[1] if advance else 1, device=x.device)
        require(position < self.cos.shape[0], "rotary_cos and rotary_sin end before the new tokens' positions.")
        dtype, half = accumulator_dtype(x.dtype), self.cos.shape[1]
        cos, sin = (table[position][:, :, None].to(dtype) for table in (self.cos, self.sin))
        pair_axis, shape = (-1, (half, 2)) if self.interleaved else (-2, (2, half))
        real, imaginary = torch.unflatten(x[..., : 2 * half], -1, shape).unbind(pair_axis)
        rotated = torch.stack([real * cos - imaginary * sin, real * sin + imaginary * cos], pair_axis)
        return torch.cat([rotated.flatten(-2).to(x.dtype), x[..., 2 * half :]], -1)
