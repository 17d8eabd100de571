"""The first catalog: runs, experiments and workers."""

from alembic import op
from sqlalchemy import JSON, Float, Integer, Text

from stepscope_storage.migrations.first_format import RUN_COLUMNS, create_table

revision = "catalog_1"
down_revision = None

EXPERIMENT_COLUMNS = {
    "id": Text,
    "name": Text,
    "config": JSON,
    "varied": JSON,
    "repeats": Integer,
    "created_at": Float,
}
WORKER_COLUMNS = {
    "device": Text,
    "description": Text,
    "memory_total_bytes": Integer,
    "memory_free_bytes": Integer,
    "model": Text,
    "owner": Text,
    "pid": Integer,
    "heartbeat_at": Float,
    "gpus": Integer,
}


def upgrade() -> None:
    create_table("runs", RUN_COLUMNS)
    op.create_index("runs_by_status", "runs", ["status"])
    op.create_index("runs_by_age", "runs", ["created_at"])
    op.create_index("runs_by_experiment", "runs", ["experiment_id"])
    create_table("experiments", EXPERIMENT_COLUMNS)
    create_table("workers", WORKER_COLUMNS)
