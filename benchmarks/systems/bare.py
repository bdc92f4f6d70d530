"""No queue at all: what asyncpg and FastAPI cost by themselves."""

import asyncio
import itertools
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import asyncpg

from benchmarks.case import Case
from benchmarks.systems.harness import Result, Send, System, Tally, time_python

CONNECTIONS = 10  # a pgdrain worker's default
BEGIN = f"""
    begin;
    set local app.workspace_ids = '{{ws_{0:026}}}';
    set local statement_timeout = 31000;
    set local idle_in_transaction_session_timeout = 31000"""


async def install(case: Case) -> None:
    """There is no schema."""


@asynccontextmanager
async def producer(case: Case) -> AsyncIterator[Send]:
    yield lambda batch: asyncio.sleep(0)


@asynccontextmanager
async def worker(case: Case, tally: Tally) -> AsyncIterator[None]:
    """Makes the transaction that `ctx.transaction()` makes, with the handler's one query."""
    numbers = itertools.count()

    async def loop(conn: "asyncpg.Connection[Any]") -> None:
        while (n := next(numbers)) < case.due:
            tally.call(n)
            await conn.execute(BEGIN)
            await conn.fetchval("select $1::bigint", n)
            await conn.execute("commit")
        await conn.close()

    connections = [await asyncpg.connect(case.url) for _ in range(CONNECTIONS)]
    async with asyncio.TaskGroup() as tasks:
        for conn in connections:
            tasks.create_task(loop(conn))
        yield


async def cold_start(case: Case) -> Result:
    return {"ms": time_python("-c", "import asyncpg, fastapi")}


if __name__ == "__main__":
    System(install, producer, worker).main(cold_start=cold_start)
