"""Parquet files and Excel workbooks."""

import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, islice
from typing import IO, Any, NamedTuple

from stepscope.errors import InputError
from stepscope.formatting import one_line
from stepscope.workloads.readers.records import Container, Record
from stepscope.workloads.readers.tables import MAX_TITLE_ROWS, Rows, find_header, table_records

BATCH_ROWS = 128
BUFFER_BYTES = 2**20
# A workbook's text is held in memory whole, however few rows are read.
MAX_WORKBOOK_BYTES = 2**26


class _Sheet(NamedTuple):
    """openpyxl shows either a formula or its saved result."""

    values: Any
    formulas: Any


def read_parquet(file: IO[bytes]) -> tuple[Container, int]:
    """Returns the container and its number of rows."""
    from pyarrow.parquet import ParquetFile  # slow to load, as is openpyxl

    with _refusing_damage("Parquet file"):
        # Unbuffered, a whole row group is read at once, and that may be the whole file.
        parquet = ParquetFile(file, buffer_size=BUFFER_BYTES, pre_buffer=False)

    def records() -> Iterator[Record]:
        with _refusing_damage("Parquet file"):
            batches = parquet.iter_batches(BATCH_ROWS, use_threads=False)
            rows = chain.from_iterable(batch.to_pylist() for batch in batches)
            yield from (Record(f"row {number}", row) for number, row in enumerate(rows, 1))

    return Container("Parquet", records()), parquet.metadata.num_rows


def read_workbook(file: IO[bytes], prompt_column: str | None) -> Container:
    """The first visible sheet that has a known header."""
    sheets = _visible_sheets(file)
    headers = [
        find_header([cells for _, cells in islice(_rows(sheet), MAX_TITLE_ROWS)], prompt_column)
        for sheet in sheets
    ]
    header, sheet = max(
        zip(headers, sheets, strict=True), key=lambda it: (bool(it[0].known), any(it[0].names))
    )
    others = ", ".join(repr(other.values.title) for other in sheets if other is not sheet)
    notes = [f"The sheet {sheet.values.title!r} is read, and not {others}."] if others else []
    records = table_records(islice(_rows(sheet), header.first_row, None), header)
    return Container("Excel", records, None, header.names, notes + header.notes)


def _visible_sheets(file: IO[bytes]) -> list[_Sheet]:
    from openpyxl import load_workbook

    with _refusing_damage("zip archive"), zipfile.ZipFile(file) as archive:
        if "xl/workbook.xml" not in archive.namelist():
            raise InputError(
                "It is a zip archive, or a document such as Word's, and not an Excel workbook. "
                "Unpack it, or save it as xlsx, CSV or plain text."
            )
        if sum(part.file_size for part in archive.infolist()) > MAX_WORKBOOK_BYTES:
            raise InputError(f"It is over {MAX_WORKBOOK_BYTES >> 20} MiB unpacked. Save it as CSV.")
    # It warns of styles and extensions that it would lose in writing.
    with _refusing_damage("workbook"), warnings.catch_warnings(action="ignore"):
        books = (load_workbook(file, read_only=True, data_only=only) for only in (True, False))
        sheets = list(map(_Sheet, *(book.worksheets for book in books)))
    if visible := [sheet for sheet in sheets if sheet.values.sheet_state == "visible"]:
        return visible
    raise InputError("It has no visible sheet of cells.")


def _rows(sheet: _Sheet) -> Rows:
    from openpyxl.utils.escape import unescape

    def value(cell: Any, formula: Any) -> Any:
        if cell.value is None and cell.data_type == "n" and formula.data_type == "f":
            return SheetError("a formula with no saved result")
        if cell.value is None:
            return ""
        if cell.data_type == "e":
            return SheetError(f"the error {cell.value}")
        return unescape(cell.value) if isinstance(cell.value, str) else cell.value

    for view in sheet:
        view.reset_dimensions()  # some writers state too few rows
    with _refusing_damage("workbook"):
        for number, row in enumerate(zip(*(view.rows for view in sheet), strict=True), 1):
            yield f"row {number}", list(map(value, *row))


class SheetError(Exception):
    """A cell such as #N/A, which must not pass for text."""

    def __repr__(self) -> str:
        return str(self)


@contextmanager
def _refusing_damage(kind: str) -> Iterator[None]:
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:  # both libraries let their parsers' errors through, of any type
        raise InputError(f"This {kind} is damaged ({one_line(error)}). Copy it again.") from None
