"""A host application's table under the documented row-level security policy."""

NOTES = """
create table note (workspace_id integer not null, n integer not null, unique (workspace_id, n));
alter table note enable row level security;
create policy workspace on note
    using (workspace_id = any (nullif(current_setting('app.workspace_ids', true), '')::integer[]));
grant select, insert, update, delete on note to public;
"""


async def create_notes(queue):
    await queue.owner.execute(NOTES)


async def notes(queue):
    """Every workspace's rows, as (workspace_id, n)."""
    return [tuple(row) for row in await queue.owner.fetch("select * from note order by 1, 2")]
