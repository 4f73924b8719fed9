"""A report as a picture: each workload's speed-up over its fastest correct peer."""

import textwrap
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from attnmask.bench import tables
from attnmask.bench.results import Comparison, Duel, Report, score

_AHEAD, _BEHIND = "#2a78b5", "#d1603d"


def save(report: Report, comparison: Comparison, path: Path) -> None:
    phases = {phase: duels for phase in tables.PHASES if (duels := comparison.duels(report, phase))}
    everyone = [duel for duels in phases.values() for duel in duels]
    rows = [name for name in report.workloads if any(duel.workload == name for duel in everyone)]
    ratios = [duel.ratio for duel in everyone if duel.ratio]
    limits = min([1, *ratios]) / 1.15, max([2, *ratios]) * 1.1 * (max([2, *ratios]) / min([1, *ratios])) ** 0.35

    figure = Figure(figsize=(10, 2.2 + 0.27 * len(rows)), layout="constrained")
    panels = figure.subplots(1, max(1, len(phases)), sharey=True, squeeze=False)[0]
    for axes, (phase, duels) in zip(panels, phases.items(), strict=False):
        _draw(axes, tables.PHASES[phase], duels, rows, limits)
    clock = tables.clock_name(report, comparison, everyone)
    figure.suptitle(f"Fastest correct peer's {clock} over {comparison.ours}'s", fontweight="bold")
    footer = [*textwrap.wrap(tables.machine_line(report), 150), tables.scale_note(report) or ""]
    figure.supxlabel("\n".join(footer).strip(), fontsize=8, color="0.3")
    figure.savefig(path, dpi=150)


def _draw(axes: Axes, title: str, duels: list[Duel], rows: list[str], limits: tuple[float, float]) -> None:
    for workload, ours, peer, ratio in duels:
        if ratio and peer:
            axes.barh(rows.index(workload), ratio - 1, 0.7, left=1, color=_AHEAD if ratio >= 1 else _BEHIND)
        label = f"{ratio:.2f}x {peer.contender}" if ratio and peer else "no peer" if ours else "no result"
        at = max(ratio or 1, 1), rows.index(workload)
        axes.annotate(label, at, xytext=(4, 0), textcoords="offset points", va="center", fontsize=8)
    if total := score(duels):
        title += f"\ngeometric mean {total.mean:.2f}x, worst {total.worst:.2f}x"
    axes.set_title(title, fontsize=10)
    axes.set_xscale("log", base=2)
    axes.set(xlim=limits, ylim=(len(rows) - 0.4, -0.6))
    axes.set_yticks(range(len(rows)), rows, fontsize=9)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.axvline(1, color="0.2", linewidth=0.8)
    axes.grid(axis="x", color="0.92")
    axes.set_axisbelow(True)
    axes.spines[["top", "right"]].set_visible(False)
