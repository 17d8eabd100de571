"""The arguments of the commands whose modules take seconds to load, which --help must not."""

from argparse import ArgumentParser, BooleanOptionalAction
from pathlib import Path
from typing import get_args

from stepscope.cli.output import add_json_flag
from stepscope.config.flags import add_settings
from stepscope.experiments.plan import DEFAULT
from stepscope_storage.catalog.records import Status

TABLE_NAMES = ("steps", "requests", "megatron", "ranks", "experts", "images")
FORMAT_NAMES = ("csv", "jsonl", "parquet")
SIDES_HELP = (
    "A run's id, RUN+RUN or tag:NAME for a group of repeats, or experiment:ID for its "
    "combinations (experiment:ID/0 is the first). The first side is the baseline."
)


def _preview(parser: ArgumentParser) -> None:
    add_settings(parser)
    add_json_flag(parser)
    parser.add_argument(
        "--download",
        action="store_true",
        help="Fetch the model's config and tokenizer if they are not here yet; never its weights.",
    )


def _runs(parser: ArgumentParser) -> None:
    parser.add_argument("--status", choices=get_args(Status), help="Only runs in this state.")
    parser.add_argument("--tag", help="Only runs with this tag.")
    parser.add_argument("--search", default="", help="Words in the name, notes, prompts or model.")
    parser.add_argument(
        "--where",
        action="append",
        default=[],
        metavar="FILTER",
        help="On any setting or result: cache=static, model~llama, 'steps>100'. May be repeated.",
    )
    parser.add_argument("--sort", default="created", metavar="NAME", help="A setting or a result.")
    parser.add_argument("--ascending", action="store_true", help="Smallest first.")
    parser.add_argument("--limit", type=int, metavar="N", help="Only the first N runs.")
    add_json_flag(parser)


def _show(parser: ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="A run's id, as `stepscope runs` lists it.")
    add_json_flag(parser)


def _export(parser: ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="A run's id, as `stepscope runs` lists it.")
    parser.add_argument("--table", choices=TABLE_NAMES, default="steps", help="Default: steps.")
    parser.add_argument(
        "--format", choices=FORMAT_NAMES, help="Default: the file's suffix, or csv."
    )
    parser.add_argument("--output", type=Path, metavar="FILE", help="Default: standard output.")


def _compare(parser: ArgumentParser) -> None:
    parser.add_argument("sides", nargs="+", metavar="RUN", help=SIDES_HELP)
    for name, condition in {
        "slowdown": "a side is slower than the first",
        "unknown": "a side's speed gets no verdict",
        "output-change": "any generated token, or any prompt's score, differs",
    }.items():
        parser.add_argument(
            f"--fail-on-{name}", action="store_true", help=f"Exit with status 1 if {condition}."
        )
    add_json_flag(parser)


def _sweep(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s [PROMPT ...] [settings] --vary NAME=A,B [--vary ...] [--repeats N]"
    parser.add_argument(
        "--vary",
        action="append",
        default=[],
        metavar="NAME=A,B",
        help=f'A setting and its values. "Quote" one that has commas; {DEFAULT} leaves it unset.',
    )
    parser.add_argument("--repeats", metavar="N", help="Runs of each combination. Default: 5.")
    parser.add_argument(
        "--warmup",
        action=BooleanOptionalAction,
        help="Run each combination once first, uncounted. Default: on.",
    )
    parser.add_argument("--resume", metavar="ID", help="Run what an experiment still lacks.")
    add_json_flag(parser)
    add_settings(parser)


def _experiments(parser: ArgumentParser) -> None:
    parser.add_argument("id", nargs="?", metavar="ID", help="Show this experiment's results.")
    parser.add_argument("--cancel", action="store_true", help="Cancel its remaining runs.")
    add_json_flag(parser)


def _again(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s RUN [PROMPT ...] [settings] [--command] [--json]"
    parser.add_argument(
        "run", metavar="RUN", help="The run to start from. A server's traffic is replayed."
    )
    parser.add_argument(
        "--command", action="store_true", help="Only print the equivalent command line."
    )
    add_json_flag(parser)
    add_settings(parser)


def _report(parser: ArgumentParser) -> None:
    parser.add_argument(
        "sides", nargs="+", metavar="RUN", help=f"One run, or the sides to compare. {SIDES_HELP}"
    )
    parser.add_argument(
        "--output", type=Path, metavar="FILE", help="Default: RUN.html or comparison.html."
    )


def _save(parser: ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="A run's id.")
    parser.add_argument("--output", type=Path, metavar="FILE", help="Default: RUN.stepscope.")


def _open(parser: ArgumentParser) -> None:
    parser.add_argument(
        "files", nargs="+", type=Path, metavar="FILE", help="A file from `stepscope save`."
    )


def _label(parser: ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN", help="The ids of the runs.")
    parser.add_argument("--name", help="A new name; an empty one removes it.")
    parser.add_argument("--notes", help="Text that replaces the notes.")
    parser.add_argument("--tag", action="append", default=[], help="Add a tag. May be repeated.")
    parser.add_argument("--untag", action="append", default=[], metavar="TAG", help="Remove a tag.")


def _delete(parser: ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN", help="The ids of the runs.")
    parser.add_argument("--yes", action="store_true", help="Do not ask first.")


def _trace(parser: ArgumentParser) -> None:
    parser.add_argument(
        "trace", metavar="RUN|FILE", help="A profiled run's id, or a trace, plain or gzipped."
    )
    parser.add_argument("other", nargs="?", metavar="OTHER", help="Another, to compare with it.")
    parser.add_argument(
        "--step", type=int, help="Only this step (default: all steps of a run's last trace)."
    )
    parser.add_argument("--rank", type=int, default=0, help="Of a sharded run. Default: 0.")
    add_json_flag(parser)


ADD_ARGUMENTS = {
    "preview": _preview,
    "runs": _runs,
    "show": _show,
    "export": _export,
    "compare": _compare,
    "sweep": _sweep,
    "experiments": _experiments,
    "again": _again,
    "report": _report,
    "save": _save,
    "open": _open,
    "label": _label,
    "delete": _delete,
    "trace": _trace,
}
