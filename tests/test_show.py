import math
import sys

import pytest
import torch
import typer
from torch._subclasses.fake_tensor import FakeTensorMode
from typer.testing import CliRunner

from attnmask import Mask, reference
from attnmask.cli import show
from attnmask.mask.picture import allowed_fractions
from tests.cases import random_pairs, random_rules, random_sizes


def run_show(*arguments):
    app = typer.Typer(rich_markup_mode=None)
    app.command()(show.show)
    return CliRunner().invoke(app, [str(argument) for argument in arguments], catch_exceptions=False)


def drawn_pairs(text):
    return torch.tensor([[glyph == "■" for glyph in line.split()] for line in text.splitlines() if line[0] in "■·"])


def dense_fractions(pairs, cell):
    bands = pairs.double().split(cell[0])
    return torch.tensor([[part.mean() for part in band.split(cell[1], 1)] for band in bands], dtype=torch.float64)


@pytest.mark.parametrize("seed", range(150))
def test_shares_are_exact(seed):
    rng, batch, q_len, kv_len = random_sizes(seed)
    rules = random_rules(rng, batch, q_len, kv_len)
    pairs = reference.allowed(q_len, kv_len, **rules)
    if seed % 3:
        mask = Mask(q_len=q_len, kv_len=kv_len, **rules)
    else:
        dense = random_pairs(rng, batch, 2, q_len, kv_len)
        mask, pairs = Mask.from_dense(dense, q_len=q_len, **rules), pairs & dense
    cell = rng.choice([3, 7, 40]), rng.choice([1, 5, 64])
    row, head = (rng.randrange(size) for size in mask.shape[:2])
    plane = pairs.expand(mask.shape)[row, head]
    torch.testing.assert_close(allowed_fractions(mask._plan, row, head, cell), dense_fractions(plane, cell))


def test_a_small_mask_is_drawn_pair_by_pair():
    mask = Mask(segment_ids=torch.tensor([[1, 1, 0, 2]]), pad_id=0, causal=True)
    assert str(mask) == "Mask(shape=[1, 1, 4, 4], device=cpu)\n■ · · ·\n■ ■ · ·\n· · · ·\n· · · ■"


def test_a_shade_is_empty_or_full_only_if_every_pair_is():
    pairs = torch.zeros(1, 1, 1, 4000, dtype=torch.bool)
    for cell, count in enumerate([1, 50, 99, 100]):
        pairs[..., cell * 100 : cell * 100 + count] = True
    _, legend, line = str(Mask.from_dense(pairs)).splitlines()
    assert "1 x 100 pairs" in legend
    assert line == "░░▒▒▓▓██" + " ".join("·" * 36)


