"""`stepscope train-medusa`"""

import argparse
import shlex
import sys
from contextlib import redirect_stdout, suppress

from stepscope.cli.output import (
    BAD_INPUT,
    DONE,
    FAILED,
    INTERRUPTED,
    add_json_flag,
    complain,
    print_json,
    print_table,
    printable,
)
from stepscope.config.flags import add_settings, settings_from
from stepscope.config.groups import CacheSettings, InputSettings, ModelSettings, SchedulingSettings
from stepscope.config.requests.output import SamplingSettings
from stepscope.drafters.medusa.training.settings import (
    TRAINING_MAX_TOKENS,
    Recipe,
    TrainingSettings,
    answering_config,
)
from stepscope.errors import InputError
from stepscope_storage.catalog.records import Training

GROUPS = (Recipe, ModelSettings, InputSettings, SamplingSettings, CacheSettings, SchedulingSettings)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s --output DIR [PROMPT ...] [settings] [--json]"
    parser.epilog = (
        "With no prompt or workload, the model answers a built-in set of prompts. Here "
        f"--max-tokens is {TRAINING_MAX_TOKENS}, --time-scale 0 and --prefix-cache on, "
        "unless given."
    )
    parser.add_argument("--output", required=True, metavar="DIR", help="A new or empty folder.")
    add_json_flag(parser)
    add_settings(parser, GROUPS)


def execute(args: argparse.Namespace) -> int:
    given = {name: getattr(args, name) for name in TrainingSettings.model_fields if name in args}
    config, settings = answering_config(settings_from(args)), TrainingSettings.parse(given)

    from stepscope.cli.follow import following_training
    from stepscope.store import open_store
    from stepscope.worker.submit import submit_training

    store, outcome = open_store(), None
    with store.owners.hold() as owner:
        job_id = submit_training(config, settings, owner)
        with (
            following_training(store, job_id),
            redirect_stdout(sys.stderr),
            suppress(KeyboardInterrupt),
        ):
            from stepscope.worker.in_process import run_here

            outcome = run_here(job_id, owner)
        store.queue.cancel(job_id)  # if Ctrl-C came before the claim, no worker may take it

    training = store.trainings.get(job_id)
    if training.result:
        _print_result(training, args.json)
        return DONE
    complain(training.job.error or "The training was cancelled, and nothing was saved.")
    if outcome is None:
        return INTERRUPTED
    return BAD_INPUT if isinstance(outcome.error, InputError) else FAILED


def _print_result(training: Training, as_json: bool) -> None:
    from stepscope.drafters.medusa.training.results import TrainingResult

    result, output = TrainingResult.parse(training.result or {}), training.settings["output"]
    if as_json:
        print_json({"output": output, **dict(result), "losses": training.losses})
        return
    print(result.basis())
    print_table(result.accuracy_table())
    print(result.estimate())
    config, heads = training.job.config, ["--medusa-heads", output]
    prompt = ["PROMPT", "--model", config["model"]]
    prompt += ["--quantize", config["quantize"]] if config.get("quantize") else []
    use = shlex.join(["stepscope", "run", *prompt, "--speculate", "medusa", *heads])
    measure = shlex.join(["stepscope", "sweep", *prompt, *heads, "--vary", "speculate=none,medusa"])
    print(printable(f"Saved. To use them: {use}\nTo measure their speed: {measure}"))
