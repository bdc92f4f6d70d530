"""Creates the tables, policies and grants: `python -m guestcraft.schema`."""

import asyncio
import sys

import asyncpg

from guestcraft.database import statements
from pgdrain import ConfigurationError, parse_url
from pgdrain.settings import Settings

SQL = statements("schema")


async def install(url: str, *, app_role: str | None = None, worker_role: str | None = None) -> None:
    """Run it as the database's owner. It is safe to run again. The roles must exist."""
    conn = await asyncpg.connect(**parse_url(url).connect_args(), statement_cache_size=0)
    try:
        async with conn.transaction():
            await conn.execute(SQL["tables"])
            for role in filter(None, (app_role, worker_role)):
                await conn.execute(await conn.fetchval(SQL["grants"], role))
    finally:
        await conn.close()


def main() -> None:
    """It reads the same variables as `pgdrain migrate`."""
    try:
        settings = Settings.from_env()
        url = settings.migration_url or settings.require_database_url()
        asyncio.run(install(url, app_role=settings.app_role, worker_role=settings.worker_role))
    except (ConfigurationError, OSError, asyncpg.PostgresError) as error:
        sys.exit(f"Error: guestcraft's tables were not created. {error}")
    print("guestcraft's tables are ready.")


if __name__ == "__main__":
    main()
