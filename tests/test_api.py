"""What a user finds by asking the package itself: its version, its signatures and its errors for a wrong keyword."""

import inspect
import pydoc
import re
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

import attnmask
from attnmask import Mask, reference
from attnmask.cli import app
from attnmask.cli.show import show
from attnmask.core.call import TENSOR_FIELDS, Call, Needs
from attnmask.mask.keywords import RuleKeywords

RULES = list(RuleKeywords.__annotations__)
Q = torch.randn(1, 2, 3, 4)
OFFSETS = torch.tensor([0, 3])


def test_the_version():
    assert re.fullmatch(r"\d+\.\d+\.\d+.*", attnmask.__version__)
    result = CliRunner().invoke(app, ["--version"])
    assert (result.exit_code, result.output) == (0, f"attnmask {attnmask.__version__}\n")


@pytest.mark.parametrize("function", [attnmask.attention, attnmask.explain, Mask, attnmask.distributed.attention])
def test_help_shows_every_rule_with_its_meaning(function):
    parameters, text = inspect.signature(function).parameters, pydoc.plain(pydoc.render_doc(function))
    assert parameters["causal"].default is False and parameters["segment_ids"].default is None
    for name in RULES:
        assert name in parameters and re.search(rf"^[ |]+{name}: \S+ \S+ \S+ \S+", text, re.MULTILINE), name


def test_every_rule_has_a_definition_and_a_command_line_option():
    for function in (reference.allowed, show):
        assert set(RULES) - inspect.signature(function).parameters.keys() == {"repeat_batch"}


def test_the_reference_page_has_every_public_name():
    page = (Path(__file__).parents[1] / "docs/api.md").read_text("utf-8")
    members = [name for cls in (Mask, attnmask.RelativeBias) for name in vars(cls) if not name.startswith("_")]
    names = [*attnmask.__all__, *members, *RULES, *attnmask.flash_attn.__all__]
    assert [name for name in names if not re.search(rf"`[\w.]*\b{name}\b", page)] == []


def test_a_call_is_ordered_as_the_ops_slice_it():
    assert Call._fields[: len(Needs._fields)] == Needs._fields
    assert Call._fields[: len(TENSOR_FIELDS)] == TENSOR_FIELDS


@pytest.mark.parametrize(
    "name, arguments",
    [
        ("attention", (Q, Q, Q)),
        ("explain", (Q, Q, Q)),
        ("scaled_dot_product_attention", (Q, Q, Q)),
        ("varlen_attention", (Q[0], Q[0], Q[0], OFFSETS, OFFSETS)),
        ("position_ids", (OFFSETS[None],)),
        ("Mask", ()),
        ("Mask.from_dense", (Q > 0,)),
        ("Mask.from_position_ids", (OFFSETS[None],)),
        ("Mask.from_function", (lambda b, h, i, j: i >= j, 1, 1, 3, 3)),
        ("Mask.from_cu_seqlens", (OFFSETS, OFFSETS, 3, 3)),
    ],
)
def test_a_wrong_keyword_names_the_function_that_was_called(name, arguments):
    with pytest.raises(TypeError, match=rf"^{name}\(\) .*'casual'"):
        pydoc.locate(f"attnmask.{name}")(*arguments, casual=True)
