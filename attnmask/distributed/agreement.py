"""Turns one rank's bad input, or a difference between ranks, into an error on every rank instead of a hang."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import Tensor

from attnmask.core.plan import HI, Plan


@dataclass
class Report:
    """What a rank tells the others."""

    shared: dict[str, object] = field(default_factory=dict)  # must print alike on all ranks
    lengths: tuple[int, int] = (0, 0)  # of its queries and keys, which may differ
    all_lengths: list[list[int]] = field(default_factory=list)  # every rank's, once they have agreed


@contextmanager
def agreement(group: dist.ProcessGroup, q: object) -> Iterator[Report]:
    """A block, with no collective inside, that raises on all ranks if it fails on one or if their reports differ."""
    report, device = Report(), _meeting_place(group, q)
    try:
        yield report
    except Exception as error:
        _compare(group, device, Report(), f"{type(error).__name__}: {error}")
        raise
    _compare(group, device, report, None)


def _meeting_place(group: dist.ProcessGroup, q: object) -> torch.device:
    """The CPU if the group can use it. Else q's GPU, which need not be the current one; but q may be the bad input."""
    types = [entry.split(":")[0] for entry in dist.get_backend_config(group).split(",")]
    if "cpu" in types:
        return torch.device("cpu")
    return q.device if isinstance(q, Tensor) and q.device.type in types else torch.device(types[0])


def _compare(group: dist.ProcessGroup, device: torch.device, report: Report, failure: str | None) -> None:
    shared = {name: str(value) for name, value in report.shared.items()}
    digest = int.from_bytes(hashlib.blake2b(repr((failure, shared)).encode(), digest_size=7).digest(), "little")
    header = torch.tensor([digest, *report.lengths], device=device)
    headers = header.new_empty((group.size(), len(header)))
    dist.all_gather(list(headers), header, group)
    digests, *report.all_lengths = headers.T.tolist()
    if len(set(digests)) == 1:
        return
    accounts: list = [None] * group.size()
    with torch.accelerator.device_index(device.index):  # objects travel through the current device
        dist.all_gather_object(accounts, (failure, shared), group)
    if failure is not None:
        return
    for rank, (other_failure, _) in enumerate(accounts):
        if other_failure is not None:
            raise RuntimeError(f"attnmask.distributed.attention failed on rank {rank} of the group. {other_failure}")
    differences = []
    for name in shared:
        values = [theirs[name] for _, theirs in accounts]
        if others := [rank for rank, value in enumerate(values) if value != values[0]]:
            differences.append(f"{name} is {values[0]} on rank 0 but {values[others[0]]} on rank {others[0]}")
    raise ValueError(
        f"The group's ranks disagree: {'; '.join(differences)}. Each rank passes its own part of the sequence in q, k "
        "and v, and the same mask, bias and options, which cover the whole sequence."
    )


def describe(tensor: Tensor | None, free_axis: int | None = None) -> str:
    """All that the collectives of both passes depend on."""
    if tensor is None:
        return "None"
    shape = ", ".join("*" if axis == free_axis else str(size) for axis, size in enumerate(tensor.shape))
    learned = " with requires_grad" if tensor.requires_grad and torch.is_grad_enabled() else ""
    return f"{tensor.device.type} {tensor.dtype} [{shape}]{learned}"


def checksum(plan: Plan | None) -> int | None:
    """Tells apart ranks that were given different batches. Tags are left out: their numbering is arbitrary."""
    if plan is None:
        return None
    parts = [plan.queries[:, :, : HI + 1], plan.keys[:, :, : HI + 1]]
    if plan.query_bits is not None and plan.key_bits is not None:
        parts += [bits.sum(3, dtype=torch.int32) for bits in (plan.query_bits, plan.key_bits)]
    values = torch.cat([part.flatten() for part in parts])
    weights = torch.arange(1, len(values) + 1, device=values.device).square_()
    return int((values * weights).sum())
