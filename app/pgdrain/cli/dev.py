"""`pgdrain dev`: a private PostgreSQL, the migration step and the server, in one command."""

import hmac
import inspect
import os
import signal
import socket
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated
from urllib.parse import quote, urlsplit

import asyncpg
import typer

import pgdrain
from pgdrain.cli.common import load, load_service, run
from pgdrain.cli.runtime import Poll, Port, prepare
from pgdrain.cli.server import listen, serve_until_stopped
from pgdrain.errors import ConfigurationError
from pgdrain.settings import Settings

if TYPE_CHECKING:
    from pgdrain.local import DevUrls

_ROLES = ("owner", "app", "worker")
# So that a table which the owner creates is usable at once. Row-level security still applies.
_SHARE_NEW_TABLES = """
    ALTER DEFAULT PRIVILEGES FOR ROLE owner IN SCHEMA public
        GRANT SELECT, INSERT, UPDATE, DELETE ON TABLES TO app, worker;
    ALTER DEFAULT PRIVILEGES FOR ROLE owner IN SCHEMA public
        GRANT USAGE ON SEQUENCES TO app, worker;
"""


def dev(
    service: Annotated[
        str | None,
        typer.Argument(metavar="[MODULE:SERVICE]", help="Default: the reference service."),
    ] = None,
    setup: Annotated[
        str | None,
        typer.Option(
            metavar="MODULE:FUNCTION", help="An `async def setup(urls)` that creates your tables."
        ),
    ] = None,
    port: Port = None,
    poll: Poll = None,
    data_dir: Annotated[Path, typer.Option(help="Where the data is kept.")] = Path(".pgdrain"),
    postgres: Annotated[
        str | None,
        typer.Option(metavar="VERSION", help="A major version, or a folder of programs."),
    ] = None,
) -> None:
    """Start a private PostgreSQL, migrate it, and serve. For development."""
    from pgdrain.local import LocalPostgres

    if service is None:
        service, setup = "guestcraft:service", setup or "guestcraft.demo:setup"
    settings = prepare(port=port, poll=poll, tracebacks=True)
    if signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:  # closing the terminal stops it all too
        signal.signal(signal.SIGHUP, lambda *_: signal.raise_signal(signal.SIGTERM))
    with (
        listen("127.0.0.1", settings.port) as listener,
        LocalPostgres(data_dir, binaries=postgres) as database,
    ):
        run(_develop(service, setup, settings, listener, database.url))


async def _develop(
    name: str, setup: str | None, settings: Settings, listener: socket.socket, superuser: str
) -> None:
    from pgdrain.local import DevUrls

    await _create_roles(superuser)
    owner, app, worker = (_url_of(role, superuser) for role in _ROLES)
    http = f"http://127.0.0.1:{listener.getsockname()[1]}"
    urls = DevUrls(owner=owner, app=app, worker=worker, http=http)
    # Set before the project is imported, so that its own engines reach this database and no other.
    variables = {
        "DATABASE_URL": app,
        "PGDRAIN_DATABASE_URL": worker,
        "PGDRAIN_MIGRATION_URL": owner,
    }
    os.environ.update(variables)
    settings = replace(
        settings,
        database_url=worker,
        cron_secret=settings.cron_secret or _secret("cron", superuser),
        dashboard_token=settings.dashboard_token or _secret("dashboard", superuser),
        metrics_token=settings.metrics_token or _secret("metrics", superuser),
    )

    service = load_service(name)
    await pgdrain.migrate(owner, service, app_role=urls.app_role, worker_role=urls.worker_role)
    async with AsyncExitStack() as stack:
        if setup:
            await _set_up(setup, urls, stack)
        await serve_until_stopped(
            service, settings, listener, ready=lambda: _announce(http, settings, variables)
        )


async def _create_roles(superuser: str) -> None:
    """Plain roles, as in production: a superuser would hide missing grants and policies."""
    conn = await asyncpg.connect(superuser, ssl=False)
    try:
        for role in _ROLES:
            if not await conn.fetchval("SELECT to_regrole($1) IS NOT NULL", role):
                await conn.execute(
                    f"CREATE ROLE {role} LOGIN PASSWORD '{_secret(role, superuser)}'"
                )
        if not await conn.fetchval("SELECT true FROM pg_database WHERE datname = 'dev'"):
            await conn.execute("CREATE DATABASE dev OWNER owner")
        await conn.close()
        conn = await asyncpg.connect(superuser, ssl=False, database="dev")
        await conn.execute(_SHARE_NEW_TABLES)
    finally:
        await conn.close()


async def _set_up(reference: str, urls: "DevUrls", stack: AsyncExitStack) -> None:
    hook = load(reference, "setup")
    started = hook(urls) if callable(hook) else None
    if isinstance(started, AbstractAsyncContextManager):
        await stack.enter_async_context(started)
    elif inspect.isawaitable(started):
        await started
    else:
        raise ConfigurationError(f"{reference} must be `async def setup(urls)`.")


def _secret(purpose: str, superuser: str) -> str:
    """Derived from the database's own password, so that it stays the same between runs."""
    key = urlsplit(superuser).password or ""
    return hmac.new(key.encode(), purpose.encode(), "sha256").hexdigest()[:32]


def _url_of(role: str, superuser: str) -> str:
    port = urlsplit(superuser).port
    return f"postgresql://{role}:{_secret(role, superuser)}@127.0.0.1:{port}/dev"


def _announce(http: str, settings: Settings, variables: dict[str, str]) -> None:
    exports = "\n".join(f"  export {name}={url}" for name, url in variables.items())
    typer.echo(
        f"\npgdrain is running{'' if settings.poll else ', with polling off'}. Ctrl-C stops it.\n\n"
        f"Dashboard:\n  {http}/dashboard?token={quote(settings.dashboard_token or '')}\n\n"
        f"Database, as the app, the worker and the owner:\n{exports}\n\n"
        f"Drain and metrics:\n"
        f"  curl -X POST -H 'Authorization: Bearer {settings.cron_secret}' {http}/drain\n"
        f"  curl -H 'Authorization: Bearer {settings.metrics_token}' {http}/metrics\n"
    )
