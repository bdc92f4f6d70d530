"""The workloads and their targets, as data."""

from dataclasses import dataclass, replace

from benchmarks.case import Case


@dataclass(frozen=True)
class Target:
    """A bound on one figure of a case, or on its ratio to the best of some others.

    A case is named by its label, with "workload/" before it if it belongs to another workload.
    """

    of: str
    against: tuple[str, ...] = ()
    at_least: float | None = None
    at_most: float | None = None
    figure: str = "rate"


@dataclass(frozen=True)
class Workload:
    name: str
    title: str
    cases: list[Case]
    targets: list[Target]
    group: str = "targets"

    def key(self, label: str) -> str:
        return label if "/" in label else f"{self.name}/{label}"


def times(factor: float, of: str, *against: str) -> Target:
    return Target(of, against, at_least=factor)


def under(limit: float, figure: str, of: str) -> Target:
    return Target(of, at_most=limit, figure=figure)


def each(sizes: dict[str, int], like: Case) -> list[Case]:
    return [replace(like, system=system, jobs=jobs) for system, jobs in sizes.items()]


BACKLOG = 200_000
PLAIN = Case("pgdrain", BACKLOG)
BASELINE = "backlog/pgdrain"
DEEP = replace(PLAIN, behind=2_000_000 - BACKLOG, future=2_000_000)
KEYED = Case("pgdrain", 30_000, keys=10_000)
COUNTED = Case("pgdrain", count_statements=True, once=True)
PAGES = ("dashboard_ms", "metrics_ms", "stats_ms", "command_ms")

TARGETS = [
    Workload(
        "backlog",
        "A backlog of jobs that do nothing",
        [
            replace(PLAIN, variant="no history", history=False),
            PLAIN,
            Case("Graphile", BACKLOG),
            Case("pg-boss", BACKLOG),
            Case("PgQueuer", BACKLOG),
            Case("Oban", 6_000),
            Case("Procrastinate", 2_000),
        ],
        [
            times(2, "pgdrain, no history", "Graphile"),
            times(1.25, "pgdrain", "Graphile"),
            times(3, "pgdrain", "pg-boss"),
            times(4, "pgdrain", "PgQueuer"),
        ],
    ),
    Workload(
        "shells",
        "The backlog, reached in other ways",
        [
            replace(PLAIN, variant="drain()", shell="drain"),
            replace(PLAIN, variant="HTTP drain", shell="http"),
            replace(PLAIN, variant="PgBouncer", route="pgbouncer"),
        ],
        [times(0.8, f"pgdrain, {way}", BASELINE) for way in ("drain()", "HTTP drain", "PgBouncer")],
    ),
    Workload(
        "mixed",
        "The backlog over 20 kinds and 1,000 workspaces",
        [replace(PLAIN, kinds=20, workspaces=1_000)],
        [times(0.7, "pgdrain", BASELINE)],
    ),
    Workload(
        "snapshot",
        "The backlog while an old snapshot is held",
        each(
            {"pgdrain": BACKLOG, "Graphile": BACKLOG, "pg-boss": 20_000, "PgQueuer": 20_000},
            replace(PLAIN, old_snapshot=True),
        ),
        [times(0.75, "pgdrain", BASELINE), times(2, "pgdrain", "Graphile", "pg-boss", "PgQueuer")],
    ),
    Workload(
        "deep",
        "The backlog among 2,000,000 due and 2,000,000 future jobs",
        [DEEP],
        [
            times(0.8, "pgdrain", BASELINE),
            under(150, "peak_mb", "pgdrain"),
            under(10, "growth_mb", "pgdrain"),
        ],
    ),
    Workload(
        "sleep",
        "A handler that waits 10 ms",
        each(
            {"pgdrain": 15_000, "Graphile": 15_000, "pg-boss": 8_000, "PgQueuer": 8_000},
            replace(PLAIN, handler="sleep"),
        ),
        [times(1, "pgdrain", "Graphile")],
    ),
    Workload(
        "distant",
        "2 ms added to every round trip",
        each(
            {"pgdrain": 50_000, "PgQueuer": 8_000, "Oban": 600, "Procrastinate": 200},
            replace(PLAIN, route="distant"),
        ),
        [times(2, "pgdrain", "PgQueuer", "Oban", "Procrastinate")],
    ),
    Workload(
        "transaction",
        "A handler with one query in a transaction",
        each({"pgdrain": 15_000, "asyncpg": 15_000}, replace(PLAIN, handler="query")),
        [times(0.8, "pgdrain", "asyncpg")],
    ),
    Workload(
        "keyed",
        "Jobs under a policy, over 10,000 keys",
        [
            replace(KEYED, variant="singleton", policy="singleton"),
            replace(KEYED, variant="limit", policy="limit"),
            replace(KEYED, variant="rate", policy="rate"),
            Case("pg-boss", 2_000, "stately", policy="singleton"),
        ],
        [
            times(10, f"pgdrain, {policy}", "pg-boss, stately")
            for policy in ("singleton", "limit", "rate")
        ],
    ),
    Workload(
        "bulk",
        "Enqueueing 5,000 jobs a transaction",
        each(
            {"pgdrain": 100_000, "Graphile": 100_000, "pg-boss": 30_000, "PgQueuer": 30_000}
            | {"Oban": 5_000, "Procrastinate": 10_000},
            replace(PLAIN, action="enqueue"),
        ),
        [times(2, "pgdrain", "Graphile")],
    ),
    Workload(
        "single",
        "Enqueueing one job a transaction",
        [
            *each(
                {"pgdrain": 3_000, "PgQueuer": 3_000}
                | dict.fromkeys(["Graphile", "pg-boss", "Oban", "Procrastinate"], 1_000),
                replace(PLAIN, action="enqueue", batch=1),
            ),
            replace(COUNTED, variant="counted", action="one_enqueue"),
        ],
        [times(1.25, "pgdrain", "PgQueuer"), under(1, "statements", "pgdrain, counted")],
    ),
    Workload(
        "pickup",
        "From enqueue to handler, at 100 jobs a second",
        each({"pgdrain": 400, "PgQueuer": 200}, replace(PLAIN, action="pick_up", once=True)),
        [under(25, "ms", "pgdrain")],
    ),
    Workload(
        "idle",
        "Nothing to do, with 20 kinds",
        [
            replace(COUNTED, variant="a poll interval", action="idle", kinds=20),
            replace(COUNTED, variant="a warm drain", action="empty_drain", kinds=20),
        ],
        [
            under(1, "statements", "pgdrain, a poll interval"),
            under(3, "statements", "pgdrain, a warm drain"),
        ],
    ),
    Workload(
        "cold",
        "Importing app/main.py, and FastAPI and asyncpg alone",
        [Case("pgdrain", action="cold_start"), Case("asyncpg", 0, "with FastAPI", "cold_start")],
        [Target("pgdrain", ("asyncpg, with FastAPI",), at_most=1.5, figure="ms")],
    ),
    Workload(
        "pages",
        "Looking at 2,000,000 due and 2,000,000 future jobs",
        [replace(DEEP, action="look", once=True)],
        [under(200, figure, "pgdrain") for figure in PAGES],
    ),
]


