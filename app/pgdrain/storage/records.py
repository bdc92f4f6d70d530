"""What the client returns."""

import json
from dataclasses import dataclass, fields
from datetime import datetime
from typing import Any, Literal, TypeVar

import asyncpg

T = TypeVar("T")

State = Literal["delayed", "waiting", "running", "completed", "dead", "cancelled", "merged"]


class Page(list[T]):
    """A list with `next`, to pass as `after=` for the following page. It is None on the last."""

    next: Any = None


@dataclass(frozen=True, kw_only=True)
class JobRecord:
    id: int
    name: str
    state: State
    workspace: str | None
    payload: dict[str, Any] | None
    """None if it failed its check: it could hold anything."""
    attempts: int
    created_at: datetime
    run_at: datetime | None
    finished_at: datetime | None
    code: str | None
    """With `retryable` and `location`, its last failure."""
    retryable: bool | None
    location: str | None
    merged_into: int | None


@dataclass(frozen=True, kw_only=True)
class DeadLetter:
    id: int
    name: str
    workspace: str | None
    payload: dict[str, Any] | None
    """None if it failed its check: it could hold anything."""
    attempts: int
    code: str
    retryable: bool
    location: str | None
    created_at: datetime
    died_at: datetime


@dataclass(frozen=True, kw_only=True)
class Purged:
    jobs: int
    dead_letters: int
    history: int
    schedules: int


def from_row(record: type[T], row: asyncpg.Record) -> T:
    values = {field.name: row[field.name] for field in fields(record)}  # type: ignore[arg-type]
    unchecked = row["code"] == "jobs.invalid_payload"
    values["payload"] = None if unchecked else json.loads(row["payload"])
    values["workspace"] = row["workspace"] or None
    return record(**values)
