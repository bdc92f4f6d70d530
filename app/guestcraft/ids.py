"""The identifiers that payloads carry."""

from typing import Annotated

from pgdrain import TypeId

WorkspaceId = Annotated[str, TypeId("ws")]
PropertyId = Annotated[str, TypeId("prop")]
RequestId = Annotated[str, TypeId("req")]
