"""Scores and tables, from made-up results in the form that a GPU gives."""

from dataclasses import replace

import pytest
from rich.console import Console

from attnmask.bench import tables
from attnmask.bench.results import Comparison, Report, Result, score

LONG = "base+deterministic"


def timed(workload, contender, gpu_us, eager_us, phase="forward"):
    figures = {"gpu_us": gpu_us, "eager_us": eager_us, "floor_us": 5, "peak_bytes": 1234 * 2**20, "error": 2e-3}
    return Result(workload, contender, phase, "ok", **figures)


@pytest.fixture
def report():
    rates = {"flops_per_s": 8e14, "bytes_per_s": 4e12}
    machine = {"device": "Some GPU", "gpu": True, "versions": {"torch": "2.11"}, "absent": {"fa3": "not here"}, **rates}
    facts = {"suite": "main", "shape": "bf16 q[1,2,3,4] k[1,2,3,4]", "scaled_down": False, "seed": 0}
    results = [
        timed("a", "attnmask", 10, 40),
        timed("a", "attnmask-triton", 8, 40),
        timed("a", "cudnn", 90, 100),
        timed("a", "fa2", 80, 200),
        Result("a", "fa4", "forward", "wrong", reason="error [big]"),
        timed("a", "attnmask-dense", 10, 30, "mask"),
        timed(LONG, "attnmask", 24_000, 24_100),
        timed(LONG, "flex-tuned", 12_000, 12_100),
        timed("alone", "attnmask", 1, 1),
    ]
    return Report(machine, dict.fromkeys(["a", LONG, "alone"], facts), results)


def shown(report, details=False):
    console = Console(width=80, record=True)
    for part in tables.render(report, Comparison(), details):
        console.print(part)
    return console.export_text()


def test_score_is_against_the_fastest_correct_peer(report):
    duels = Comparison().duels(report, "forward")
    assert [(d.peer and d.peer.contender, d.ratio) for d in duels] == [("fa2", 8), ("flex-tuned", 0.5), (None, None)]
    assert score(duels) == (pytest.approx(2), 0.5, LONG, 2)


@pytest.mark.parametrize(
    ("comparison", "ratio"),
    [
        (Comparison(eager=True), 2.5),
        (Comparison(against=["cu*"]), 9),
        (Comparison(ours="attnmask-triton"), 10),
        (Comparison(against=["attnmask*"]), 0.8),
    ],
)
def test_other_comparisons(report, comparison, ratio):
    assert comparison.duels(report, "forward")[0].ratio == ratio


def test_tables_fit_80_columns_whole(report):
    text = shown(report)
    rows = [line.split() for line in text.splitlines()]
    assert [LONG, "flex-tuned", "24,000", "12,000", "0.50x", "24,100", "12,100", "0%", "1,234"] in rows
    assert ["a", "0.80"] in rows and ["a", "10.0", "30.0", "50%"] in rows
    assert ["main", "Forward", LONG, "0.50x", "2.00x", "2/3"] in rows
    for part in ("fa4 wrong on a (forward): error [big]", "fa3 did not run: not here", "Some GPU; torch 2.11"):
        assert part in text
    assert "…" not in text and "No GPU" not in text


def test_details_rank_every_contender(report):
    rows = [line.split() for line in shown(report, details=True).splitlines()]
    first = rows.index(["forward", "attnmask-triton", "8.0", "40.0", "10.00x", "62%", "1,234", "2e-03"])
    assert [row[0] for row in rows[first + 1 : first + 4]] == ["attnmask", "fa2", "cudnn"]


def test_saved_runs_join(report, tmp_path):
    later = Report(report.machine | {"absent": {}}, report.workloads, [timed("a", "fa3", 20, 50)])
    paths = tmp_path / "1.json", tmp_path / "2.json"
    report.save(paths[0])
    later.save(paths[1])
    assert Report.load(paths[:1]) == report
    joined = Report.load(paths)
    assert Comparison().duels(joined, "forward")[0].ratio == 2 and joined.machine["absent"] == {}

    replace(later, unfinished=["a"]).save(paths[1])
    assert Report.load(paths).results == report.results

    replace(later, machine=later.machine | {"device": "Another GPU"}).save(paths[1])
    with pytest.raises(ValueError, match="different devices"):
        Report.load(paths)
    replace(later, workloads={"a": report.workloads["a"] | {"seed": 1}}).save(paths[1])
    with pytest.raises(ValueError, match="differ on a"):
        Report.load(paths)
