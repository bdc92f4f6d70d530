"""What a handler is given besides its job."""

from contextlib import AbstractAsyncContextManager
from datetime import datetime
from typing import TYPE_CHECKING, Generic, TypeAlias

import asyncpg
from typing_extensions import TypeVar

if TYPE_CHECKING:
    from structlog.typing import FilteringBoundLogger

    Connection: TypeAlias = asyncpg.Connection[asyncpg.Record]
else:
    Connection = asyncpg.Connection

Transaction_co = TypeVar("Transaction_co", covariant=True, default=Connection)
Resources_co = TypeVar("Resources_co", covariant=True, default=object)


class Context(Generic[Transaction_co, Resources_co]):
    """One attempt at a job. A timeout, a stop or a cancellation cancels the handler's task.

    The type arguments are what `transaction()` yields and what `resources` is.
    """

    __slots__ = ()

    job_id: int
    attempt: int
    """From 1. A snooze or an interruption does not advance it."""
    is_last_attempt: bool
    scheduled_for: datetime | None
    """The occurrence, if a schedule enqueued the job."""

    @property
    def deadline(self) -> datetime:
        """When the attempt times out."""
        raise NotImplementedError

    @property
    def log(self) -> "FilteringBoundLogger":
        """A logger that carries the job's name, id, workspace and attempt."""
        raise NotImplementedError

    @property
    def resources(self) -> Resources_co:
        """What the service's `resources` yielded."""
        raise NotImplementedError

    def transaction(self, *, complete: bool = False) -> AbstractAsyncContextManager[Transaction_co]:
        """Open a transaction scoped to the job's workspace.

        With `complete=True` the job's completion commits with the writes, or neither does.
        """
        raise NotImplementedError
