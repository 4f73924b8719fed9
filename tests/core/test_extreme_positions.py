"""Offsets, lengths and window bounds anywhere in int64 mean what they would with unbounded integers."""

import itertools

import pytest
import torch

from attnmask import Mask, reference
from tests.core.test_plan import check_plan, device  # noqa: F401

TOP = 2**63 - 1
OFFSETS = [TOP, TOP - 3, 2**62, 2**61 + 1, 1, -(2**62), -TOP, -TOP - 1]
WINDOWS = [(None, None), (None, 0), (2, None), (TOP, TOP), (2**62, 2**62), (2**61, 1), (10**30, 10**30)]
Q_LEN, KV_LEN = 3, 5


def pairs_for(offsets, window):
    left, right = (float("inf") if bound is None else bound for bound in window)
    indices = itertools.product(offsets, range(Q_LEN), range(KV_LEN))
    return torch.tensor([-left <= j - (offset + i) <= right for offset, i, j in indices]).view(-1, 1, Q_LEN, KV_LEN)


@pytest.mark.parametrize("window", WINDOWS)
def test_offsets_and_lengths_in_tensors(device, window):  # noqa: F811
    lengths = [TOP, 2**62 + 2]
    for name, values, offsets in (
        ("q_offset", OFFSETS, OFFSETS),
        ("kv_lengths", lengths, [n - Q_LEN for n in lengths]),
    ):
        pairs, values = pairs_for(offsets, window), torch.tensor(values)
        assert (reference.allowed(Q_LEN, KV_LEN, window=window, **{name: values}) == pairs).all()
        check_plan(Mask(q_len=Q_LEN, kv_len=KV_LEN, window=window, **{name: values.to(device)}), pairs)


@pytest.mark.parametrize("offset", [TOP, -TOP - 1])
def test_offsets_as_ints(device, offset):  # noqa: F811
    for window in WINDOWS:
        mask = Mask(q_len=Q_LEN, kv_len=KV_LEN, window=window, q_offset=offset, device=device)
        check_plan(mask, pairs_for([offset], window))


def test_an_offset_beyond_int64_is_refused():
    with pytest.raises(ValueError, match="does not fit an int64"):
        Mask(kv_len=KV_LEN, q_offset=TOP + 1)
