"""Sends one signed webhook to a URL that a customer chose, and that is therefore not trusted."""

import asyncio
import socket
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from ipaddress import IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network

import httpx
from standardwebhooks.webhooks import Webhook

from guestcraft.resources import Resources

TIMEOUT = 15
_LONGEST_RETRY_AFTER = 86_400
_IPV6_UNICAST = ip_network("2000::/3")
# `is_global` passes these on some or all versions of Python.
_NOT_PUBLIC = [
    ip_network("224.0.0.0/4"),  # multicast
    ip_network("192.0.0.0/24"),  # protocol assignments
    ip_network("168.63.129.16/32"),  # Azure's host agent
    ip_network("2002::/16"),  # 6to4, which can wrap a private address
]


@dataclass(frozen=True)
class Reply:
    result: str
    """The HTTP status, or why there was none."""
    delivered: bool = False
    retry_after: timedelta = timedelta(0)


def is_allowed(text: str, private_networks: Iterable[IPv4Network | IPv6Network] = ()) -> bool:
    """Whether an IP address is public, or in one of the networks that were configured."""
    address = ip_address(text)
    if isinstance(address, IPv6Address):
        address = address.ipv4_mapped or address
    return any(address in network for network in private_networks) or (
        address.is_global
        and (address.version == 4 or address in _IPV6_UNICAST)
        and not any(address in network for network in _NOT_PUBLIC)
    )


async def resolve(host: str) -> list[str]:
    found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return [str(address[0]) for *_, address in found]


async def send(resources: Resources, *, url: str, secret: str, event_id: str, body: str) -> Reply:
    """Whatever is wrong with the endpoint is a reply, not an exception."""
    try:
        target = httpx.URL(url.strip())
        headers = _signed(secret.strip(), event_id, body)
    except Exception:  # each library has its own errors for a bad URL or secret
        return Reply("invalid_endpoint")
    if target.scheme not in ("http", "https") or not target.raw_host or (target.port or 0) >> 16:
        return Reply("invalid_endpoint")

    try:
        async with asyncio.timeout(TIMEOUT):
            found = await resolve(target.raw_host.decode())
            allowed = [ip for ip in found if is_allowed(ip, resources.settings.private_networks)]
            for address in allowed:
                with suppress(httpx.ConnectError, httpx.ConnectTimeout):
                    return await _post(resources.http, target, address, headers, body)
            return Reply("unreachable" if allowed else "private_address")
    except (TimeoutError, httpx.TimeoutException):
        return Reply("timed_out")
    except (OSError, ValueError, httpx.HTTPError, httpx.InvalidURL):
        return Reply("unreachable")


def _signed(secret: str, event_id: str, body: str) -> dict[str, str]:
    now = datetime.now(UTC).replace(microsecond=0)
    return {
        "content-type": "application/json",
        "webhook-id": event_id,
        "webhook-timestamp": str(int(now.timestamp())),
        "webhook-signature": Webhook(secret).sign(event_id, now, body),
    }


async def _post(
    http: httpx.AsyncClient, target: httpx.URL, address: str, headers: dict[str, str], body: str
) -> Reply:
    # It connects to the address that was checked, since a second look-up could give another.
    # The pool knows only that address, so the connection must not be kept for another name.
    async with http.stream(
        "POST",
        target.copy_with(host=address),
        content=body,
        headers={**headers, "host": target.netloc.decode(), "connection": "close"},
        extensions={"sni_hostname": target.raw_host.decode()},
    ) as response:  # its body is never read, so its size does not matter
        asked = response.headers.get("retry-after", "")
        seconds = min(float(asked), _LONGEST_RETRY_AFTER) if asked.isdecimal() else 0
        return Reply(str(response.status_code), response.is_success, timedelta(seconds=seconds))
