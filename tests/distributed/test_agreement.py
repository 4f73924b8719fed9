"""One rank's mistake is an error on every rank, after which the group still works."""

from unittest.mock import Mock

import pytest
import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode

import attnmask
from attnmask import distributed

RANKS, ODD_RANK, SHARD = 3, 1, 4
LENGTH = RANKS * SHARD


def tensors(batch=1, heads=3, dim=4, **keywords):
    return {name: torch.ones(batch, heads, SHARD, dim, **keywords) for name in "qkv"}


def ids(first_length):
    return (torch.arange(LENGTH) >= first_length)[None]


def relative(entries):
    return attnmask.RelativeBias(torch.ones(1, 30), torch.arange(LENGTH), torch.arange(LENGTH) * entries)


# What the odd rank passes, and what the message must say.
DIFFERENCES = {
    "batch": (tensors(batch=2), r"q is .*\[1, 3, \*, 4\] on rank 0 but .*\[2, 3, \*, 4\] on rank 1"),
    "heads": (tensors(heads=2), r"q is .*\[1, 2, \*, 4\] on rank 1"),
    "head size": (tensors(dim=8), r"v is .*\[1, 3, \*, 8\] on rank 1"),
    "dtype": (tensors(dtype=torch.bfloat16), "bfloat16"),
    "requires_grad": (tensors(requires_grad=True), "requires_grad on rank 1"),
    "strategy": ({"strategy": "gather"}, "strategy is heads on rank 0 but gather on rank 1"),
    "no mask": ({"segment_ids": None}, "mask is given on rank 0 but missing on rank 1"),
    "rule": ({"causal": True}, "checksum"),
    "another batch's ids": ({"segment_ids": ids(6)}, "checksum"),
    "bias": ({"bias": torch.ones(1, 1, 1, LENGTH)}, "bias is None on rank 0"),
    "table": ({"bias": relative(1)}, "table is None on rank 0"),
    "sinks": ({"sinks": torch.ones(3)}, "sinks is None on rank 0"),
    "scale": ({"scale": 2}, "scale is 0.5 on rank 0 but 2.0 on rank 1"),
    "softcap": ({"softcap": 30}, "softcap"),
    "dropout": ({"dropout_p": 0.1}, "dropout_p"),
    "lse": ({"return_lse": True}, "return_lse"),
    "backend": ({"backend": "torch"}, "backend"),
}
MISTAKES = {
    "no tensor": ({"q": None}, "q must be a tensor"),
    "3D": ({"q": torch.ones(3, SHARD, 4)}, r"q must be \[batch"),
    "short v": ({"v": torch.ones(1, 3, 1, 4)}, "must agree in batch, heads and length"),
    "unknown strategy": ({"strategy": "ring"}, "strategy must be one of"),
    "heads do not divide": (tensors(heads=2) | {"strategy": "heads"}, "2 query heads do not divide among 3"),
    "the shard's ids": ({"segment_ids": ids(5)[:, :SHARD]}, r"covers 4 keys but there are 12.*hold \[4, 4, 4\]"),
    "unknown rule": ({"casual": True}, "no argument 'casual'"),
    "bad option": ({"softcap": -1.0}, "softcap must be positive"),
    "index past the table": ({"bias": relative(9)}, "table has 30 entries"),
    "backend refuses": ({"backend": "cuda"}, "cuda"),
}


def attend(changes):
    return distributed.attention(**(tensors() | {"segment_ids": ids(5)} | changes))


def check_difference(name):
    changes, message = DIFFERENCES[name]
    with pytest.raises(ValueError, match=f"ranks disagree.*{message}"):
        attend(changes if dist.get_rank() == ODD_RANK else {})
    torch.testing.assert_close(attend({}), tensors()["v"])


def check_mistake(name):
    changes, message = MISTAKES[name]
    with pytest.raises(Exception, match=message) as on_all:
        attend(changes)
    if dist.get_rank() == ODD_RANK:
        with pytest.raises(on_all.type, match=message):
            attend(changes)
    else:
        with pytest.raises(RuntimeError, match=f"failed on rank {ODD_RANK} .*{message}"):
            attend({})
    torch.testing.assert_close(attend({}), tensors()["v"])


@pytest.mark.parametrize("name", DIFFERENCES)
def test_ranks_that_disagree(on_ranks, name):
    on_ranks(RANKS, check_difference, name)


@pytest.mark.parametrize("name", MISTAKES)
def test_bad_input_on_all_ranks_or_on_one(on_ranks, name):
    on_ranks(RANKS, check_mistake, name)


def check_grad_mode():
    with (
        torch.set_grad_enabled(dist.get_rank() != ODD_RANK),
        pytest.raises(ValueError, match="requires_grad on rank 0"),
    ):
        attend(tensors(requires_grad=True))


def test_one_rank_under_no_grad(on_ranks):
    on_ranks(RANKS, check_grad_mode)


def test_without_a_process_group():
    with pytest.raises(RuntimeError, match="init_process_group"):
        attend({})


def test_the_ranks_compare_on_the_tensors_gpu_and_not_the_current_one(monkeypatch):
    """Under NCCL, which a group of one stands in for until its first collective."""

    def all_gather(headers, header, group):
        raise ConnectionError(str(header.device))

    monkeypatch.setattr(dist, "get_backend_config", lambda group: "cuda:nccl")
    monkeypatch.setattr(dist, "all_gather", all_gather)
    monkeypatch.setattr(dist, "is_initialized", lambda: True)
    with FakeTensorMode(), pytest.raises(ConnectionError, match="cuda:1"):
        distributed.attention(**tensors(device="cuda:1"), group=Mock(dist.ProcessGroup, size=lambda: 1))
