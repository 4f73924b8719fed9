"""The torch backend where the Triton kernels do not run: in a CUDA graph on an older or an AMD GPU, and on Apple's."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

import attnmask
from attnmask import Mask, RelativeBias
from attnmask.core import gpu
from tests.cases import random_pairs, random_rules, random_sizes, seeds
from tests.core.compare import Backend, check

TORCH = Backend("torch", torch.device("cpu"), (torch.float32,))


@pytest.fixture
def capturing(monkeypatch):
    monkeypatch.setattr(gpu.driver, "is_capturing", lambda device: True)


@pytest.mark.parametrize("seed", seeds(12))
def test_results_while_a_graph_is_recorded(capturing, monkeypatch, seed):
    monkeypatch.setattr("attnmask.backends.torch.tiles._TILE_ELEMENTS", 1)
    monkeypatch.setattr("attnmask.backends.torch.tiles._MIN_KEYS", 24 if seed % 2 else 256)
    rng, batch, q_len, kv_len = random_sizes(seed)
    rules = random_rules(rng, batch, q_len, kv_len)
    dense = random_pairs(rng, batch, 4, q_len, kv_len) if seed % 3 == 0 else None
    check(TORCH, *TORCH.qkv(batch, 4, 2, q_len, kv_len, 16), mask=dense, **rules)


class RealOps(TorchDispatchMode):
    """Runs attnmask's real ops on meta tensors. Reading one raises, as waiting for the GPU does in a capture."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "attnmask":
            return op._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs or {})
        return op(*args, **kwargs or {})


def train_without_values():
    with torch.device("meta"), RealOps():
        q, k, table, sinks = (torch.empty(x, requires_grad=True) for x in ((2, 4, 300, 8), (2, 2, 300, 8), (8, 4), 4))
        ids, offsets = torch.empty(2, 300, dtype=torch.long), torch.empty(3, dtype=torch.long)
        options = {"bias": RelativeBias.t5(table, 300, 300), "sinks": sinks, "dropout_p": 0.1, "softcap": 5.0}
        for mask in (
            Mask(segment_ids=ids, branch_ids=ids, key_mask=ids, kv_lengths=offsets[:2], causal=True, pad_id=0),
            Mask(block_starts=ids, window=(9, 9)),
            Mask.from_dense((ids[:, :, None] == ids[:, None])[:, None], causal=True),
            Mask.from_cu_seqlens(offsets, offsets, 300, 300),
        ):
            attnmask.attention(q.half(), k.half(), k.half(), mask, **options).sum().backward(retain_graph=True)
        return table.grad


def test_nothing_is_read_while_a_graph_is_recorded(request):
    with pytest.raises((RuntimeError, NotImplementedError), match="meta"):
        train_without_values()
    request.getfixturevalue("capturing")
    assert train_without_values().shape == (8, 4)


@pytest.mark.gpu
def test_reduce_overhead_follows_new_ids():
    def step(q, ids):
        return attnmask.attention(q, q, q, segment_ids=ids, causal=True)

    compiled, q = torch.compile(step, mode="reduce-overhead", fullgraph=True), torch.randn(1, 2, 300, 16, device="cuda")
    with attnmask.use_backend("torch"):
        for document in 300, 100, 7, 50:
            ids = torch.arange(300, device="cuda")[None] // document
            torch.testing.assert_close(compiled(q, ids), step(q, ids))


def test_autocast_on_an_apple_gpu():
    torch.set_autocast_enabled("mps", True)  # `torch.autocast` would switch itself off where there is none
    try:
        with FakeTensorMode():
            q = torch.empty(1, 1, 5, 8, device="mps")
            assert attnmask.attention(q, q, torch.empty_like(q, dtype=torch.float16)).dtype == torch.float16
        with torch._C._DisableAutocast():  # as in the backend, whose products are fp32
            assert not torch.is_autocast_enabled("mps")
    finally:
        torch.set_autocast_enabled("mps", False)


def test_the_torch_backend_needs_no_triton():
    """A dependency on it would overwrite the Triton of torch's ROCm and XPU builds."""
    project = (Path(__file__).parents[2] / "pyproject.toml").read_text()
    assert "triton" not in re.search(r"^dependencies = \[.*?^\]", project, re.DOTALL | re.MULTILINE)[0]
    script = (
        "import sys; sys.modules['triton'] = None; import torch, attnmask, attnmask.cli; q = torch.ones(1, 1, 4, 8)\n"
        "print(attnmask.attention(q, q, q, causal=True).sum().item()); attnmask.attention(q, q, q, backend='triton')"
    )
    child = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert child.stdout == "32.0\n" and "pip install 'attnmask[triton]'" in child.stderr
