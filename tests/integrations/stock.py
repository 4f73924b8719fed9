"""Compares a switched model with the library's own."""

import copy
import io
import os
import subprocess
import sys
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import attnmask

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ROOT = Path(__file__).parents[2]


class OpCounts(TorchDispatchMode):
    """How often each op ran, by name, such as "_fwd" for `torch.ops.attnmask._fwd`."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.counts[func.overloadpacket.__name__] += 1
        return func(*args, **(kwargs or {}))


@contextmanager
def profiled_counts():
    """As `OpCounts`, for compiled code, which a dispatch mode would send back to eager."""
    counts = Counter()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        yield counts
    counts.update(event.name.removeprefix("attnmask::") for event in profile.events())


def randomized(model, std=0.1):
    """Fresh models hold zeros in their gates and output layers, which would hide a wrong attention."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=std)
    return model.to(DEVICE)


def both_passes(model, run):
    """`run(model)`, and each parameter's gradient, by name."""
    torch.manual_seed(1)
    model.zero_grad()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        out = run(model)
        if out.requires_grad:
            out.backward(torch.randn(out.shape).to(out))
    return {"out": out.detach()} | {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def assert_same(found, expected):
    """To fp32 rounding. The floor is for gradients that are zero but for rounding, such as a key bias's."""
    assert found.keys() == expected.keys()
    largest = max(tensor.abs().max() for tensor in expected.values())
    for name, tensor in expected.items():
        error = (found[name] - tensor).abs().max()
        assert error <= 1e-4 * tensor.abs().max() + 1e-6 * largest * (name != "out"), (name, error)


def assert_as_accurate(found, stock, exact):
    """In low precision: at most twice as far from the exact results as stock is, in the output and the gradients."""
    for names in (["out"], exact.keys() - {"out"}):
        ours, theirs = (
            sum((results[name].double() - exact[name]).square().sum() for name in names) ** 0.5
            for results in (found, stock)
        )
        assert ours <= 2 * theirs


def check_switch(model, run):
    """The enabled model matches stock with no softmax or SDPA of torch's, and `disable` leaves no trace.

    Returns the counts of the ops that the enabled model ran.
    """
    attributes = [set(vars(module)) for module in model.modules()]
    state = list(model.state_dict())
    expected = both_passes(model, run)
    attnmask.enable(model)
    with OpCounts() as enabled:
        assert_same(both_passes(model, run), expected)
    assert list(model.state_dict()) == state
    assert enabled.counts["_fwd"] and bool(enabled.counts["_bwd"]) == (len(expected) > 1)
    assert not [name for name in enabled.counts if "softmax" in name or "scaled_dot_product" in name]

    attnmask.disable(model)
    assert [set(vars(module)) for module in model.modules()] == attributes
    with OpCounts() as disabled:
        assert_same(both_passes(model, run), expected)
    assert not disabled.counts["_fwd"]
    return enabled.counts


def forward_calls(model, run):
    with OpCounts() as ops:
        run(model)
    return ops.counts["_fwd"]


def pickled(model):
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


def check_copies(model, run, copiers=(copy.deepcopy, pickled)):
    """A copy of an enabled model is enabled, uses its own weights, and is disabled on its own."""
    bystander = copy.deepcopy(model)
    expected = both_passes(bystander, run)
    attnmask.enable(model)
    assert not forward_calls(bystander, run)
    for copier in copiers:
        twin = copier(model)
        assert_same(both_passes(twin, run), expected)
        assert forward_calls(twin, run)
        assert not forward_calls(attnmask.disable(twin), run)
        assert forward_calls(model, run)


def check_compiled(model, run, compiled_run):
    """Returns the counts of the ops that the compiled model ran."""
    torch._dynamo.reset()
    expected = both_passes(model, run)
    attnmask.enable(model)
    assert_same(both_passes(model, compiled_run), expected)
    with profiled_counts() as counts:
        compiled_run(model)
    assert counts["_fwd"]
    return counts


def run_example(name):
    """Each example asserts its own results."""
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    done = subprocess.run([sys.executable, ROOT / "examples" / name], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "stock" in done.stdout
