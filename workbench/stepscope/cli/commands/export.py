"""`stepscope export`"""

import argparse
import sys

from stepscope.cli.files import writing_to
from stepscope.cli.output import DONE, printable
from stepscope.errors import InputError
from stepscope.export.tables import FORMATS, export_table
from stepscope.store import open_store


def execute(args: argparse.Namespace) -> int:
    suffix = args.output.suffix[1:].lower() if args.output else None
    file_format = args.format or suffix or "csv"
    if file_format not in FORMATS:
        raise InputError(
            f"A table cannot be written as .{suffix}. End the name in "
            f"{', '.join(f'.{each}' for each in FORMATS)}, or give --format."
        )
    to_terminal = args.output is None and sys.stdout.isatty()
    if to_terminal and file_format == "parquet":
        raise InputError("Parquet is not text. Give --output FILE, or redirect standard output.")
    data = export_table(open_store(), args.run, args.table, file_format)
    if args.output:
        with writing_to(args.output) as file:
            file.write(data)
    elif to_terminal:
        print(printable(data.decode().replace("\r\n", "\n")), end="")
    else:
        sys.stdout.buffer.write(data)
    return DONE
