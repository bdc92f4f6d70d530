"""A job's settings."""

import re
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from datetime import timedelta

from pgdrain.errors import DefinitionError

_NAME = re.compile(r"[a-z][a-z0-9_]*(\.[a-z0-9][a-z0-9_]*)+")
_NOTHING = timedelta(0)
_MILLISECOND = timedelta(milliseconds=1)
_YEAR = timedelta(days=366)


def _check_duration(label: str, value: object, least: timedelta, most: timedelta = _YEAR) -> None:
    if not isinstance(value, timedelta):
        raise DefinitionError(f"{label} must be a timedelta, such as timedelta(seconds=30).")
    if not least <= value <= most:
        raise DefinitionError(
            f"{label} must be between {least.total_seconds():g} seconds and {most.days} days."
        )


def _check_count(label: str, value: object, least: int, most: int) -> None:
    if type(value) is not int or not least <= value <= most:
        raise DefinitionError(f"{label} must be a whole number from {least} to {most:,}.")


def _field_names(label: str, value: object) -> tuple[str, ...]:
    if not isinstance(value, list | tuple) or not all(isinstance(name, str) for name in value):
        raise DefinitionError(f'{label} must be a list of field names, such as ["property_id"].')
    return tuple(value)


@dataclass(frozen=True, kw_only=True)
class Retry:
    """Up to `limit` retries. The wait starts at `delay` and doubles up to `max_delay`."""

    limit: int = 5
    delay: timedelta = timedelta(seconds=10)
    max_delay: timedelta = timedelta(minutes=10)

    def __post_init__(self) -> None:
        _check_count("Retry's limit", self.limit, 0, 1_000_000)
        _check_duration("Retry's delay", self.delay, _NOTHING)
        _check_duration("Retry's max_delay", self.max_delay, _NOTHING)
        if self.max_delay < self.delay:
            raise DefinitionError("Retry's delay is over its max_delay. Raise max_delay.")


@dataclass(frozen=True)
class Limit:
    """At most `count` jobs running across all workers, for each value of the `per` fields."""

    count: int
    _: KW_ONLY
    per: Sequence[str] = ()

    def __post_init__(self) -> None:
        _check_count("Limit's count", self.count, 1, 100_000)
        object.__setattr__(self, "per", _field_names("Limit's per", self.per))


@dataclass(frozen=True)
class Rate:
    """At most `count` claims in any window of `every`, for each value of the `per` fields."""

    count: int
    _: KW_ONLY
    every: timedelta
    per: Sequence[str] = ()

    def __post_init__(self) -> None:
        _check_count("Rate's count", self.count, 1, 100_000)
        _check_duration("Rate's every", self.every, _MILLISECOND)
        object.__setattr__(self, "per", _field_names("Rate's per", self.per))


@dataclass(frozen=True)
class Spec:
    """The name and settings of one kind of job."""

    name: str
    _: KW_ONLY
    timeout: timedelta
    retry: Retry = field(default_factory=Retry)
    retry_on: tuple[type[BaseException], ...] = ()
    singleton: bool | Sequence[str] = False
    debounce: timedelta | None = None
    concurrency: Limit | None = None
    rate: Rate | None = None
    heartbeat: timedelta | None = None
    keep_completed: timedelta = timedelta(days=1)

    def __post_init__(self) -> None:
        name = self.name
        if not (isinstance(name, str) and _NAME.fullmatch(name) and len(name) <= 100):
            raise DefinitionError(
                f"{name!r} is not a job name. Use lower case and dots, up to 100 characters, as "
                'in "billing.send_invoice".'
            )
        _check_duration(f"{name}: timeout", self.timeout, _MILLISECOND, timedelta(days=7))
        _check_duration(f"{name}: keep_completed", self.keep_completed, _NOTHING, 10 * _YEAR)
        if self.heartbeat is not None:
            _check_duration(f"{name}: heartbeat", self.heartbeat, 100 * _MILLISECOND)
        if not isinstance(self.singleton, bool):
            fields = _field_names(f"{name}: singleton", self.singleton)
            object.__setattr__(self, "singleton", fields or True)
        if self.debounce is not None:
            _check_duration(f"{name}: debounce", self.debounce, _NOTHING)
            if not self.singleton:
                raise DefinitionError(
                    f"{name}: debounce merges a singleton's jobs. Add singleton=True, or a list "
                    "of the fields that make its key."
                )
        for option, value, allowed, example in (
            ("retry", self.retry, Retry, "Retry(limit=5)"),
            ("concurrency", self.concurrency, Limit | None, "Limit(3)"),
            ("rate", self.rate, Rate | None, "Rate(10, every=timedelta(minutes=1))"),
        ):
            if not isinstance(value, allowed):
                raise DefinitionError(f"{name}: write {option} as {option}={example}.")
        if not isinstance(self.retry_on, tuple) or not all(
            isinstance(error, type) and issubclass(error, BaseException) for error in self.retry_on
        ):
            raise DefinitionError(
                f"{name}: retry_on must be a tuple of exception classes, such as (OSError,)."
            )
