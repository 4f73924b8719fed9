"""Each example checks its own result, so these tests run them, from another folder, and read their conclusions."""

import functools
import runpy
import sys
from pathlib import Path

import pytest
import torch
import torch.fx.experimental._config as shape_config

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run(monkeypatch, tmp_path, capsys):
    def run_example(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        with shape_config.patch(use_duck_shape=True):  # restores what an example changes
            runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    return run_example


@pytest.mark.parametrize("arguments", [("--steps", "1"), ("--steps", "8"), pytest.param((), marks=pytest.mark.slow)])
def test_train_packed(run, arguments):
    assert "matches masked SDPA's" in run("train_packed.py", *arguments)


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_train_packed_notices_attention_across_documents(run, monkeypatch, dtype):
    monkeypatch.setattr(
        torch.ops.attnmask, "attention", functools.partial(_without_segments, torch.ops.attnmask.attention)
    )
    with pytest.raises(AssertionError, match="but SDPA gives"):
        run("train_packed.py", "--steps", "5", "--dtype", dtype)


def _without_segments(attention, q, k, v, **rules):
    return attention(q, k, v, causal=True)


def test_train_packed_refuses_no_steps(run):
    with pytest.raises(SystemExit, match="2"):
        run("train_packed.py", "--steps", "0")


def test_pi0(run):
    output = run("pi0.py")
    assert "torch.float32: output [2, 8, 611, 256]" in output
    assert "torch.bfloat16: output [2, 8, 611, 256]" in output


def test_cross(run):
    assert run("cross.py").count("of fp64") == 2


def test_kv_cache(run):
    output = run("kv_cache.py")
    assert "match one full pass" in output
    assert "covers 8 keys but there are 230. A mask must cover cached tokens too" in output
    assert ("CUDA graph" in output) == torch.cuda.is_available()


@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_windows(run, monkeypatch, compiler):
    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=compiler))
    output = run("windows.py")
    assert "256 windows" in output
    assert "One compilation" in output
