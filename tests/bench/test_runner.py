"""Checks catch planted faults, and a fault costs no other contender its result."""

import itertools
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from attnmask.bench import masks, ours, pool, race, timing, truth
from attnmask.bench.trial import Work
from tests.bench import helpers
from tests.bench.helpers import CEILINGS, CPU, KINDS, PACKED, job, statuses, with_call


def ignoring(**changes):
    def contender(p):
        p.workload, honest = replace(p.workload, **changes), p.workload
        attend = ours.planned(p)
        p.workload = honest
        return attend

    return contender


def doubled_gradient(x):
    return 2 * x - x.detach()


def without_mask(p):
    p.rules = {}
    return ours.planned(p)


@pytest.mark.parametrize(
    ("workload", "contender"),
    [
        (PACKED, without_mask),
        (PACKED, partial(with_call, lambda call, *x: call(*x) * torch.nan)),
        (PACKED, partial(with_call, lambda call, *x: call(*x).half().float())),  # as coarse as TF32
        (PACKED.with_feature("softcap"), ignoring(softcap=None)),
        (PACKED.with_feature("dropout"), ignoring(dropout_p=0.0)),
        (PACKED.with_feature("dropout"), partial(with_call, lambda call, *x: call(*x) * 0.9)),
        (PACKED.with_feature("sinks"), partial(with_call, lambda call, *x: call(*x[:4], None))),
        (PACKED.with_feature("alibi"), partial(with_call, lambda call, *x: call(*x[:3], None, None))),
    ],
)
def test_a_wrong_output_is_caught(workload, contender):
    assert statuses(workload, contender) == ["wrong", "wrong"]


@pytest.mark.parametrize("index", range(5))
def test_each_wrong_gradient_is_caught(index):
    def call_with_fault(call, *inputs):
        return call(*(doubled_gradient(x) if n == index else x for n, x in enumerate(inputs)))

    workload = PACKED.with_feature("t5").with_feature("sinks")
    assert statuses(workload, partial(with_call, call_with_fault)) == ["ok", "wrong"]


@pytest.mark.parametrize("name", ["pi0", "preallocated", "sliding", "swin"])
def test_the_reference_does_not_depend_on_its_chunks(name, monkeypatch):
    monkeypatch.setitem(truth._SCORES_AT_ONCE, "cpu", 600)
    assert set(statuses(KINDS[name].with_feature("t5"), ours.planned)) == {"ok"}


def test_floor_counts_allowed_pairs_and_seen_keys():
    p = replace(PACKED, mask=lambda *sizes: {"key_mask": (torch.arange(64) < 10).repeat(2, 1)}).arena(CPU)
    flops, moved = 4 * (2 * 64 * 10) * 4 * 16, (2 * 64 * 4 + 2 * 10 * 2) * 16 * 4
    assert p.truth.work == [Work(flops, 2 * moved), Work(flops * 2.5, 4 * moved)]
    assert CEILINGS.floor_us([Work(10**6, 10**3), Work(10**3, 10**5)]) == pytest.approx(1 + 10)


def test_only_right_results_are_timed():
    wrong = partial(with_call, lambda call, *x: -call(*x))
    contenders = {"broken": helpers.raises, "wrong": wrong, "refused": partial(ours.on_backend, "cuda")}
    found = {(r.contender, r.phase): r for r in race.results([job(PACKED, contenders | {"ok": ours.planned})], 0, 0)}
    assert len(found) == 4 * 3
    assert found["broken", "train"].reason == "RuntimeError: no kernel for this"
    assert found["refused", "forward"].status == "unsupported"
    assert {step for step, r in found.items() if r.eager_us} == {("ok", phase) for phase in PACKED.phases}
    assert found["ok", "train"].floor_us > found["ok", "forward"].floor_us > 0
    assert found["ok", "train"].peak_bytes >= 2 * (4 + 2 + 2) * 64 * 16 * 4


def test_a_workload_that_cannot_be_built_is_a_result():
    huge = replace(PACKED, q_len=10**5, kv_len=10**5, dim=1, mask=masks.causal, bias="dense")
    assert statuses(huge, ours.planned) == ["unsupported", "unsupported"]


