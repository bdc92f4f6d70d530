"""The results as Markdown tables."""

import math
from collections.abc import Iterable

from benchmarks.results import Results
from benchmarks.workloads import BASELINE, Target, Workload

FIGURES = {
    "jobs": "Size",
    "rate": "Per second",
    "settled_ms": "Settled after, ms",
    "worker_cpu_us": "Worker CPU, µs a job",
    "postgres_cpu_us": "PostgreSQL CPU, µs a job",
    "wal_bytes": "WAL, bytes a job",
    "peak_mb": "Memory, MB",
    "growth_mb": "Memory growth, MB",
    "round_trip_ms": "Round trip, ms",
    "first_ms": "The first time, ms",
    "ms": "Median, ms",
    "p95_ms": "95th percentile, ms",
    "statements": "Statements",
    "dashboard_ms": "Dashboard, ms",
    "metrics_ms": "/metrics, ms",
    "stats_ms": "Client.stats(), ms",
    "command_ms": "`pgdrain stats` with Python's start, ms",
}


def number(value: float) -> str:
    """Three significant digits: the runs do not agree on more."""
    rounded = float(f"{value:.3g}")
    return f"{rounded:,.0f}" if abs(rounded) >= 100 else f"{round(rounded, 2):g}"


def table(header: list[str], rows: Iterable[list[str]], text_columns: int) -> str:
    rule = ["---" if n < text_columns else "---:" for n in range(len(header))]
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, rule, *rows])


def setting(results: Results) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in results.versions.items())
    return f"{results.hardware}. {versions}."


def targets(results: Results, workloads: list[Workload]) -> str:
    rows = [
        [workload.title if n == 0 else "", *target_row(results, workload, target)]
        for workload in workloads
        for n, target in enumerate(workload.targets)
    ]
    return table(["Workload", "Case", "Target", "Reached", "Met"], rows, text_columns=3)


def target_row(results: Results, workload: Workload, target: Target) -> list[str]:
    verdict = results.verdict(workload, target)
    bound = f"≥ {target.at_least:g}" if target.at_least else f"≤ {target.at_most:g}"
    if not target.against:
        aim = f"{FIGURES[target.figure]} {bound}"
    elif target.against == (BASELINE,):
        aim = f"Rate {bound}x its plain backlog"
    elif len(target.against) == 1:
        figure = {"rate": "Rate", "peak_mb": "Memory", "ms": "Time"}[target.figure]
        aim = f"{figure} {bound}x {target.against[0]}"
    else:
        best = f" ({verdict.against.split('/')[1]})" if verdict and verdict.against else ""
        aim = f"Rate {bound}x the best peer{best}"
    if verdict is None:
        return [target.of, aim, "", "not run"]
    # Rounded away from the target, so that a miss never reads as a hit.
    shown = (math.floor if target.at_least else math.ceil)(round(verdict.value * 100, 6)) / 100
    reached = f"{shown:.2f}x" if target.against else number(shown)
    return [target.of, aim, reached, "yes" if verdict.met else "**no**"]


def details(results: Results, workload: Workload) -> str:
    keys = {case.label: workload.key(case.label) for case in workload.cases}
    keys = {label: key for label, key in keys.items() if results.samples.get(key)}
    figures = [name for name in FIGURES if any(results.series(k, name) for k in keys.values())]

    def cell(key: str, figure: str) -> str:
        median, series = results.median(key, figure), results.series(key, figure)
        if median is None:
            return ""
        if figure == "rate" and len(series) > 1:
            return f"**{number(median)}** ({number(min(series))} to {number(max(series))})"
        return number(median)

    rows = [[label, *(cell(key, figure) for figure in figures)] for label, key in keys.items()]
    header = ["Case", *(FIGURES[figure] for figure in figures)]
    return f"#### {workload.title}\n\n{table(header, rows, text_columns=1)}" if rows else ""


def markdown(results: Results, workloads: list[Workload]) -> str:
    parts = [setting(results), targets(results, workloads)]
    parts += [details(results, workload) for workload in workloads]
    return "\n\n".join(filter(None, parts))
