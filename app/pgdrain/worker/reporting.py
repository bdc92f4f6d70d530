"""What a worker tells the outside: logs, the `on_error` callback and totals. Never a message."""

import asyncio
import inspect
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from pgdrain.errors import PgdrainError
from pgdrain.logs import logger


@dataclass(frozen=True, kw_only=True)
class ErrorEvent:
    """A failed attempt or, with the code `jobs.queue_failure`, a fault of the worker's own."""

    code: str
    name: str | None = None
    job_id: int | None = None
    workspace: str | None = None
    attempt: int | None = None
    location: str | None = None
    dead: bool = False


OnError = Callable[[ErrorEvent], object]


class Reporter:
    def __init__(self, on_error: OnError | None, tracebacks: bool) -> None:
        self.tracebacks = tracebacks
        self.counts: Counter[str] = Counter()
        """Where events are counted for a report. Each is counted for one drain only."""
        self.totals: dict[tuple[int, str, str], list[float]] = {}
        self.callbacks: set[asyncio.Task[None]] = set()
        self._on_error = on_error
        self._said: set[str] = set()

    def count(
        self,
        kind: int,
        event: str,
        jobs: int = 1,
        *,
        code: str | None = None,
        seconds: float = 0.0,
        longest: float = 0.0,
    ) -> None:
        if jobs:
            self.counts[event] += jobs
            total = self.totals.setdefault((kind, event, code or ""), [0, 0.0, 0.0])
            total[:] = total[0] + jobs, total[1] + seconds, max(total[2], longest)

    def failure(self, event: ErrorEvent, result: str, error: BaseException | None = None) -> None:
        log = logger().bind(
            job=event.name,
            job_id=event.job_id,
            workspace=event.workspace,
            attempt=event.attempt,
            code=event.code,
            location=event.location,
        )
        traceback = {"exc_info": error} if self.tracebacks and error is not None else {}
        (log.error if event.dead else log.warning)(f"job {result}", **traceback)
        self._notify(event)

    def fault(self, error: BaseException) -> None:
        """Only our own messages are safe to log: the database's can quote a row."""
        reason = getattr(error, "sqlstate", None) or type(error).__name__
        traceback = {"exc_info": error} if self.tracebacks else {}
        logger().error(
            "worker fault",
            code="jobs.queue_failure",
            reason=str(error) if isinstance(error, PgdrainError) else reason,
            **traceback,
        )
        self._notify(ErrorEvent(code="jobs.queue_failure"))

    def once(self, message: str, name: str | None = None) -> None:
        """Warn of a standing condition. With a job's name, it keeps that job from running."""
        if message not in self._said:
            self._said.add(message)
            logger().warning(message)
            if name is not None:
                self._notify(ErrorEvent(code="jobs.queue_failure", name=name))

    def _notify(self, event: ErrorEvent) -> None:
        if self._on_error is None:
            return
        try:
            result = self._on_error(event)
        except Exception:
            logger().error("on_error raised")
            return
        if inspect.isawaitable(result):
            task = asyncio.create_task(self._finish(result))
            self.callbacks.add(task)
            task.add_done_callback(self.callbacks.discard)

    async def _finish(self, callback: Awaitable[object]) -> None:
        try:
            await callback
        except Exception:
            logger().error("on_error raised")
