"""A catalog together with the code that runs it."""

import functools
import inspect
from collections.abc import Awaitable, Callable, Iterable
from contextlib import AbstractAsyncContextManager
from typing import Any, Protocol, TypeAlias

from typing_extensions import TypeVar

from pgdrain.declare.catalog import Catalog
from pgdrain.declare.context import Connection, Context
from pgdrain.declare.job import Job
from pgdrain.declare.schedule import Schedule
from pgdrain.errors import DefinitionError

Transaction = TypeVar("Transaction", default=Connection)
Resources = TypeVar("Resources", default=object)

Handler: TypeAlias = Callable[[Any, Context[Transaction, Resources]], Awaitable[object]]
"""Runs a job at least once, so it must be idempotent."""

Middleware: TypeAlias = Callable[
    [Job, Context[Any, Any], Callable[[], Awaitable[object]]], Awaitable[object]
]
"""Wraps every attempt, and awaits its last argument to run the handler."""


class _List(Protocol):
    """Admits handlers kept in a variable, whose types mypy has already merged into `function`.

    It says nothing of the items, so a list written in the call is still checked one by one.
    """

    def reverse(self) -> None: ...


class Service:
    """Everything that a worker runs. It holds no connection and reads no environment.

    `unit_of_work` opens the host's own transaction for `ctx.transaction()`. `resources` is opened
    while a worker or drain runs, and handlers read what it yields as `ctx.resources`.
    """

    def __init__(
        self,
        catalog: Catalog,
        *,
        handlers: Iterable[Handler[Transaction, Resources]] | _List,
        schedules: Iterable[Schedule] = (),
        unit_of_work: Callable[[], AbstractAsyncContextManager[Transaction]] | None = None,
        resources: Callable[[], AbstractAsyncContextManager[Resources]] | None = None,
        middleware: Middleware | None = None,
    ) -> None:
        if not isinstance(catalog, Catalog) or not catalog:
            raise DefinitionError("A service needs its jobs first: Service(Catalog([...]), ...).")
        for option, given in (("unit_of_work", unit_of_work), ("resources", resources)):
            if given is not None and (not callable(given) or hasattr(type(given), "__aenter__")):
                raise DefinitionError(
                    f"{option} must be a function that returns an async context manager. "
                    "Pass it without calling it."
                )
            if inspect.isasyncgenfunction(given):
                raise DefinitionError(f"{option} is a generator. Add @asynccontextmanager to it.")
        if not isinstance(handlers, Iterable) or not isinstance(schedules, Iterable):
            raise DefinitionError("handlers and schedules are lists: handlers=[...].")
        if middleware is not None and not callable(middleware):
            raise DefinitionError("middleware is one function: `async def wrap(job, ctx, run)`.")
        self.catalog = catalog
        self.handlers: dict[type[Job], Handler[Any, Any]] = _bind(catalog, handlers)
        self.schedules = _checked(catalog, schedules)
        self.unit_of_work: Callable[[], AbstractAsyncContextManager[Any]] | None = unit_of_work
        self.resources: Callable[[], AbstractAsyncContextManager[Any]] | None = resources
        self.middleware = middleware


def source_of(handler: Callable[..., object]) -> Any:
    """The function whose code a handler runs, under any decorators and partials."""
    handler = inspect.unwrap(handler)
    if isinstance(handler, functools.partial):
        return source_of(handler.func)
    return handler if inspect.isroutine(handler) else type(handler).__call__


def _bind(
    catalog: Catalog, handlers: Iterable[Handler[Any, Any]]
) -> dict[type[Job], Handler[Any, Any]]:
    bound: dict[type[Job], Handler[Any, Any]] = {}
    for handler in handlers:
        job = _job_of(handler, catalog)
        if job in bound:
            raise DefinitionError(
                f"{job.__name__} has two handlers, {source_of(bound[job]).__name__} and "
                f"{source_of(handler).__name__}. Keep one."
            )
        bound[job] = handler
    for job in catalog:
        if job not in bound:
            raise DefinitionError(
                f"{job.__name__} ({job.spec.name}) has no handler. Add "
                f"`async def handle(job: {job.__name__}, ctx: Context) -> None` to handlers."
            )
    return bound


def _job_of(handler: Handler[Any, Any], catalog: Catalog) -> type[Job]:
    if not callable(handler):
        raise DefinitionError("handlers must be a list of async functions.")
    source = source_of(handler)
    name = source.__name__
    if not (inspect.iscoroutinefunction(source) or inspect.iscoroutinefunction(handler)):
        raise DefinitionError(
            f"The handler {name} is not async. Write `async def`, and move blocking calls to "
            "`asyncio.to_thread`."
        )
    signature = inspect.signature(handler)
    try:
        signature.bind("job", "ctx")
    except TypeError:
        raise DefinitionError(f"The handler {name} must take two arguments: job, ctx.") from None

    annotation = next(iter(signature.parameters.values())).annotation
    if isinstance(annotation, str):
        # Only this annotation is resolved: the others may name imports made for type checkers.
        first, *rest = annotation.strip("'\"").split(".")
        named = [job for job in catalog if job.__name__ == (rest or [first])[-1]]
        annotation = functools.reduce(
            lambda owner, part: getattr(owner, part, None), rest, source.__globals__.get(first)
        )
        if annotation not in catalog and len(named) == 1:
            annotation = named[0]
    if not (isinstance(annotation, type) and issubclass(annotation, Job)):
        raise DefinitionError(
            f"The handler {name} must annotate its first argument with a job of the catalog."
        )
    if annotation not in catalog:
        raise DefinitionError(
            f"The handler {name} is for {annotation.__name__}. Add that job to the catalog."
        )
    return annotation


def _checked(catalog: Catalog, schedules: Iterable[Schedule]) -> tuple[Schedule, ...]:
    jobs = set(catalog)
    seen: dict[tuple[str, str], Schedule] = {}
    for schedule in schedules:
        if not isinstance(schedule, Schedule):
            raise DefinitionError('schedules lists Schedule(job, cron="0 3 * * *") values.')
        name = schedule.job.spec.name
        if type(schedule.job) not in jobs:
            raise DefinitionError(f"{name} has a schedule. Add that job to the catalog.")
        if (name, schedule.key) in seen:
            raise DefinitionError(
                f"{name} has two schedules with the key {schedule.key!r}. Give each its own key."
            )
        seen[name, schedule.key] = schedule
    return tuple(seen.values())
