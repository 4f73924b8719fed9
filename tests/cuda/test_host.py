"""What the backend decides without a compiler or a GPU."""

import re
import runpy
from unittest.mock import MagicMock

import pytest
import torch

import attnmask
from attnmask.backends import cuda as cuda_backend
from attnmask.backends.cuda import heuristics, support
from attnmask.backends.cuda.heuristics import UNBOUNDED, Sizes, Tiling
from attnmask.core import dispatch, gpu
from tests.simulator.build import CSRC

H200 = gpu.H100


def table(kernel):
    rows = []
    for *sizes, suits in (row.split(", ") for row in re.findall(r"Shape<(.*?)>", (CSRC / kernel).read_text())):
        dim, value_dim, _, parts, block_n, _, _, per_sm = map(int, sizes)
        kinds = (name in suits or suits == "kAny" for name in ("kFew", "kShort", "kLong"))
        rows.append(Tiling(dim, value_dim, parts, 64, block_n, per_sm, *kinds))
    return tuple(rows)


FORWARD, DQ, DKV = (table(f"launch/{name}.cu") for name in ("forward", "backward_dq", "backward_dkdv"))
MAX_SPLITS = 64


def sizes(batch, heads, kv_heads, q_len, kv_len, dim, local=True):
    return Sizes(batch, heads, kv_heads, q_len, kv_len, dim, dim, local, per_head=False)


@pytest.mark.parametrize(
    ("call", "tiles"),
    [
        (sizes(32, 12, 12, 1023, 1023, 64), [(64, 64)]),
        (sizes(32, 8, 1, 611, 611, 256), [(128, 80)]),
        (sizes(32, 32, 8, 1, 4099, 128), [(64, 64)]),
        (sizes(2, 32, 8, 8191, 8191, 128, local=False), [(128, 160)]),
        (sizes(4, 32, 8, 8191, 8191, 128), [(192, 64), (128, 160)]),
    ],
)
def test_forward_tiles(call, tiles):
    launches = heuristics.by_query(FORWARD, call, H200, MAX_SPLITS)
    assert [(FORWARD[x.tiling].parts * 64, FORWARD[x.tiling].block_n) for x in launches] == tiles
    bounds = [bound for x in launches for bound in (x.min_span, x.max_span)]
    assert bounds in ([0, UNBOUNDED], [0, heuristics.SHORT_SPAN, heuristics.SHORT_SPAN, UNBOUNDED])


@pytest.mark.parametrize("dim", range(8, support.MAX_HEAD_SIZE + 1, 8))
def test_every_head_size_has_kernels(dim):
    for value_dim in (8, dim, 256):
        call = sizes(4, 6, 2, 3000, 3000, dim)._replace(value_dim=value_dim)
        chosen = [(DKV, heuristics.by_key(DKV, call, H200, MAX_SPLITS))]
        chosen += [(rows, heuristics.by_query(rows, call, H200, 1)) for rows in (FORWARD, DQ)]
        for rows, launches in chosen:
            assert all(rows[x.tiling].dim >= dim and rows[x.tiling].value_dim >= value_dim for x in launches)
        # The kernels whose warpgroups share their keys cannot add into the dq buffer.
        assert heuristics.near_span(call, 1) == UNBOUNDED or all(DKV[x.tiling].dim <= 128 for x in chosen[0][1])


def test_splits_fill_the_card_within_one_fp32_copy_of_q():
    (denoising,) = heuristics.by_query(FORWARD, sizes(1, 8, 1, 51, 611, 256), H200, MAX_SPLITS)
    assert denoising.splits == 5 and not denoising.draws_tickets
    (pi0,) = heuristics.by_key(DKV, sizes(2, 8, 1, 611, 611, 256), H200, MAX_SPLITS)
    assert pi0.splits == 4  # 8 query heads, over a dk and a dv
    assert heuristics.near_span(sizes(1, 8, 1, 611, 611, 128), key_splits=4) == UNBOUNDED


@pytest.mark.parametrize("call", [sizes(1, 32, 32, 8, 230, 96), sizes(2, 8, 8, 350, 700, 64)])
def test_a_split_that_would_not_pay_is_not_made(call):
    assert [launch.splits for launch in heuristics.by_query(FORWARD, call, H200, MAX_SPLITS)] == [1]


def test_a_section_fits_the_l2_cache():
    (launch,) = heuristics.by_query(FORWARD, sizes(2, 32, 8, 8191, 8191, 128, local=False), H200, MAX_SPLITS)
    assert launch.pack == 4 and H200.l2_bytes / 8 < launch.section * 8191 * 128 * 4 < H200.l2_bytes / 2


def half(*shape):
    return torch.zeros(shape, dtype=torch.float16)


@pytest.mark.parametrize(
    ("q", "options", "reason"),
    [
        (half(1, 2, 5, 16).float(), {}, "fp16 and bf16"),
        (half(1, 2, 5, 12), {}, "multiples of 8 up to 256, not 12"),
        (half(1, 2, 5, 264), {}, "not 264"),
        (half(1, 2, 5, 20)[..., :16], {}, "aligned rows"),
        (half(1, 2, 5, 24)[..., 4:20], {}, "storage offset 4"),
        (half(1, 2, 16, 5).mT, {}, "contiguous"),
        (half(1, 1, 5, 16).expand(1, 2, 5, 16), {}, "broadcast"),
        (half(1, 2, 5, 16), {"bias": half(1, 1, 5, 5)}, "no bias"),
        (half(1, 2, 5, 16), {"dropout_p": 0.1}, "no dropout"),
    ],
)
def test_refusals_name_their_cause(monkeypatch, q, options, reason):
    monkeypatch.setattr(dispatch, "unavailable", lambda backend, device: None)
    with pytest.raises(dispatch.Refusal, match=reason):
        attnmask.attention(q, q, q, backend="cuda", **options)


@pytest.mark.parametrize(
    ("answers", "reason"),
    [
        ({"has_extension.return_value": False}, "nvcc"),
        ({"find.return_value": None}, "needs an NVIDIA GPU"),
        ({"find.return_value": H200._replace(capability=100)}, "sm_100"),
        ({"load_extension.return_value.check_device.side_effect": RuntimeError("an old driver")}, "an old driver"),
    ],
)
def test_unavailable_names_its_cause(answers, reason):
    with gpu.using(MagicMock(**{"find.return_value": H200} | answers)):
        assert reason in cuda_backend.unavailable(torch.device("cuda"))


@pytest.mark.parametrize(
    ("line", "is_slow"),
    [
        ("    0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads", False),
        ("    8 bytes stack frame, 10 bytes spill stores, 8 bytes spill loads", True),
        ("    120 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads", True),
        ("ptxas info    : (C7514) Potential Performance Loss: wgmma.mma_async instructions are serialized", True),
        ("ptxas info    : (C7517) warpgroup.wait is injected in around line 1042 by compiler", True),
    ],
)
def test_a_strict_build_reads_the_assemblers_report(line, is_slow):
    assert bool(runpy.run_path(str(CSRC / "strict.py"))["complaints"](line)) == is_slow
