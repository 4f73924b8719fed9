"""Two ways to divide attention over a sharded sequence. Each moves q, k and v to where they are used, and back.

Tensors travel token-major, so that what arrives from the ranks in turn is already one sequence.
"""

import itertools
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from attnmask.core.call import Call
from attnmask.core.shards import kv_heads_for
from attnmask.distributed import operands
from attnmask.distributed.collectives import AllGather, AllToAll, exchange

# A multiple of every kernel's tile of queries, so that no tile spans two distant blocks.
_BLOCK = 256
_MIN_BLOCKS_PER_RANK = 8


class HeadExchange:
    """Each rank attends over the whole sequence for its part of the query heads."""

    def __init__(self, group: dist.ProcessGroup, q_lengths: list[int], kv_lengths: list[int]) -> None:
        self.ranks, self.rank = group.size(), group.rank()
        self.q_route, self.kv_route = (
            AllToAll(group, [lengths[self.rank]] * self.ranks, lengths) for lengths in (q_lengths, kv_lengths)
        )

    def distribute(self, q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
        heads = q.shape[1]
        if heads:
            k, v = (kv_heads_for(x, heads // x.shape[1], 0, heads, heads // self.ranks) for x in (k, v))
        by_rank = [x.unflatten(1, (self.ranks, x.shape[1] // self.ranks)).permute(1, 3, 0, 2, 4) for x in (q, k, v)]
        arrived = exchange([self.q_route, self.kv_route, self.kv_route], [x.flatten(0, 1) for x in by_rank])
        return [x.movedim(0, 2) for x in arrived]

    def local_call(self, call: Call) -> Call:
        heads = call.q.shape[1] // self.ranks
        return operands.for_heads(call, self.rank * heads, heads)

    def collect(self, results: list[Tensor]) -> list[Tensor]:
        arrived = exchange([self.q_route.reverse()] * len(results), [x.movedim(2, 0) for x in results])
        by_rank = (self.ranks, self.q_route.sent[0])
        return [x.unflatten(0, by_rank).permute(2, 0, 3, 1, 4).flatten(1, 2) for x in arrived]


@dataclass(frozen=True)
class Deal:
    """Hands out blocks of queries to ranks 0, 1, ... n-1, n-1, ... 1, 0 and so on.

    Each such round evens out causal work, within a long document as over the whole row. The round that is
    incomplete is the first, where causal queries cost least.
    """

    length: int
    ranks: int

    @property
    def block(self) -> int:
        return max(1, min(_BLOCK, -(-self.length // (_MIN_BLOCKS_PER_RANK * self.ranks))))

    @property
    def skipped(self) -> int:
        """How many tokens the first round lacks."""
        return self.length // -self.block % (2 * self.ranks) * self.block

    def owners(self, device: torch.device) -> Tensor:
        turn = (torch.arange(self.length, device=device) + self.skipped) // self.block % (2 * self.ranks)
        return turn.minimum(2 * self.ranks - 1 - turn)

    def count(self, rank: int, first: int, last: int) -> int:
        """How many of the tokens `first` to `last` go to `rank`. Counting `owners` would stall the host."""
        block, turns = self.block, (rank, 2 * self.ranks - 1 - rank)

        def before(token: int) -> int:
            rounds, rest = divmod(token + self.skipped, 2 * self.ranks * block)
            return 2 * block * rounds + sum(min(max(rest - turn * block, 0), block) for turn in turns)

        return before(last) - before(first)


class KeyGather:
    """Each rank attends to all keys for its part of the queries: those dealt to it, or with no mask its own."""

    def __init__(
        self, group: dist.ProcessGroup, q_lengths: list[int], kv_lengths: list[int], masked: bool, device: torch.device
    ) -> None:
        rank, ranks = group.rank(), group.size()
        shards = list(itertools.pairwise(itertools.accumulate(q_lengths, initial=0)))
        first, last = shards[rank]
        self.kv_route = AllGather(group, kv_lengths)
        self.q_route = None
        self.rows = torch.arange(first, last, device=device)
        if masked:
            deal = Deal(sum(q_lengths), ranks)
            sent = [deal.count(other, first, last) for other in range(ranks)]
            self.q_route = AllToAll(group, sent, [deal.count(rank, *shard) for shard in shards])
            owners = deal.owners(device)
            self.send_order = owners[first:last].argsort(stable=True)
            self.rows = torch.nonzero_static(owners == rank, size=sum(self.q_route.received))[:, 0]

    def distribute(self, q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
        routes, tensors = [self.kv_route] * 2, [k.movedim(2, 0), v.movedim(2, 0)]
        if self.q_route is None:
            return [q, *(x.movedim(0, 2) for x in exchange(routes, tensors))]
        arrived = exchange([self.q_route, *routes], [q.movedim(2, 0).index_select(0, self.send_order), *tensors])
        return [x.movedim(0, 2) for x in arrived]

    def local_call(self, call: Call) -> Call:
        return operands.for_queries(call, self.rows)

    def collect(self, results: list[Tensor]) -> list[Tensor]:
        if self.q_route is None:
            return results
        arrived = exchange([self.q_route.reverse()] * len(results), [x.movedim(2, 0) for x in results])
        own_order = self.send_order.argsort()
        return [x.index_select(0, own_order).movedim(0, 2) for x in arrived]
