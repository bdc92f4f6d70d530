"""pgdrain's reference service: the background jobs of a small hotel system."""

from guestcraft import channex, privacy, webhooks
from guestcraft.resources import open_resources
from pgdrain import Service

service = Service(
    channex.catalog + privacy.catalog + webhooks.catalog,
    handlers=[*channex.handlers, *privacy.handlers, *webhooks.handlers],
    schedules=[*channex.schedules, *privacy.schedules, *webhooks.schedules],
    resources=open_resources,
)
