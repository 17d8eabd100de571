"""Draft trees, and the spelling of their tokens."""

from sqlalchemy import Float, Integer, LargeBinary, Text

from stepscope_storage.migrations.first_format import create_table

revision = "run_file_2"
down_revision = "run_file_1"


def upgrade() -> None:
    create_table("drafts", {"step": Integer, "draft_ms": Float, "nodes": LargeBinary})
    create_table("spellings", {"token_id": Integer, "text": Text})
