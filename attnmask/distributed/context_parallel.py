"""Attention over a sequence that is split among the ranks of a process group."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from typing_extensions import Unpack

from attnmask.bias import Bias
from attnmask.core import ops
from attnmask.core.call import LSE, Call, new_out
from attnmask.core.checks import check_qkv
from attnmask.core.shards import seed_for_shard
from attnmask.distributed.agreement import agreement, checksum, describe
from attnmask.distributed.strategies import HeadExchange, KeyGather
from attnmask.functional import checked_call
from attnmask.mask import Mask
from attnmask.mask.keywords import MaskKeywords, given_rules, lists_rules

STRATEGIES = ("heads", "gather")
_NAME = "distributed.attention"


@torch.compiler.disable(reason="The ranks compare their arguments and learn each other's lengths on the host.")
@lists_rules
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Mask | Tensor | None = None,
    *,
    group: dist.ProcessGroup | DeviceMesh | None = None,
    strategy: str | None = None,
    bias: Bias = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    dropout_p: float = 0.0,
    return_lse: bool = False,
    backend: str | None = None,
    **rules: Unpack[MaskKeywords],
) -> Any:
    """`attnmask.attention` over the ranks' q, k and v joined in rank order. Returns this rank's part of the result.

    Every rank of the group must make the call and run its backward pass.

    Args:
        q, k, v: This rank's consecutive tokens, `[B, H, length, D]`. Ranks may hold any lengths, 0 included.
        mask, bias, sinks, **rules: For the whole sequence, and the same on every rank. The gradient of a bias, table
            or sink is this rank's part: as for the model's other replicated weights, the ranks' sum is the whole.
        group: A process group or a 1D device mesh. By default, all ranks.
        strategy: "heads" exchanges heads, and is the default where the query heads divide among the ranks.
            "gather" gathers k and v, and deals out the queries so that causal work is balanced.
    """
    group = _process_group(group)
    with agreement(group, q) as report:
        q, k, v = _check_shards(q, k, v)
        strategy = _choose_strategy(strategy, q.shape[1], group.size())
        masked = mask is not None or bool(given_rules(_NAME, rules))
        report.lengths = q.shape[2], k.shape[2]
        report.shared = {name: describe(x, free_axis=2) for name, x in (("q", q), ("k", k), ("v", v))}
        report.shared |= {"strategy": strategy, "the mask": "given" if masked else "missing"}
    q_lengths, kv_lengths = report.all_lengths
    division = (
        HeadExchange(group, q_lengths, kv_lengths)
        if strategy == "heads"
        else KeyGather(group, q_lengths, kv_lengths, masked, q.device)
    )
    my_q, my_k, my_v = division.distribute(q, k, v)

    # The kernel's launch is inside: a backend may refuse, or run out of memory, on one rank alone.
    with agreement(group, q) as report:
        whole_q, whole_k, whole_v = _stand_in(q, q_lengths), _stand_in(k, kv_lengths), _stand_in(v, kv_lengths)
        try:
            call = checked_call(
                _NAME, whole_q, whole_k, whole_v, mask, bias, scale, softcap, sinks, dropout_p, backend, rules
            )
        except ValueError as error:
            raise ValueError(
                f"{error} The ranks hold {q_lengths} queries and {kv_lengths} keys; masks and biases cover them all."
            ) from error
        local = division.local_call(call)._replace(q=my_q, k=my_k, v=my_v, seed=seed_for_shard(call.seed, group.rank()))
        out, stats = ops.attend(local)
        report.shared = _describe_options(call) | {"return_lse": bool(return_lse)}

    out, *lse = division.collect([out, stats[:, :, LSE, :, None]] if return_lse else [out])
    out = new_out(q, v).copy_(out)
    return (out, lse[0][..., 0].clone(memory_format=torch.contiguous_format)) if return_lse else out


def _process_group(group: dist.ProcessGroup | DeviceMesh | None) -> dist.ProcessGroup:
    if isinstance(group, DeviceMesh):
        if group.ndim != 1:
            raise ValueError(
                f"group must be a 1D mesh, got one of shape {group.shape}. Pass the dimension that splits the "
                'sequence, such as mesh["cp"].'
            )
        return group.get_group()
    if not dist.is_initialized():
        raise RuntimeError(
            "Call torch.distributed.init_process_group() first, or use attnmask.attention in a single process."
        )
    group = dist.group.WORLD if group is None else group
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group must be a ProcessGroup that includes this rank, or a 1D DeviceMesh, got {group!r}.")
    return group


def _check_shards(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    if any(hasattr(x, "device_mesh") for x in (q, k, v)):
        raise TypeError("q, k and v must be this rank's plain tensors. Pass DTensors to attnmask.attention instead.")
    return check_qkv(q, k, v)


def _choose_strategy(strategy: str | None, heads: int, ranks: int) -> str:
    if strategy is None:
        return "gather" if heads % ranks else "heads"
    if strategy not in STRATEGIES:
        raise ValueError(f"strategy must be one of {STRATEGIES} or None, got {strategy!r}.")
    if strategy == "heads" and heads % ranks:
        raise ValueError(f"{heads} query heads do not divide among {ranks} ranks. Use strategy='gather'.")
    return strategy


def _stand_in(shard: Tensor, lengths: list[int]) -> Tensor:
    """A tensor of the whole sequence's shape, with no memory, to check the call against."""
    batch, heads, _, dim = shard.shape
    return shard.new_empty(()).expand(batch, heads, sum(lengths), dim)


def _describe_options(call: Call) -> dict[str, object]:
    return {
        "bias": describe(call.bias),
        "the RelativeBias's table": describe(call.table),
        "sinks": describe(call.sinks),
        "the mask's checksum": checksum(call.plan),
        "scale": float(call.score_scale),
        "softcap": call.softcap and float(call.softcap),
        "dropout_p": float(call.dropout_p),
        "backend": call.backend,
    }
