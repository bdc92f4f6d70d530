"""Measures one case: a fresh database, fresh processes, and a check that all the work was done."""

import asyncio
import json
import os
import re
import tempfile
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import asdict, replace
from importlib import import_module
from time import time
from typing import IO, Any
from urllib.parse import urlsplit

import asyncpg
import psutil

from benchmarks.case import Case
from benchmarks.peers import CACHE, HERE, PROGRAMS
from benchmarks.systems.harness import connected
from pgdrain.local import LocalPostgres

servers = import_module("tests.support.servers")  # tests have no types for mypy to check

Sample = dict[str, float]

SETTINGS = {
    "fsync": "on",
    "synchronous_commit": "on",
    "shared_buffers": "1GB",
    "max_wal_size": "16GB",  # no checkpoint falls inside a run
    "checkpoint_timeout": "1h",
    "max_connections": 200,
    "log_line_prefix": "%n %d ",
}
ADDED_ROUND_TRIP = 0.002
PATIENCE = 300  # seconds for one case
ENVIRONMENT = {
    **{name: value for name, value in os.environ.items() if not name.startswith(("PG", "PYTHON"))},
    "PYTHONPATH": str(HERE.parent / "app"),
    "PYTHONPYCACHEPREFIX": str(CACHE / "bytecode"),
}


class UnfinishedError(Exception):
    """A system did not do the work that it was timed on."""


class Child:
    """A system's process. systems/harness.py describes what it prints."""

    def __init__(self, process: asyncio.subprocess.Process) -> None:
        assert process.stdin and process.stdout
        self.input, self.output = process.stdin, process.stdout
        self.watched = psutil.Process(process.pid)
        self.memory: list[float] = []

    async def hear(self, expected: str | None = None) -> Any:
        """Wait for that word, or for the result."""
        while line := await self.output.readline():
            message = json.loads(line)
            if message == expected or (expected is None and isinstance(message, dict)):
                return message
        raise UnfinishedError("its process ended early")

    async def watch_memory(self) -> None:
        with suppress(psutil.Error):
            while True:
                self.memory.append(self.watched.memory_info().rss / 1e6)
                await asyncio.sleep(0.05)


@asynccontextmanager
async def spawn(case: Case, log: IO[bytes]) -> AsyncIterator[Child]:
    process = await asyncio.create_subprocess_exec(
        *PROGRAMS[case.system].command,
        json.dumps(asdict(case)),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        cwd=HERE.parent,
        env=ENVIRONMENT,
        stderr=log,
    )
    child = Child(process)
    watching = asyncio.create_task(child.watch_memory())
    try:
        await child.hear("ready")
        yield child
    except BaseException:
        with suppress(ProcessLookupError):
            process.kill()
        raise
    finally:
        watching.cancel()
        await process.wait()


