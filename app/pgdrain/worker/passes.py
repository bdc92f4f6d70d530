"""The periodic passes: recovery, cleanup and schedules."""

from collections.abc import Callable
from datetime import datetime

from pgdrain.storage import passes
from pgdrain.storage.database import Database
from pgdrain.storage.passes import DueSchedule
from pgdrain.worker.reporting import ErrorEvent, Reporter


async def run_passes(
    database: Database,
    reporter: Reporter,
    shell: str,
    recovery: float | None,
    schedules: float | None,
    made_due: Callable[[], None],
) -> None:
    """Run the passes whose interval is given, to their end."""
    after = None
    while recovery is not None or schedules is not None:
        found = await passes.maintain(database, shell, recovery, schedules, after)
        for job in found.recovered:
            made_due()
            reporter.counts["recovered"] += 1
            cancelled = job.result == "cancelled"
            reporter.count(job.kind, job.result, code=None if cancelled else job.code)
            if not cancelled:
                event = ErrorEvent(
                    code=job.code,
                    name=job.name,
                    job_id=job.job_id,
                    workspace=job.workspace or None,
                    attempt=job.attempt,
                    dead=job.result == "dead",
                )
                reporter.failure(event, job.result)

        advances = []
        for after in found.schedules:
            try:
                advances.append((after, *advance(after, found.now)))
            except Exception:
                reporter.once(
                    f"A schedule of {after.name} cannot be read, and does not fire. Find it with "
                    "`pgdrain schedules`, and set it again or remove it.",
                    after.name,
                )
        if advances and (fired := await passes.fire(database, advances)):
            made_due()
            reporter.counts["scheduled"] += fired

        recovery = 0 if found.more else None
        schedules = 0 if found.more_schedules else None


def advance(schedule: DueSchedule, now: datetime) -> tuple[datetime | None, datetime]:
    """The occurrence to enqueue, if any, and the one to wait for. Of many missed, one is sent."""
    from pgdrain.declare.cron import last_occurrence, next_occurrence

    last = last_occurrence(schedule.cron, schedule.time_zone, now)
    stored = datetime.fromisoformat(schedule.next_at)
    # A new schedule holds the time when it was set, and backfills nothing from before it.
    occurrence = max(last, stored) if schedule.planned else last if last > stored else None
    return occurrence, next_occurrence(schedule.cron, schedule.time_zone, now)
