"""Trying a cure: an experiment that runs a past run's requests with and without one change."""

from stepscope.analysis.findings.finding import Cure
from stepscope.analysis.naming import run_title
from stepscope.config.groups import MirrorSettings
from stepscope.config.stored import stored_config
from stepscope.experiments.plan import Plan, overridden, value_text
from stepscope.repeats import repeatable_config
from stepscope_storage.catalog.records import RunInfo
from stepscope_storage.store import Store

SECONDS_A_SIDE = 45
MAX_REPEATS = 5
MAX_TITLE_LENGTH = 40


def trial_plan(store: Store, run: RunInfo, cure: Cure) -> Plan:
    """Both sides run anew, by turns: the machine may have changed since the run."""
    settings = stored_config(repeatable_config(store, run))
    left_out = {"tag", "profile", *MirrorSettings.model_fields}
    base = {name: value for name, value in settings.items() if name not in left_out}
    base["name"] = f"Trying {cure.label} on {run_title(run, MAX_TITLE_LENGTH)}"
    repeats = trial_repeats(run)
    return Plan(
        base=overridden(base, cure.held),
        vary={cure.setting: (value_text(cure.before), value_text(cure.after))},
        repeats=repeats,
        warmup=repeats == MAX_REPEATS,  # a cold start weighs little in a longer run
    )


def trial_repeats(run: RunInfo) -> int:
    duration_s = (run.summary or {}).get("duration_s") or 1
    return min(max(round(SECONDS_A_SIDE / duration_s), 1), MAX_REPEATS)
