"""Every kind of connection that an application may hold, behind one face."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from urllib.parse import unquote, urlsplit

import asyncpg
import psycopg
import sqlalchemy
from psycopg.rows import dict_row
from sqlalchemy.ext.asyncio import AsyncSession, async_scoped_session, async_sessionmaker
from sqlalchemy.orm import Session, scoped_session, sessionmaker

import pgdrain
from pgdrain.sqlalchemy import async_engine

ASYNC = (
    *("asyncpg", "asyncpg pool", "psycopg async"),
    *("AsyncSession", "AsyncSession on psycopg", "AsyncConnection", "async_scoped_session"),
)
SYNC = ("psycopg", "Session", "Connection", "scoped_session", "django")


class Driver:
    """Outside autocommit, the first statement after a commit or rollback begins a transaction."""

    def __init__(self, connection, call, suffix, finish):
        self.connection = connection
        self._call = call
        self._suffix = suffix
        self.finish = finish

    async def __call__(self, function, *arguments, **options):
        """Call one of pgdrain's functions, in the form that suits this connection."""
        function = getattr(pgdrain, function + self._suffix)
        return await self._call(partial(function, self.connection, *arguments, **options))


def psycopg_url(url):
    return f"postgresql+psycopg://{url.partition('://')[2]}"


@asynccontextmanager
async def open_driver(name, url, *, autocommit=False):
    async with AsyncExitStack() as stack:
        yield await (_open_async if name in ASYNC else _open_sync)(name, url, autocommit, stack)


async def _open_async(name, url, autocommit, stack):
    async def call(function):
        return await function()

    async def finish(how):
        await getattr(connection, how)()

    if name.startswith("asyncpg"):
        if name == "asyncpg":
            connection = await asyncpg.connect(url, statement_cache_size=0)
            stack.callback(connection.terminate)
        else:
            pool = await asyncpg.create_pool(url, min_size=0, statement_cache_size=0)
            stack.callback(pool.terminate)
            connection = await pool.acquire()
        if not autocommit:
            await connection.execute("begin")
        return Driver(connection, call, "", lambda how: connection.execute(f"{how}; begin"))

    if name == "psycopg async":
        connection = await psycopg.AsyncConnection.connect(
            url, autocommit=autocommit, row_factory=dict_row, cursor_factory=psycopg.AsyncRawCursor
        )
    else:
        options = {"isolation_level": "AUTOCOMMIT"} if autocommit else {}
        if name.endswith("psycopg"):
            engine = sqlalchemy.ext.asyncio.create_async_engine(
                psycopg_url(url), connect_args={"prepare_threshold": None}, **options
            )
        else:
            engine = async_engine(url, **options)
        stack.push_async_callback(engine.dispose)
        if name == "AsyncConnection":
            connection = await engine.connect()
        elif name == "async_scoped_session":
            connection = async_scoped_session(async_sessionmaker(engine), lambda: None)
        else:
            connection = AsyncSession(engine)
    stack.push_async_callback(connection.close)
    return Driver(connection, call, "", finish)


async def _open_sync(name, url, autocommit, stack):
    # One thread with no event loop, as Django and scoped sessions want.
    thread = stack.enter_context(ThreadPoolExecutor(1))
    call = partial(asyncio.get_running_loop().run_in_executor, thread)

    def connect():
        if name == "psycopg":
            return psycopg.connect(url, autocommit=autocommit, row_factory=dict_row)
        if name == "django":
            return django_connection(url, AUTOCOMMIT=autocommit)
        options = {"isolation_level": "AUTOCOMMIT"} if autocommit else {}
        engine = sqlalchemy.create_engine(
            psycopg_url(url), connect_args={"prepare_threshold": None}, **options
        )
        stack.callback(engine.dispose)
        if name == "Connection":
            return engine.connect()
        return Session(engine) if name == "Session" else scoped_session(sessionmaker(engine))

    connection = await call(connect)
    stack.push_async_callback(call, lambda: connection.close())
    return Driver(connection, call, "_sync", lambda how: call(lambda: getattr(connection, how)()))


def django_connection(url, **options):
    """Point Django's default connection, in this thread, at the URL."""
    import django
    from django import db
    from django.conf import settings

    if not settings.configured:
        settings.configure(USE_TZ=True, LOGGING_CONFIG=None)
        django.setup()
    parts = urlsplit(url)
    database = {
        "ENGINE": "django.db.backends.postgresql",
        "NAME": parts.path[1:],
        "USER": parts.username,
        "PASSWORD": unquote(parts.password),
        "HOST": parts.hostname,
        "PORT": parts.port,
    }
    db.connections["default"] = db.ConnectionHandler({"default": database | options})["default"]
    return db.connection
