"""The `q_seqinfo` and `k_seqinfo` of a block-diagonal bias. Calls read the tensors, so a change in place counts."""

import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

Device = torch.device | str | None


def _on_device(values: Sequence[int], device: Device) -> Tensor:
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    return torch.tensor(values, dtype=torch.int32, device=device)


def _lengths(seqlens: Iterable[int]) -> list[int]:
    lengths = [operator.index(length) for length in seqlens]
    if not lengths or min(lengths) < 0:
        raise ValueError(f"A block-diagonal bias needs one or more lengths of 0 or more, got {lengths}.")
    return lengths


@dataclass
class SeqLenInfo:
    """Sequences that lie end to end."""

    seqstart: Tensor
    seqstart_py: list[int]
    min_seqlen: int
    max_seqlen: int

    @staticmethod
    def from_seqlens(seqlens: Iterable[int], device: Device = None) -> "SeqLenInfo":
        lengths = _lengths(seqlens)
        starts = [0, *itertools.accumulate(lengths)]
        return SeqLenInfo(_on_device(starts, device), starts, min(lengths), max(lengths))

    def to(self, device: Device) -> "SeqLenInfo":
        return replace(self, seqstart=self.seqstart.to(device))

    def intervals(self) -> Iterator[tuple[int, int]]:
        return itertools.pairwise(self.seqstart_py)

    def split(self, x: Tensor, batch_sizes: Sequence[int] | None = None) -> list[Tensor]:
        """`[1, tokens, ...]` as batches of that many sequences each; by default, of one."""
        if x.shape[:2] != (1, self.seqstart_py[-1]):
            raise ValueError(f"The tensor must be [1, {self.seqstart_py[-1]}, ...], got shape {list(x.shape)}.")
        sizes = [1] * (len(self.seqstart_py) - 1) if batch_sizes is None else batch_sizes
        edges = [self.seqstart_py[sequence] for sequence in (0, *itertools.accumulate(sizes))]
        parts = x.squeeze(0).split([end - start for start, end in itertools.pairwise(edges)])
        return [part.unflatten(0, (size, len(part) // max(size, 1))) for part, size in zip(parts, sizes, strict=True)]


@dataclass
class PaddedSeqLenInfo(SeqLenInfo):
    """Sequences that each fill the first `seqlen` of their `padding` slots."""

    seqlen: Tensor
    seqlen_py: list[int]
    padding: int

    @staticmethod
    def from_seqlens_padded(seqlens: Iterable[int], padding: int, device: Device = None) -> "PaddedSeqLenInfo":
        lengths = _lengths(seqlens)
        if max(lengths) > padding:
            raise ValueError(f"Each of kv_seqlen must fit the kv_padding of {padding}, got {lengths}.")
        starts = [sequence * padding for sequence in range(len(lengths) + 1)]
        return PaddedSeqLenInfo(
            _on_device(starts, device),
            starts,
            min(lengths),
            max(lengths),
            _on_device(lengths, device),
            lengths,
            padding,
        )

    def to(self, device: Device) -> "PaddedSeqLenInfo":
        return replace(self, seqstart=self.seqstart.to(device), seqlen=self.seqlen.to(device))

    def intervals(self) -> Iterator[tuple[int, int]]:
        return ((start, start + length) for start, length in zip(self.seqstart_py, self.seqlen_py, strict=False))
