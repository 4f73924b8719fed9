"""xformers' bias classes, with its constructors and attributes. `meanings.py` says what each one allows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from typing_extensions import Self

from attnmask.mask import Mask
from attnmask.xformers.meanings import check_blocks, meaning_of
from attnmask.xformers.sequences import Device, PaddedSeqLenInfo, SeqLenInfo


class AttentionBias:
    def __post_init__(self) -> None:
        least = {"_window_size": 1, "window_left": 0, "window_right": 0}
        if any(getattr(self, name, value) < value for name, value in least.items()):
            raise ValueError(f"A {type(self).__name__} needs a window that holds at least the query's own position.")

    def to(self, device: Device) -> Self:
        return self

    def materialize(self, shape: Sequence[int], dtype: torch.dtype = torch.float32, device: Device = "cpu") -> Tensor:
        """The bias as a tensor of `[..., Lq, Lk]`, with `-inf` at the hidden pairs."""
        meaning, dense = meaning_of(self), torch.full(tuple(shape[-2:]), -torch.inf, dtype=dtype, device=device)
        for block in self._blocks(dense):
            mask = Mask(q_len=block.shape[0], kv_len=block.shape[1], device=device, **meaning.rules)
            block.masked_fill_(mask.to_dense()[0, 0], 0)
        return dense.expand(tuple(shape)) if meaning.tensor is None else dense.expand(tuple(shape)) + meaning.tensor

    def _blocks(self, dense: Tensor) -> list[Tensor]:
        return [dense]


class LowerTriangularMask(AttentionBias):
    """Causal, with the first query at the first key."""

    def __init__(self, device: Device = None) -> None:
        pass  # it holds no tensor, so it serves any device

    def add_bias(self, bias: Tensor) -> "LowerTriangularMaskWithTensorBias":
        return LowerTriangularMaskWithTensorBias(bias)


class LowerTriangularMaskWithTensorBias(LowerTriangularMask):
    def __init__(self, bias: Tensor) -> None:
        self._bias = bias

    def to(self, device: Device) -> Self:
        return type(self)(self._bias.to(device))


class LowerTriangularFromBottomRightMask(AttentionBias):
    """Causal, with the last query at the last key."""

    def make_local_attention(self, window_size: int) -> "LowerTriangularFromBottomRightLocalAttentionMask":
        return LowerTriangularFromBottomRightLocalAttentionMask(window_size)


@dataclass
class LowerTriangularFromBottomRightLocalAttentionMask(LowerTriangularFromBottomRightMask):
    """Here and below, a window's size counts the query's own position."""

    _window_size: int


@dataclass
class LocalAttentionFromBottomRightMask(AttentionBias):
    window_left: int
    window_right: int


@dataclass
class _Blocks(AttentionBias):
    q_seqinfo: SeqLenInfo
    k_seqinfo: SeqLenInfo

    def __post_init__(self) -> None:
        super().__post_init__()
        q_count, kv_count = (len(info.seqstart_py) - 1 for info in (self.q_seqinfo, self.k_seqinfo))
        if q_count != kv_count:
            raise ValueError(f"q_seqlen has {q_count} lengths but kv_seqlen has {kv_count}.")

    def to(self, device: Device) -> Self:
        q_seqinfo = self.q_seqinfo.to(device)
        k_seqinfo = q_seqinfo if self.k_seqinfo is self.q_seqinfo else self.k_seqinfo.to(device)
        return replace(self, q_seqinfo=q_seqinfo, k_seqinfo=k_seqinfo)

    def _blocks(self, dense: Tensor) -> list[Tensor]:
        check_blocks(self, *dense.shape)
        intervals = zip(self.q_seqinfo.intervals(), self.k_seqinfo.intervals(), strict=True)
        return [dense[slice(*queries), slice(*keys)] for queries, keys in intervals]


@dataclass
class BlockDiagonalMask(_Blocks):
    """Sequences that lie end to end in a batch of 1, each attending to itself."""

    _batch_sizes: Sequence[int] | None = None

    @classmethod
    def from_seqlens(
        cls, q_seqlen: Sequence[int], kv_seqlen: Sequence[int] | None = None, *, device: Device = None
    ) -> Self:
        queries = SeqLenInfo.from_seqlens(q_seqlen, device)
        same = kv_seqlen is None or list(kv_seqlen) == list(q_seqlen)
        return cls(queries, queries if kv_seqlen is None or same else SeqLenInfo.from_seqlens(kv_seqlen, device))

    @classmethod
    def from_tensor_list(cls, tensors: Sequence[Tensor]) -> tuple[Self, Tensor]:
        """The bias for batches of `[B, L, ...]`, and all their tokens as `[1, tokens, ...]`. `split` undoes it."""
        return cls._for_batches(tensors, tensors), _joined(tensors)

    @classmethod
    def from_tensor_lists_qkv(
        cls, tensors_q: Sequence[Tensor], tensors_k: Sequence[Tensor], tensors_v: Sequence[Tensor] | None = None
    ) -> tuple[Self, Tensor, Tensor, Tensor | None]:
        if tensors_v is not None and [x.shape[:2] for x in tensors_v] != [x.shape[:2] for x in tensors_k]:
            raise ValueError("tensors_k and tensors_v must agree in each tensor's batch and length.")
        v = None if tensors_v is None else _joined(tensors_v)
        return cls._for_batches(tensors_q, tensors_k), _joined(tensors_q), _joined(tensors_k), v

    @classmethod
    def _for_batches(cls, tensors_q: Sequence[Tensor], tensors_k: Sequence[Tensor]) -> Self:
        sizes = [len(x) for x in tensors_q]
        if sizes != [len(x) for x in tensors_k]:
            raise ValueError("tensors_q and tensors_k must agree in each tensor's batch.")
        q_seqlen, kv_seqlen = ([x.shape[1] for x in side for _ in range(len(x))] for side in (tensors_q, tensors_k))
        bias = cls.from_seqlens(q_seqlen, kv_seqlen, device=tensors_q[0].device if sizes else None)
        return replace(bias, _batch_sizes=sizes)

    def split_queries(self, tensor: Tensor) -> list[Tensor]:
        return self.q_seqinfo.split(tensor, self._batch_sizes)

    def split_kv(self, tensor: Tensor) -> list[Tensor]:
        return self.k_seqinfo.split(tensor, self._batch_sizes)

    def split(self, tensor: Tensor) -> list[Tensor]:
        if self.q_seqinfo.seqstart_py != self.k_seqinfo.seqstart_py:
            raise ValueError("The queries and keys of this bias differ in length. Use split_queries or split_kv.")
        return self.split_queries(tensor)

    def make_causal(self) -> "BlockDiagonalCausalMask":
        return BlockDiagonalCausalMask(self.q_seqinfo, self.k_seqinfo, self._batch_sizes)

    def make_causal_from_bottomright(self) -> "BlockDiagonalCausalFromBottomRightMask":
        return BlockDiagonalCausalFromBottomRightMask(self.q_seqinfo, self.k_seqinfo, self._batch_sizes)

    def make_local_attention(self, window_size: int) -> "BlockDiagonalCausalLocalAttentionMask":
        return BlockDiagonalCausalLocalAttentionMask(self.q_seqinfo, self.k_seqinfo, self._batch_sizes, window_size)

    def make_local_attention_from_bottomright(
        self, window_size: int
    ) -> "BlockDiagonalCausalLocalAttentionFromBottomRightMask":
        blocks = self.q_seqinfo, self.k_seqinfo, self._batch_sizes
        return BlockDiagonalCausalLocalAttentionFromBottomRightMask(*blocks, window_size)


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([x.flatten(0, 1) for x in tensors])[None]


class BlockDiagonalCausalMask(BlockDiagonalMask):
    """Causal, with each block's first query at its first key."""


