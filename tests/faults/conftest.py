import pytest

from tests.faults.tools import Gate
from tests.support.processes import Processes
from tests.support.servers import Proxy


@pytest.fixture
def processes():
    with Processes() as processes:
        yield processes


@pytest.fixture
async def proxy(cluster):
    async with Proxy(cluster.url) as proxy:
        yield proxy


@pytest.fixture
async def stubborn():
    gate = Gate(stubborn=True)
    yield gate
    gate.open()
