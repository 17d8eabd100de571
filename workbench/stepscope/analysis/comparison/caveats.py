"""Reasons why a difference between sides may not be the work of their settings."""

from collections.abc import Callable, Iterator, Sequence

from stepscope.analysis.comparison.settings import differing_settings
from stepscope.analysis.comparison.sides import Side, hardware
from stepscope.analysis.results import OUTPUT_TOKENS
from stepscope.analysis.speculation import ACCEPTANCE_WITHHELD, speculates, withholds_acceptance
from stepscope_storage.records import RunInfo
from stepscope_storage.store import Store


def _counted(key: str) -> Callable[[RunInfo], object]:
    return lambda run: (run.summary or {}).get(key)


_OF_A_SIDE: dict[str, Callable[[RunInfo], object]] = {
    "{} began with a warm prefix cache, which spares it prefill work.": (
        lambda run: run.setup and run.setup.warm_blocks
    ),
    "{} was profiled. The profiled steps are left out of its speed, but not of its latencies.": (
        _counted("profiled_steps")
    ),
    "{} used random weights: speed and memory are real, but the text is noise.": (
        lambda run: run.config.get("random_weights") and not speculates(run)
    ),
    f"{{}} speculated on random weights. {ACCEPTANCE_WITHHELD} Nor does its speed.": (
        withholds_acceptance
    ),
    "{} had requests rejected, so it did less work.": _counted("rejected_requests"),
    "{} was cancelled before its end.": lambda run: run.status == "cancelled",
    "{} got its requests at a set rate, which caps tokens/s. Look at its latencies.": (
        lambda run: run.config.get("rate")
    ),
}


def caveats(store: Store, sides: Sequence[Side]) -> list[str]:
    return [*_between_sides(store, sides), *_within_sides(sides)]


def _between_sides(store: Store, sides: Sequence[Side]) -> Iterator[str]:
    runs = [run for side in sides for run in side.runs]
    if len(devices := dict.fromkeys(map(hardware, runs))) > 1:
        yield f"The runs used different hardware: {' and '.join(devices)}."
    if len({_prompts_digest(store, side.first) for side in sides}) > 1:
        yield "The runs had different prompts."
    counts = OUTPUT_TOKENS.values(runs)
    if len(set(counts)) > 1:
        yield f"The runs have different token counts: {min(counts):,} to {max(counts):,} generated."
    if len({run.id for run in runs}) < len(runs):
        yield "The same run is on more than one side."


def _within_sides(sides: Sequence[Side]) -> Iterator[str]:
    for sentence, applies in _OF_A_SIDE.items():
        labels = [side.label for side in sides if any(map(applies, side.runs))]
        if len(labels) == len(sides):
            yield sentence.format("Each side")
        else:
            yield from map(sentence.format, labels)
    for side in sides:
        if mixed := ", ".join(differing_settings(side.runs)):
            yield f"The runs of {side.label} are not true repeats: they differ in {mixed}."


def _prompts_digest(store: Store, run: RunInfo) -> int:
    return hash(tuple(tuple(row.prompt_token_ids) for row in store.reader(run.id).requests()))
