"""A report in the terminal. Every table fits 80 columns."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from rich import box
from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from attnmask.bench.results import OURS, Comparison, Duel, Report, Result, score

PHASES = {"forward": "Forward", "train": "Forward + backward"}
_VARIANTS_PER_TABLE = 6


def machine_line(report: Report) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in report.machine["versions"].items())
    return f"{report.machine['device']}; {versions}"


def scale_note(report: Report) -> str | None:
    if report.machine["gpu"]:
        return None
    if any(facts["scaled_down"] for facts in report.workloads.values()):
        return "No GPU: workloads are scaled down and run in fp32 on the CPU. This says nothing of speed on a GPU."
    return "No GPU: workloads run at full size on the CPU. This says nothing of speed on a GPU."


def clock_name(report: Report, comparison: Comparison, duels: Sequence[Duel]) -> str:
    on_gpu = any(result and result.gpu_us for duel in duels for result in (duel.ours, duel.peer))
    return "GPU time" if on_gpu and not comparison.eager else "eager time" if report.machine["gpu"] else "time"


def sections(report: Report, comparison: Comparison) -> Iterator[tuple[str, str, list[Duel]]]:
    """The duels of each suite and phase."""
    for suite in dict.fromkeys(facts["suite"] for facts in report.workloads.values()):
        for phase in PHASES:
            if duels := [d for d in comparison.duels(report, phase) if report.workloads[d.workload]["suite"] == suite]:
                yield suite, phase, duels


def render(report: Report, comparison: Comparison, details: bool) -> Iterator[RenderableType]:
    if details:
        yield from (_details(report, name, comparison) for name in report.workloads)
    scores = _table(
        "Fastest correct peer's time over ours", ["Suite", "Pass", "Worst on"], ["Worst", "Geomean", "Scored"]
    )
    for suite, phase, duels in sections(report, comparison):
        if not details:
            yield _duels(report, comparison, f"{PHASES[phase]}, {suite}", duels)
            yield from _variants(report, comparison, phase, duels)
        if total := score(duels):
            counted = Text(f"{total.counted}/{len(duels)}", "yellow" if total.counted < len(duels) else "")
            scores.add_row(suite, PHASES[phase], total.worst_on, _ratio(total.worst), _ratio(total.mean), counted)
    if not details and (masks := _masks(report)).row_count:
        yield masks
    yield from _notes(report, details)
    if scores.row_count:
        yield scores
    yield Text(machine_line(report))
    rates = report.machine["flops_per_s"] / 1e12, report.machine["bytes_per_s"] / 1e9
    yield Text(f"Floors use the {rates[0]:.3g} TFLOP/s and {rates[1]:,.0f} GB/s measured there.")
    if note := scale_note(report):
        yield Text(note, "bold yellow")


def _table(title: str, names: Sequence[str], figures: Sequence[str]) -> Table:
    table = Table(title=Text(title, "bold"), title_justify="left", box=box.SIMPLE_HEAD, padding=0, min_width=len(title))
    for name in names:
        table.add_column(name, overflow="fold")
    for name in figures:
        table.add_column(name, justify="right", no_wrap=True, min_width=5)
    return table


def _us(value: float | None) -> str:
    return "-" if value is None else f"{value:.1f}" if value < 100 else f"{value:,.0f}"


def _mib(result: Result | None) -> str:
    return _us(result.peak_bytes / 2**20) if result and result.peak_bytes is not None else "-"


def _share(result: Result | None) -> str:
    return f"{result.floor_share:.0%}" if result and result.floor_share else "-"


def _ratio(value: float | None) -> Text:
    return Text("-") if value is None else Text(f"{value:.2f}x", "green" if value >= 1 else "red")


def _duels(report: Report, comparison: Comparison, title: str, duels: Sequence[Duel]) -> Table:
    clock = clock_name(report, comparison, duels)
    eager = ["Our\neager", "Peer's\neager"] if clock == "GPU time" else []
    memory = ["Our\nMiB"] if eager else ["Our\nMiB", "Peer's\nMiB"]  # 80 columns do not hold both pairs
    figures = ["Our\ntime", "Peer's\ntime", "Speed-\nup", *eager, "Of\nfloor", *memory]
    table = _table(f"{title}: {comparison.ours}'s {clock} in µs", ["Workload", "Peer"], figures)
    for workload, ours, peer, ratio in duels:
        times = [_us(result.time_us(comparison.eager) if result else None) for result in (ours, peer)]
        eagers = [_us(result.eager_us if result else None) for result in (ours, peer) if eager]
        peaks = [_mib(ours), _mib(peer)][: len(memory)]
        table.add_row(workload, peer.contender if peer else "-", *times, _ratio(ratio), *eagers, _share(ours), *peaks)
    return table


def _variants(report: Report, comparison: Comparison, phase: str, duels: Sequence[Duel]) -> Iterator[Table]:
    """Our other backends and interfaces."""
    rows = {duel.workload: report.correct(duel.workload, phase) for duel in duels if duel.ours}
    names = [*dict.fromkeys(who for row in rows.values() for who, r in row.items() if r.is_ours)]
    names = [name for name in names if name != comparison.ours]
    for first in range(0, len(names), _VARIANTS_PER_TABLE):
        shown = names[first : first + _VARIANTS_PER_TABLE]
        title = f"Time of {OURS}-* over {comparison.ours}'s"
        table = _table(title, ["Workload"], [name.removeprefix(f"{OURS}-") for name in shown])
        for workload, row in rows.items():
            times = {who: result.time_us(comparison.eager) for who, result in row.items()}
            if row.keys() & shown:
                table.add_row(
                    workload, *(f"{times[x] / times[comparison.ours]:.2f}" if x in row else "-" for x in shown)
                )
        yield table


def _masks(report: Report) -> Table:
    builders = {OURS: "Mask", f"{OURS}-dense": "Dense", "flex": "Flex"}
    ran = {r.contender for r in report.results if (r.phase, r.status) == ("mask", "ok")}
    clocks = {"gpu_us": "GPU", "eager_us": "eager"} if report.machine["gpu"] else {"eager_us": "time"}
    columns = [(who, clock) for who in builders if who in ran for clock in clocks]
    bandwidth = ["Dense, of\nbandwidth"] if f"{OURS}-dense" in ran else []
    figures = [f"{builders[who]}\n{clocks[clock]}" for who, clock in columns]
    table = _table("Building the mask, in µs", ["Workload"], figures + bandwidth)
    for workload in report.workloads:
        if (row := report.correct(workload, "mask")).keys() & builders:
            times = (_us(getattr(row.get(who), clock, None)) for who, clock in columns)
            table.add_row(workload, *times, *(_share(row.get(f"{OURS}-dense")) for _ in bandwidth))
    return table


def _details(report: Report, workload: str, comparison: Comparison) -> Table:
    gpu = ["GPU µs"] if report.machine["gpu"] else []
    figures = [*gpu, "Eager µs", "Speed-up", "Of floor", "MiB", "Error"]
    table = _table(f"{workload}: {report.workloads[workload]['shape']}", ["Pass", "Contender"], figures)
    for phase in (*PHASES, "mask"):
        results = sorted(report.correct(workload, phase).values(), key=lambda r: r.time_us(comparison.eager))
        peer = comparison.fastest_peer(results)
        for r in results:
            times = [*(_us(r.gpu_us) for _ in gpu), _us(r.eager_us)]
            ratio = peer.time_us(comparison.eager) / r.time_us(comparison.eager) if peer else None
            error = "-" if r.error is None else f"{r.error:.0e}"
            table.add_row(
                phase if r is results[0] else "", r.contender, *times, _ratio(ratio), _share(r), _mib(r), error
            )
    return table


def _notes(report: Report, details: bool) -> Iterator[Text]:
    """Who has no figure, and why. What a peer merely does not offer is left to the details."""
    places: dict[tuple[str, str, str | None], dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for r in report.results:
        if r.is_fault or (details and r.status == "unsupported"):
            places[r.contender, r.status, r.reason][r.workload].append(r.phase)
    for (contender, status, reason), phases in places.items():
        where = ", ".join(f"{workload} ({', '.join(names)})" for workload, names in phases.items())
        yield Text.assemble(
            (f"{contender} {status}", "dim" if status == "unsupported" else "red"), f" on {where}: {reason}"
        )
    for name, reason in report.machine["absent"].items():
        yield Text(f"{name} did not run: {reason}", "dim")
    if report.unfinished:
        yield Text(f"A run was stopped, and has no results for {', '.join(report.unfinished)}.", "yellow")
    if places or report.machine["absent"] or report.unfinished:
        yield Text()
