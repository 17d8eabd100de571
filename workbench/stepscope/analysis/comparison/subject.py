"""What runs measured: their model, hardware and workload, as the record has them."""

from collections.abc import Callable, Sequence

from stepscope.analysis.comparison.sides import hardware
from stepscope.analysis.naming import model_label, run_title
from stepscope.formatting import format_count
from stepscope.workloads.sources.builtin import BUILTINS
from stepscope_storage.catalog.records import RunInfo


def subject_of(runs: Sequence[RunInfo]) -> dict[str, str]:
    """The `model`, `hardware` and `workload`. Where the runs differ, each value is named."""

    def listed(describe: Callable[[RunInfo], str]) -> str:
        return " and ".join(dict.fromkeys(map(describe, runs)))

    return {
        "model": listed(lambda run: model_label(run.config)),
        "hardware": listed(hardware),
        "workload": listed(_workload),
    }


def _workload(run: RunInfo) -> str:
    config = run.config
    if config.get("served"):
        return "a server's traffic"
    if tool := config.get("imported"):
        return f"{tool}'s own"
    if config["workload"] in BUILTINS:
        return f"the built-in workload {config['workload']}"
    if config["workload"]:
        return run_title(run._replace(name=None))
    return format_count(len(config["requests"] or config["prompts"]), "given prompt")
