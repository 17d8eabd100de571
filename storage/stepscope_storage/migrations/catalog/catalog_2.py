"""Trainings."""

from sqlalchemy import JSON, Text

from stepscope_storage.migrations.first_format import create_table

revision = "catalog_2"
down_revision = "catalog_1"


def upgrade() -> None:
    create_table("trainings", {"id": Text, "settings": JSON, "losses": JSON, "result": JSON})
