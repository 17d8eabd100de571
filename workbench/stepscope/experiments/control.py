"""Starting, stopping and extending experiments. All of an experiment's runs are queued at once."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import zip_longest

from pydantic_core import to_jsonable_python

from stepscope.analysis.comparison.sides import Side
from stepscope.config import RunConfig
from stepscope.config.stored import new_run
from stepscope.errors import InputError
from stepscope.experiments.plan import Plan
from stepscope.experiments.progress import Outcome, Progress, progress_of
from stepscope.experiments.sides import EXPERIMENT, TAG
from stepscope.repeats import repeatable_config
from stepscope.workloads.sources.builtin import QUICK_MIXED_LENGTHS
from stepscope_storage.catalog.records import NewRun, Priority
from stepscope_storage.run_file.inputs import has_run
from stepscope_storage.store import Store

MORE_REPEATS = 5
_FILE_SETTINGS = {"model", "image", "workload", "draft_model", "medusa_heads"}


def static_against_dynamic(settings: dict[str, object]) -> Plan:
    """Static against paged KV cache in the same memory: two slots, or 128 blocks on demand."""
    base = {**settings, **QUICK_MIXED_LENGTHS, "kv_tokens": 2048, "max_length": 1024}
    return Plan(base=base | {"name": "Static and dynamic"}, vary={"cache": ("static", "dynamic")})


def start(store: Store, plan: Plan, owner: str | None = None) -> str:
    """Queue the plan's runs and return the experiment's id. `owner` reserves them."""
    combinations = plan.combinations()
    valid = [combination.config for combination in combinations if combination.config]
    if not valid:
        raise InputError(combinations[0].error)
    for config in valid:
        new_run(config)  # text that cannot be stored is refused before anything is
    varied = {name: list(values) for name, values in plan.vary.items()}
    # With their full paths, since the experiment may be resumed from another folder.
    shared = (_FILE_SETTINGS & plan.base.keys()) - plan.vary.keys()
    files = {name: path for name in shared if (path := getattr(valid[0], name))}
    base = to_jsonable_python(plan.base | files)
    experiment = store.experiments.create(valid[0].name, base, varied, plan.repeats)
    _queue_missing(store, progress_of(store, experiment.id), plan.warmup, owner)
    return experiment.id


def resume(store: Store, experiment_id: str, owner: str | None = None) -> None:
    """Queue the repeats that have not finished, those that failed too, after a new warm-up."""
    before = progress_of(store, experiment_id)
    waiting = [run.id for run in before.runs if run.status == "queued"]
    # They are queued anew, so that the warm-up comes first and the rounds stay in order.
    _withdraw(store, experiment_id, waiting)
    warmup = any(run.warmup for run in before.runs) or not before.finished
    _queue_missing(store, progress_of(store, experiment_id), warmup, owner)


def cancel(store: Store, experiment_id: str) -> None:
    run_ids = [run.id for run in store.runs(experiment_id=experiment_id)]
    store.queue.cancel(*(scoring.job.id for scoring in store.scorings.involving(run_ids)))
    _withdraw(store, experiment_id, _pending_ids(store, experiment_id))


def delete(store: Store, experiment_id: str) -> None:
    """Remove the experiment and its runs. If another tab was quicker, there is nothing to do."""
    if _pending_ids(store, experiment_id):
        raise InputError(f"Experiment {experiment_id} is still running. Cancel it first.")
    store.delete_experiment(experiment_id)


def _pending_ids(store: Store, experiment_id: str) -> list[str]:
    return [run.id for run in store.runs(experiment_id=experiment_id) if not run.ended]


def repeat_sides(store: Store, sides: Sequence[Side], count: int) -> list[str]:
    """Queue more repeats of each side. Returns references to the sides with those included."""
    rounds = [_next_repeats(store, side, count) for side in sides]
    ids = store.queue.submit(_interleaved(rounds, warmup=True))[len(sides) :]
    return [
        side.reference
        if side.reference.startswith((TAG, EXPERIMENT))
        else "+".join([side.reference, *ids[index :: len(sides)]])
        for index, side in enumerate(sides)
    ]


def _next_repeats(store: Store, side: Side, count: int) -> list[NewRun]:
    latest = side.runs[-1]
    if tool := latest.config.get("imported"):
        raise InputError(f"Only {tool} can repeat {side.label}. Import its repeats, and tag them.")
    run = _background_run(repeatable_config(store, latest))
    if side.reference.startswith(EXPERIMENT):
        used = max(each.repeat or 0 for each in (*side.runs, *side.pending))
        placed = replace(run, experiment_id=latest.experiment_id, combination=latest.combination)
        return [replace(placed, repeat=used + 1 + offset) for offset in range(count)]
    # The repeat must not join the other tags of the run that it copies.
    return [replace(run, tags=[tag for tag in run.tags if TAG + tag == side.reference])] * count


def _queue_missing(store: Store, progress: Progress, warmup: bool, owner: str | None) -> None:
    repeats = []
    for outcome in progress.outcomes:
        if (config := outcome.combination.config) and outcome.missing:
            if config.repeat_of and not has_run(store, config.repeat_of):
                config = config.changed(repeat_of=_stand_in(progress, outcome) or config.repeat_of)
            label = outcome.combination.label if outcome.combination.values else None
            run = replace(
                _background_run(config),
                name=" · ".join(filter(None, [config.name, label])) or None,
                experiment_id=progress.experiment.id,
                combination=outcome.index,
            )
            repeats.append([replace(run, repeat=repeat) for repeat in outcome.missing])
    store.queue.submit(_interleaved(repeats, warmup), owner)


def _stand_in(progress: Progress, outcome: Outcome) -> str | None:
    """For an original that was deleted: any run that finished has recorded the same input."""
    return next(
        (run.id for run in (*outcome.runs, *progress.runs) if run.status == "finished"), None
    )


def _background_run(config: RunConfig) -> NewRun:
    return replace(new_run(config), priority=Priority.SWEEP)


def _interleaved(repeats: Sequence[Sequence[NewRun]], warmup: bool) -> list[NewRun]:
    """The runs as A, B, A, B, so that a machine that warms up or gets busy affects all alike."""
    warmups = [replace(runs[0], warmup=True, repeat=None, tags=()) for runs in repeats if warmup]
    return [*warmups, *(run for round_ in zip_longest(*repeats) for run in round_ if run)]


def _withdraw(store: Store, experiment_id: str, run_ids: Iterable[str]) -> None:
    """Cancel runs. Those that never started hold nothing, and would only clutter the history."""
    store.queue.cancel(*run_ids)
    cancelled = store.runs(status="cancelled", experiment_id=experiment_id)
    store.delete(*(run.id for run in cancelled if run.started_at is None))