def growth(name: str, title: str, *cases: Case, figure: str = "rate") -> Workload:
    """Cases at their usual size and ten times that. Neither pace nor memory may change much."""
    sized, targets = [], []
    for case in cases:
        small, large = (
            replace(case, jobs=jobs, variant=f"{case.variant} {jobs:,}".strip(), warms_up=False)
            for jobs in (case.jobs, 10 * case.jobs)
        )
        sized += [small, large]
        if figure == "ms":
            targets.append(Target(large.label, (small.label,), at_most=2, figure="ms"))
        else:
            targets.append(times(0.7, large.label, small.label))
            targets.append(Target(large.label, (small.label,), at_most=2, figure="peak_mb"))
    return Workload(name, title, sized, targets, group="scaling")


DRIVERS = ("asyncpg", "psycopg", "SQLAlchemy", "sync psycopg", "sync SQLAlchemy", "Django")
ENQUEUES = [Case("pgdrain", 5_000, f"{driver},", "enqueue", driver=driver) for driver in DRIVERS]

SCALING = [
    growth("redrive", "Redriving dead letters", Case("pgdrain", 10_000, action="redrive")),
    growth("recovery", "Recovering expired claims", Case("pgdrain", 3_000, action="recover")),
    growth("cleanup", "Deleting old history", Case("pgdrain", 30_000, action="clean")),
    growth("storm", "Every job fails once", Case("pgdrain", 3_000, handler="fail once")),
    growth(
        "few-due",
        "A drain that finds 10 schedules due among many",
        Case("pgdrain", 10_000, action="fire_few"),
        figure="ms",
    ),
    growth("all-due", "Schedules that are all due", Case("pgdrain", 10_000, action="fire_all")),
    growth(
        "full-key",
        "A job behind the jobs of a full key",
        Case("pgdrain", 10_000, action="overtake", policy="limit"),
        figure="ms",
    ),
    growth("drivers", "Each driver, 5,000 jobs a transaction", *ENQUEUES),
    Workload(
        "drivers-single",
        "Each driver, one job a transaction",
        [replace(case, variant=case.driver, jobs=1_000, batch=1) for case in ENQUEUES],
        [],
        group="scaling",
    ),
    growth(
        "processes",
        "Worker processes on one backlog",
        *(Case("pgdrain", 15_000, f"{count} at once,", processes=count) for count in (1, 2, 4, 8)),
    ),
]

WORKLOADS = {workload.name: workload for workload in TARGETS + SCALING}
CASES = {
    workload.key(case.label): case for workload in WORKLOADS.values() for case in workload.cases
}
