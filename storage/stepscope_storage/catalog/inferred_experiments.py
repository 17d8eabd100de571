"""Infers an experiment's plan from its runs, whose files held no copy before run_file_4."""

import re
from collections.abc import Sequence

from stepscope_storage.catalog.records import Experiment, RunInfo


def inferred_experiment(
    experiment_id: str, runs: Sequence[RunInfo]
) -> tuple[Experiment, dict[int | None, int]] | None:
    """The experiment, and the new index of each combination. `runs` are oldest first.

    Values of which no run is left are not in the grid. None if no plan can be inferred.
    """
    by_combination = sorted(runs, key=lambda run: run.combination or 0)
    labels = {run.combination: label for run in by_combination if (label := _label(run))}
    points = {combination: values for combination, (_, values) in labels.items()}
    if not points and all(run.combination == 0 for run in runs):  # nothing was varied
        name, points = runs[0].config.get("name"), {0: {}}
    elif len({tuple(values) for values in points.values()}) == 1:
        name, _ = next(iter(labels.values()))
    else:
        return None
    varied = {
        setting: list(dict.fromkeys(values[setting] for values in points.values()))
        for setting in next(iter(points.values()))
    }
    # The others follow from the varied ones, as a built-in workload's do. A run that failed may
    # not have had its settings filled in.
    configs = [run.config for run in runs if run.setup] or [run.config for run in runs]
    shared = {
        setting: value
        for setting, value in configs[0].items()
        if setting not in varied and all(each.get(setting, value) == value for each in configs)
    }
    tags: list[str] = next((run.config.get("tag", []) for run in runs if not run.warmup), [])
    base = shared | {"name": name, "tag": tags}
    repeats = 1 + max(run.repeat or 0 for run in runs)
    experiment = Experiment(experiment_id, name, base, varied, repeats, runs[0].created_at)
    return experiment, {old: _index(varied, values) for old, values in points.items()}


def _label(run: RunInfo) -> tuple[str | None, dict[str, str]] | None:
    """The name and varied values in "Caches · cache=static, max_batch=4".

    The config's name comes first, because renaming a run leaves it alone.
    """
    setting = "|".join(re.escape(each) for each in run.config if each not in ("name", "tag"))
    for text in (run.config.get("name"), run.name):
        if match := re.fullmatch(rf"(?:(.*?) · )?((?:{setting})=.*)", text or "", re.S):
            _, *pairs = re.split(rf"(?:^|, )({setting})=", match[2])
            return match[1], dict(zip(pairs[::2], pairs[1::2], strict=True))
    return None


def _index(varied: dict[str, list[str]], point: dict[str, str]) -> int:
    """The point's index in the grid, in which the last setting changes fastest."""
    index = 0
    for setting, values in varied.items():
        index = index * len(values) + values.index(point[setting])
    return index
