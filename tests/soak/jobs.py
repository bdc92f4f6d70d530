"""The soak's service. A job's `n` is its producer's token, which also decides how it behaves."""

import asyncio
import random

from pgdrain import Limit, Rate, Retry, RetryableError, Snooze, enqueue
from tests.soak.ledger import note
from tests.support.queue import define, seconds, service_of

TIMEOUT = 2
WORKSPACES = 20
KEYS = 3
# Enough that no run of faults uses them up, so that any other dead letter is a misjudged failure.
RETRY = Retry(limit=100, delay=seconds(0.05), max_delay=seconds(0.5))


def kind(name, timeout=TIMEOUT, **spec):
    return define(f"soak.{name}", timeout=timeout, retry=RETRY, **spec)


Plain = kind("plain")
Doomed = kind("doomed")
Long = kind("long", timeout=60, heartbeat=seconds(1))
Once = kind("once")
FollowUp = kind("follow_up")
Sync = kind("sync", singleton=["key"], debounce=seconds(0.05))
Limited = kind("limited", concurrency=Limit(2, per=["workspace_id"]))
Rated = kind("rated", rate=Rate(3, every=seconds(0.25), per=["key"]))
Narrow = kind(
    "narrow", singleton=True, concurrency=Limit(3), rate=Rate(2, every=seconds(0.2), per=["key"])
)

SHARES = {Plain: 76, Doomed: 0.5, Long: 1.5, Once: 5, Sync: 8, Limited: 5, Rated: 2, Narrow: 2}


def make(job, token, chance):
    workspace = int(WORKSPACES * chance.random() ** 3)  # a few are busy, so that limits bite
    # Twins merge only if their payloads are equal.
    return job(workspace_id=workspace, key=chance.randrange(KEYS), n=0 if job is Sync else token)


async def plain(job, ctx):
    if job.n % 50 == 0 and ctx.attempt == 1:
        raise RetryableError
    if job.n % 50 == 1 and random.random() < 0.5:
        raise Snooze(seconds(0.1))
    if job.n % 5 == 2:
        await asyncio.sleep(0.01)


async def doomed(job, ctx):
    raise ValueError


async def long(job, ctx):
    await asyncio.sleep(random.uniform(0.2, 2))


async def brief(job, ctx):
    await asyncio.sleep(random.uniform(0, 0.03))
    await plain(job, ctx)


async def once(job, ctx):
    # Outside the transaction, so that a frozen worker often wakes with it still to do.
    await asyncio.sleep(random.uniform(0, 0.5))
    async with ctx.transaction(complete=True) as connection:
        await connection.execute("insert into effect values ($1)", job.n)
        await enqueue(connection, FollowUp(workspace_id=job.workspace_id, n=job.n))
        await plain(job, ctx)


async def sync(job, ctx):
    async with ctx.transaction() as connection:
        await connection.execute(
            "update produced set seen = true "
            "where name = 'soak.sync' and not seen and (workspace, key) = ($1, $2)",
            *(job.workspace_id, job.key),
        )


def noted(handler):
    async def handle(job, ctx):
        note("started", job.spec.name, ctx.job_id, job.n)
        await handler(job, ctx)
        note("finished", ctx.job_id)

    return handle


HANDLERS = {Plain: plain, FollowUp: plain, Doomed: doomed, Long: long, Once: once, Sync: sync}
HANDLERS |= dict.fromkeys([Limited, Rated, Narrow], brief)
service = service_of({job: noted(handler) for job, handler in HANDLERS.items()})
