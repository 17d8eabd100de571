"""A run in a few words, for headings and lists. All of it is plain text, and may be users'."""

from collections.abc import Mapping
from functools import lru_cache
from pathlib import PurePath
from typing import Any

from stepscope.analysis.units import format_count
from stepscope_storage.records import RunInfo
from stepscope_storage.rows import RunSetup

LONGEST_TITLE = 70


def run_title(run: RunInfo) -> str:
    """Its name, or else what it was asked."""
    title = " ".join((run.name or _subject(run)).split()) or run.id
    return title if len(title) <= LONGEST_TITLE else title[: LONGEST_TITLE - 1] + "…"


def _subject(run: RunInfo) -> str:
    if run.config.get("served"):
        return "Private server" if run.config.get("private") else "Server"
    if workload := run.config["workload"]:
        return _last_part(workload)
    requests = run.config["requests"] or [{"prompt": text} for text in run.config["prompts"]]
    if len(requests) == 1:
        messages = requests[0].get("messages")
        if text := messages[-1]["content"] if messages else requests[0].get("prompt"):
            return str(text)
    return format_count(len(requests), "request")


def model_label(config: Mapping[str, Any], *, in_full: bool = False) -> str:
    """The last part of the model's hub id or folder, unless it is wanted in full."""
    model: str = config["model"]
    name = model if in_full else _last_part(model) or model
    return f"{name} (random weights)" if config["random_weights"] else name


@lru_cache
def _last_part(path: str) -> str:
    """A long list names the same few again and again, and paths are slow to parse."""
    return PurePath(path).name


def path_label(setup: RunSetup) -> str:
    """Which code ran: "Triton attention with CUDA graphs on cuda:0"."""
    attention = "Triton" if setup.attention == "triton" else "torch"
    graphs = " with CUDA graphs" if setup.graphs else ""
    return f"{attention} attention{graphs} on {'a CPU' if setup.device == 'cpu' else setup.device}"
