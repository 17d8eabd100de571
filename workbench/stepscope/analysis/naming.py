"""A run in a few words, for headings and lists. All of it is plain text, and may be users'."""

from pathlib import PurePath

from stepscope.analysis.units import format_count
from stepscope_storage.records import RunInfo
from stepscope_storage.rows import RunSetup

LONGEST_TITLE = 70


def run_title(run: RunInfo) -> str:
    """Its name, or else what it was asked."""
    title = " ".join((run.name or _subject(run)).split()) or run.id
    return title if len(title) <= LONGEST_TITLE else title[: LONGEST_TITLE - 1] + "…"


def _subject(run: RunInfo) -> str:
    if workload := run.config["workload"]:
        return PurePath(workload).name
    requests = run.config["requests"] or [{"prompt": text} for text in run.config["prompts"]]
    if len(requests) == 1:
        messages = requests[0].get("messages")
        if text := messages[-1]["content"] if messages else requests[0].get("prompt"):
            return str(text)
    return format_count(len(requests), "request")


def model_label(run: RunInfo) -> str:
    name = PurePath(run.config["model"]).name or run.config["model"]
    return f"{name} (random weights)" if run.config["random_weights"] else str(name)


def path_label(setup: RunSetup) -> str:
    """Which code ran: "Triton attention with CUDA graphs on cuda:0"."""
    attention = "Triton" if setup.attention == "triton" else "torch"
    graphs = " with CUDA graphs" if setup.graphs else ""
    return f"{attention} attention{graphs} on {'a CPU' if setup.device == 'cpu' else setup.device}"
