"""`python -m tests.simulator`: runs a script on the simulator, or counts the kernels' work."""

import json
import os
import runpy
import statistics
import sys
from collections import Counter
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from rich.console import Console
from rich.table import Column, Table

import attnmask
from attnmask.bench import suites
from attnmask.bench.workloads import Workload
from attnmask.core.dispatch import Refusal
from tests.simulator import GPUS, launches, simulating

# The fastest correct peer's microseconds, measured on an H200 with torch 2.11, Triton 3.6 and cuDNN 9.19.
PEER_TIMES = json.loads(Path(__file__).with_name("peer_times.json").read_text())
COUNTS = "instructions", "tensor_flops", "shared_passes", "bytes_touched", "bytes_read", "atomics"
KERNELS = "triton", "cuda"
PHASES = "forward", "train"

app = typer.Typer(help="Runs attnmask's compiled kernels on the CPU.", add_completion=False, no_args_is_help=True)


@app.callback()
def compile_for_real() -> None:
    os.environ["TRITON_INTERPRET"] = "0"  # Triton reads this when it is imported


@app.command(context_settings={"allow_interspersed_args": False})
def run(
    script: Annotated[Path, typer.Argument(exists=True, dir_okay=False)],
    arguments: Annotated[list[str] | None, typer.Argument(help="For the script.")] = None,
    gpu: Annotated[Literal[tuple(GPUS)], typer.Option(help="The GPU that CPU tensors then lie on.")] = "h100",
    backend: Annotated[Literal[KERNELS] | None, typer.Option(help="For calls that name none.")] = None,
    seed: Annotated[int, typer.Option(help="For the order of blocks and warps.", min=0)] = 0,
) -> None:
    """Run a Python script, with attnmask's calls on CPU tensors going to the compiled kernels."""
    sys.argv, sys.path[0:0] = [str(script), *(arguments or [])], [str(script.parent)]
    if backend is not None:
        attnmask.use_backend(backend)
    with simulating(GPUS[gpu], seed):
        try:
            runpy.run_path(str(script), run_name="__main__")
        finally:
            names = Counter(_name(launch) for launch in launches())
            listed = ", ".join(f"{times} x {name}" for name, times in names.items()) or "nothing"
            typer.echo(f"Launched on a simulated {gpu}: {listed}", err=True)


@app.command()
def count(
    workloads: Annotated[list[str] | None, typer.Argument(help="As for `attnmask bench`. By default: main.")] = None,
    only: Annotated[str, typer.Option(help="The backends.")] = ",".join(KERNELS),
    forward_only: Annotated[bool, typer.Option("--forward-only", help="Leave training out.")] = False,
    gflops: Annotated[float, typer.Option(help="About how much of a workload to run.", min=1e-3)] = 2,
    lines: Annotated[int, typer.Option(help="Show this many of each launch's costliest source lines.", min=0)] = 0,
    json_: Annotated[Path | None, typer.Option("--json", help="Write the results here, as they come.")] = None,
) -> None:
    """Count the kernels' work on the benchmark's workloads, and estimate their time on an H200.

    Exits with 1 if a result is wrong.
    """
    from tests.simulator import count as counting  # it imports Triton

    if not set(backends := only.split(",")) <= set(KERNELS):
        raise typer.BadParameter(f"--only takes some of {', '.join(KERNELS)}, got {only!r}.")
    try:
        entries = suites.select(workloads or ["main"])
    except ValueError as error:
        raise typer.BadParameter(str(error)) from error
    if models := [name for name, entry in entries.items() if not isinstance(entry.workload, Workload)]:
        raise typer.BadParameter(f"{models[0]} is a whole model, and only single attention calls are counted.")

    console, results = Console(highlight=False, markup=False, width=170), {}
    console.print(_row("counts in millions", "", "", "est. µs", "lead", "error", *COUNTS))
    for name, entry in entries.items():
        for backend, phase, result in counting.count(
            entry.workload, backends, PHASES[: 2 - forward_only], gflops * 1e9
        ):
            if isinstance(result, Refusal):
                console.print(f"{name:21}{result}")
                continue
            results.setdefault(name, {}).setdefault(backend, {})[phase] = result
            _show(console, name, backend, phase, result, lines)
        if json_:
            json_.write_text(json.dumps(results))
    for field in [[backend] for backend in backends] + [backends] * (len(backends) > 1):
        for phase in PHASES:
            if leads := _leads(results, field, phase):
                mean = f"{statistics.geometric_mean(leads):.2f}x the fastest peer over {len(leads)} workloads"
                console.print(f"{' or '.join(field)}, {phase}: an estimated {mean}, at worst {min(leads):.2f}x")
    found = [result for by_backend in results.values() for phases in by_backend.values() for result in phases.values()]
    raise typer.Exit(not all(result["right"] for result in found))


def _name(launch: dict[str, Any]) -> str:
    return launch["kernel"][:64]  # a template's mangled name goes on for lines


def _row(*cells: str) -> Table:
    """Fixed widths, so that rows line up though each is printed as it comes."""
    columns = [Column(width=width) for width in (20, 6, 7)]
    columns += [Column(width=width, justify="right") for width in (8, 5, 11, *[13] * len(COUNTS))]
    table = Table.grid(*columns, padding=(0, 1))
    table.add_row(*cells)
    return table


def _show(console: Console, name: str, backend: str, phase: str, result: dict[str, Any], lines: int) -> None:
    time, peer = result["microseconds"], PEER_TIMES.get(name, {}).get(phase)
    lead = f"{peer / time:.2f}" if peer else ""
    error = f"{'' if result['right'] else 'WRONG '}{result['error']:.0e}"
    totals = (result["factor"] * sum(launch[count] for launch in result["launches"]) / 1e6 for count in COUNTS)
    console.print(_row(name, backend, phase, f"{time:,.0f}", lead, error, *(f"{total:,.1f}" for total in totals)))
    for launch in result["launches"]:
        notes = [f"spills {launch['spilled_bytes']} bytes"] if launch["spilled_bytes"] else []
        notes += ["IN ITS MAIN LOOP"] if launch["spills_in_main_loop"] else []
        notes += ["SERIALISED wgmma"] if launch["serialised"] else []
        costliest = Counter(launch["lines"]).most_common(lines)
        notes += [f"{line} {runs / launch['instructions']:.0%}" for line, runs in costliest]
        if notes:
            facts = f"{launch['microseconds']:,.0f} µs, {launch['registers']} registers"
            console.print(f"    {_name(launch)}, {facts}: {', '.join(notes)}", soft_wrap=True)


def _leads(results: dict[str, Any], backends: list[str], phase: str) -> list[float]:
    """Over the fastest peer, for the best of these backends on each workload that has a peer's time."""
    leads = []
    for name, row in results.items():
        counted = [row[backend][phase] for backend in backends if phase in row.get(backend, {})]
        if name in PEER_TIMES and (times := [result["microseconds"] for result in counted if result["right"]]):
            leads.append(PEER_TIMES[name][phase] / min(times))
    return leads


if __name__ == "__main__":
    app(prog_name="python -m tests.simulator")
