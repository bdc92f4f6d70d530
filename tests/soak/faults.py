"""The soak's processes, and all that it does to them and to their servers."""

import asyncio
import itertools
import random
import signal
from collections import Counter
from contextlib import asynccontextmanager

import asyncpg

from tests.soak import actors
from tests.soak.jobs import TIMEOUT
from tests.support.processes import ended, freeze, thaw

PRODUCERS = 3
WORKERS = 3
DRAINS = 2


@asynccontextmanager
async def connected(url):
    connection = await asyncpg.connect(url)
    try:
        yield connection
    finally:
        connection.terminate()


class Fleet:
    """Half of each sort of process goes through the pooler."""

    def __init__(self, server, pooler, processes, urls, *, seed, rate):
        self.injected = Counter()
        self.crashes = []
        """Processes that ended in a way that the soak did not ask for."""
        self._server = server
        self._pooler = pooler
        self._processes = processes
        self._urls = urls
        self._seed = seed
        self._rate = rate
        self._chance = random.Random(seed)
        self._serials = itertools.count(1)
        self._running = {"producer": [], "worker": [], "drain": []}
        self._aside = []
        for role, count in (("producer", PRODUCERS), ("worker", WORKERS), ("drain", DRAINS)):
            for _ in range(count):
                self._start(role)

    async def inject_round(self, pause):
        """Every fault once, in a random order."""
        faults = {
            "workers killed": lambda: self._replace("worker", signal.SIGKILL),
            "workers stopped": lambda: self._replace("worker", signal.SIGTERM),
            "workers frozen": lambda: self._freeze("worker"),
            "drains killed": lambda: self._replace("drain", signal.SIGKILL),
            "drains frozen": lambda: self._freeze("drain"),
            "producers killed": lambda: self._replace("producer", signal.SIGKILL),
            "rounds of backends killed": self._kill_backends,
            "rounds of claims expired early": self._expire_claims,
            "PostgreSQL crashes": lambda: asyncio.to_thread(self._server.restart, crash=True),
            "PostgreSQL restarts": lambda: asyncio.to_thread(self._server.restart),
            "PgBouncer crashes": lambda: asyncio.to_thread(self._pooler.restart),
        }
        for name in self._chance.sample(list(faults), len(faults)):
            await asyncio.sleep(pause * self._chance.uniform(0.5, 1.5))
            await faults[name]()
            self.injected[name] += 1

    async def retire(self, *roles):
        """Stop these processes for good, and wait for those that were set aside."""
        for role in roles:
            while self._running[role]:
                self._set_aside(self._end(role, self._running[role].pop(), signal.SIGTERM))
        await asyncio.gather(*self._aside)

    def _start(self, role, pooled=None):
        serial = next(self._serials)
        pooled = serial % 2 if pooled is None else pooled
        url = self._urls["app" if role == "producer" else "worker"]
        url = self._pooler.url_for(url) if pooled else url
        if role == "producer":
            rate = self._rate / PRODUCERS
            process = self._processes.start(actors.produce, url, serial, self._seed, rate)
        else:
            process = self._processes.start(actors.work if role == "worker" else actors.drain, url)
        self._running[role].append((process, pooled))

    def _take(self, role):
        """Choose a process, and start its successor."""
        running = self._running[role]
        chosen = running.pop(self._chance.randrange(len(running)))
        self._start(role, chosen[1])
        return chosen

    def _set_aside(self, coroutine):
        self._aside.append(asyncio.create_task(coroutine))

    async def _replace(self, role, how):
        self._set_aside(self._end(role, self._take(role), how))

    async def _freeze(self, role):
        """For long enough that its jobs are recovered. Then it wakes, settles and works on."""
        chosen = self._take(role)
        freeze(chosen[0])

        async def wake():
            await asyncio.sleep(TIMEOUT + 3)
            thaw(chosen[0])
            await asyncio.sleep(1)
            await self._end(role, chosen, signal.SIGTERM)

        self._set_aside(wake())

    async def _end(self, role, chosen, how):
        process = chosen[0]
        process.kill() if how == signal.SIGKILL else process.terminate()
        await ended(process)
        if process.exitcode not in (0, -how):
            self.crashes.append(f"a {role} ended with status {process.exitcode}")

    async def _expire_claims(self):
        """As if the server's clock leapt. Unlike frozen workers, these suspect nothing."""
        async with connected(self._server.url) as connection:
            for _ in range(4):
                await connection.execute(
                    "update pgdrain.claim set expires_at = now() where id in "
                    "(select id from pgdrain.claim for update skip locked)"
                )
                await connection.execute("select pgdrain.recover()")
                await asyncio.sleep(0.25)

    async def _kill_backends(self):
        async with connected(self._server.url) as connection:
            for _ in range(5):
                await connection.execute(
                    "select pg_terminate_backend(pid) from pg_stat_activity "
                    "where usename in ('app', 'worker') and (state <> 'idle' or random() < 0.2)"
                )
                await asyncio.sleep(0.05)
