"""`stepscope export`"""

import argparse
import sys
from pathlib import Path

from stepscope.cli.files import writing_to
from stepscope.cli.output import DONE, printable
from stepscope.errors import InputError

# The keys of `export.tables.TABLES` and `FORMATS`, whose module loads pandas.
TABLE_NAMES = (
    *("steps", "requests", "megatron", "ranks", "replicas", "experts", "images"),
    *("chunks", "server"),
)
FORMAT_NAMES = ("csv", "jsonl", "parquet")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="A run's id, as `stepscope runs` lists it.")
    parser.add_argument(
        "--table", choices=TABLE_NAMES, help="Default: steps, or requests for a run over HTTP."
    )
    parser.add_argument(
        "--format", choices=FORMAT_NAMES, help="Default: the file's suffix, or csv."
    )
    parser.add_argument("--output", type=Path, metavar="FILE", help="Default: standard output.")


def execute(args: argparse.Namespace) -> int:
    from stepscope.export.tables import export_table
    from stepscope.store import open_store

    suffix = args.output.suffix[1:].lower() if args.output else None
    file_format = args.format or suffix or "csv"
    if file_format not in FORMAT_NAMES:
        raise InputError(
            f"A table cannot be written as .{suffix}. End the name in "
            f"{', '.join(f'.{each}' for each in FORMAT_NAMES)}, or give --format."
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
