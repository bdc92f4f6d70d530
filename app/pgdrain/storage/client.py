"""Enqueueing outside a transaction, and seeing and steering jobs."""

import asyncio
from collections import Counter
from collections.abc import Iterable
from datetime import datetime, timedelta
from time import monotonic
from typing import Self
from uuid import UUID

from pgdrain.declare.job import Job
from pgdrain.errors import ConfigurationError
from pgdrain.storage.database import Database
from pgdrain.storage.enqueue import ADD, Batch, unregistered
from pgdrain.storage.records import DeadLetter, JobRecord, Page, Purged, from_row
from pgdrain.storage.schema import query

Workspace = str | int | UUID

_BATCH = 2000
_LAST_ID = 2**63 - 1


class Client:
    """Holds connections of its own. All but enqueueing needs the worker role."""

    def __init__(
        self, url: str, *, max_connections: int = 5, timeout: timedelta = timedelta(seconds=30)
    ) -> None:
        self._database = Database(url, size=max_connections, timeout=timeout.total_seconds())

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Drop the connections. The client connects again if it is used again."""
        self._database.close()

    async def enqueue(
        self,
        job: Job,
        *,
        delay: timedelta | None = None,
        run_at: datetime | None = None,
        priority: int = 0,
    ) -> int:
        """Enqueue a job in a transaction of its own."""
        return (await self.enqueue_many([job], delay=delay, run_at=run_at, priority=priority))[0]

    async def enqueue_many(
        self,
        jobs: Iterable[Job],
        *,
        delay: timedelta | None = None,
        run_at: datetime | None = None,
        priority: int = 0,
    ) -> list[int]:
        """Enqueue all of the jobs in one transaction of their own."""
        batch = Batch(jobs, delay, run_at, priority)
        ((result,),) = await self._database.fetch(ADD, *batch.arguments)
        return batch.ids(result)

    async def job(self, job_id: int, *, workspace: Workspace | None = None) -> JobRecord | None:
        """Look a job up. With `workspace`, another workspace's job is not found."""
        rows = await self._database.fetch(query("job"), job_id, _text(workspace))
        return from_row(JobRecord, rows[0]) if rows else None

    async def cancel(self, job_id: int, *, workspace: Workspace | None = None) -> bool:
        """Cancel a waiting job, or have a running one stopped. False if there is no such job."""
        statement = "select pgdrain.cancel(array[$1::bigint], $2)"
        return bool(await self._database.fetch(statement, job_id, _text(workspace)))

    async def dead_letters(self, *, after: int | None = None, limit: int = 100) -> Page[DeadLetter]:
        """A page of dead letters, newest job first."""
        rows = await self._database.fetch(query("dead_letters"), after or _LAST_ID, limit + 1)
        page = Page(from_row(DeadLetter, row) for row in rows[:limit])
        page.next = page[-1].id if len(rows) > limit else None
        return page

    async def redrive(self, ids: Iterable[int] | None = None) -> int:
        """Send dead letters back with all their retries: those given, or all. Returns how many."""
        sent, after = 0, None
        if ids is None:
            while True:
                page = await self.dead_letters(after=after, limit=_BATCH)
                sent += await self.redrive(letter.id for letter in page)
                if (after := page.next) is None:
                    return sent
        texts = [str(job_id) for job_id in ids]
        for start in range(0, len(texts), _BATCH):
            statement = "select pgdrain.redrive($1::text[]::bigint[])"
            sent += (await self._database.fetch(statement, texts[start : start + _BATCH]))[0][0]
        return sent

    async def pause(
        self, job: type[Job] | str | None = None, *, workspace: Workspace | None = None
    ) -> None:
        """Stop claims of one kind of job, or of one workspace's jobs. Enqueues still succeed."""
        await self._set_paused(job, workspace, True)

    async def resume(
        self, job: type[Job] | str | None = None, *, workspace: Workspace | None = None
    ) -> None:
        await self._set_paused(job, workspace, False)

    async def purge(
        self, workspace: Workspace, *, timeout: timedelta = timedelta(seconds=30)
    ) -> Purged:
        """Delete all that is stored for a workspace, but for schedules that the code declares.

        Running jobs are cancelled first, and get `timeout` to stop before their rows go too.
        """
        totals = Counter[str]()
        give_up = monotonic() + timeout.total_seconds()
        while True:
            batch = await self._database.call(
                "select pgdrain.purge($1, $2)", _text(workspace), monotonic() >= give_up
            )
            done = batch.pop("done")
            totals.update(batch)
            if done:
                return Purged(**totals)
            if not any(batch.values()):
                await asyncio.sleep(0.05)

    async def _set_paused(
        self, job: type[Job] | str | None, workspace: Workspace | None, paused: bool
    ) -> None:
        if (job is None) == (workspace is None):
            raise ConfigurationError("Name either a kind of job or a workspace.")
        if job is None:
            await self._database.fetch(
                "insert into pgdrain.paused_workspace values ($1) on conflict do nothing"
                if paused
                else "delete from pgdrain.paused_workspace where workspace = $1",
                _text(workspace),
            )
            return
        name = job if isinstance(job, str) else job.spec.name
        statement = "update pgdrain.kind set paused = $2 where name = $1 returning id"
        if not await self._database.fetch(statement, name, paused):
            raise unregistered(name)


def _text(workspace: Workspace | None) -> str | None:
    if workspace == "":
        raise ConfigurationError("The workspace is empty. Give its id.")
    return None if workspace is None else str(workspace)
