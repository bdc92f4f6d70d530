"""Enqueueing, in the caller's transaction.

`connection` is whatever holds that transaction; `drivers` lists what it may be. Everything is
checked before any SQL, so a refusal leaves the transaction usable.
"""

import json
import sys
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from datetime import UTC, datetime, timedelta

from pgdrain.declare.job import Job, payload_of
from pgdrain.errors import LONGEST_DELAY, EnqueueError
from pgdrain.storage import drivers

MOST_JOBS = 1_000_000

ADD = (
    "select pgdrain.add(cast($1 as text[]), cast($2 as text[]), cast($3 as interval), "
    "cast($4 as timestamptz), cast($5 as integer), cast($6 as text))"
)

on_enqueue: ContextVar[Callable[[], None] | None] = ContextVar("pgdrain_on_enqueue", default=None)
"""Set around handlers, so that their worker need not wait for a poll to find what they enqueue."""


async def enqueue(
    connection: object,
    job: Job,
    *,
    delay: timedelta | None = None,
    run_at: datetime | None = None,
    priority: int = 0,
) -> int:
    """Enqueue a job and return its id. A commit makes it visible, and a rollback removes it."""
    arguments = add_arguments([job], delay, run_at, priority)
    return added_ids(await drivers.run(connection, ADD, arguments))[0]


async def enqueue_many(
    connection: object,
    jobs: Iterable[Job],
    *,
    delay: timedelta | None = None,
    run_at: datetime | None = None,
    priority: int = 0,
) -> list[int]:
    """Enqueue all of the jobs in one statement, or none, and return their ids in order."""
    arguments = add_arguments(jobs, delay, run_at, priority)
    return added_ids(await drivers.run(connection, ADD, arguments))


def enqueue_sync(
    connection: object,
    job: Job,
    *,
    delay: timedelta | None = None,
    run_at: datetime | None = None,
    priority: int = 0,
) -> int:
    """`enqueue`, for a sync connection."""
    return enqueue_many_sync(connection, [job], delay=delay, run_at=run_at, priority=priority)[0]


def enqueue_many_sync(
    connection: object,
    jobs: Iterable[Job],
    *,
    delay: timedelta | None = None,
    run_at: datetime | None = None,
    priority: int = 0,
) -> list[int]:
    """`enqueue_many`, for a sync connection."""
    arguments = add_arguments(jobs, delay, run_at, priority)
    return added_ids(drivers.run_sync(connection, ADD, arguments))


def add_arguments(
    jobs: Iterable[Job], delay: timedelta | None, run_at: datetime | None, priority: int
) -> tuple[object, ...]:
    """Check the jobs and options, and turn them into the arguments of `ADD`."""
    if delay is not None and run_at is not None:
        raise EnqueueError("Pass delay or run_at, not both.")
    if delay is not None:
        if not isinstance(delay, timedelta) or delay > LONGEST_DELAY:
            raise EnqueueError("delay must be a timedelta, of 100 years at most.")
        delay = max(delay, timedelta(0))
    if run_at is not None:
        if not isinstance(run_at, datetime) or run_at.utcoffset() is None:
            raise EnqueueError("run_at must be an aware datetime, such as datetime.now(UTC).")
        if run_at > datetime.now(UTC) + LONGEST_DELAY:
            raise EnqueueError("run_at must be within 100 years.")
        run_at = max(run_at, datetime(2000, 1, 1, tzinfo=UTC))
    if not isinstance(priority, int) or not -32768 <= priority <= 32767:
        raise EnqueueError("priority must be a whole number from -32768 to 32767.")
    if isinstance(jobs, Job):
        raise EnqueueError("enqueue_many takes a list of jobs. Use enqueue for one.")
    jobs = list(jobs)
    if len(jobs) > MOST_JOBS:
        raise EnqueueError(f"One call takes at most {MOST_JOBS:,} jobs. Enqueue them in parts.")

    payloads = [payload_of(job) for job in jobs]
    names = [job.spec.name for job in jobs]
    return names, payloads, delay, run_at, int(priority), _traceparent()


def added_ids(result: str) -> list[int]:
    """Read the result of `ADD`."""
    ids: list[int] | str = json.loads(result)
    if isinstance(ids, str):
        raise unregistered(ids)
    if notify := on_enqueue.get():
        notify()
    return ids


def unregistered(name: str) -> EnqueueError:
    return EnqueueError(
        f"{name} is not registered. Add it to the service's catalog and run the migration step."
    )


def _traceparent() -> str | None:
    # Whoever set up tracing has imported it. Nobody else pays for the import.
    trace = sys.modules.get("opentelemetry.trace")
    if trace is None or not (span := trace.get_current_span().get_span_context()).is_valid:
        return None
    return f"00-{span.trace_id:032x}-{span.span_id:016x}-{span.trace_flags:02x}"
