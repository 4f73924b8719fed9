"""What a release stored opens whole. Each folder here holds one release's files, written by `make.py`."""

import io
import json
import pickle
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

from attnmask import Mask, attention, reference
from attnmask.cli import app
from attnmask.core.plan import PLAN_VERSION
from tests.stored import make

releases = pytest.mark.parametrize("release", sorted(Path(__file__).parent.glob("*.*.*/")), ids=lambda path: path.name)


@releases
def test_saved_masks(release):
    saved, fresh = torch.load(release / "masks.pt", weights_only=True), make.masks(make.LENGTH)
    assert saved.keys() == fresh.keys()
    x = make.inputs(make.LENGTH)[0]
    for name, mask in saved.items():
        pairs = fresh[name].to_dense()
        assert type(mask) is Mask and torch.equal(mask.to_dense(), pairs), name
        truth = reference.attention(x, x, x, pairs.repeat(len(x) // len(pairs), 1, 1, 1))[0]
        torch.testing.assert_close(attention(x, x, x, mask), truth.float())


@releases
@pytest.mark.parametrize("name", ["exported.pt2", "decomposed.pt2"])
def test_exported_programs(release, name):
    program = torch.export.load(release / name)
    x, *masks = make.inputs(make.LENGTH)
    x = torch.randn_like(x).requires_grad_()
    wanted = make.Model()(x, *masks)
    for given in (masks, program.example_inputs[0][1:]):
        found = program.module()(x, *given)
        torch.testing.assert_close(found, wanted)
    torch.testing.assert_close(*(torch.autograd.grad(sum(y.square().sum() for y in ys), x) for ys in (found, wanted)))


@releases
def test_each_op_still_takes_its_released_arguments(release):
    released = {old.name: old for old in map(torch._C.parse_schema, (release / "schemas.txt").read_text().splitlines())}
    for new in map(torch._C.parse_schema, make.schemas()):
        assert new.is_backward_compatible_with(released[new.name]), new


@releases
def test_benchmark_results(release):
    result = CliRunner().invoke(app, ["bench", "--load", str(release / "bench.json")], env={"COLUMNS": "200"})
    saved = json.loads((release / "bench.json").read_text())
    assert result.exit_code == 0, result.output
    assert all(name in result.output for name in (*saved["workloads"], saved["machine"]["device"], "sdpa"))


def test_a_mask_is_saved_under_its_released_name_with_the_version_of_its_plan():
    mask = Mask(causal=True, kv_len=3)
    assert b"attnmask.mask\nMask\n" in pickle.dumps(mask, protocol=2)
    assert mask.__getstate__()[-1] == PLAN_VERSION


def test_a_plan_of_a_later_version_is_refused(monkeypatch):
    stored = io.BytesIO()
    with monkeypatch.context() as later:
        later.setattr("attnmask.mask.PLAN_VERSION", PLAN_VERSION + 1)
        torch.save(Mask(causal=True, kv_len=3), stored)
    stored.seek(0)
    with pytest.raises(ValueError, match=f"version {PLAN_VERSION + 1} of the plan"):
        torch.load(stored)
