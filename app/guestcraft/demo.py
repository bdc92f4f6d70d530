"""What `pgdrain dev` shows: a small hotel, a guest's export, and a write that becomes a webhook."""

import asyncio
import json
import os
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import asyncpg
from standardwebhooks.webhooks import Webhook, WebhookVerificationError

from guestcraft import privacy, schema, webhooks
from guestcraft.database import statements, tenant
from guestcraft.settings import PRIVATE_NETWORKS, Settings
from pgdrain import Connection
from pgdrain.local import DevUrls

SQL = statements("demo")
WORKSPACE, GUEST, BOOKING = (f"{prefix}_{1:026}" for prefix in ("ws", "guest", "book"))


@asynccontextmanager
async def setup(urls: DevUrls) -> AsyncIterator[None]:
    """Every start repeats the demonstration on the same hotel."""
    await schema.install(urls.owner, app_role=urls.app_role, worker_role=urls.worker_role)
    allowed = *Settings.from_env().private_networks, "127.0.0.1"  # the receiver's address
    os.environ[PRIVATE_NETWORKS] = ",".join(map(str, allowed))
    secret = webhooks.new_secret()
    conn = await asyncpg.connect(urls.app)
    try:
        with _receiver(secret) as url:
            async with tenant(conn, WORKSPACE):
                await conn.execute(SQL["fill_hotel"])
                await conn.execute(SQL["set_endpoint"], WORKSPACE, url, secret)

            async with tenant(conn, WORKSPACE):
                request_id = await privacy.request_export(conn, WORKSPACE, GUEST)
            _show(
                f"Guest 1 asked for their data: {request_id} and its privacy.export job committed."
            )

            async with tenant(conn, WORKSPACE):
                await conn.execute(SQL["extend_stay"], BOOKING)
                await webhooks.publish(conn, WORKSPACE, "booking.modified", BOOKING)
            _show("Guest 1 stays another night: the write and its webhooks.deliver job committed.")

            watcher = asyncio.create_task(_show_export(conn, request_id))
            try:
                yield
            finally:
                watcher.cancel()
    finally:
        conn.terminate()


def _show(text: str) -> None:
    print(f"demo: {text}\n", end="", flush=True)  # one write, as two threads print


async def _show_export(conn: Connection, request_id: str) -> None:
    document = None
    while document is None:
        await asyncio.sleep(0.2)
        async with tenant(conn, WORKSPACE):
            document = await conn.fetchval(SQL["read_export"], request_id)
    _show(f"privacy.export wrote {json.dumps(json.loads(document), indent=2)}")


@contextmanager
def _receiver(secret: str) -> Iterator[str]:
    """The customer's side of a webhook. Yields its URL."""

    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            try:
                event = Webhook(secret).verify(body, dict(self.headers))
            except (WebhookVerificationError, ValueError):
                self.send_response_only(401)
            else:
                _show(f"A webhook arrived and its signature is valid: {json.dumps(event)}")
                self.send_response_only(204)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Receiver) as server:
        Thread(target=server.serve_forever, args=(0.1,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/webhooks"
        finally:
            server.shutdown()
