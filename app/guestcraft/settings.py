"""The one place where the reference service reads the environment."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from ipaddress import IPv4Network, IPv6Network, ip_network
from typing import Self

from pgdrain import ConfigurationError

PRIVATE_NETWORKS = "WEBHOOK_PRIVATE_NETWORKS"


@dataclass(frozen=True, kw_only=True)
class Settings:
    channex_url: str
    """Empty turns Channex off. A default could send a test's availability to the live service."""
    channex_api_key: str = field(repr=False)
    private_networks: tuple[IPv4Network | IPv6Network, ...]
    """Where webhooks may go besides the public internet."""

    @classmethod
    def from_env(cls, environ: Mapping[str, str] = os.environ) -> Self:
        url, key, networks = (
            environ.get(name, "").strip().strip("\"'")
            for name in ("CHANNEX_URL", "CHANNEX_API_KEY", PRIVATE_NETWORKS)
        )
        if bool(url) != bool(key):
            raise ConfigurationError("Set both CHANNEX_URL and CHANNEX_API_KEY, or neither.")
        if url and not url.startswith(("https://", "http://")):
            raise ConfigurationError("CHANNEX_URL must be a whole URL: https://HOST/api/v1.")
        try:
            allowed = tuple(ip_network(item) for item in networks.replace(",", " ").split())
        except ValueError as error:
            raise ConfigurationError(
                f"{PRIVATE_NETWORKS} lists networks, as in 10.1.0.0/16,127.0.0.1: {error}."
            ) from None
        return cls(channex_url=url.rstrip("/"), channex_api_key=key, private_networks=allowed)
