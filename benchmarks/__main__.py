"""Measure pgdrain beside other PostgreSQL queues. docs/performance.md has the method."""

import argparse
import asyncio
import os
import platform
import re
import sys
from collections.abc import Callable
from pathlib import Path
from time import monotonic

import psutil
import pytest

from benchmarks import peers, report, runner
from benchmarks.chart import chart
from benchmarks.results import Results
from benchmarks.workloads import CASES, WORKLOADS, Workload

DOCS = peers.HERE.parent / "docs"
FAILURES = (runner.UnfinishedError, TimeoutError, pytest.skip.Exception)  # skip: no PgBouncer
GROUPS = {
    group: [workload for workload in WORKLOADS.values() if workload.group == group]
    for group in ("targets", "scaling")
}


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument

    def among(*known: str) -> Callable[[str], list[str]]:
        def names(typed: str) -> list[str]:
            spelling = {name.lower(): name for name in known}
            try:
                return [spelling[name] for name in typed.lower().replace(",", " ").split()]
            except KeyError as name:
                message = f"{name} is not one of {', '.join(known)}"
                raise argparse.ArgumentTypeError(message) from None

        return names

    add("--list", action="store_true", help="list the workloads and their cases")
    add("--only", type=among(*GROUPS, *WORKLOADS), default=["targets"], help="workloads or groups")
    add("--systems", type=among(*peers.PROGRAMS), help="measure only these systems")
    add("--runs", type=int, default=3, help="rounds; 0 reports what is saved (default: 3)")
    add("--scale", type=float, default=1, help="multiply every size; saved apart (default: 1)")
    add("--postgres", default="18", help="a major version, or a folder of programs (default: 18)")
    add("--peer-python", help="install the Python peers again, on this interpreter")
    add("--publish", action="store_true", help="write the tables and the chart into docs/")
    options = parser.parse_args()
    if options.scale <= 0 or options.runs < 0:
        parser.error("--scale must be above 0, and --runs at least 0")
    if options.publish and options.scale != 1:
        parser.error("only full-size results are published: leave out --scale")
    return options


def hardware() -> str:
    listing = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", listing.read_text()) if listing.exists() else None
    processor = model[1] if model else platform.machine()
    memory = psutil.virtual_memory().total / 2**30
    return f"{os.cpu_count()} cores ({processor}) shared with PostgreSQL, {memory:.0f} GiB"


def keys_to_measure(workloads: list[Workload], systems: list[str] | None) -> list[str]:
    """The workloads' cases, and those of other workloads that their targets compare with."""
    wanted = {
        workload.key(label)
        for workload in workloads
        for label in [case.label for case in workload.cases]
        + [label for target in workload.targets for label in target.against]
    }
    return [key for key in CASES if key in wanted and (not systems or CASES[key].system in systems)]


async def measure(keys: list[str], results: Results, options: argparse.Namespace) -> list[str]:
    """Run every case once a round, so that a slow minute is shared. Returns those that failed."""
    versions = peers.install({CASES[key].system for key in keys}, options.peer_python)
    failed = []
    async with runner.start(options.postgres) as bench:
        server = (await bench.admin.fetchval("show server_version")).split()[0]
        results.hardware = hardware()
        results.versions |= {"PostgreSQL": server, "Python": platform.python_version(), **versions}
        for turn in range(options.runs):
            for key in keys:
                case, began = CASES[key].scaled(options.scale), monotonic()
                if key in failed or (turn and case.once):
                    continue
                earlier = results.samples[key] if turn else []
                try:
                    sample = await bench.measure(case)
                except FAILURES as error:
                    failed.append(key)
                    results.samples[key] = []
                    outcome = f"FAILED: {str(error) or 'it took too long'}\n{bench.last_words()}"
                else:
                    size = {"jobs": case.jobs} if case.jobs else {}
                    results.samples[key] = [*earlier, sample | size]
                    shown = [name for name in report.FIGURES if name in sample]
                    outcome = " ".join(f"{name}={report.number(sample[name])}" for name in shown)
                results.save()
                print(f"{turn + 1} {key:42} {monotonic() - began:4.0f}s {outcome}", file=sys.stderr)
    return failed


def publish(results: Results) -> None:
    page = DOCS / "performance.md"
    content = page.read_text()
    for group, workloads in GROUPS.items():
        start, end = f"<!-- {group}: start -->", f"<!-- {group}: end -->"
        before, after = content[: content.index(start)], content[content.index(end) :]
        content = f"{before}{start}\n\n{report.markdown(results, workloads)}\n\n{after}"
    page.write_text(content)
    (DOCS / "throughput.svg").write_text(chart(results))


def main() -> None:
    options = arguments()
    if options.list:
        for workload in WORKLOADS.values():
            print(f"{workload.group:8} {workload.name:12} {workload.title}")
            print(f"{'':22}  {'; '.join(case.label for case in workload.cases)}")
        return
    chosen = [w for w in WORKLOADS.values() if w.name in options.only or w.group in options.only]
    results = Results(peers.CACHE / f"results-{options.scale:g}.json")
    keys = keys_to_measure(chosen, options.systems)
    failed = asyncio.run(measure(keys, results, options)) if options.runs else []
    print(report.markdown(results, chosen))
    if results.samples:
        results.path.with_suffix(".svg").write_text(chart(results))
    if failed:
        sys.exit(f"These cases failed: {'; '.join(failed)}")
    if options.publish:
        publish(results)


main()
