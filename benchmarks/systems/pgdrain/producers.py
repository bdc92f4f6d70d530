"""Enqueueing in a transaction of each driver's."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any
from urllib.parse import urlsplit

import asyncpg

from benchmarks.case import Case
from benchmarks.systems.harness import Payload, Send
from benchmarks.systems.pgdrain.jobs import builder
from pgdrain import enqueue, enqueue_many, enqueue_many_sync, enqueue_sync

Opened = tuple[Any, Callable[[], Any]]
"""A connection, and what begins a transaction on it."""


async def with_asyncpg(url: str, stack: AsyncExitStack) -> Opened:
    conn = await asyncpg.connect(url)
    stack.push_async_callback(conn.close)
    return conn, conn.transaction


async def with_psycopg(url: str, stack: AsyncExitStack) -> Opened:
    import psycopg

    conn = await stack.enter_async_context(await psycopg.AsyncConnection.connect(url))
    return conn, conn.transaction


async def with_sqlalchemy(url: str, stack: AsyncExitStack) -> Opened:
    from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine

    engine = create_async_engine(url.replace("postgresql:", "postgresql+asyncpg:"))
    stack.push_async_callback(engine.dispose)
    session = await stack.enter_async_context(AsyncSession(engine))
    return session, session.begin


async def with_sync_psycopg(url: str, stack: AsyncExitStack) -> Opened:
    import psycopg

    conn = stack.enter_context(psycopg.connect(url))
    return conn, conn.transaction


async def with_sync_sqlalchemy(url: str, stack: AsyncExitStack) -> Opened:
    from sqlalchemy import create_engine
    from sqlalchemy.orm import Session

    engine = create_engine(url.replace("postgresql:", "postgresql+psycopg:"))
    stack.callback(engine.dispose)
    session = stack.enter_context(Session(engine))
    return session, session.begin


async def with_django(url: str, stack: AsyncExitStack) -> Opened:
    import os

    from django.conf import settings
    from django.db import connection, transaction

    os.environ["DJANGO_ALLOW_ASYNC_UNSAFE"] = "true"  # the loop has nothing else to run
    parts = urlsplit(url)
    database = {"ENGINE": "django.db.backends.postgresql", "NAME": parts.path[1:]}
    database |= {"HOST": f"{parts.hostname}", "PORT": f"{parts.port}"}
    database |= {"USER": f"{parts.username}", "PASSWORD": f"{parts.password}"}
    settings.configure(DATABASES={"default": database})
    stack.callback(connection.close)
    return connection, transaction.atomic


Driver = Callable[[str, AsyncExitStack], Awaitable[Opened]]
ASYNC: dict[str, Driver] = {
    "asyncpg": with_asyncpg,
    "psycopg": with_psycopg,
    "SQLAlchemy": with_sqlalchemy,
}
SYNC: dict[str, Driver] = {
    "sync psycopg": with_sync_psycopg,
    "sync SQLAlchemy": with_sync_sqlalchemy,
    "Django": with_django,
}


@asynccontextmanager
async def producer(case: Case) -> AsyncIterator[Send]:
    build = builder(case)

    async def send(batch: list[Payload]) -> object:
        jobs = build(batch)
        async with begin():
            return await (enqueue(conn, jobs[0]) if len(jobs) == 1 else enqueue_many(conn, jobs))

    async def send_sync(batch: list[Payload]) -> object:
        jobs = build(batch)
        with begin():
            return enqueue_sync(conn, jobs[0]) if len(jobs) == 1 else enqueue_many_sync(conn, jobs)

    async with AsyncExitStack() as stack:
        conn, begin = await (ASYNC | SYNC)[case.driver](case.url, stack)
        yield send if case.driver in ASYNC else send_sync
