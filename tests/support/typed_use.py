"""Never run: mypy must refuse the lines marked as wrong, and no others."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import date, timedelta
from typing import Annotated, assert_type

from sqlalchemy.ext.asyncio import AsyncConnection, AsyncEngine, AsyncSession, async_sessionmaker

from pgdrain import (
    Catalog,
    Client,
    Connection,
    Context,
    Handler,
    Retry,
    Schedule,
    Service,
    Spec,
    SystemJob,
    TypeId,
    Worker,
    WorkspaceJob,
    enqueue,
    enqueue_many,
    migrate,
)
from pgdrain.http import create_app


class PushAri(WorkspaceJob):
    spec = Spec(
        "channex.push_ari",
        timeout=timedelta(seconds=30),
        retry=Retry(limit=5, delay=timedelta(seconds=10), max_delay=timedelta(minutes=10)),
        singleton=["property_id"],
    )
    workspace_id: Annotated[str, TypeId("ws")]
    property_id: Annotated[str, TypeId("prop")]
    since: date


class Sweep(SystemJob):
    spec = Spec("channex.sweep", timeout=timedelta(seconds=30))


async def push_ari(job: PushAri, ctx: Context) -> None:
    async with ctx.transaction() as conn:
        assert_type(conn, Connection)


async def sweep(job: Sweep, ctx: Context) -> None: ...


push = PushAri(workspace_id="", property_id="", since=date(2027, 1, 1))
PushAri(workspace_id="", property_id="", since="today")  # wrong
PushAri(workspace_id="", property_id="")  # wrong
Sweep(note="")  # wrong
Spec("a.b", timeout=30)  # wrong

catalog = Catalog([PushAri]) + Catalog([Sweep])
service = Service(
    catalog,
    handlers=[push_ari, sweep],
    schedules=[Schedule(push, key="hotel-a", cron="0 3 * * *", time_zone="Europe/Rome")],
)
app = create_app(service)

kinds = [PushAri, Sweep]
handlers = [push_ari, sweep]
annotated: list[Handler] = [push_ari]
Service(Catalog(kinds), handlers=handlers)
Service(catalog, handlers=handlers + handlers)
Service(catalog, handlers=[*annotated, sweep])
Catalog([push])  # wrong


async def use(url: str, conn: Connection) -> None:
    await migrate(url, service, app_role="app", worker_role="worker")
    jobs = [push, Sweep()]
    assert_type(await enqueue(conn, push, delay=timedelta(seconds=1), priority=1), int)
    assert_type(await enqueue_many(conn, jobs), list[int])
    await enqueue(conn, {"workspace_id": ""})  # wrong
    await enqueue(conn, Sweep)  # wrong

    worker = Worker(url, service, concurrency=100)
    await worker.start()
    await worker.stop(timeout=timedelta(seconds=30))
    assert_type((await worker.drain(budget=timedelta(seconds=50))).completed, int)
    async with Client(url) as client:
        await client.enqueue(push)
        letters = await client.dead_letters()
        await client.redrive([letters[0].id])


class Mailer: ...


@asynccontextmanager
async def mailer() -> AsyncIterator[Mailer]:
    yield Mailer()


async def in_session(job: PushAri, ctx: Context[AsyncSession]) -> None: ...
async def on_engine(job: PushAri, ctx: Context[AsyncConnection]) -> None: ...
async def with_mailer(job: Sweep, ctx: Context[Connection, Mailer]) -> None: ...
async def with_both(job: Sweep, ctx: Context[AsyncSession, Mailer]) -> None:
    assert_type(ctx.resources, Mailer)
    async with ctx.transaction(complete=True) as session:
        assert_type(session, AsyncSession)


def blocking(job: Sweep, ctx: Context) -> None: ...


def compose(engine: AsyncEngine) -> None:
    sessions = async_sessionmaker(engine)
    both = [in_session, with_both]
    Service(catalog, handlers=[push_ari, with_mailer], resources=mailer)
    Service(catalog, handlers=[in_session], unit_of_work=sessions)
    Service(catalog, handlers=[on_engine], unit_of_work=engine.begin)
    Service(catalog, handlers=[in_session, with_both], unit_of_work=sessions, resources=mailer)
    Service(catalog, handlers=both, unit_of_work=sessions.begin, resources=mailer)

    Service(catalog, handlers=[push_ari, blocking])  # wrong
    Service(catalog, handlers=[push_ari, with_mailer])  # wrong
    Service(catalog, handlers=[in_session])  # wrong
    Service(catalog, handlers=[push_ari], unit_of_work=sessions)  # wrong
    Service(catalog, handlers=[in_session, sweep], unit_of_work=sessions)  # wrong
    Service(catalog, handlers=[in_session, with_both], unit_of_work=sessions)  # wrong
