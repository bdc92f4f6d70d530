"""Judges limits and rates from a record that triggers keep, whatever workers believe."""

from pathlib import Path

_EVENTS = """
    select event.*, array(select payload ->> field from unnest($2::text[]) as field) as key
    from audit.event join pgdrain.kind on kind.id = event.kind where kind.name = $1
"""


async def install(connection):
    await connection.execute(Path(__file__).with_suffix(".sql").read_text())


async def most_live(connection, job, per=()):
    """The most claims that were ever live at once for one value of the `per` fields."""
    live = "sum(change) over (partition by key order by at, change)"
    return await _most(connection, live, job, per)


async def most_in_window(connection, job):
    """The most claims for one key in any window of the job's rate."""
    window = """count(*) filter (where change = 1) over (
        partition by key order by claimed_at
        range between $3::interval - interval '1 microsecond' preceding and current row)"""
    return await _most(connection, window, job, job.spec.rate.per, job.spec.rate.every)


async def leftovers(connection):
    """What is left in a queue that should have been worked off. Empty if nothing is."""
    counts = await connection.fetchrow("""
        select (select count(*) from pgdrain.job where gate = 0) as jobs,
            (select count(*) from pgdrain.job where gate <> 0) as "parked jobs",
            (select count(*) from pgdrain.claim) as claims,
            (select count(*) from pgdrain.slot where free_at = 'infinity') as "held slots"
    """)
    return {name: count for name, count in counts.items() if count}


async def _most(connection, measure, job, per, *arguments):
    statement = f"select max(n) from (select {measure} as n from ({_EVENTS}) as e) as measured"
    return await connection.fetchval(statement, job.spec.name, per, *arguments) or 0
