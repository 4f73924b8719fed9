import importlib.metadata

import pytest
import torch
import typer
from typer.testing import CliRunner

from attnmask.backends import torch as torch_backend
from attnmask.backends.torch import planner
from attnmask.cli.doctor import doctor
from attnmask.core import dispatch


def run_doctor(*arguments):
    app = typer.Typer(rich_markup_mode=None)
    app.command()(doctor)
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


@pytest.fixture
def torch_only(monkeypatch):
    monkeypatch.setattr(dispatch, "unavailable", lambda backend, device: None if backend == "torch" else "no GPU; buy")
    return lambda: run_doctor("--device", "cpu")


def after(monkeypatch, module, name, change):
    original = getattr(module, name)
    monkeypatch.setattr(module, name, lambda *arguments: change(original(*arguments)))


def test_a_healthy_machine(torch_only):
    result = torch_only()
    assert result.exit_code == 0
    assert f"torch {torch.__version__}" in result.output
    assert "triton backend: unavailable: no GPU; buy" in result.output
    assert result.output.count("forward ok") == result.output.count("backward ok") == 6


@pytest.mark.parametrize(
    "where", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_every_available_backend_passes(where):
    result = run_doctor("--device", where)
    assert result.exit_code == 0, result.output
    for backend, report in zip(reversed(dispatch.BACKENDS), result.output.split("\n\n")[2:], strict=False):
        reason = dispatch.unavailable(backend, torch.device(where))
        assert report.startswith(f"{backend} backend")
        assert "backward ok" in report if reason is None else reason in report


@pytest.mark.parametrize("spoil", [lambda x: x * 1.01, lambda x: x.index_fill(2, torch.tensor([7]), torch.nan)])
def test_a_wrong_output_fails(torch_only, monkeypatch, spoil):
    after(monkeypatch, torch_backend, "forward", lambda results: (spoil(results[0]), *results[1:]))
    result = torch_only()
    assert result.exit_code == 1
    assert "FAILED, ArithmeticError: the output is off by" in result.output


@pytest.mark.parametrize("name", ["q", "k", "v", "bias", "table"])
def test_a_wrong_gradient_fails(torch_only, monkeypatch, name):
    def spoil(gradients):
        gradient = getattr(gradients, name)
        return gradients if gradient is None else gradients._replace(**{name: gradient * 1.01})

    after(monkeypatch, torch_backend, "backward", spoil)
    result = torch_only()
    assert result.exit_code == 1
    assert result.output.count("forward ok") == 6
    assert f"the gradient of {name} is off by" in result.output


def test_a_wrong_planner_fails(torch_only, monkeypatch):
    original = planner.plan_rules
    monkeypatch.setattr(planner, "plan_rules", lambda rules, *plan: original(rules._replace(pad_id=None), *plan))
    result = torch_only()
    assert result.exit_code == 1
    assert "pairs of the packed mask are wrong" in result.output


def test_a_crash_fails_and_the_report_goes_on(torch_only, monkeypatch):
    def crash(call):
        raise RuntimeError("an illegal memory access")

    monkeypatch.setattr(torch_backend, "forward", crash)
    result = torch_only()
    assert result.exit_code == 1
    assert result.output.count("an illegal memory access") == 6
    assert "cuda backend" in result.output


def test_a_refused_pass_is_no_failure(torch_only, monkeypatch):
    monkeypatch.setattr(torch_backend, "refusal", lambda call, backward: "it has no such kernel" if backward else None)
    result = torch_only()
    assert result.exit_code == 0
    assert result.output.count("forward ok") == result.output.count("it has no such kernel") == 6


def test_a_backend_that_does_not_load_fails(monkeypatch):
    def unavailable(backend, device):
        raise ImportError("undefined symbol")

    monkeypatch.setattr(dispatch, "unavailable", unavailable)
    result = run_doctor("--device", "cpu")
    assert result.exit_code == 1
    assert result.output.count("undefined symbol") == len(dispatch.BACKENDS)


def test_what_an_interrupted_install_leaves(torch_only, monkeypatch, tmp_path):
    for name in "other-1.0", "triton-0.0":
        (tmp_path / f"{name}.dist-info").mkdir()
    version = importlib.metadata.version("triton")
    monkeypatch.syspath_prepend(tmp_path)
    result = torch_only()
    assert result.exit_code == 0 and f"triton {version}" in result.output


@pytest.mark.parametrize("device", ["gpu", "cuda:99", "meta"])
def test_a_bad_device_is_refused(device):
    result = run_doctor("--device", device)
    assert result.exit_code == 2
    assert device in result.output
