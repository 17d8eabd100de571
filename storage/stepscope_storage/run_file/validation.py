"""Validates a run file that came from elsewhere. A fault is a ValueError or a StoreError."""

from sqlalchemy import Column, ColumnElement, Connection, Table, func, or_, select

from stepscope_storage import schema
from stepscope_storage.database import Database
from stepscope_storage.run_file.rows import PrefixMatch, StepRow

_STORED_AS = {int: "integer", bool: "integer", float: "real", str: "text", bytes: "blob"}
_ROW_TYPES = {"steps": StepRow, "prefix_matches": PrefixMatch}
# These hold JSON or optional values, so they are checked as records by whoever reads them.
_READ_WHOLE = (
    *("run", "experiment", "requests", "request_ends", "request_events"),
    *("alternatives", "prompt_top_logprobs", "responses"),
)


def check_run_file(file: Database) -> None:
    """Upgrade the file, and check its integrity and types: any SQLite column can hold anything."""
    with file.read() as connection:
        # Triggers, views and virtual tables are programs that would run whenever the file is used.
        programs = connection.exec_driver_sql(
            "SELECT count(*) FROM sqlite_master WHERE coalesce(rootpage, 0) = 0"
        ).scalar()
        if programs or connection.exec_driver_sql("PRAGMA quick_check").scalar() != "ok":
            raise ValueError("not a sound database of plain tables")
    file.upgrade()
    with file.read() as connection:
        for table in schema.run_file.tables.values():
            connection.execute(select(table).limit(1)).all()
            if table.name not in _READ_WHOLE:
                _check_types(connection, table)


def _check_types(connection: Connection, table: Table) -> None:
    wrong = select(func.count()).select_from(table).where(or_(*map(_has_wrong_type, table.columns)))
    if connection.scalar(wrong):
        raise ValueError(f"{table.name} holds a value of the wrong type")


def _has_wrong_type(column: Column[object]) -> ColumnElement[bool]:
    """NaN is stored as NULL, so a float may be NULL, except in `steps`, which holds no NaN."""
    kind = column.type.python_type
    if row_type := _ROW_TYPES.get(column.table.name):
        may_be_null = row_type.__annotations__[column.name] is not kind
    else:
        may_be_null = kind is float
    return func.typeof(column).not_in([_STORED_AS[kind], *["null"] * may_be_null])