class Runner:
    def __init__(
        self, server: LocalPostgres, admin: "asyncpg.Connection[Any]", log: IO[bytes]
    ) -> None:
        self.log = log
        self.server = server
        self.admin = admin
        self.templates: dict[Case, str] = {}

    def last_words(self) -> str:
        """The end of what the last case's processes logged."""
        self.log.seek(0)
        return self.log.read()[-3000:].decode(errors="replace")

    async def measure(self, case: Case) -> Sample:
        self.log.seek(0)
        self.log.truncate()
        template = await self._template(case.seed())
        await self.admin.execute(f"create database run template {template} strategy file_copy")
        try:
            if case.count_statements:
                await self.admin.execute("alter database run set log_statement = 'all'")
            async with asyncio.timeout(PATIENCE), AsyncExitStack() as stack:
                sample = await self._measure(case, stack)
            if case.count_statements:
                sample = {"statements": self._statements(sample) / sample["per"]}
            return sample
        finally:
            await self.admin.execute("drop database run with (force)")

    async def _measure(self, case: Case, stack: AsyncExitStack) -> Sample:
        url = self._url("run")
        conn = await stack.enter_async_context(connected(url))
        if case.old_snapshot:
            holder = await stack.enter_async_context(connected(url))
            await holder.execute("begin isolation level repeatable read; select 1")
        extras = {}
        if case.route == "pgbouncer":
            users = {"postgres": urlsplit(url).password}
            bouncer = servers.PgBouncer(url, users, pool_size=20)  # its own default
            url = stack.enter_context(bouncer).url_for(url)
        elif case.route == "distant":
            proxy = servers.Proxy(url, latency=ADDED_ROUND_TRIP / 2)
            url = (await stack.enter_async_context(proxy)).url_for(url)
            extras["round_trip_ms"] = await round_trip(url)
        case = replace(case, url=url)
        await conn.execute("checkpoint")

        if case.action == "work":
            return await self._work(case, conn, stack) | extras
        sample = await self._act(case)
        if case.action == "enqueue" and (stored := await unsettled(case, conn)) != case.due:
            raise UnfinishedError(f"{stored:,} of {case.due:,} jobs were stored")
        return sample

    async def _act(self, case: Case) -> Sample:
        """Carry out a case that times itself."""
        async with spawn(case, self.log) as child:
            child.input.write(b"go\n")
            result: Sample = await child.hear()
            return result | {"peak_mb": max(child.memory)} if "rate" in result else result

    async def _work(
        self, case: Case, conn: "asyncpg.Connection[Any]", stack: AsyncExitStack
    ) -> Sample:
        workers = [
            await stack.enter_async_context(spawn(case, self.log)) for _ in range(case.processes)
        ]
        for worker in workers:
            worker.input.write(b"go\n")
        alone = case.processes == 1
        if alone:
            await workers[0].hear("started")
        before = await self._costs(workers)
        warm = [len(worker.memory) for worker in workers]
        if alone:
            await workers[0].hear("finished")
        # Asking is work too, so it begins only once the clock has stopped, or else is rare.
        settled = await until_settled(case, conn, pause=0.005 if alone else 0.25)
        after = await self._costs(workers)
        memory = [worker.memory[start - 1 :] for worker, start in zip(workers, warm, strict=True)]

        for worker in workers:
            worker.input.close()
        results = [await worker.hear() for worker in workers]
        calls = sum(result["calls"] for result in results)
        distinct = sum(result["distinct"] for result in results)
        completed = case.due + case.future - await unsettled(case, conn)
        if not calls == distinct == completed >= case.warm_up + case.jobs:
            raise UnfinishedError(f"{calls:,} calls, {distinct:,} jobs, {completed:,} completed")

        first = min(result["first"] for result in results if result["calls"])
        last = max(result["last"] for result in results)
        timed = calls - case.warm_up
        sample = {name: (after[name] - before[name]) / timed for name in before}
        sample["rate"] = (timed - 1) / (last - first)
        if alone and not case.behind:
            sample["settled_ms"] = 1000 * (settled - last)
        sample["peak_mb"] = max(max(series) for series in memory)
        sample["growth_mb"] = max(max(series) - series[0] for series in memory)
        return sample

    async def _costs(self, workers: list[Child]) -> Sample:
        """Running totals. The server's includes its backends that have ended."""
        pid = await self.admin.fetchval("select pg_backend_pid()")
        postmaster = psutil.Process(psutil.Process(pid).ppid())
        return {
            "worker_cpu_us": 1e6 * sum(cpu_seconds(worker.watched) for worker in workers),
            "postgres_cpu_us": 1e6 * sum(map(cpu_seconds, [postmaster, *postmaster.children()])),
            "wal_bytes": await self.admin.fetchval("select (pg_current_wal_lsn() - '0/0')::float"),
        }

    async def _template(self, seed: Case) -> str:
        """A database filled once, through the system's own API, and copied for every run."""
        if seed not in self.templates:
            name = f"template_{len(self.templates)}"
            await self.admin.execute(f"drop database if exists {name} with (force)")
            await self.admin.execute(f"create database {name}")
            await self._act(replace(seed, url=self._url(name)))
            if seed.jobs:  # tables analysed while empty would get plans that no real one has
                async with connected(self._url(name)) as conn:
                    await conn.execute("vacuum analyze")
            self.templates[seed] = name
        return self.templates[seed]

    def _statements(self, window: Sample) -> int:
        """How many statements the server logged between the window's `first` and `last`."""
        log = self.server.log_file.read_text()
        times = re.findall(r"^([\d.]+) run LOG:  (?:statement|execute)", log, re.MULTILINE)
        return sum(window["first"] <= float(moment) <= window["last"] for moment in times)

    def _url(self, database: str) -> str:
        return urlsplit(self.server.url)._replace(path=database).geturl()


@asynccontextmanager
async def start(postgres: str) -> AsyncIterator[Runner]:
    # Beside the code, because a temporary folder may be in memory, where fsync costs nothing.
    CACHE.mkdir(exist_ok=True)
    with (
        tempfile.TemporaryDirectory(dir=CACHE, prefix="postgres-") as folder,
        tempfile.TemporaryFile(buffering=0) as log,
        LocalPostgres(folder, binaries=postgres, settings=SETTINGS) as server,
    ):
        async with connected(server.url) as admin:
            yield Runner(server, admin, log)


async def unsettled(case: Case, conn: "asyncpg.Connection[Any]") -> int:
    return int(await conn.fetchval(f"select count(*) from {PROGRAMS[case.system].unsettled}"))


async def until_settled(case: Case, conn: "asyncpg.Connection[Any]", pause: float) -> float:
    """The time of the first snapshot in which no job is left. A deep backlog is not waited for."""
    query = f"select exists (select from {PROGRAMS[case.system].unsettled})"
    while True:
        asked = time()
        if case.behind or not await conn.fetchval(query):
            return asked
        await asyncio.sleep(pause)


async def round_trip(url: str, repeats: int = 20) -> float:
    async with connected(url) as conn:
        began = time()
        for _ in range(repeats):
            await conn.execute("select")
        return 1000 * (time() - began) / repeats


def cpu_seconds(process: psutil.Process) -> float:
    try:
        return float(sum(process.cpu_times()[:4]))
    except psutil.NoSuchProcess:
        return 0.0
