"""Adds the run's input and a copy of its experiment."""

from alembic import op

revision = "run_file_4"
down_revision = "run_file_3"

SCHEMA = """
    CREATE TABLE input_requests (entry INTEGER NOT NULL PRIMARY KEY, arrival_s FLOAT, spec TEXT);
    CREATE TABLE input_images (image INTEGER NOT NULL PRIMARY KEY, data BLOB);
    CREATE TABLE experiment (
        id TEXT NOT NULL PRIMARY KEY, name TEXT, config JSON, varied JSON, repeats INTEGER,
        created_at FLOAT)
"""


def upgrade() -> None:
    for statement in SCHEMA.split(";"):
        op.execute(statement.strip())
