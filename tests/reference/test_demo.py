import os
import subprocess
import sys

import httpx

from guestcraft import demo, service
from guestcraft.database import tenant
from pgdrain.http import create_app
from pgdrain.local import DevUrls
from pgdrain.settings import Settings
from tests.support.queue import eventually


async def test_every_start_shows_an_export_and_a_webhook_through_the_drain_route(direct, capsys):
    await direct.register(service)
    urls = DevUrls(
        owner=direct.owner_url,
        app=direct.app_url,
        worker=direct.worker_url,
        http="http://127.0.0.1",
        app_role=direct.cluster.app,
        worker_role=direct.cluster.worker,
    )
    app = create_app(service, Settings(database_url=urls.worker, poll=False, cron_secret="secret"))
    client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url=urls.http)
    shown = []

    def exported():
        shown.append(capsys.readouterr().out)
        return "privacy.export wrote" in "".join(shown)

    async with demo.setup(urls):
        pass  # a start that ended before anything ran
    for _ in range(2):
        shown.clear()
        async with demo.setup(urls):
            reply = await client.post("/drain", headers={"authorization": "Bearer secret"})
            assert reply.json()["dead"] == reply.json()["retried"] == 0
            await eventually(exported)
        output = "".join(shown)
        assert output.count("signature is valid") == 1
        assert "guest1@example.com" in output and "Guest 2" not in output
    async with tenant(direct.app, demo.WORKSPACE):
        for table, rows in {"guest": 3, "booking": 3, "export_request": 1}.items():
            assert await direct.app.fetchval(f"select count(*) from guestcraft.{table}") == rows


async def test_the_schema_command_creates_tables_and_grants_or_says_why_not(blank):
    def run(app_role):
        environment = {
            "PYTHONPATH": os.pathsep.join(sys.path),
            "PGDRAIN_MIGRATION_URL": blank.owner_url.replace("://", "+asyncpg://"),
            "PGDRAIN_APP_ROLE": app_role,
        }
        command = [sys.executable, "-m", "guestcraft.schema"]
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    refused = run("no such role")
    assert refused.returncode == 1 and 'role "no such role" does not exist' in refused.stderr
    assert run(blank.cluster.app).returncode == 0
    assert await blank.app.fetchval("select count(*) from guestcraft.guest") == 0
