"""Only the database's clock decides when; only a monotonic one decides how long."""

import asyncio
from datetime import UTC, datetime, timedelta

import pytest
import time_machine

from pgdrain import Schedule
from tests.faults.tools import within
from tests.support.queue import define, nothing, seconds

Job = define(timeout=0.5)
HOUR = timedelta(hours=1)


@pytest.mark.parametrize("error", [HOUR, -HOUR], ids=["fast", "slow"])
async def test_a_wrong_wall_clock_moves_no_delay_or_schedule(direct, error):
    now = await direct.owner.fetchval("select now()")
    past, coming = (now.replace(second=0, microsecond=0) + n * HOUR / 2 for n in (-1, 1))
    schedules = [
        Schedule(Job(n=n), key=str(n), cron=f"{at.minute} {at.hour} * * *")
        for n, at in enumerate([past, coming], 1)
    ]
    seen = []

    async def handle(job, ctx):
        seen.append((job.n, ctx.scheduled_for))

    with time_machine.travel(datetime.now(UTC) + error):
        service = await direct.register({Job: handle}, schedules=schedules)
        await direct.owner.execute("update pgdrain.schedule set next_at = $1", now - HOUR)
        [later] = await direct.add(Job(), delay=HOUR / 2)
        [soon] = await direct.add(Job(n=3), delay=seconds(0.2))
        await direct.start(service)
        await direct.reaches(soon, "completed")
        await direct.drain(service)

    assert sorted(seen) == [(1, past), (3, None)]
    record = await direct.client.job(later)
    assert (record.state, record.run_at - record.created_at) == ("delayed", HOUR / 2)
    planned = await direct.owner.fetch("select next_at from pgdrain.schedule order by key")
    assert [at for (at,) in planned] == [past + 24 * HOUR, coming]


@pytest.mark.parametrize("step", [HOUR, -HOUR], ids=["forward", "back"])
async def test_a_wall_clock_that_steps_moves_no_budget_or_timeout(direct, step):
    hanging = define("test.hanging", timeout=0.3)

    async def hang(job, ctx):
        clock.shift(step)
        await direct.add(Job())
        await asyncio.Future()

    service = await direct.register({hanging: hang, Job: nothing})
    await direct.add(hanging())

    with time_machine.travel(datetime.now(UTC)) as clock:
        async with within(3):
            report = await direct.drain(service, budget=3, idle_wait=60)

    assert (report.completed, report.retried, report.recovered) == (1, 1, 0)
    assert seconds(1) < report.elapsed < HOUR