@pytest.mark.parametrize("alternate", [False, True])
def test_a_million_tokens(alternate):
    position = torch.arange(1_000_000)[None]
    mask = Mask(segment_ids=position % 2 if alternate else position // 100, causal=True)
    lines = str(mask).splitlines()[2:]
    below = "▒▒" if alternate else "· "
    assert lines == [(below * at + "░░" + "· " * (39 - at)).rstrip() for at in range(40)]


def test_rows_and_heads_are_labelled_and_limited():
    pairs = torch.rand(2, 3, 4, 5) < 0.5
    text = str(Mask.from_dense(pairs))
    labels = [line for line in text.splitlines()[1:] if line[0] not in "■·"]
    assert labels == ["row 0, head 0:", "row 0, head 1:", "row 0, head 2:", "row 1, head 0:", "and 2 more"]
    assert torch.equal(drawn_pairs(text), pairs.flatten(0, 2)[:16])
    assert "row 1:" in str(Mask(key_mask=pairs[:, 0, 0]))


def test_a_mask_without_values_is_described():
    masks = [
        Mask(causal=True, q_len=0, kv_len=3),
        Mask(causal=True, q_len=3, kv_len=0),
        Mask(key_mask=torch.ones(0, 3, dtype=torch.bool)),
        Mask(causal=True, kv_len=3, device="meta"),
    ]
    with FakeTensorMode():
        masks.append(Mask(causal=True, kv_len=3))
    assert [str(mask) for mask in masks] == [repr(mask) for mask in masks]


@pytest.mark.gpu
def test_a_mask_on_the_gpu_is_drawn_alike():
    ids = torch.randint(3, (1, 300))
    on_cpu, on_gpu = (str(Mask(segment_ids=ids.to(device), causal=True)) for device in ("cpu", "cuda"))
    assert on_cpu.splitlines()[1:] == on_gpu.splitlines()[1:]


@pytest.mark.parametrize(
    ("command", "q_len", "kv_len", "rules"),
    [
        ("--documents 2,0,1x2 --pad-id 3", 4, 4, {"segment_ids": torch.tensor([[1, 1, 3, 4]]), "pad_id": 3}),
        ("--segment-ids=-1x2,5 --pad-id=-1", 3, 3, {"segment_ids": torch.tensor([[-1, -1, 5]]), "pad_id": -1}),
        ("--kv-len 6 --q-len 2 --q-offset 1 --window None,2", 2, 6, {"q_offset": 1, "window": (None, 2)}),
    ],
)
def test_options_are_the_rules(command, q_len, kv_len, rules):
    assert torch.equal(drawn_pairs(run_show(*command.split()).output), reference.allowed(q_len, kv_len, **rules)[0, 0])


def test_tiles_are_counted_over_rows_and_heads(tmp_path):
    pairs = torch.rand(2, 3, 50, 70) < 0.003
    torch.save(pairs, tmp_path / "mask.pt")
    empty = sum(int((dense_fractions(plane, (16, 16)) == 0).sum()) for plane in pairs.flatten(0, 1))
    assert f"Skips {empty} of 120 tiles of 16 x 16" in run_show("--dense", tmp_path / "mask.pt", "--tile", 16).output


def test_a_long_mask_has_its_tiles_sampled():
    *_, summary = run_show("--kv-len", 1_000_000, "--causal").output.splitlines()
    assert summary.startswith("Skips about")
    assert summary.endswith(f"of {15625**2:,} tiles of 64 x 64")
    assert math.isclose(float(summary.split()[2].rstrip("%")), 50, abs_tol=1)


def test_png(tmp_path):
    from matplotlib.image import imread

    assert run_show("--kv-len", 999, "--causal", "--png", tmp_path / "mask.png").exit_code == 0
    red = imread(tmp_path / "mask.png")[..., 0]
    height, width = red.shape
    assert red[2 * height // 3, width // 3] < 0.1
    assert red[height // 3, 2 * width // 3] > 0.9


def test_png_names_the_missing_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    result = run_show("--kv-len", 4, "--png", tmp_path / "mask.png")
    assert result.exit_code == 2
    assert "plot extra" in result.output


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("--causal", "pass --kv-len"),
        ("--segment-ids 1,a", "expected integers"),
        ("--segment-ids 1x-2", "expected integers"),
        ("--segment-ids 1x2x3", "expected integers"),
        (f"--segment-ids {2**70}", "expected integers"),
        ("--documents 2 --segment-ids 1,1", "in place of --segment-ids"),
        ("--documents 2,-1", "0 or more"),
        ("--documents 0", "no pairs"),
        ("--kv-len 4 --window 3", "LEFT,RIGHT"),
        ("--kv-len 4 --window 3,-1", "0 or more"),
        ("--block-starts 1,0 --causal", "exclude each other"),
        ("--documents 3 --key-mask 1,1", "covers 2 keys but there are 3"),
        ("--dense text.pt", "not a tensor written by torch.save"),
        ("--dense float.pt", "must be bool"),
        ("--dense sparse.pt", "must hold a plain tensor"),
        ("--dense meta.pt", "must hold a plain tensor"),
        (f"--kv-len {10**30}", "134217728"),
        (f"--kv-len 4 --q-len {10**30}", "134217728"),
        (f"--kv-len 4 --kv-lengths {10**30}", "134217728"),
        (f"--kv-len 4 --q-offset {10**30}", "does not fit an int64"),
        ("--documents 100000x100000", "at most 134217728 tokens"),
        (f"--documents {2**62},{2**62}", "at most 134217728 tokens"),
        ("--segment-ids 1x9999999999", "at most 134217728 tokens"),
        ("--kv-len 4 --png missing/mask.png", "cannot write"),
    ],
)
@pytest.mark.filterwarnings("ignore:Validating sparse tensor")
def test_bad_input(command, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.pt").write_text("1,0")
    torch.save(torch.ones(1, 1, 2, 2), "float.pt")
    torch.save(torch.ones(1, 1, 2, 2).bool().to_sparse(), "sparse.pt")
    torch.save(torch.ones(1, 1, 2, 2).bool().to("meta"), "meta.pt")
    result = run_show(*command.split())
    assert result.exit_code == 2
    assert message in result.output


@pytest.mark.parametrize("tile", [9999999999, 10**400])
def test_a_tile_larger_than_the_mask(tile):
    assert "Skips 0 of 1 tiles" in run_show("--kv-len", 10, "--tile", tile).output
