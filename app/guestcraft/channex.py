"""Channex, the channel manager: availability goes out, and bookings and messages come in.

With Channex unconfigured, or a property not connected, each of these jobs does nothing.
"""

from collections.abc import Mapping
from datetime import date, timedelta
from typing import TYPE_CHECKING, Annotated
from uuid import UUID

from pydantic import Field

from guestcraft import webhooks
from guestcraft.database import statements
from guestcraft.ids import PropertyId, WorkspaceId
from guestcraft.resources import Ctx
from pgdrain import (
    Catalog,
    Connection,
    Rate,
    Schedule,
    Spec,
    SystemJob,
    WorkspaceJob,
    enqueue,
    enqueue_many,
    new_typeid,
)

if TYPE_CHECKING:
    from guestcraft.channex_client import Revision

SQL = statements("channex")
NIGHTS = 5000
# Each revision or thread costs a call of its own, and a run's calls must fit its timeout.
BATCH = 20


class PropertyJob(WorkspaceJob):
    workspace_id: WorkspaceId
    property_id: PropertyId


class PushAri(PropertyJob):
    spec = Spec(
        "channex.push_ari",
        timeout=timedelta(seconds=30),
        singleton=["property_id"],
        debounce=timedelta(seconds=2),
        rate=Rate(10, every=timedelta(minutes=1), per=["property_id"]),
    )


class DrainFeed(PropertyJob):
    spec = Spec("channex.drain", timeout=timedelta(seconds=30), singleton=["property_id"])


class DrainMessages(PropertyJob):
    spec = Spec("channex.messages_drain", timeout=timedelta(seconds=30), singleton=["property_id"])
    page: Annotated[int, Field(ge=1)] = 1


class AriSafety(SystemJob):
    spec = Spec("channex.ari_safety", timeout=timedelta(seconds=30), singleton=True)


class Safety(SystemJob):
    spec = Spec("channex.safety", timeout=timedelta(seconds=30), singleton=True)


async def connect(conn: Connection, workspace_id: str, property_id: str, channex_id: UUID) -> None:
    """Link a property to its record at Channex. The sweeps then take it up."""
    await conn.execute(SQL["connect"], workspace_id, property_id, channex_id)


async def set_availability(
    conn: Connection,
    workspace_id: str,
    property_id: str,
    room_type_id: UUID,
    rooms: Mapping[date, int],
) -> None:
    """Call it in the application's transaction. A burst of calls becomes one push."""
    key = workspace_id, property_id, room_type_id
    await conn.execute(SQL["set_availability"], *key, list(rooms), list(rooms.values()))
    await enqueue(conn, PushAri(workspace_id=workspace_id, property_id=property_id))


async def push_ari(job: PushAri, ctx: Ctx) -> None:
    """The payload names no change, so twins merge, and a late retry cannot send old numbers."""
    if (api := ctx.resources.channex) is None:
        return
    async with ctx.transaction() as conn:
        nights = await conn.fetch(SQL["unpushed"], job.property_id, NIGHTS)
    if not nights:
        return

    try:
        refused = await api.push_availability(nights)
    except Exception:
        async with ctx.transaction() as conn:  # so that the jobs of later writes wait too
            await conn.execute(SQL["rest"], job.property_id, api.REST)
        raise

    async with ctx.transaction(complete=True) as conn:
        keys = [(row["room_type_id"], row["night"]) for row in nights]
        versions = [row["version"] for row in nights]
        columns = *zip(*keys, strict=True), versions, [key in refused for key in keys]
        await conn.execute(SQL["mark_pushed"], job.property_id, *columns)
        if len(nights) == NIGHTS:
            await enqueue(conn, job)
    if refused:
        ctx.log.warning("channex refused nights", property_id=job.property_id, count=len(refused))


async def drain_feed(job: DrainFeed, ctx: Ctx) -> None:
    """Save, then acknowledge: Channex never serves an acknowledged revision again."""
    if (api := ctx.resources.channex) is None or not (channex_id := await _channex_id(job, ctx)):
        return
    revisions, unreadable = await api.feed(channex_id, BATCH)
    for revision in revisions:
        async with ctx.transaction() as conn:
            await _save(conn, job, revision)
        await api.acknowledge(revision.id)
    if revisions:
        async with ctx.transaction(complete=True) as conn:
            await enqueue(conn, job)
    elif unreadable:  # last, so that it holds up no other booking
        raise ValueError("The feed has a revision that cannot be read. Look at it in Channex.")


async def _save(conn: Connection, job: DrainFeed, revision: "Revision") -> None:
    saved = await conn.fetchrow(
        SQL["save_booking"],
        *(job.workspace_id, new_typeid("book"), job.property_id, new_typeid("guest")),
        *(revision.status, revision.arrival_date, revision.departure_date),
        *(revision.booking_id, revision.id, revision.inserted_at),
    )
    if saved is None:  # an earlier attempt saved it, and ended before it could acknowledge
        return
    await conn.execute(
        SQL["save_guest"],
        *(job.workspace_id, saved["guest_id"], saved["departure"]),
        *(revision.first_name, revision.surname, revision.email),
    )
    await webhooks.publish(conn, job.workspace_id, f"booking.{revision.status}", saved["id"])


async def drain_messages(job: DrainMessages, ctx: Ctx) -> None:
    """A reply does not lift its thread in the list, so a chain of jobs reads every page."""
    if (api := ctx.resources.channex) is None or not (channex_id := await _channex_id(job, ctx)):
        return
    threads, more = await api.threads(channex_id, job.page)
    async with ctx.transaction() as conn:
        saved = {tuple(row) for row in await conn.fetch(SQL["threads"], [t.id for t in threads])}
    changed = [t for t in threads if (t.id, t.booking_id, t.message_count) not in saved]

    for thread in changed[:BATCH]:
        messages = await api.messages(thread.id)
        key = job.workspace_id, thread.id
        async with ctx.transaction() as conn:
            await conn.execute(SQL["save_thread"], *key, thread.booking_id, thread.message_count)
            rows = [(*key, m.id, m.sender, m.body, m.inserted_at) for m in messages]
            await conn.executemany(SQL["save_message"], rows)

    if len(changed) > BATCH or more:
        page = job.page if len(changed) > BATCH else job.page + 1
        async with ctx.transaction(complete=True) as conn:
            await enqueue(conn, job.model_copy(update={"page": page}))


async def _channex_id(job: PropertyJob, ctx: Ctx) -> UUID | None:
    async with ctx.transaction() as conn:
        channex_id: UUID | None = await conn.fetchval(SQL["channex_id"], job.property_id)
        return channex_id


async def ari_safety(job: AriSafety, ctx: Ctx) -> None:
    """Takes up what was written while a property rested, or whose push is a dead letter."""
    await _sweep(ctx, PushAri)


async def safety(job: Safety, ctx: Ctx) -> None:
    """Reads the feed well within the 30 minutes for which it serves a revision."""
    await _sweep(ctx, DrainFeed, DrainMessages)


async def _sweep(ctx: Ctx, *kinds: type[PropertyJob]) -> None:
    if ctx.resources.settings.channex_url:
        async with ctx.transaction(complete=True) as conn:
            properties = await conn.fetch(SQL["connected_properties"])
            await enqueue_many(conn, [kind(**row) for row in properties for kind in kinds])


catalog = Catalog([PushAri, DrainFeed, DrainMessages, AriSafety, Safety])
handlers = (push_ari, drain_feed, drain_messages, ari_safety, safety)
schedules = (Schedule(AriSafety(), cron="* * * * *"), Schedule(Safety(), cron="*/5 * * * *"))
