"""The payloads, the clock and the actions that every Python system shares.

A process prints "ready", waits for a line on its input, and prints its result as JSON. While it
works a backlog it also prints "started" and "finished", and it stops when its input closes.
harness.mjs does the same for Node.
"""

import asyncio
import json
import random
import statistics
import subprocess
import sys
from array import array
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass
from itertools import islice
from time import time
from typing import Any

import asyncpg
import uvloop

from benchmarks.case import Case

SLEEP = 0.010
JOBS_PER_SECOND = 100  # of steady traffic

Payload = dict[str, str]
Result = dict[str, float]
Send = Callable[[list[Payload]], Awaitable[Any]]
"""Enqueues in one transaction of the caller's. Given a single job, it returns that job's id."""


def say(message: object) -> None:
    print(json.dumps(message), flush=True)


@asynccontextmanager
async def connected(url: str) -> AsyncIterator["asyncpg.Connection[Any]"]:
    conn = await asyncpg.connect(url)
    try:
        yield conn
    finally:
        await conn.close()


def payloads(case: Case, count: int) -> Iterator[Payload]:
    for n in range(count):
        lap, key = divmod(n, case.keys or count)
        yield {
            "workspace_id": f"ws_{n % case.workspaces:026}",
            "property_id": f"prop_{key:026}",
            "since": f"{2030 + lap % 5000}-01-01",  # jobs that share a key are not twins
        }


def batches(case: Case, count: int) -> Iterator[list[Payload]]:
    source = payloads(case, count)
    while batch := list(islice(source, case.batch)):
        yield batch


def time_python(*arguments: str, repeats: int = 3) -> float:
    """The median milliseconds that a new interpreter takes, after one run that fills the caches."""
    durations = []
    for _ in range(repeats + 1):
        began = time()
        subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL)
        durations.append(1000 * (time() - began))
    return statistics.median(durations[1:])


class Tally:
    """Counts and times handler calls. Every system's handler is `call` and nothing more."""

    def __init__(self, case: Case) -> None:
        self.ids = array("q")
        self.first = self.last = 0.0
        self.sleeps = case.handler == "sleep"
        self._start = case.warm_up + 1
        self._end = case.warm_up + case.jobs

    def call(self, job_id: int) -> None:
        self.last = time()
        self.ids.append(job_id)
        calls = len(self.ids)
        if calls == self._start:
            self.start()
        elif calls == self._end:
            say("finished")

    def start(self) -> None:
        if not self.first:
            self.first = time()
            say("started")


class Stopwatch(Tally):
    """Notes when each job's handler was called."""

    def __init__(self, case: Case) -> None:
        super().__init__(case)
        self.called: dict[int, float] = {}

    def call(self, job_id: int) -> None:
        self.called[job_id] = time()


@dataclass(frozen=True)
class System:
    install: Callable[[Case], Awaitable[None]]
    producer: Callable[[Case], AbstractAsyncContextManager[Send]]
    worker: Callable[[Case, Tally], AbstractAsyncContextManager[object]]

    async def seed(self, case: Case) -> Result:
        await self.install(case)
        async with self.producer(case) as send:
            for batch in batches(case, case.jobs):
                await send(batch)
        return {}

    async def work(self, case: Case) -> Result:
        tally = Tally(case)
        async with self.worker(case, tally):
            await asyncio.to_thread(sys.stdin.read)
        calls, distinct = len(tally.ids), len(set(tally.ids))
        return {"first": tally.first, "last": tally.last, "calls": calls, "distinct": distinct}

    async def enqueue(self, case: Case) -> Result:
        prepared = list(batches(case, case.jobs))
        async with self.producer(case) as send:
            for batch in batches(case, case.warm_up):
                await send(batch)
            first = time()
            for batch in prepared:
                await send(batch)
            last = time()
        return {"rate": case.jobs / (last - first)}

    async def pick_up(self, case: Case) -> Result:
        """From the start of a job's transaction to its handler, with jobs arriving at random."""
        watch, gaps, sent = Stopwatch(case), random.Random(0), {}
        async with self.producer(case) as send, self.worker(case, watch):
            for payload in payloads(case, case.warm_up + case.jobs):
                began = time()
                sent[await send([payload])] = began
                await asyncio.sleep(gaps.expovariate(JOBS_PER_SECOND))
            while len(watch.called) < len(sent):
                await asyncio.sleep(0.01)
        waits = [1000 * (watch.called[job] - began) for job, began in sent.items()][case.warm_up :]
        return {"ms": statistics.median(waits), "p95_ms": statistics.quantiles(waits, n=20)[-1]}

    def main(self, **own_actions: Callable[[Case], Awaitable[Result]]) -> None:
        case = Case(**json.loads(sys.argv[1]))
        action = own_actions.get(case.action) or getattr(self, case.action)

        async def act() -> None:
            say(await action(case))

        say("ready")
        sys.stdin.readline()
        uvloop.run(act())
