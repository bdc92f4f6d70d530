"""Calls an ASGI app, in this process or over a real socket."""

import asyncio
import socket
from contextlib import asynccontextmanager

import httpx
import uvicorn

from tests.support.queue import eventually


@asynccontextmanager
async def called(app):
    """A client whose requests return only when the app's whole ASGI call has."""
    transport = httpx.ASGITransport(app)
    async with (
        app.router.lifespan_context(app),
        httpx.AsyncClient(transport=transport, base_url="http://test") as http,
    ):
        yield http


@asynccontextmanager
async def served(app):
    """A client of the app under uvicorn, whose requests return as soon as they are answered."""
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, lifespan="on"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        base = f"http://127.0.0.1:{listener.getsockname()[1]}"
        serving = asyncio.create_task(server.serve([listener]))
        try:
            await eventually(lambda: server.started)
            async with httpx.AsyncClient(base_url=base, trust_env=False, timeout=60) as http:
                yield http
        finally:
            server.should_exit = True
            await serving
