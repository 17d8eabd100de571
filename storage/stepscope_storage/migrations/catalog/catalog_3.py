"""Adds the scorings of quality."""

from alembic import op

revision = "catalog_3"
down_revision = "catalog_2"


def upgrade() -> None:
    op.execute(
        "CREATE TABLE scorings ("
        "id TEXT NOT NULL PRIMARY KEY, baseline TEXT, other TEXT, result JSON)"
    )
