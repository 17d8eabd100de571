"""Alembic revisions: one folder for the catalog, one for run files."""

from pathlib import Path

from alembic import command
from alembic.config import Config
from sqlalchemy import Connection


def alembic_config(format_name: str) -> Config:
    folder = str(Path(__file__).parent).replace("%", "%%")
    config = Config()
    config.set_main_option("script_location", folder)
    config.set_main_option("path_separator", "newline")
    config.set_main_option("version_locations", f"{folder}/{format_name}")
    return config


def migrate(connection: Connection, format_name: str) -> None:
    """Apply the missing revisions inside the caller's transaction."""
    config = alembic_config(format_name)
    config.attributes["connection"] = connection
    command.upgrade(config, "head")
