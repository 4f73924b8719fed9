"""The `attnmask bench` command."""

import math
import os
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from attnmask.bench import contenders, custom, race, suites, tables
from attnmask.bench.results import OURS, Comparison, Report
from attnmask.bench.runner import Job
from attnmask.bench.suites import Entry
from attnmask.bench.workloads import FEATURES

_DEFAULT_LIMIT_S = 900
_SHAPE, _RUN, _REPORT = "Your own shape", "Running", "Report"


def _option(panel: str, description: str, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, help=description, rich_help_panel=panel, show_default=False, **settings)


def bench(
    workloads: Annotated[
        list[str] | None,
        typer.Argument(help="Names, patterns ('pack-*') or suites, each with any '+feature'. By default: main."),
    ] = None,
    list_: Annotated[bool, typer.Option("--list", help="List the workloads, features and contenders.")] = False,
    quick: Annotated[bool, typer.Option("--quick", help="Five workloads, and no peer that compiles.")] = False,
    shape: Annotated[list[str] | None, _option(_SHAPE, "q's shape. Repeatable.", metavar="B,H,L,D")] = None,
    mask: Annotated[str | None, _option(_SHAPE, f"One of {', '.join(custom.MASKS)}. By default packed.")] = None,
    kv_heads: Annotated[int | None, _option(_SHAPE, "By default H.", min=1)] = None,
    kv_len: Annotated[int | None, _option(_SHAPE, "By default L.", min=1)] = None,
    doc_len: Annotated[int | None, _option(_SHAPE, "The documents' median length. By default 100.", min=1)] = None,
    window: Annotated[int | None, _option(_SHAPE, "How many keys a query sees, its own included.", min=1)] = None,
    dtype: Annotated[str | None, _option(_SHAPE, "bf16, fp16 or fp32. By default bf16, and fp32 on a CPU.")] = None,
    feature: Annotated[list[str] | None, _option(_RUN, f"Add to every workload: {', '.join(FEATURES)}.")] = None,
    only: Annotated[str | None, _option(_RUN, "Run just these contenders.", metavar="A,B*")] = None,
    skip: Annotated[str | None, _option(_RUN, "Leave these contenders out.", metavar="A,B*")] = None,
    interfaces: Annotated[bool, _option(_RUN, "Also call attnmask through each interface.", "--interfaces")] = False,
    forward_only: Annotated[bool, _option(_RUN, "Leave training out.", "--forward-only")] = False,
    full: Annotated[bool, _option(_RUN, "Do not scale workloads down on a CPU.", "--full")] = False,
    cpu: Annotated[bool, _option(_RUN, "Run on the CPU even if there is a GPU.", "--cpu")] = False,
    seed: Annotated[int, _option(_RUN, "For masks and inputs. By default 0.", min=0)] = 0,
    jobs: Annotated[
        int | None, _option(_RUN, "Processes that compile side by side. By default one a core; 0 on a CPU.", min=0)
    ] = None,
    limit: Annotated[
        float | None, _option(_RUN, f"Seconds to check a workload in. By default {_DEFAULT_LIMIT_S}.", min=1)
    ] = None,
    seconds: Annotated[
        float | None, _option(_RUN, "End by then, having timed what was checked in the first 60%.", min=1)
    ] = None,
    details: Annotated[bool, _option(_REPORT, "Show every contender; so does a single workload.", "--details")] = False,
    ours: Annotated[str, _option(_REPORT, f"The contender to score. By default {OURS}.", metavar="NAME")] = OURS,
    against: Annotated[str | None, _option(_REPORT, "Score against just these.", metavar="A,B*")] = None,
    eager: Annotated[bool, _option(_REPORT, "Score by eager time, not GPU time.", "--eager")] = False,
    json: Annotated[Path | None, _option(_REPORT, "Write the results here, as they come.", dir_okay=False)] = None,
    plot: Annotated[Path | None, _option(_REPORT, "Draw the speed-ups as a PNG, SVG or PDF.", dir_okay=False)] = None,
    load: Annotated[
        list[Path] | None, _option(_REPORT, "Report a saved run. Repeatable.", exists=True, dir_okay=False)
    ] = None,
) -> None:
    """Time attnmask against every installed peer, each checked for correctness first.

    Exits with 1 if attnmask itself fails or is wrong. A peer's failure is reported as a result.
    """
    console, deadline = Console(), time.monotonic() + (seconds or math.inf)
    if list_:
        _list(console)
        return
    comparison = Comparison(ours, _patterns(against), eager)
    field = race.Field(_patterns(only), _patterns(skip), interfaces, quick)
    own = {"mask": mask, "kv_heads": kv_heads, "kv_len": kv_len, "doc_len": doc_len, "window": window, "dtype": dtype}
    own = {name: value for name, value in own.items() if value is not None}
    work: list[Job] = []
    try:
        _check_outputs(json, plot)
        if ours not in race.NAMES:
            raise ValueError(f"--ours must name one contender of {', '.join(race.NAMES)}, got {ours!r}.")
        race.check_contenders([*comparison.against, *field.only, *field.skip])
        if load:
            if any((shape, own, feature, *field, forward_only, full, cpu, seed, jobs is not None, limit, seconds)):
                raise ValueError("--load reports saved runs, so it takes only workloads and the report's options.")
            report = Report.load(load).restricted(workloads or ["*"])
        else:
            if (limit or seconds) and jobs == 0:
                option = "--limit" if limit else "--seconds"
                raise ValueError(f"{option} stops a workload's process, so it needs --jobs 1 or more.")
            device = torch.device("cuda" if torch.cuda.is_available() and not cpu else "cpu")
            if jobs is None:
                jobs = (os.cpu_count() or 1) if device.type == "cuda" else 1 if limit or seconds else 0
            named = workloads or ([] if shape else suites.QUICK if quick else ["main"])
            entries = suites.select(named) | _own_shapes(shape or [], own, device)
            entries = dict(suites.with_features(name, entry, feature or []) for name, entry in entries.items())
            report, work = race.prepare(entries, field, device, full=full, forward_only=forward_only, seed=seed)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from error

    if work:
        _run(report, work, jobs or 0, limit or _DEFAULT_LIMIT_S, deadline, json)
    if json:
        report.save(json)
    for part in tables.render(report, comparison, details or len(report.workloads) == 1):
        console.print(part)
    if plot:
        from attnmask.bench.plot import save

        save(report, comparison, plot)
    raise typer.Exit(any(result.is_ours and result.is_fault for result in report.results))


