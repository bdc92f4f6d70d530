import pytest

from guestcraft import schema
from guestcraft.settings import PRIVATE_NETWORKS
from tests.reference.channex_server import API_KEY, ChannexServer
from tests.reference.hotel import Hotel, service
from tests.reference.web import serve


@pytest.fixture(autouse=True)
def unconfigured(monkeypatch):
    """A developer's own Channex key must never reach a test."""
    for name in ("CHANNEX_URL", "CHANNEX_API_KEY", PRIVATE_NETWORKS):
        monkeypatch.setenv(name, "")


async def installed(queue):
    roles = {"app_role": queue.cluster.app, "worker_role": queue.cluster.worker}
    await schema.install(queue.owner_url, **roles)
    await queue.register(service)
    return queue


@pytest.fixture
async def hotel(direct):
    return await Hotel(await installed(direct)).create()


@pytest.fixture
async def rival(hotel):
    """Another workspace in the same database."""
    return await Hotel(hotel.queue).create()


@pytest.fixture
async def two_hotels(queue):
    """Directly, and through PgBouncer."""
    await installed(queue)
    return await Hotel(queue).create(), await Hotel(queue).create()


@pytest.fixture
def channex(monkeypatch):
    server = ChannexServer()
    with serve(server.answer) as port:
        monkeypatch.setenv("CHANNEX_URL", f"http://127.0.0.1:{port}/api/v1/")
        monkeypatch.setenv("CHANNEX_API_KEY", API_KEY)
        yield server
        server.release.set()
