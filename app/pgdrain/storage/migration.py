"""The migration step: the schema, then the grants, then the service's declarations."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import asyncpg

from pgdrain.declare.service import Service
from pgdrain.errors import ConfigurationError, PgdrainError, SchemaError
from pgdrain.storage.database import Database, literal
from pgdrain.storage.drivers import run_script
from pgdrain.storage.registration import declarations_of
from pgdrain.storage.schema import REVISION, revision_sql, shipped

if TYPE_CHECKING:
    from sqlalchemy import Connection

_NEWER = "The pgdrain schema is newer than this code. Upgrade pgdrain."


async def migrate(
    url: str,
    service: Service | None = None,
    *,
    app_role: str | None = None,
    worker_role: str | None = None,
) -> None:
    """Install or upgrade the schema, apply the grants and register the service, in one transaction.

    The roles must exist. One that is not named keeps the grants that it was given before.
    """
    from alembic import command, config, util

    def upgrade(connection: "Connection") -> None:
        settings = config.Config(attributes={"connection": connection})
        settings.set_main_option("script_location", str(shipped("alembic")).replace("%", "%%"))
        try:
            command.upgrade(settings, REVISION)
        except util.CommandError as error:
            raise SchemaError(_NEWER) from error
        run_script(connection, _finish(service, app_role, worker_role))

    await on_connection(url, upgrade)


def migration_sql(
    service: Service | None = None, *, app_role: str | None = None, worker_role: str | None = None
) -> str:
    """All that `migrate` does, as SQL to run in one transaction. It may be run again."""
    return (
        f"{_prepare()}\n"
        "do $revision$\nbegin\n"
        f"if exists (select from pgdrain.version where version_num > '{REVISION}') then\n"
        f"    raise '{_NEWER}';\n"
        "elsif not exists (select from pgdrain.version) then\n\n"
        f"{revision_sql(REVISION)}\n"
        f"insert into pgdrain.version values ('{REVISION}');\n"
        "end if;\nend $revision$;\n\n"
        f"{_finish(service, app_role, worker_role)}"
    )


def migrate_in_alembic(
    service: Service | None = None, *, app_role: str | None = None, worker_role: str | None = None
) -> None:
    """`migrate`, from the `upgrade()` of a revision in the host's own Alembic history."""
    from alembic import op

    script = migration_sql(service, app_role=app_role, worker_role=worker_role)
    context = op.get_context()
    if context.as_sql:
        context.impl.static_output(script)
    else:
        run_script(op.get_bind(), script)


async def on_connection(url: str, work: Callable[["Connection"], None]) -> None:
    """Run Alembic's synchronous work in one transaction, under the migration lock."""
    from sqlalchemy.ext.asyncio import create_async_engine

    raw = await Database(url, size=1, timeout=30).connect()

    async def given() -> object:
        return raw

    engine = create_async_engine(
        "postgresql+asyncpg://",
        async_creator=given,
        connect_args={"prepared_statement_cache_size": 0},
        isolation_level="READ COMMITTED",
    )
    try:
        async with engine.begin() as connection:
            await connection.run_sync(run_script, _prepare())
            await connection.run_sync(work)
    except asyncpg.PostgresError as error:
        raise _explain(error) or error from None
    finally:
        raw.terminate()
        await engine.dispose(close=False)


def _explain(error: asyncpg.PostgresError) -> PgdrainError | None:
    if isinstance(error, asyncpg.InvalidRoleSpecificationError):
        return ConfigurationError(str(error))
    if isinstance(error, asyncpg.InsufficientPrivilegeError):
        return ConfigurationError(
            f"The migration step was refused: {error}. Run it as the owner of the database."
        )
    if isinstance(error, asyncpg.LockNotAvailableError):
        return SchemaError(
            "The migration step waited five seconds for a lock and changed nothing. End the long "
            "transaction that holds it, or try again."
        )
    return None


def _prepare() -> str:
    return (shipped("sql") / "prepare.sql").read_text(encoding="utf-8")


def _finish(service: Service | None, app_role: str | None, worker_role: str | None) -> str:
    script = f"select pgdrain.apply_grants({literal(app_role)}, {literal(worker_role)});\n"
    if service is not None:
        script += f"select pgdrain.register({literal(declarations_of(service).document)}, true);\n"
    return script
