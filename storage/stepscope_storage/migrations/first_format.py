"""What the first revisions of the catalog and of run files share. Like them, it never changes."""

from typing import Any

from alembic import op
from sqlalchemy import JSON, Boolean, Column, Float, Integer, Text

RUN_COLUMNS = {
    "id": Text,
    "status": Text,
    "error": Text,
    "name": Text,
    "notes": Text,
    "tags": JSON,
    "device": Text,
    "config": JSON,
    "environment": JSON,
    "setup": JSON,
    "summary": JSON,
    "created_at": Float,
    "started_at": Float,
    "ended_at": Float,
    "experiment_id": Text,
    "combination": Integer,
    "repeat": Integer,
    "warmup": Boolean,
    "priority": Integer,
    "owner": Text,
    "stage": Text,
    "fraction": Float,
    "cancel_requested": Boolean,
    "profile_steps": Integer,
}


def create_table(table: str, columns: dict[str, Any], keys: int = 1, **options: Any) -> None:
    """The first `keys` columns are the primary key."""
    defined = [
        Column(name, kind, primary_key=place < keys, autoincrement=False)
        for place, (name, kind) in enumerate(columns.items())
    ]
    op.create_table(table, *defined, **options)
