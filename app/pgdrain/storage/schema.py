"""The schema's files, as shipped in the package."""

from functools import cache
from importlib import import_module
from importlib.resources import files
from pathlib import Path

REVISION = "0001"


def shipped(name: str) -> Path:
    """The `sql` or `alembic` folder."""
    return Path(import_module("pgdrain_schema").__path__[0], name)


def revision_sql(revision: str) -> str:
    """All the SQL of one revision, in order."""
    paths = sorted((shipped("sql") / revision).glob("*.sql"))
    return "\n".join(path.read_text(encoding="utf-8") for path in paths)


@cache
def query(name: str) -> str:
    """A statement from `storage/queries`."""
    return (files("pgdrain.storage") / "queries" / f"{name}.sql").read_text(encoding="utf-8")
