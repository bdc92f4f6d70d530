"""The SQL files, and the application's own transactions."""

import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from pgdrain import Connection


def statements(area: str) -> dict[str, str]:
    """The statements of sql/<area>.sql, each of which follows a `-- name: ...` line."""
    text = (Path(__file__).parent / "sql" / f"{area}.sql").read_text(encoding="utf-8")
    _, *parts = re.split(r"^-- name: (\w+)$", text, flags=re.MULTILINE)
    return dict(zip(parts[::2], parts[1::2], strict=True))


@asynccontextmanager
async def tenant(conn: Connection, workspace_id: str) -> AsyncIterator[None]:
    """A transaction that sees one workspace, as `ctx.transaction()` does in a handler."""
    async with conn.transaction():
        await conn.execute(
            "select set_config('app.workspace_ids', array[$1::text]::text, true)", workspace_id
        )
        yield
