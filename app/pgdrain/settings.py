"""Settings for the HTTP app and the command line, and the one place that reads the environment."""

import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields
from datetime import timedelta
from typing import Any, Self

from pgdrain.errors import LONGEST_DELAY, ConfigurationError

_URL_VARIABLES = ("PGDRAIN_DATABASE_URL", "DATABASE_URL", "POSTGRES_URL")
_WORKER_OPTIONS = (
    "concurrency",
    "max_connections",
    "poll_interval",
    "recovery_interval",
    "schedule_interval",
    "database_timeout",
    "handler_role",
    "tracebacks",
)
_UNITS = {
    spelling: timedelta(**{unit: 1})
    for unit, short in {
        "milliseconds": ("ms", "msec"),
        "seconds": ("s", "sec", "secs"),
        "minutes": ("m", "min", "mins"),
        "hours": ("h", "hr", "hrs"),
        "days": ("d",),
        "weeks": ("w",),
    }.items()
    for spelling in (unit, unit.removesuffix("s"), *short)
}
_AMOUNT = r"([0-9]+(?:\.[0-9]+)?|\.[0-9]+)"


def parse_duration(text: str) -> timedelta:
    """Read `30` (seconds), `30s`, `500ms`, `5m`, `1h30m` or `7 days`."""
    text = text.strip().lower()
    if re.fullmatch(_AMOUNT, text):
        text += "s"
    part = _AMOUNT + r"\s*([a-z]+)\s*"
    if re.fullmatch(f"(?:{part})+", text):
        with suppress(KeyError, OverflowError):
            parts = (float(amount) * _UNITS[unit] for amount, unit in re.findall(part, text))
            if (total := sum(parts, timedelta(0))) <= LONGEST_DELAY:
                return total
    raise ConfigurationError(
        "Expected a duration of up to 100 years, such as 500ms, 30s, 5m or 7d."
    )


def _count(text: str) -> int:
    if re.fullmatch("[0-9]{1,9}", text) and int(text):
        return int(text)
    raise ConfigurationError("Expected a whole number, 1 or more.")


def _switch(text: str) -> bool:
    if text.lower() in ("1", "true", "on", "yes"):
        return True
    if text.lower() in ("0", "false", "off", "no"):
        return False
    raise ConfigurationError("Expected on or off.")


def _one_of(*words: str) -> Callable[[str], str]:
    def read(text: str) -> str:
        if text.lower() in words:
            return text.lower()
        raise ConfigurationError(f"Expected one of: {', '.join(words)}.")

    return read


def _setting(read: Callable[[str], object], default: object = None, *variables: str) -> Any:
    return field(default=default, metadata={"read": read, "variables": variables})


def _secret(*variables: str) -> Any:
    return field(default=None, repr=False, metadata={"read": str, "variables": variables})


@dataclass(frozen=True, kw_only=True)
class Settings:
    """A field's variable is PGDRAIN_<NAME> unless named here. None keeps the worker's default."""

    database_url: str | None = _secret(*_URL_VARIABLES)
    migration_url: str | None = _secret()
    app_role: str | None = _setting(str)
    worker_role: str | None = _setting(str)

    concurrency: int | None = _setting(_count)
    max_connections: int | None = _setting(_count)
    poll_interval: timedelta | None = _setting(parse_duration)
    recovery_interval: timedelta | None = _setting(parse_duration)
    schedule_interval: timedelta | None = _setting(parse_duration)
    database_timeout: timedelta | None = _setting(parse_duration)
    handler_role: str | None = _setting(str)
    tracebacks: bool | None = _setting(_switch)

    port: int = _setting(_count, 8000, "PORT")
    poll: bool = _setting(_switch, True)
    stop_timeout: timedelta = _setting(parse_duration, timedelta(seconds=25))
    drain_budget: timedelta = _setting(parse_duration, timedelta(seconds=50))
    pump_idle_wait: timedelta = _setting(parse_duration, timedelta(seconds=2))

    cron_secret: str | None = _secret("CRON_SECRET")
    dashboard_token: str | None = _secret()
    metrics_token: str | None = _secret()

    log_format: str = _setting(_one_of("auto", "json", "text"), "auto")
    log_level: str = _setting(_one_of("debug", "info", "warning", "error"), "info")

    @classmethod
    def from_env(cls, environ: Mapping[str, str] = os.environ, /, **overrides: Any) -> Self:
        """Read the environment. Overrides win, unless they are None."""
        # A suspended serverless instance cannot poll: it would freeze with jobs claimed.
        values: dict[str, Any] = {"poll": not environ.get("VERCEL")}
        values.update(given := {k: v for k, v in overrides.items() if v is not None})
        for setting in fields(cls):
            for name in setting.metadata["variables"] or [f"PGDRAIN_{setting.name.upper()}"]:
                if setting.name not in given and (text := _unquoted(environ.get(name, ""))):
                    try:
                        values[setting.name] = setting.metadata["read"](text)
                    except ConfigurationError as error:
                        raise ConfigurationError(f"{name} is not valid. {error}") from None
                    break
        return cls(**values)

    def require_database_url(self) -> str:
        """The worker's URL, or an error that says how to set it."""
        if not self.database_url:
            raise ConfigurationError(
                "No database is configured. Set DATABASE_URL or PGDRAIN_DATABASE_URL, "
                "or try it on a private one with `pgdrain dev module:service`."
            )
        return self.database_url

    def worker_options(self) -> dict[str, Any]:
        """The keyword arguments for `Worker` that are set."""
        options = {name: getattr(self, name) for name in _WORKER_OPTIONS}
        return {name: value for name, value in options.items() if value is not None}


def _unquoted(text: str) -> str:
    """Consoles and `docker --env-file` keep the quotes and line ends that a shell would drop."""
    text = text.strip()
    quoted = re.fullmatch(r"""(["'])(.*)\1""", text)
    return quoted[2] if quoted else text
