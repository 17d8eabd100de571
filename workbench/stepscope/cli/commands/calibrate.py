"""`stepscope calibrate`"""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stepscope.cli.files import writing_to
from stepscope.cli.output import DONE, add_json_flag, print_json, print_table
from stepscope.config.flags import add_settings, settings_from
from stepscope.config.groups import CacheSettings, ModelSettings
from stepscope.errors import InputError
from stepscope.formatting import format_percent

if TYPE_CHECKING:
    from stepscope.config import RunConfig
    from stepscope.simulation.profile import Profile
    from stepscope_storage.catalog.records import RunInfo


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [RUN ...] --output FILE [settings] [--json]"
    parser.add_argument(
        "runs", nargs="*", metavar="RUN", help="Runs to fit. With none, the model is measured."
    )
    parser.add_argument(
        "--output",
        required=True,
        type=Path,
        metavar="FILE",
        help="A new profile, or one to add to. A model that it has is replaced.",
    )
    add_json_flag(parser)
    add_settings(
        parser, [ModelSettings, CacheSettings], CacheSettings.model_fields.keys() - {"kv_dtype"}
    )


def execute(args: argparse.Namespace) -> int:
    from stepscope.simulation.calibration import fit_profile
    from stepscope.simulation.profile import open_profile
    from stepscope.store import open_store

    store, settings = open_store(), settings_from(args)
    if args.runs and settings:
        raise InputError(f"Runs bring their own settings. Drop {min(settings)}, or the runs.")
    before = open_profile(str(args.output.absolute())) if args.output.is_file() else None
    with writing_to(args.output) as file:
        runs = [*map(store.run, dict.fromkeys(args.runs))] or _measure(settings, before)
        profile = fit_profile(store, runs, before)
        file.write(profile.model_dump_json(indent=1).encode())
    if args.json:
        print_json(profile)
        return DONE
    rows = [
        (each.name, each.model.dtype, each.max_batch, each.max_length, format_percent(each.error))
        for each in profile.calibrations
    ]
    print_table(rows, ("model", "dtype", "largest batch", "longest request", "a step's error"))
    return DONE


def _measure(settings: dict[str, Any], before: Profile | None) -> list[RunInfo]:
    from stepscope.cli.follow import watching_named_run
    from stepscope.engine.gpus import choose_device
    from stepscope.simulation.calibration import measure, refuse_two_devices
    from stepscope.worker.own_jobs import execute_run

    def execute_checked(config: RunConfig) -> RunInfo:
        run = execute_run(config, watching_named_run)
        if run.status != "finished":
            raise InputError(run.error or f"Run {run.id} was cancelled, so nothing is saved.")
        refuse_two_devices([run.environment["device_name"]], before)
        return run

    on_gpu = choose_device(settings.get("device", "auto")).name != "cpu"
    return measure(settings, on_gpu, execute_checked)
