"""When a cron expression fires, on the clocks of one time zone."""

import re
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from croniter import croniter

from pgdrain.errors import DefinitionError


@lru_cache(maxsize=4096)
def check_cron(cron: str, time_zone: str) -> None:
    """Refuse a timetable that is malformed or would never fire."""
    try:
        ZoneInfo(time_zone)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise DefinitionError(
            f'{time_zone!r} is not a time zone. Use an IANA name, such as "Europe/Rome".'
        ) from None
    fields = cron.split()
    if len(fields) != 5:
        raise DefinitionError(
            f'{cron!r} is not five fields: minute, hour, day, month, weekday, as in "0 3 * * *".'
        )
    # croniter would pick a random or hashed time anew in each process.
    if any(re.search(r"(^|,)[rh](\b|$)", field, re.IGNORECASE) for field in fields):
        raise DefinitionError(f"{cron!r} asks for a random time. Write the time out.")
    try:
        croniter(cron, datetime(2000, 1, 1, tzinfo=UTC)).get_next(datetime)
    except ValueError:
        raise DefinitionError(
            f"{cron!r} is not a cron expression that ever fires. Check each field's range, and "
            "that the month has that day."
        ) from None


def next_occurrence(cron: str, time_zone: str, after: datetime) -> datetime:
    """The first occurrence later than `after`, in UTC."""
    return _nearest(cron, time_zone, _minute(after), True)


def last_occurrence(cron: str, time_zone: str, until: datetime) -> datetime:
    """The latest occurrence no later than `until`, in UTC."""
    return _nearest(cron, time_zone, _minute(until) + timedelta(minutes=1), False)


def _minute(moment: datetime) -> datetime:
    return moment.astimezone(UTC).replace(second=0, microsecond=0)


@lru_cache(maxsize=4096)  # many workspaces share a timetable
def _nearest(cron: str, time_zone: str, start: datetime, forward: bool) -> datetime:
    check_cron(cron, time_zone)
    zone = ZoneInfo(time_zone)
    times = croniter(cron, start.astimezone(zone))
    walk: Iterator[datetime] = times.all_next(datetime) if forward else times.all_prev(datetime)
    # When clocks go back, croniter fires a fixed time in both passes of the repeated hour.
    fixed = not any(field.startswith("*") for field in cron.split()[:2])
    return next(
        moment
        for moment in (local.astimezone(UTC) for local in walk)
        if (moment > start if forward else moment < start)
        and not (fixed and moment.astimezone(zone).fold)
    )
