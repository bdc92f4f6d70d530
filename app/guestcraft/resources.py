"""What handlers share while a worker or a drain runs."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, TypeAlias

from guestcraft.settings import Settings
from pgdrain import Connection, Context

if TYPE_CHECKING:
    import httpx

    from guestcraft.channex_client import Channex


@dataclass
class Resources:
    """Clients are imported and made on first use, so a drain that calls nobody stays cheap."""

    settings: Settings
    _cleanup: AsyncExitStack

    @cached_property
    def http(self) -> "httpx.AsyncClient":
        from http.cookiejar import CookieJar, DefaultCookiePolicy

        import httpx

        client = httpx.AsyncClient(
            timeout=httpx.Timeout(15, connect=5),
            limits=httpx.Limits(max_connections=500, max_keepalive_connections=20),
            follow_redirects=False,
            # Workspaces share the client, so it must not carry one's cookies to another.
            cookies=CookieJar(DefaultCookiePolicy(allowed_domains=[])),
            # No proxy from the environment: a webhook goes to the address that was checked.
            trust_env=False,
            verify=httpx.create_ssl_context(),
        )
        self._cleanup.push_async_callback(client.aclose)
        return client

    @cached_property
    def channex(self) -> "Channex | None":
        """None while Channex is not configured."""
        if not self.settings.channex_url:
            return None
        from guestcraft.channex_client import Channex

        return Channex(self.http, self.settings.channex_url, self.settings.channex_api_key)


Ctx: TypeAlias = Context[Connection, Resources]


@asynccontextmanager
async def open_resources() -> AsyncIterator[Resources]:
    async with AsyncExitStack() as cleanup:
        yield Resources(Settings.from_env(), cleanup)
