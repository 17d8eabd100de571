"""The command line: finds the command, parses its arguments, and turns errors into statuses."""

import argparse
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version
from typing import NoReturn

from stepscope import NEEDS_WSL
from stepscope.cli.output import BAD_INPUT, DONE, FAILED, INTERRUPTED, complain, prepare_output
from stepscope.cli.plugins import add_plugin_flags, allow_offered, allow_typed
from stepscope.errors import InputError
from stepscope_storage.errors import StoreError

# Only the chosen command's module is imported, which keeps --help quick.
COMMANDS = {
    "run": "Run and record one job in this process.",
    "serve": "Serve an OpenAI-compatible API, recorded as a run.",
    "preview": "Show a workload's requests, and predict whether the run fits.",
    "runs": "List past runs.",
    "show": "Show one run.",
    "export": "Write one of a run's tables.",
    "compare": "Say whether a change was faster, and whether it altered the output.",
    "sweep": "Run an experiment: a grid of settings, with interleaved repeats.",
    "capacity": "Find the highest request rate that meets the SLOs.",
    "calibrate": "Fit a profile of step times, for simulated runs.",
    "experiments": "List experiments, or show or cancel one.",
    "again": "Repeat a run or replay a server's traffic, with changes.",
    "report": "Write a run or a comparison as one HTML file.",
    "save": "Save a run as one file, with its traces.",
    "open": "Add saved runs, or other tools' benchmark results, to the history.",
    "label": "Rename runs, or change their notes and tags.",
    "delete": "Delete runs, with their traces.",
    "trace": "Summarise a profiler trace, or compare two.",
    "train-medusa": "Train Medusa heads on a model's own answers.",
    "worker": "Under torchrun: join the ranks of several machines into one worker.",
}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")


def main(argv: Sequence[str] | None = None) -> int:
    if sys.platform == "win32":
        complain(NEEDS_WSL)
        return FAILED
    if argv is None and sys.getfilesystemencoding() == "ascii":
        _restart_in_utf8_mode()
    prepare_output()
    try:
        status = _dispatch(list(sys.argv[1:] if argv is None else argv))
        sys.stdout.flush()
    except (InputError, StoreError) as error:
        complain(str(error))
        return BAD_INPUT
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:  # as under `| head`; Python would flush again on exit, and complain
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return FAILED
    return status


def _restart_in_utf8_mode() -> NoReturn:
    """Python fixes the encoding of arguments, paths and files at its start. Children inherit it."""
    command = [sys.executable, "-X", "utf8", *sys.orig_argv[1:]]
    os.execve(sys.executable, command, os.environ | {"PYTHONUTF8": "1"})


def _dispatch(argv: list[str]) -> int:
    if not argv or argv[0].startswith("-"):
        return _serve_page(argv)
    name, *rest = argv
    if name not in COMMANDS:
        raise InputError(f"There is no command {name!r}. Use one of: {', '.join(COMMANDS)}.")
    command = import_module(f"stepscope.cli.commands.{name.replace('-', '_')}")
    parser = Parser(f"stepscope {name}", description=COMMANDS[name], allow_abbrev=False)
    command.add_arguments(parser)
    # Intermixed parsing lets prompts stand between flags, but loses the meaning of `--`.
    args = parser.parse_args(rest) if "--" in rest else parser.parse_intermixed_args(rest)
    allow_typed(args)
    return int(command.execute(args))


def _serve_page(argv: list[str]) -> int:
    commands = "\n".join(f"  {name:<14}{purpose}" for name, purpose in COMMANDS.items())
    parser = Parser(
        "stepscope",
        usage="stepscope [--host HOST] [--port PORT] [--policy MODULE:NAME] ...\n"
        "       stepscope COMMAND [--help] ...",
        description="With no command: start the page and a worker for each device.",
        epilog=f"commands:\n{commands}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    parser.add_argument("--host", help="The address to listen on (default: 127.0.0.1).")
    parser.add_argument("--port", type=int, help="The port (default: 8501; 0 takes a free one).")
    add_plugin_flags(parser)
    parser.add_argument("--version", action="version", version=f"%(prog)s {version('stepscope')}")
    options = vars(parser.parse_args(argv))
    allow_offered(options)

    from stepscope.ui.server.app import serve

    serve(**options)
    return DONE
