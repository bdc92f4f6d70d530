"""The jobs of a case, and the worker that runs them in each shell."""

import asyncio
import functools
import itertools
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from datetime import date, timedelta
from typing import Annotated, Any

from benchmarks.case import CONCURRENCY, Case
from benchmarks.systems.harness import SLEEP, Payload, Tally
from pgdrain import (
    Catalog,
    Context,
    Limit,
    Rate,
    Retry,
    RetryableError,
    Service,
    Spec,
    TypeId,
    Worker,
    WorkspaceJob,
    migrate,
)

BUDGET = timedelta(minutes=4)
SECRET = "a-secret-for-one-benchmark-run"
KEY = ["property_id"]
POLICIES: dict[str, dict[str, Any]] = {
    "": {},
    "singleton": {"singleton": KEY},
    "limit": {"concurrency": Limit(3, per=KEY)},
    "rate": {"rate": Rate(10, every=timedelta(minutes=1), per=KEY)},
}


class Push(WorkspaceJob):
    workspace_id: Annotated[str, TypeId("ws")]
    property_id: Annotated[str, TypeId("prop")]
    since: date


Handler = Callable[[Push, Context], Awaitable[None]]


@functools.cache
def kinds(seed: Case) -> list[type[Push]]:
    options = POLICIES[seed.policy].copy()
    if not seed.history:
        options["keep_completed"] = timedelta(0)
    if seed.handler == "fail once":
        options["retry"] = Retry(delay=timedelta(milliseconds=10))

    def kind(number: int) -> type[Push]:
        class Numbered(Push):
            spec = Spec(f"bench.push_{number}", timeout=timedelta(seconds=30), **options)

        return Numbered

    return [kind(number) for number in range(seed.kinds)]


def builder(case: Case) -> Callable[[list[Payload]], list[Push]]:
    """Turns payloads into jobs. It is on the clock, as the peers' serialising is."""
    classes = kinds(case.seed())
    # One kind for each lap of the workspaces, so that every workspace gets every kind.
    turns = itertools.cycle([cls for cls in classes for _ in range(case.workspaces)])

    def build(batch: list[Payload]) -> list[Push]:
        return [
            next(turns)(
                workspace_id=payload["workspace_id"],
                property_id=payload["property_id"],
                since=date.fromisoformat(payload["since"]),
            )
            for payload in batch
        ]

    return build


def service(case: Case, make_handler: Callable[[], Handler] | None = None) -> Service:
    classes = kinds(case.seed())
    handlers = [make_handler() if make_handler else handler(case, Tally(case)) for _ in classes]
    for cls, function in zip(classes, handlers, strict=True):
        function.__annotations__["job"] = cls
    return Service(Catalog(classes), handlers=handlers)


def handler(case: Case, tally: Tally) -> Handler:
    async def nothing(job: Push, ctx: Context) -> None:
        tally.call(ctx.job_id)
        if tally.sleeps:
            await asyncio.sleep(SLEEP)

    async def query(job: Push, ctx: Context) -> None:
        tally.call(ctx.job_id)
        async with ctx.transaction() as conn:
            await conn.fetchval("select $1::bigint", ctx.job_id)

    async def fail_once(job: Push, ctx: Context) -> None:
        if ctx.attempt == 1:
            tally.start()
            raise RetryableError
        tally.call(ctx.job_id)

    return {"query": query, "fail once": fail_once}.get(case.handler, nothing)


async def install(case: Case) -> None:
    await migrate(case.url, service(case))


@asynccontextmanager
async def resident(case: Case, jobs: Service, **options: Any) -> AsyncIterator[None]:
    running = Worker(case.url, jobs, concurrency=CONCURRENCY, **options)
    await running.start()
    yield
    await running.stop()


@asynccontextmanager
async def served(case: Case, jobs: Service) -> AsyncIterator[Any]:
    """An HTTP client for the application, which uvicorn serves with polling off."""
    import httpx
    import uvicorn

    from pgdrain.http import create_app
    from pgdrain.local import free_port
    from pgdrain.settings import Settings

    settings = Settings(
        database_url=case.url,
        concurrency=CONCURRENCY,
        poll=False,
        drain_budget=BUDGET,
        cron_secret=SECRET,
        dashboard_token=SECRET,
        metrics_token=SECRET,
    )
    port = free_port()
    server = uvicorn.Server(uvicorn.Config(create_app(jobs, settings), port=port, log_config=None))
    serving = asyncio.create_task(server.serve())
    while not (server.started or serving.done()):
        await asyncio.sleep(0.01)
    async with httpx.AsyncClient(
        base_url=f"http://127.0.0.1:{port}",
        headers={"Authorization": f"Bearer {SECRET}"},
        timeout=None,
        trust_env=False,
    ) as client:
        yield client
    server.should_exit = True
    await serving


@asynccontextmanager
async def worker(case: Case, tally: Tally) -> AsyncIterator[None]:
    jobs = service(case, lambda: handler(case, tally))
    if case.shell == "resident":
        async with resident(case, jobs):
            yield
    elif case.shell == "drain":
        await Worker(case.url, jobs, concurrency=CONCURRENCY).drain(budget=BUDGET)
        yield
    else:
        async with served(case, jobs) as client:
            (await client.post("/drain")).raise_for_status()
            yield
