"""Adds what a client sees of a server: chunks, responses, its metrics, and the client's own lag."""

from alembic import op

revision = "run_file_6"
down_revision = "run_file_5"

SCHEMA = """
    CREATE TABLE chunks (
        request INTEGER NOT NULL, position INTEGER NOT NULL, time_s FLOAT, tokens INTEGER,
        text TEXT, PRIMARY KEY (request, position)) WITHOUT ROWID;
    CREATE TABLE responses (
        request INTEGER NOT NULL PRIMARY KEY, late_ms FLOAT, ended_s FLOAT, status INTEGER,
        counted BOOLEAN, prompt_tokens INTEGER, cached_tokens INTEGER);
    CREATE TABLE server_samples (
        sample INTEGER NOT NULL PRIMARY KEY, time_s FLOAT, running FLOAT, waiting FLOAT,
        kv_usage FLOAT, preemptions FLOAT, prefix_hit_tokens FLOAT);
    CREATE TABLE client_lags (sample INTEGER NOT NULL PRIMARY KEY, time_s FLOAT, lag_ms FLOAT)
"""


def upgrade() -> None:
    for statement in SCHEMA.split(";"):
        op.execute(statement.strip())
