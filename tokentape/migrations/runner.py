"""Applies the revisions."""

from pathlib import Path

from alembic import command
from alembic.config import Config
from sqlalchemy import Connection

from tokentape.migrations.views import views_set_aside


def config() -> Config:
    settings = Config()
    settings.set_main_option("script_location", str(Path(__file__).parent).replace("%", "%%"))
    return settings


def upgrade(connection: Connection) -> None:
    """Bring the schema up to date, within the caller's transaction."""
    settings = config()
    settings.attributes["connection"] = connection
    with views_set_aside(connection):
        command.upgrade(settings, "head")
