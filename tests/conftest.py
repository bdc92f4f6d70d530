import asyncio
import os
import secrets
from urllib.parse import urlsplit

import asyncpg
import pytest
import structlog

from pgdrain import migrate
from tests.support.queue import Queue
from tests.support.servers import PgBouncer, postgres_server


def as_role(url, role, password, database):
    parts = urlsplit(url)
    host = parts.netloc.rpartition("@")[2]
    return parts._replace(netloc=f"{role}:{password}@{host}", path=f"/{database}").geturl()


async def administer(url, *statements):
    connection = await asyncpg.connect(url)
    try:
        for statement in statements:
            await connection.execute(statement)
    finally:
        await connection.close()


class Cluster:
    """A server with plain owner, app and worker roles, and a migrated template database."""

    def __init__(self, url):
        self.url = url
        self.prefix = f"pgdrain_{os.getpid()}_{secrets.token_hex(2)}"
        self.password = secrets.token_hex(12)
        self.owner, self.app, self.worker = (
            f"{self.prefix}_{r}" for r in ("owner", "app", "worker")
        )
        self.roles = (self.owner, self.app, self.worker)
        self.template = f"{self.prefix}_template"

    def url_of(self, role, database):
        return as_role(self.url, role, self.password, database)

    async def create(self):
        await administer(
            self.url,
            *(f"create role {role} login password '{self.password}'" for role in self.roles),
            f"create database {self.template} owner {self.owner}",
        )
        url = self.url_of(self.owner, self.template)
        await migrate(url, app_role=self.app, worker_role=self.worker)

    async def create_database(self, template):
        name = f"{self.prefix}_{secrets.token_hex(4)}"
        await administer(self.url, f"create database {name} owner {self.owner} template {template}")
        return name

    async def drop_database(self, name):
        await administer(self.url, f"drop database {name} with (force)")

    async def drop(self):
        await self.drop_database(self.template)
        await administer(self.url, *(f"drop role {role}" for role in self.roles))


@pytest.fixture(scope="session")
def cluster():
    with postgres_server() as url:
        cluster = Cluster(url)
        asyncio.run(cluster.create())
        yield cluster
        asyncio.run(cluster.drop())


@pytest.fixture(scope="session")
def pooler(cluster):
    with PgBouncer(
        cluster.url, dict.fromkeys(cluster.roles, cluster.password), pool_size=8
    ) as pooler:
        yield pooler


async def open_queue(cluster, template, front=None):
    name = await cluster.create_database(template)
    queue = Queue(cluster, name, front)
    await queue.open()
    try:
        yield queue
    finally:
        await queue.close()
        await cluster.drop_database(name)


@pytest.fixture(params=["direct", "pooled"])
async def queue(request, cluster):
    """A migrated database. The test runs twice: directly, and through PgBouncer."""
    front = request.getfixturevalue("pooler") if request.param == "pooled" else None
    async for queue in open_queue(cluster, cluster.template, front):
        yield queue


@pytest.fixture
async def direct(cluster):
    """A migrated database, for tests to which a pooler makes no difference."""
    async for queue in open_queue(cluster, cluster.template):
        yield queue


@pytest.fixture
async def blank(cluster):
    """A database with no pgdrain schema."""
    async for queue in open_queue(cluster, "template0"):
        yield queue


@pytest.fixture
def logs():
    with structlog.testing.capture_logs() as entries:
        yield entries
