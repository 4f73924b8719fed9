import json
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from attnmask.bench import contenders, custom, suites, timing
from attnmask.cli import app
from tests.bench import helpers

ROOT = Path(__file__).parents[2]
TINY = ["--cpu", "--shape", "2,4,40,8"]


@pytest.fixture(autouse=True)
def fixed_ceilings(monkeypatch):
    monkeypatch.setattr(timing, "measure_ceilings", lambda device: helpers.CEILINGS)


def bench(*arguments, code=0):
    result = CliRunner().invoke(app, ["bench", *map(str, arguments)], env={"COLUMNS": "200"}, catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.output


def test_a_run_is_reported_saved_drawn_and_loaded(tmp_path):
    saved, picture = tmp_path / "run.json", tmp_path / "run.png"
    output = bench("cache-230", *TINY, "--kv-heads", 2, "--doc-len", 9, "--json", saved, "--plot", picture)
    assert "No GPU: workloads are scaled down" in output and "torch 2." in output
    assert picture.read_bytes().startswith(b"\x89PNG")
    run = json.loads(saved.read_text())
    assert run["workloads"]["cache-230"]["scaled_down"]
    own = {"suite": "custom", "shape": "fp32 q[2,4,40,8] k[2,2,40,8]", "scaled_down": False, "seed": 0}
    assert run["workloads"]["packed:2,4,40,8,doc_len=9"] == own
    timed = {(r["contender"], r["phase"]) for r in run["results"] if r["eager_us"]}
    assert {("attnmask", "mask"), ("attnmask", "train"), ("attnmask-dense", "forward"), ("sdpa", "train")} < timed
    assert bench("--load", saved).strip() == output.strip()
    assert "packed:" not in bench("--load", saved, "cache-*")


def test_a_stopped_run_scores_only_whole_workloads(tmp_path, monkeypatch):
    def interrupted_on_the_second(p):
        if p.workload.q_len == 41:
            raise KeyboardInterrupt
        return sdpa(p)

    saved, sdpa = tmp_path / "run.json", contenders.CONTENDERS["sdpa"]
    monkeypatch.setitem(contenders.CONTENDERS, "flash", interrupted_on_the_second)
    bench(*TINY, "--shape", "2,4,41,8", "--only", "attnmask,sdpa,flash", "--json", saved, code=130)
    output = bench("--load", saved)
    assert "no results for packed:2,4,41,8" in output and "1/1" in output


@pytest.mark.parametrize("mask", custom.MASKS)
def test_each_mask_at_its_smallest(mask):
    length = {"pi0": 99, "shared-prefix": 15}.get(mask, 1)
    assert "1.00x" in bench("--cpu", "--shape", f"1,1,{length},1", "--mask", mask, "--quick")


def test_only_our_own_failure_is_an_error(monkeypatch):
    monkeypatch.setitem(contenders.CONTENDERS, "sdpa", helpers.raises)
    assert "sdpa failed on packed:2,4,40,8" in bench(*TINY, "--forward-only")
    monkeypatch.setitem(contenders.CONTENDERS, "attnmask", helpers.raises)
    assert "attnmask failed" in bench(*TINY, "--forward-only", code=1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("nothing", "No workload or suite matches 'nothing'"),
        ("pi0-b2+sparkle", "no feature 'sparkle'"),
        ("pi0-b2 --feature table", "square number"),
        ("swin-t+sinks", "whole model"),
        ("--only fa9", "No contender matches 'fa9'"),
        ("--ours attn*", "one contender"),
        ("--cpu --only fa2", "fa2: needs an NVIDIA GPU"),
        ("--kv-heads 2", "--kv-heads describes a --shape"),
        ("--shape 2,8,64", "batch,heads,length,head size"),
        ("--shape 0,8,64,64", "1 or more"),
        ("--shape 1,8,64,513", "up to 512"),
        ("--shape 1,8,64,64 --kv-heads 3", "no multiple"),
        ("--shape 1,8,64,64 --dtype int8", "bf16, fp16, fp32"),
        ("--shape 1,8,64,64 --mask wavy", "--mask must be one of"),
        ("--shape 1,8,64,64 --kv-len 99", "as many keys as queries"),
        ("--shape 1,8,64,64 --mask pi0", "needs 99 keys"),
        ("--shape 1,8,64,64 --mask causal --doc-len 5", "--doc-len is for packed"),
        ("--shape 1,8,64,64 --mask none --window 5", "--window is for"),
        ("--jobs 0 --limit 5", "--jobs 1 or more"),
        ("--json no/such/folder.json", "Cannot write"),
        ("--plot picture.doc", "must end in"),
        ("--load pyproject.toml", "not a file from"),
        ("--load pyproject.toml --quick", "--load reports saved runs"),
    ],
)
def test_bad_arguments_are_named(arguments, message, monkeypatch):
    monkeypatch.chdir(ROOT)
    assert message in bench(*arguments.split(), code=2)


def test_the_list_and_the_manual_name_everything():
    listed, manual = bench("--list"), (ROOT / "docs/benchmark.md").read_text()
    assert [name for name in (*suites.ENTRIES, *contenders.CONTENDERS) if name not in listed] == []
    assert [name for name in (*suites.SUITES, *suites.MAIN, *contenders.CONTENDERS) if f"`{name}`" not in manual] == []


def test_help_imports_nothing_slow():
    run = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "attnmask", "--help"], cwd=ROOT, capture_output=True, text=True
    )
    assert run.returncode == 0 and all(command in run.stdout for command in ("bench", "show", "doctor"))
    imported = {line.split("|")[-1].strip() for line in run.stderr.splitlines()}
    assert not imported & {"matplotlib", "transformers", "timm", "torch._dynamo"}


def gpu_check(*arguments):
    command = [ROOT / "scripts/gpu-check.sh", "--python", sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


def test_gpu_check_refuses_bad_arguments_and_reports_lack_of_time(tmp_path):
    assert [gpu_check(*arguments).returncode for arguments in (["bake"], ["--out"], ["--seconds", "x"])] == [2, 2, 2]
    assert gpu_check("--out", tmp_path, "--seconds", 1, "build", "bench").returncode == 1
    assert (tmp_path / "summary.txt").read_text().count("OUT OF TIME") == 3


@pytest.mark.slow
def test_gpu_check_goes_on_after_a_failed_part(tmp_path):
    briefly = "--tests", "tests/missing -n 0", "--workloads", "cache-230 cross-700", "--skip", "fa4,plain,flex"
    run = gpu_check("--out", tmp_path, *briefly, "tests", "bench")
    assert run.returncode == 1, run.stdout
    assert [line.split()[3] for line in (tmp_path / "summary.txt").read_text().splitlines()] == ["FAILED", "ok"]
    assert "cross-700" in (tmp_path / "report.txt").read_text() and (tmp_path / "report.png").exists()


@pytest.mark.slow
def test_the_default_run(monkeypatch):
    monkeypatch.undo()
    output = bench("--cpu")
    assert "20/20" in output and "16/16" in output
