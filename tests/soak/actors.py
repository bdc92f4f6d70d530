"""What the soak's processes do. Each goes on until SIGTERM, and any surprise ends it."""

import asyncio
import itertools
import random
import signal
from contextlib import suppress
from time import monotonic

import asyncpg
import structlog

from pgdrain import DatabaseUnavailableError, Worker, enqueue_many
from tests.soak.jobs import SHARES, TIMEOUT, make, service
from tests.soak.ledger import note
from tests.support.queue import seconds

BATCH_EVERY = 0.1
OUTAGES = (OSError, asyncpg.PostgresError, asyncpg.InterfaceError, asyncpg.InternalClientError)


def on_sigterm():
    terminated = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, terminated.set)
    return terminated


async def produce(url, serial, seed, rate):
    """Enqueue about `rate` jobs a second, rolling one transaction in ten back."""
    terminated, chance = on_sigterm(), random.Random(f"{seed} {serial}")
    tokens = itertools.count(serial * 10**9)
    while not terminated.is_set():
        with suppress(*OUTAGES):
            connection = await asyncpg.connect(url, statement_cache_size=0, timeout=5)
            try:
                while not terminated.is_set():
                    next_at = monotonic() + BATCH_EVERY
                    size = chance.randint(1, round(2 * rate * BATCH_EVERY))
                    await write(connection, list(itertools.islice(tokens, size)), chance)
                    await asyncio.sleep(next_at - monotonic())
            finally:
                connection.terminate()
        await asyncio.sleep(0.1)


async def write(connection, tokens, chance):
    kinds = chance.choices(list(SHARES), list(SHARES.values()), k=len(tokens))
    jobs = [make(kind, token, chance) for kind, token in zip(kinds, tokens, strict=True)]
    options = chance.choices([{}, {"priority": 1}, {"delay": seconds(0.5)}], [8, 1, 1])[0]
    transaction = connection.transaction()
    await transaction.start()
    ids = await enqueue_many(connection, jobs, **options)
    await connection.executemany(
        "insert into produced values ($1, $2, $3, $4, $5)",
        [
            (token, job_id, job.spec.name, job.workspace_id, job.key)
            for token, job_id, job in zip(tokens, ids, jobs, strict=True)
        ],
    )
    if chance.random() < 0.1:
        await asyncio.sleep(0.15)  # later jobs overtake these
    if chance.random() < 0.1:
        note("rolled back", *tokens)
        await transaction.rollback()
    else:
        note("committing", *tokens)
        if chance.random() < 0.02:  # hang up on the commit, and never learn its outcome
            asyncio.get_running_loop().call_soon(connection.terminate)
        await transaction.commit()
        note("committed", *tokens)


def note_faults(_logger, _level, entry):
    if entry.get("code") == "jobs.queue_failure":
        note("fault", entry["reason"])
    raise structlog.DropEvent


def new_worker(url):
    structlog.configure(processors=[note_faults])
    return Worker(
        url,
        service,
        concurrency=40,
        max_connections=5,
        poll_interval=seconds(0.25),
        recovery_interval=seconds(0.5),
        database_timeout=seconds(3),
    )


async def work(url):
    terminated, worker = on_sigterm(), new_worker(url)
    while not terminated.is_set():
        try:
            await worker.start()
            await terminated.wait()
        except DatabaseUnavailableError:
            await asyncio.sleep(0.1)
    await worker.stop(timeout=seconds(0.2))


async def drain(url):
    terminated, worker = on_sigterm(), new_worker(url)

    async def again_and_again(budget):
        while not terminated.is_set():
            with suppress(DatabaseUnavailableError):
                report = await worker.drain(budget=seconds(budget), idle_wait=seconds(0.2))
                note("drained", report.reason)
            await asyncio.sleep(random.uniform(0, 2))

    await asyncio.gather(again_and_again(TIMEOUT + 2), again_and_again(TIMEOUT + 3))
