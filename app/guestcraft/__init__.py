"""pgdrain's reference service: the background jobs of a small hotel system."""

from guestcraft import privacy, webhooks
from guestcraft.resources import open_resources
from pgdrain import Service

service = Service(
    privacy.catalog + webhooks.catalog,
    handlers=[*privacy.handlers, *webhooks.handlers],
    schedules=[*privacy.schedules, *webhooks.schedules],
    resources=open_resources,
)
