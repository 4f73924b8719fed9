"""`use_backend` and ATTNMASK_BACKEND."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import attnmask
from attnmask import use_backend
from attnmask.backends import torch as torch_backend
from attnmask.backends.torch import planner as torch_planner
from attnmask.core import default_backend, dispatch, gpu
from tests.simulator.driver import SimulatedDriver

IDS = torch.arange(9)[None] // 4


class Recorder:
    """A backend and planner that computes with torch's, and notes its name."""

    def __init__(self, name, log):
        self.name, self.log = name, log

    def refusal(self, call, backward):
        return "it takes no softcap" if call.softcap else None

    def __getattr__(self, function):
        self.log.append((function, self.name))
        return getattr(torch_backend if function in ("forward", "backward") else torch_planner, function)


@pytest.fixture
def ran(monkeypatch):
    """Returns who has done what since it was last called, on a GPU where every backend runs."""
    log = []
    monkeypatch.setattr(dispatch, "unavailable", lambda backend, device: None)
    monkeypatch.setattr(dispatch, "_module", lambda backend, part="": Recorder(backend, log))
    torch._dynamo.reset()

    def take():
        taken = {function: {name for done, name in log if done == function} for function, _ in log}
        log.clear()
        return {function: " and ".join(sorted(names)) for function, names in taken.items()}

    with gpu.using(SimulatedDriver(gpu.H100)), use_backend(None):
        yield take


def attend(q, **options):
    return attnmask.attention(q, q, q, segment_ids=IDS, **options)


def leaf():
    return torch.randn(1, 2, 9, 8, requires_grad=True)


def chosen():
    return attnmask.explain(*[leaf()] * 3)["forward"].backend


@pytest.mark.parametrize(
    ("name", "backend", "planner"), [(None, "triton", "triton"), ("torch",) * 3, ("cuda", "cuda", "triton")]
)
def test_it_governs_both_passes_and_the_planner(ran, name, backend, planner):
    with use_backend(name):
        attend(leaf()).sum().backward()
    assert ran() == {"plan_rules": planner, "forward": backend, "backward": backend}


def test_it_governs_every_interface(ran):
    q, offsets = leaf(), torch.tensor([0, 4, 9])
    with use_backend("torch"):
        attnmask.scaled_dot_product_attention(q, q, q, IDS == IDS.T)
        attnmask.varlen_attention(*[q[0].transpose(0, 1)] * 3, offsets, offsets)
        torch.ops.attnmask.attention(q, q, q, causal=True)
    assert set(ran().values()) == {"torch"}


def test_it_governs_an_enabled_model(ran):
    transformers = pytest.importorskip("transformers")
    model = transformers.GPT2Model(transformers.GPT2Config(n_layer=1, n_embd=16, n_head=2, vocab_size=9))
    attnmask.enable(model)
    for name in "torch", "triton":
        with use_backend(name):
            model(IDS, attention_mask=IDS > 0).last_hidden_state.sum().backward()
        done = ran()
        assert {"plan_rules", "forward", "backward"} <= done.keys() and set(done.values()) == {name}


def test_a_call_that_names_its_backend_keeps_it(ran):
    with use_backend("torch"):
        attend(leaf(), backend="cuda")
    assert ran()["forward"] == "cuda"


def test_what_the_backend_cannot_serve_raises(ran):
    with use_backend("cuda"), pytest.raises(dispatch.Refusal, match=r"no softcap.*use_backend or ATTNMASK_BACKEND"):
        attend(leaf(), softcap=5.0)
    assert chosen() == "triton"


def test_a_plain_call_lasts_and_a_block_restores(ran):
    use_backend("cuda")
    with use_backend("torch"):
        assert chosen() == "torch"
        with use_backend(None):
            assert chosen() == "triton"
        use_backend("triton")
        assert chosen() == "triton"
    assert chosen() == "cuda"
    block = use_backend("torch")
    for _ in range(2):
        with block:
            assert chosen() == "torch"
        assert chosen() == "cuda"


def test_plain_calls_do_not_pile_up(ran):
    for _ in range(100):
        use_backend("torch")
    assert len(default_backend._settings) < 5


def test_other_threads_follow_unless_in_a_block_of_their_own(ran):
    inside, asked = threading.Event(), threading.Event()

    def in_a_block():
        with use_backend("cuda"):
            inside.set()
            asked.wait(60)
            return chosen()

    with ThreadPoolExecutor(1) as pool:
        with use_backend("torch"):
            assert pool.submit(chosen).result() == "torch"
            other = pool.submit(in_a_block)
            assert inside.wait(60) and chosen() == "torch"
        asked.set()  # the older block has ended first
        assert other.result() == "cuda"
    assert chosen() == "triton"


@pytest.mark.parametrize("compiled", [False, True])
def test_a_backward_pass_keeps_its_forward_passs_backend_on_any_thread(ran, compiled):
    function = torch.compile(attend, fullgraph=True, backend="aot_eager") if compiled else attend
    for name, expected in ("cuda", "cuda"), (None, "triton"), ("torch", "torch"):
        with use_backend(name):
            out = function(leaf())
        with ThreadPoolExecutor(1) as pool:
            pool.submit(out.sum().backward).result()
        done = ran()
        assert done["forward"] == done["backward"] == expected


def test_no_traced_op_and_no_exported_program_keeps_it(ran):
    class Model(torch.nn.Module):
        def forward(self, q):
            return attend(q)

    compiled = torch.compile(lambda q: torch.ops.attnmask.attention(q, q, q), fullgraph=True, backend="aot_eager")
    with use_backend("cuda"):
        programs = [compiled, *(torch.export.export(Model(), (leaf(),), strict=x).module() for x in (False, True))]
        compiled(leaf())
    assert ran()["forward"] == "cuda"
    for program in programs:
        with use_backend("torch"):
            program(leaf())
        assert set(ran().values()) == {"torch"}


def test_a_block_inside_a_compiled_function(ran):
    @torch.compile(backend="aot_eager")
    def step(q):
        with use_backend("torch"):
            return attend(q)

    for _ in range(2):
        step(leaf())
        assert ran() == {"plan_rules": "torch", "forward": "torch"} and chosen() == "triton"


def test_a_mask_is_planned_on_the_cpu_whatever_the_default():
    with use_backend("cuda"):
        assert torch.equal(attnmask.Mask(segment_ids=IDS).to_dense()[0, 0], IDS == IDS.T)


def test_a_bad_name_is_refused():
    with pytest.raises(ValueError, match=r"one of .*'flash'"):
        use_backend("flash")


@pytest.mark.parametrize(("name", "words"), [("cuda", "backend='cuda' cannot"), ("gpu", "ATTNMASK_BACKEND must be")])
def test_the_environment_sets_it(name, words):
    script = "import torch, attnmask; attnmask.attention(*torch.zeros(3, 1, 1, 4, 8))"
    environment = os.environ | {"ATTNMASK_BACKEND": name}
    assert (
        words
        in subprocess.run([sys.executable, "-c", script], env=environment, stderr=subprocess.PIPE, text=True).stderr
    )
