"""What one measurement does. The runner hands it to a system's process as JSON."""

from dataclasses import dataclass, replace
from typing import Literal

CONCURRENCY = 100


@dataclass(frozen=True)
class Case:
    system: str
    jobs: int = 0
    """How many jobs are timed."""
    variant: str = ""
    """Tells two cases of one system apart within a workload."""
    action: str = "work"
    """The function of the system's program that is called."""

    # What is in the database.
    warm_up: int = 0
    behind: int = 0
    """Due jobs that wait behind the timed ones and need not run."""
    future: int = 0
    kinds: int = 1
    workspaces: int = 1
    keys: int = 0
    """How many property ids the jobs share. With 0, each job has its own."""
    policy: Literal["", "singleton", "limit", "rate"] = ""
    history: bool = True

    # How it is worked.
    handler: Literal["nothing", "sleep", "query", "fail once"] = "nothing"
    shell: Literal["resident", "drain", "http"] = "resident"
    route: Literal["direct", "pgbouncer", "distant"] = "direct"
    old_snapshot: bool = False
    processes: int = 1
    warms_up: bool = True
    batch: int = 5_000
    """Jobs enqueued per transaction."""
    driver: str = "asyncpg"
    count_statements: bool = False
    once: bool = False
    """Measured in the first round only, because it counts, or repeats within itself."""

    url: str = ""
    """Filled in by the runner."""

    @property
    def label(self) -> str:
        return f"{self.system}, {self.variant}" if self.variant else self.system

    @property
    def due(self) -> int:
        return self.warm_up + self.jobs + self.behind

    def scaled(self, factor: float) -> "Case":
        """This case at another size, with a twentieth more jobs to warm its process up."""

        def size(count: int) -> int:
            return count and max(round(count * factor), 20)

        jobs = size(self.jobs)
        return replace(
            self,
            jobs=jobs,
            warm_up=jobs // 20 if self.warms_up else 0,
            behind=size(self.behind),
            future=size(self.future),
            keys=size(self.keys),
        )

    def seed(self) -> "Case":
        """The case that fills this one's database. Cases with equal seeds share a template."""
        return Case(
            self.system,
            self.warm_up + self.jobs if self.action in ("work", "look", "seed") else 0,
            action="seed",
            handler="fail once" if self.handler == "fail once" else "nothing",
            behind=self.behind,
            future=self.future,
            kinds=self.kinds,
            workspaces=self.workspaces,
            keys=self.keys,
            policy=self.policy,
            history=self.history,
        )
