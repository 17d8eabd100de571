"""Caveats: reasons why a difference between sides may not come from their settings."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

from stepscope.analysis.comparison.inputs import prompts_digest
from stepscope.analysis.comparison.settings import differing_settings
from stepscope.analysis.comparison.sides import REASONS, Reason, Side, hardware
from stepscope.analysis.http.notes import cache_doubt, warnings_of
from stepscope.analysis.naming import on_cpu, simulation_of
from stepscope.analysis.results import OUTPUT_TOKENS, Summary, result_reader
from stepscope.analysis.speculation import ACCEPTANCE_WITHHELD, speculates, withholds_acceptance
from stepscope.config.plugins import is_reference, plugins_in, source_key
from stepscope.formatting import format_count, one_line
from stepscope_storage.catalog.device_sharing import SHARED_WITH
from stepscope_storage.catalog.records import RunInfo
from stepscope_storage.store import Store

_MAX_LISTED_IDS = 5
_SIDE_CAVEATS: dict[str, Callable[[RunInfo], object]] = {
    "{} was simulated. Its repeats are equal, so no interval holds the profile's own error.": (
        lambda run: run.config.get("simulate")
    ),
    "{} has step times that are extrapolated, with an error that was not measured.": (
        lambda run: simulation_of(run.environment).get("basis") == "extrapolated"
    ),
    "{} shared its device with another run, server or training, which may have slowed it.": (
        lambda run: run.environment.get(SHARED_WITH) and not run.config.get("simulate")
    ),
    "{} began with a warm prefix cache, which spares it prefill work.": (
        lambda run: run.setup and run.setup.warm_blocks
    ),
    "{} was profiled. Its speed and latencies leave out the profiled steps.": (
        result_reader("profiled_steps")
    ),
    "{} used random weights: speed and memory are real, but the text is noise.": (
        lambda run: (
            run.config.get("random_weights") and not (speculates(run) or run.config.get("simulate"))
        )
    ),
    f"{{}} speculated on random weights. {ACCEPTANCE_WITHHELD} Nor does its speed.": (
        withholds_acceptance
    ),
    "{} was a server, whose tokens/s leaves out idle time. Its latencies can be compared.": (
        lambda run: run.config.get("served")
    ),
    "{} was timed by another tool, with its own prompts and its own start and end.": (
        lambda run: run.kind == "imported"
    ),
    "{} ran on transformers' own class, a slower path with fewer fused kernels.": (
        lambda run: run.setup and run.setup.backend == "transformers"
    ),
    "{} was sharded, which turns CUDA graphs and overlapped steps off. Its memory is a sum.": (
        lambda run: (
            run.setup and run.setup.rank_devices and not (on_cpu(run.setup) or run.setup.graphs)
        )
    ),
    "{} was sharded over simulated links, whose speed is assumed. Its memory is a sum.": (
        lambda run: run.setup and run.setup.rank_devices and run.config.get("simulate")
    ),
    "{} was sharded over CPU ranks, which on one machine share its cores. Its memory is a sum.": (
        lambda run: run.setup and run.setup.rank_devices and on_cpu(run.setup)
    ),
    "{} ran a user's attention function without CUDA graphs.": lambda run: (
        run.setup
        and is_reference(run.setup.attention)
        and not (on_cpu(run.setup) or run.setup.graphs)
    ),
    "{} had requests rejected, so it did less work.": lambda run: (
        not run.over_http and result_reader("rejected_requests")(run)
    ),
    "{} was cancelled before its end.": lambda run: run.status == "cancelled",
    "{} was a warm-up, which may have paid for what later runs find ready.": lambda run: run.warmup,
}
_PACED = "{} got its requests by the clock, which caps tokens/s. Look at its latencies."

# By their keys in a run's environment.
_SOFTWARE = {
    "torch_threads": "numbers of torch threads",
    "python": "versions of Python",
    "cuda": "versions of CUDA",
    "stepscope": "versions of Stepscope",
    **{name: f"versions of {name}" for name in ("torch", "triton", "transformers", "tokenizers")},
}


def caveats(store: Store, sides: Sequence[Side]) -> list[str]:
    left_out = (f"{side.label} leaves out {each}" for side in sides for each in omissions(side))
    return [
        *left_out,
        *_clients(store, sides),
        *_between_sides(store, sides),
        *_software(sides),
        *_plugin_sources(sides),
        *_within_sides(store, sides),
    ]


def omissions(side: Side) -> Iterator[str]:
    """The runs that do not count, by reason and error: "2 runs, failed (a, b): Out of memory."."""
    alike: defaultdict[tuple[Reason, str | None], list[str]] = defaultdict(list)
    for each in side.left_out:
        alike[each.reason, each.error].append(each.run)
    for (reason, error), ids in alike.items():
        listed = ", ".join(ids[:_MAX_LISTED_IDS]) + ", …" * (len(ids) > _MAX_LISTED_IDS)
        ending = f": {one_line(error, 600)}" if error else "."
        yield f"{format_count(len(ids), 'run')}, {REASONS[reason]} ({listed}){ending}"


def _clients(store: Store, sides: Sequence[Side]) -> Iterator[str]:
    over_http = [side.label for side in sides if any(run.over_http for run in side.runs)]
    inside = [side.label for side in sides if not all(run.over_http for run in side.runs)]
    if over_http and inside:
        yield (
            f"{' and '.join(over_http)} was timed over HTTP, and {' and '.join(inside)} was not. "
            "Only the former pays for the network, and for a server's parsing and streaming. "
            "To time both alike, send the workload to `stepscope serve` too."
        )
    for side in sides:
        of_runs = (
            warnings_of(run, Summary.stored(run.summary or {}), store.reader(run.id))
            for run in side.runs
        )
        where = f"A run of {side.label}" if side.runs[1:] else side.label
        yield from (f"{where}: {warning}" for warning in max(of_runs, key=len))
    yield from dict.fromkeys(filter(None, (cache_doubt(side.first) for side in sides)))


def _between_sides(store: Store, sides: Sequence[Side]) -> Iterator[str]:
    runs = [run for side in sides for run in side.runs]
    for noun, over_http in (("hardware", False), ("servers", True)):
        if len(used := dict.fromkeys(hardware(r) for r in runs if r.over_http == over_http)) > 1:
            yield f"The runs used different {noun}: {' and '.join(used)}."
    if not any(run.config.get("private") or run.kind == "imported" for run in runs):
        any_remote = any(run.over_http for run in runs)
        if len({prompts_digest(store, side.first, any_remote) for side in sides}) > 1:
            yield "The runs had different prompts."
    if len({tuple(run.config.get("image", ())) for run in runs}) > 1:
        yield "The runs had different images."
    counts = OUTPUT_TOKENS.values(runs)
    if len(set(counts)) > 1:
        yield f"The runs have different token counts: {min(counts):,} to {max(counts):,} generated."
    if len({run.id for run in runs}) < len(runs):
        yield "The same run is on more than one side."


def _software(sides: Sequence[Side]) -> Iterator[str]:
    """Differences in versions. One that a run did not record counts as no difference."""
    runs = [run for side in sides for run in side.runs]
    for key, subject in _SOFTWARE.items():
        values = {run.id: run.environment[key] for run in runs if key in run.environment}
        yield from _differences(sides, subject, values)
    commits: defaultdict[str, dict[str, object]] = defaultdict(dict)
    for run in runs:
        if run.setup and run.setup.revision:
            commits[run.config["model"].partition("@")[0]][run.id] = run.setup.revision[:12]
    profiles = {
        run.id: each.get("profile_digest")
        for run in runs
        if (each := simulation_of(run.environment))
    }
    yield from _differences(sides, "profiles", profiles)
    for model, values in commits.items():
        yield from _differences(sides, f"commits of {model}", values)


def _plugin_sources(sides: Sequence[Side]) -> Iterator[str]:
    """The same MODULE:NAME may have been edited between two runs."""
    hashes: defaultdict[str, dict[str, object]] = defaultdict(dict)
    for run in (run for side in sides for run in side.runs):
        for setting, reference in plugins_in(run.config).items():
            if digest := run.environment.get(source_key(setting)):
                hashes[reference][run.id] = str(digest)[:12]
    for reference, values in hashes.items():
        yield from _differences(sides, f"source code for {reference}", values)


def _differences(sides: Sequence[Side], subject: str, values: dict[str, object]) -> Iterator[str]:
    """A caveat if `values`, which are by run id, are not all the same."""

    def distinct(runs: Iterable[RunInfo]) -> list[str]:
        return list(dict.fromkeys(str(values[r.id] or "none") for r in runs if r.id in values))

    if len(used := distinct(run for side in sides for run in side.runs)) > 1:
        mixed = [side.label for side in sides if len(distinct(side.runs)) > 1]
        within = f", even within {' and '.join(mixed)}" if mixed else ""
        yield f"The runs used different {subject}: {' and '.join(used)}{within}."


def _within_sides(store: Store, sides: Sequence[Side]) -> Iterator[str]:
    checks = _SIDE_CAVEATS | {_PACED: partial(_was_paced, store)}
    for sentence, applies in checks.items():
        labels = [side.label for side in sides if any(map(applies, side.runs))]
        if len(labels) == len(sides):
            yield sentence.format("Each side")
        else:
            yield from map(sentence.format, labels)
    for side in sides:
        if mixed := ", ".join(differing_settings(side.runs)):
            yield f"The runs of {side.label} are not true repeats: they differ in {mixed}."


def _was_paced(store: Store, run: RunInfo) -> bool:
    """Whether arrivals were timed: by a rate, or by a workload's times over half of the run."""
    if run.config.get("rate"):
        return True
    follows_answers = run.config.get("concurrency") or run.config.get("turns", 1) > 1
    if follows_answers or run.config.get("prompts") or run.config.get("served") or not run.summary:
        return False
    half_s = run.summary["duration_s"] / 2
    events = store.reader(run.id).request_events()
    return any(event.kind == "arrived" and event.time_s > half_s > 0 for event in events)