@dataclass
class BlockDiagonalCausalLocalAttentionMask(BlockDiagonalCausalMask):
    _window_size: int = 0


class BlockDiagonalCausalFromBottomRightMask(BlockDiagonalMask):
    """Causal, with each block's last query at its last key."""


@dataclass
class BlockDiagonalCausalLocalAttentionFromBottomRightMask(BlockDiagonalCausalFromBottomRightMask):
    _window_size: int = 0


@dataclass
class BlockDiagonalPaddedKeysMask(_Blocks):
    """Blocks whose keys lie in a cache of `kv_padding` slots each. Causal forms put the last query at the last key."""

    k_seqinfo: PaddedSeqLenInfo

    @classmethod
    def from_seqlens(
        cls,
        q_seqlen: Sequence[int],
        kv_padding: int,
        kv_seqlen: Sequence[int],
        causal_diagonal: Any = None,
        *,
        device: Device = None,
    ) -> Self:
        """`causal_diagonal` has no effect, as in xformers."""
        return cls(*_padded(q_seqlen, kv_padding, kv_seqlen, device))

    def make_local_attention(self, window_left: int, window_right: int) -> "BlockDiagonalLocalAttentionPaddedKeysMask":
        return BlockDiagonalLocalAttentionPaddedKeysMask(self.q_seqinfo, self.k_seqinfo, window_left, window_right)


def _padded(
    q_seqlen: Sequence[int], kv_padding: int, kv_seqlen: Sequence[int], device: Device = None
) -> tuple[SeqLenInfo, PaddedSeqLenInfo]:
    return SeqLenInfo.from_seqlens(q_seqlen, device), PaddedSeqLenInfo.from_seqlens_padded(
        kv_seqlen, kv_padding, device
    )


class BlockDiagonalCausalWithOffsetPaddedKeysMask(BlockDiagonalPaddedKeysMask):
    pass


@dataclass
class BlockDiagonalCausalLocalAttentionPaddedKeysMask(BlockDiagonalPaddedKeysMask):
    _window_size: int

    @classmethod
    def from_seqlens_local(
        cls, q_seqlen: Sequence[int], kv_padding: int, kv_seqlen: Sequence[int], window_size: int
    ) -> Self:
        return cls(*_padded(q_seqlen, kv_padding, kv_seqlen), window_size)


@dataclass
class BlockDiagonalLocalAttentionPaddedKeysMask(BlockDiagonalPaddedKeysMask):
    window_left: int
    window_right: int

    @classmethod
    def from_seqlens_local(
        cls, q_seqlen: Sequence[int], kv_padding: int, kv_seqlen: Sequence[int], window_left: int, window_right: int
    ) -> Self:
        return cls(*_padded(q_seqlen, kv_padding, kv_seqlen), window_left, window_right)
