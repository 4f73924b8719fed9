"""Results, their JSON file, and the score: the fastest correct peer's time over ours."""

import json
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

OURS = "attnmask"


def matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def named(pattern: str, suites: dict[str, str]) -> list[str]:
    """Of the workloads whose suites are given, those in the suite `pattern` or with a name that matches it."""
    if names := [name for name, suite in suites.items() if suite == pattern or fnmatchcase(name, pattern)]:
        return names
    raise ValueError(f"No workload or suite matches {pattern!r}. `attnmask bench --list` names them.")


@dataclass(frozen=True)
class Result:
    workload: str
    contender: str
    phase: str  # "forward", "train" or "mask"
    status: str  # "ok", "wrong", "failed" or "unsupported"; only "ok" has figures
    reason: str | None = None
    error: float | None = None
    check_s: float | None = None
    gpu_us: float | None = None
    eager_us: float | None = None
    floor_us: float | None = None
    peak_bytes: int | None = None

    @property
    def is_ours(self) -> bool:
        return self.contender.startswith(OURS)

    @property
    def is_fault(self) -> bool:
        return self.status in ("wrong", "failed")

    @property
    def floor_share(self) -> float | None:
        return self.floor_us and self.floor_us / self.time_us()

    def time_us(self, eager: bool = False) -> float:
        """GPU time where there is one."""
        time = self.eager_us if eager else self.gpu_us or self.eager_us
        assert time is not None, "only a correct result is timed"
        return time


@dataclass
class Report:
    machine: dict[str, Any]
    workloads: dict[str, dict[str, Any]]  # suite, shape, scaled_down and seed, by name
    results: list[Result] = field(default_factory=list)
    unfinished: list[str] = field(default_factory=list)  # workloads that still lack results

    def save(self, path: Path) -> None:
        """Through a rename, so that a run which is killed leaves a whole file."""
        partial = path.with_name(path.name + ".partial")
        partial.write_text(json.dumps(asdict(self), indent=1) + "\n")
        partial.replace(path)

    @classmethod
    def load(cls, paths: Sequence[Path]) -> "Report":
        """Joins runs on one kind of device. Where two have the same result, the later one counts."""
        reports = [cls._read(path) for path in paths]
        if len(devices := {report.machine["device"] for report in reports}) > 1:
            raise ValueError(f"The files come from different devices: {' and '.join(sorted(devices))}.")
        workloads: dict[str, dict[str, Any]] = {}
        for name, facts in (item for report in reports for item in report.workloads.items()):
            if workloads.setdefault(name, facts) != facts:
                raise ValueError(f"The files differ on {name}: {workloads[name]} and {facts}.")
        results = {(r.workload, r.contender, r.phase): r for report in reports for r in report.results}
        ran = {name for result in results.values() for name in (result.workload, result.contender)}
        absent = {name: why for report in reports for name, why in report.machine["absent"].items() if name not in ran}
        unfinished = [*dict.fromkeys(name for report in reports for name in report.unfinished)]
        return cls(reports[-1].machine | {"absent": absent}, workloads, list(results.values()), unfinished)

    @classmethod
    def _read(cls, path: Path) -> "Report":
        try:
            saved = json.loads(path.read_text())
            # Half a workload would be scored against only some of its peers.
            results = [Result(**result) for result in saved["results"] if result["workload"] not in saved["unfinished"]]
            return cls(saved["machine"], saved["workloads"], results, saved["unfinished"])
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{path} is not a file from `attnmask bench --json`: {error!r}") from error

    def restricted(self, patterns: Sequence[str]) -> "Report":
        """To the workloads that match a suite's name or a shell pattern."""
        suites = {name: facts["suite"] for name, facts in self.workloads.items()}
        kept = {name: self.workloads[name] for pattern in patterns for name in named(pattern, suites)}
        results = [result for result in self.results if result.workload in kept]
        return Report(self.machine, kept, results, [name for name in self.unfinished if name in kept])

    def correct(self, workload: str, phase: str) -> dict[str, Result]:
        return {r.contender: r for r in self.results if (r.workload, r.phase, r.status) == (workload, phase, "ok")}


class Duel(NamedTuple):
    workload: str
    ours: Result | None
    peer: Result | None
    ratio: float | None


class Score(NamedTuple):
    mean: float
    worst: float
    worst_on: str
    counted: int  # workloads with a correct result from both sides


class Comparison(NamedTuple):
    """Who is measured against whom, by which clock. With no `against`, it is every contender that is not ours."""

    ours: str = OURS
    against: Sequence[str] = ()
    eager: bool = False

    def fastest_peer(self, results: Iterable[Result]) -> Result | None:
        others = (r for r in results if r.contender != self.ours)
        peers = (r for r in others if (matches(r.contender, self.against) if self.against else not r.is_ours))
        return min(peers, key=lambda r: r.time_us(self.eager), default=None)

    def duels(self, report: Report, phase: str) -> list[Duel]:
        ran, duels = {r.workload for r in report.results if r.phase == phase}, []
        for workload in (name for name in report.workloads if name in ran):
            correct = report.correct(workload, phase)
            ours, peer = correct.get(self.ours), self.fastest_peer(correct.values())
            ratio = peer.time_us(self.eager) / ours.time_us(self.eager) if ours and peer else None
            duels.append(Duel(workload, ours, peer, ratio))
        return duels


def score(duels: Sequence[Duel]) -> Score | None:
    ratios = {duel.workload: duel.ratio for duel in duels if duel.ratio is not None}
    if not ratios:
        return None
    worst_on = min(ratios, key=ratios.__getitem__)
    return Score(statistics.geometric_mean(ratios.values()), ratios[worst_on], worst_on, len(ratios))
