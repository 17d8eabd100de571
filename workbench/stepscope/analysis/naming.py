"""Short labels for a run, for headings and lists. All are plain text, and may be a user's."""

import re
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import PurePath
from typing import Any

from stepscope.errors import InputError
from stepscope.formatting import format_count
from stepscope.workloads.sources.synthetic import SyntheticLengths, is_synthetic
from stepscope_storage.catalog.records import RunInfo
from stepscope_storage.run_file.rows import RunSetup

MAX_TITLE_LENGTH = 70


def run_title(run: RunInfo, width: int = MAX_TITLE_LENGTH) -> str:
    """The run's name, or else its prompt or workload, cut to `width`."""
    title = " ".join((run.name or _subject(run)).split()) or run.id
    if run.config.get("simulate") and not title.startswith("Simulated"):
        title = f"Simulated: {title}"
    if len(title) <= width:
        return title
    tail = width // 2 if run.name else 0  # a sweep's names end with what was varied
    return f"{title[: width - tail - 1]}…{title[len(title) - tail :]}"


def _subject(run: RunInfo) -> str:
    if run.config.get("served"):
        return "Private server" if run.config.get("private") else "Server"
    if tool := run.config.get("imported"):
        return f"Imported from {tool}"
    if workload := run.config["workload"]:
        return _workload_label(workload)
    requests = run.config["requests"] or [{"prompt": text} for text in run.config["prompts"]]
    if len(requests) == 1:
        messages = requests[0].get("messages")
        if text := messages[-1]["content"] if messages else requests[0].get("prompt"):
            return str(text)
    return format_count(len(requests), "request")


def model_label(config: Mapping[str, Any], *, in_full: bool = False) -> str:
    """The model's short name, or with `in_full` its hub id or folder."""
    model: str = config["model"] or "the server's first model"
    name = model if in_full else short_model_name(model)
    return f"{name} (random weights)" if config["random_weights"] else name


def short_model_name(model: str) -> str:
    """The name without its owner or parent folders, and with a commit hash cut short."""
    # A branch after the @ may hold slashes.
    name, at, revision = (model, "", "") if model.startswith("/") else model.partition("@")
    revision = revision[:7] if re.fullmatch(r"[0-9a-f]{40}", revision) else revision
    return (_last_part(name) or name) + at + revision


def split_label(config: Mapping[str, Any]) -> str:
    """The parallel layout, such as "tp 2 × pp 2, with sp". Empty for one rank."""
    split = " × ".join(f"{n} {config[n]}" for n in ("tp", "pp", "ep") if config.get(n, 1) > 1)
    return f"{split}, with sp" if config.get("sp") else split


def replicas_label(config: Mapping[str, Any]) -> str:
    """Empty for a single engine."""
    replicas = config.get("replicas", 1)
    return f"{replicas} replicas, {config['route']} routing" if replicas > 1 else ""


def replicas_sentence(config: Mapping[str, Any], status: str) -> str:
    scope = (
        "Peaks and capacities are one replica's; the rest is of all"
        if status == "finished"
        else "They are recorded one after another, so the figures leave out those not yet reached"
    )
    return (label := replicas_label(config)) and f"{label}. {scope}."


def technique_labels(config: Mapping[str, Any]) -> list[str]:
    """The quantization, the drafter, the policy, the sharding and the replicas, where set."""
    weights, drafter = config.get("quantize"), config.get("speculate")
    labels = [
        weights and f"{weights.replace('fp', 'FP')} weights",
        config.get("kv_dtype") and "FP8 KV cache",
        drafter and f"{drafter} speculation",
        config.get("policy", "fifo") != "fifo" and f"{config['policy']} policy",
        split_label(config),
        replicas_label(config),
    ]
    return list(filter(None, labels))


@lru_cache
def _workload_label(workload: str) -> str:
    if is_synthetic(workload):
        with suppress(InputError):  # a bad workload may be why the run failed
            return SyntheticLengths.from_text(workload).label
    return _last_part(workload)


@lru_cache
def _last_part(path: str) -> str:
    """Cached, since a long history names the same few paths and they are slow to parse."""
    return PurePath(path).name


def on_cpu(setup: RunSetup) -> bool:
    """Goes by the ranks' devices if there are any, since a torchrun worker has no one device."""
    return not any("cuda" in device for device in setup.rank_devices or [setup.device])


def path_label(setup: RunSetup) -> str:
    """Which code ran: "Triton attention with CUDA graphs on cuda:0"."""
    library = {"triton": "Triton", "sdpa": "torch"}.get(setup.attention, setup.attention)
    code = f"{library} attention" if setup.kv_bytes_per_token else "recurrent layers"
    if setup.backend == "transformers":
        code = f"the Transformers backend with {code}"
    where = "a CPU" if on_cpu(setup) else setup.device
    if setup.device.startswith("simulated"):
        return f"a simulation of {code} on a {'CPU' if on_cpu(setup) else 'GPU'}"
    if ranks := len(setup.rank_devices):
        where = f"{ranks} {'CPU' if on_cpu(setup) else 'GPU'} ranks"
    return f"{code}{' with CUDA graphs' if setup.graphs else ''} on {where}"


def path_note(setup: RunSetup, environment: Mapping[str, Any]) -> str | None:
    """What kept the run off the fastest path. For a simulation, how far it can be trusted."""
    notes = " ".join(filter(None, [setup.fallback, _model_note(setup)]))
    return simulation_note(environment) or notes or None


def simulation_of(environment: Mapping[str, Any]) -> Mapping[str, Any]:
    """Empty for a real run. A saved run's environment may hold anything."""
    record = environment.get("simulation")
    return record if isinstance(record, dict) else {}


def simulation_note(environment: Mapping[str, Any]) -> str | None:
    note = simulation_of(environment).get("note")
    return None if note is None else str(note)


def _model_note(setup: RunSetup) -> str | None:
    graphs = "On a GPU, CUDA graphs would be off" if on_cpu(setup) else "CUDA graphs were off"
    if setup.backend == "transformers":
        why = f" {graphs}, because a setting or that class ruled them out."
        return (
            "The slower Transformers backend ran, since Stepscope has no native code for "
            f"{setup.family}: transformers' class with Stepscope's attention and cache."
            f"{'' if setup.graphs or on_cpu(setup) else why}"
        )
    if setup.rank_devices:
        return (
            f"{'CPU ranks on one machine share its cores. ' * on_cpu(setup)}{graphs}, like the "
            "overlap of steps, because each step is an order to the other ranks and ends with "
            "their reports."
        )
    return None


def stage_of(job: RunInfo) -> str:
    percent = "" if job.fraction is None else f" {job.fraction:.0%}"
    return f"{job.stage or job.status.capitalize()}…{percent}"


def window_text(steps: range) -> str:
    return f"step {steps[0]}" if len(steps) == 1 else f"steps {steps[0]} to {steps[-1]}"


def missed_profile(profile: tuple[int, int] | None, steps: int) -> str | None:
    """Why a run that has ended has no trace of the steps that were asked for, if it has none."""
    if profile is None or profile[0] < steps:
        return None
    asked = window_text(range(*profile))
    return f"There is no trace of {asked}: the run ended after {format_count(steps, 'step')}."