def test_peak_memory_is_the_most_held_at_once():
    def call():
        torch.empty(3000, dtype=torch.uint8)
        return torch.empty(1000, dtype=torch.uint8), torch.empty(1500, dtype=torch.uint8)

    assert timing.peak_bytes(call, CPU) == 3000


@pytest.mark.parametrize(("host_us", "kernel_us"), [(60, 8), (10, 900)])
def test_gpu_time_leaves_out_the_host(host_us, kernel_us, monkeypatch):
    """On a simulated stream, where work starts once it is queued and all before it has ended."""
    now = SimpleNamespace(host=0.0, gpu=0.0)

    def launch(host, gpu):
        now.host += host
        now.gpu = max(now.gpu, now.host) + gpu

    class Event:
        def __init__(self, enable_timing):
            self.synchronize = torch.cuda.synchronize

        def record(self):
            launch(0, 0)
            self.at = now.gpu

        def elapsed_time(self, end):
            return (end.at - self.at) / 1e3

    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: setattr(now, "host", max(now.host, now.gpu)))
    monkeypatch.setattr(torch.cuda, "_sleep", lambda cycles: launch(0, cycles / 2e3))
    gpu_us, eager_us = timing.microseconds(lambda: launch(host_us, kernel_us), torch.device("cuda"))
    assert gpu_us == pytest.approx(kernel_us)
    assert eager_us == pytest.approx(max(host_us, kernel_us), rel=0.02)


@pytest.mark.gpu
def test_gpu_time_and_memory_on_a_gpu():
    made = replace(job(replace(PACKED, dtype="bf16"), ["attnmask", "efficient", "fa2"]), device=torch.device("cuda"))
    for result in race.results([made], 0, 0):
        assert result.phase == "mask" or (result.gpu_us > 0 and result.peak_bytes > 0), result


def test_a_crash_costs_only_its_contender():
    made = job(PACKED, {"before": ours.planned, "crash": helpers.exits, "after": ours.planned})
    results = list(pool.run_side_by_side([made], limit_s=600))
    assert sorted((r.contender, r.phase) for r in results) == sorted(made.steps)
    for r in results:
        assert (r.reason, bool(r.eager_us)) == (
            ("its process died with exit code 7", False) if r.contender == "crash" else (None, True)
        )


@pytest.mark.slow
def test_a_hang_is_stopped_and_workloads_are_timed_in_turn():
    jobs = [job(PACKED, {"hang": helpers.hangs, "after": ours.planned}, "a"), job(PACKED, ["attnmask"], "b")]
    results = list(pool.run_side_by_side(jobs, limit_s=40))
    assert [(r.workload, r.status) for r in results] == [("a", "failed")] * 3 + [("a", "ok")] * 3 + [("b", "ok")] * 3
    assert "limit of 40 s" in results[0].reason


@pytest.mark.parametrize(("used", "first"), [(0.7, "ok"), (1.1, "failed")])
def test_one_deadline_bounds_every_restart(monkeypatch, tmp_path, used, first):
    """The clock stands still until a contender hangs, and then shows that share of the time used."""
    hanging = tmp_path / "hanging"
    monkeypatch.setattr(pool, "time", SimpleNamespace(monotonic=lambda: 100 * used * worker_hangs()))
    polls = itertools.count()

    def worker_hangs():
        return hanging.exists() and next(polls) > 8  # by when the pool has read all that came before

    hang = partial(helpers.signals_and_hangs, hanging)
    made = job(PACKED, {"first": ours.planned, "hang": hang, "next hang": helpers.hangs})
    results = list(pool.run_side_by_side([made], limit_s=600, allowed_s=100))
    assert sorted((r.contender, r.phase) for r in results) == sorted(made.steps)
    assert {(r.contender, r.status) for r in results} == {("first", first), ("hang", "failed"), ("next hang", "failed")}
    assert all(r.eager_us if r.status == "ok" else "no time left" in r.reason for r in results)
