"""Adds a prompt's top logprobs, the time of grammars' masks, and each prompt's prefix match."""

from alembic import op

revision = "run_file_7"
down_revision = "run_file_6"

SCHEMA = """
    CREATE TABLE prompt_top_logprobs (request INTEGER NOT NULL PRIMARY KEY, top_logprobs JSON);
    CREATE TABLE masks (
        step INTEGER NOT NULL PRIMARY KEY, requests INTEGER, mask_ms FLOAT, waited_ms FLOAT);
    CREATE TABLE prefix_matches (
        request INTEGER NOT NULL PRIMARY KEY, cached_tokens INTEGER, earlier INTEGER,
        shared_tokens INTEGER, lost_to TEXT, differs BOOLEAN, text_before TEXT, text TEXT,
        earlier_text TEXT)
"""


def upgrade() -> None:
    for statement in SCHEMA.split(";"):
        op.execute(statement.strip())