def _patterns(text: str | None) -> list[str]:
    return [pattern.strip() for pattern in text.split(",")] if text is not None else []


def _check_outputs(json: Path | None, plot: Path | None) -> None:
    """Before the run, which may take minutes."""
    if plot:
        if reason := contenders.missing_module("matplotlib"):
            raise ValueError(f"{reason}. For --plot, run `pip install 'attnmask[plot]'`.")
        if plot.suffix not in (".png", ".svg", ".pdf"):
            raise ValueError(f"--plot must end in .png, .svg or .pdf, got {plot}.")
    for path in (json, plot):
        if path and not os.access(path.parent, os.W_OK):
            raise ValueError(f"Cannot write {path}: its folder is missing or read-only.")


def _own_shapes(shapes: Sequence[str], options: dict[str, Any], device: torch.device) -> dict[str, Entry]:
    if options and not shapes:
        raise ValueError(f"--{next(iter(options)).replace('_', '-')} describes a --shape, and there is none.")
    options = {"mask": "packed", "dtype": "bf16" if device.type == "cuda" else "fp32"} | options
    detail = "".join(f",{name}={options[name]}" for name in ("doc_len", "window") if name in options)
    return {f"{options['mask']}:{x}{detail}": Entry("custom", custom.workload(x, **options)) for x in shapes}


def _run(
    report: Report, work: Sequence[Job], processes: int, limit_s: float, deadline: float, json: Path | None
) -> None:
    left = Counter({job.name: len(job.steps) for job in work})
    columns = (*Progress.get_default_columns()[:2], MofNCompleteColumn(), TimeElapsedColumn())
    # In the process that is being timed, a thread that redraws would take the interpreter away from it.
    with Progress(*columns, console=Console(stderr=True), transient=True, auto_refresh=processes > 0) as progress:
        task = progress.add_task("Checking and compiling", total=left.total())
        for result in race.results(work, processes, limit_s, deadline):
            if (result.phase, result.status) != ("mask", "unsupported"):
                report.results.append(result)
            left[result.workload] -= 1
            report.unfinished = list(+left)
            if json:
                report.save(json)
            progress.update(task, advance=1, description=f"{result.workload:22}", refresh=True)


def _list(console: Console) -> None:
    table = Table("Suite", "Workload", "Shape", box=None)
    for name, entry in suites.ENTRIES.items():
        table.add_row(entry.suite, name, Text(entry.workload.describe()))
    console.print(table)
    console.print(f"\nFeatures: {', '.join(FEATURES)}\n\nContenders: {', '.join(race.NAMES)}", highlight=False)
