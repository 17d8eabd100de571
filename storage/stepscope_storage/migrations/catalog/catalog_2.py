"""Baseline: the catalog of release 0.1.0."""

from alembic import op

revision = "catalog_2"
down_revision = None

SCHEMA = """
    CREATE TABLE runs (
        id TEXT NOT NULL PRIMARY KEY, status TEXT, error TEXT, name TEXT, notes TEXT, tags JSON,
        device TEXT, config JSON, environment JSON, setup JSON, summary JSON, created_at FLOAT,
        started_at FLOAT, ended_at FLOAT, experiment_id TEXT, combination INTEGER, repeat INTEGER,
        warmup BOOLEAN, priority INTEGER, owner TEXT, stage TEXT, fraction FLOAT,
        cancel_requested BOOLEAN, profile_steps INTEGER);
    CREATE INDEX runs_by_status ON runs (status);
    CREATE INDEX runs_by_age ON runs (created_at);
    CREATE INDEX runs_by_experiment ON runs (experiment_id);
    CREATE TABLE experiments (
        id TEXT NOT NULL PRIMARY KEY, name TEXT, config JSON, varied JSON, repeats INTEGER,
        created_at FLOAT);
    CREATE TABLE trainings (id TEXT NOT NULL PRIMARY KEY, settings JSON, losses JSON, result JSON);
    CREATE TABLE workers (
        device TEXT NOT NULL PRIMARY KEY, description TEXT, memory_total_bytes INTEGER,
        memory_free_bytes INTEGER, model TEXT, owner TEXT, pid INTEGER, heartbeat_at FLOAT,
        gpus INTEGER)
"""


def upgrade() -> None:
    for statement in SCHEMA.split(";"):
        op.execute(statement.strip())
