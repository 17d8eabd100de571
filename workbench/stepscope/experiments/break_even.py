"""The break-even experiment: speculative decoding's net speed-up as concurrency grows."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from stepscope.analysis.comparison.comparison import typical
from stepscope.analysis.comparison.ratio import CONFIDENCE, Ratio, Verdict, ratio_of, speed_verdict
from stepscope.analysis.comparison.subject import subject_of
from stepscope.analysis.comparison.wording import ratio_text
from stepscope.analysis.results import SPEED, TOKENS_PER_STEP
from stepscope.analysis.speculation import ACCEPTANCE_WITHHELD, speculates, withholds_acceptance
from stepscope.config.groups import ModelSettings, SpeculationSettings
from stepscope.errors import InputError
from stepscope.experiments.plan import Plan
from stepscope.experiments.progress import Outcome, Progress
from stepscope.formatting import MISSING, format_number
from stepscope.workloads.sources.synthetic import is_synthetic
from stepscope_storage.catalog.records import RunInfo

_PAYS: dict[Verdict, str] = {
    "faster": "yes",
    "slower": "no, slower",
    "same": "no, the same",
    "unknown": "cannot tell",
}

WORKLOAD = "copy-and-answer"
WORKLOAD_BIAS = "Every other request copies its prompt, which favours n-gram lookup."
# A CPU is busy with a few requests, where a GPU takes dozens at no cost.
CPU_LEVELS, GPU_LEVELS = (1, 2, 4, 8), (1, 8, 32, 128)
SPEED_UP_WITHHELD = f"{ACCEPTANCE_WITHHELD} So is the speed-up, which rests on it."


def speculation_against_plain(settings: Mapping[str, Any], on_gpu: bool) -> Plan:
    """The plan for the model and the drafter in `settings`, or n-gram lookup if they name none."""
    kept = (*ModelSettings.model_fields, *SpeculationSettings.model_fields)
    base = {name: settings[name] for name in kept if name in settings}
    drafter = base.pop("speculate", None) or "ngram"
    levels = GPU_LEVELS if on_gpu else CPU_LEVELS
    plan = Plan(
        base=base | {"workload": WORKLOAD, "limit": levels[-1], "name": "When speculation pays"},
        vary={"concurrency": tuple(map(str, levels)), "speculate": ("none", drafter)},
    )
    if error := plan.combinations()[-1].error:
        raise InputError(error)  # or the plain half would run with nothing to compare it to
    return plan


@dataclass(frozen=True)
class Level:
    """Speculative against plain decoding at one concurrency."""

    concurrency: int
    """The most requests in flight: the setting, or all of them if they are fewer."""
    plain: float | None
    speculating: float | None
    """Output tokens/s, like `plain`."""
    tokens_per_step: float | None
    speed_up: Ratio | None

    @property
    def verdict(self) -> Verdict:
        return speed_verdict(self.speed_up)


@dataclass(frozen=True)
class Curve:
    """The speed-up of one drafter, at one value of each other varied setting."""

    label: str
    levels: list[Level]
    """In order of concurrency. Empty if the speed-up is withheld."""
    scope: str = ""
    """What it was measured on, and so holds for."""

    @property
    def break_even(self) -> tuple[int, int] | None:
        """The last concurrency at which it pays, and the first from which it does not."""
        pays, fails = self._where("faster"), self._where("slower", "same")
        return (pays[-1], fails[0]) if pays and fails and pays[-1] < fails[0] else None

    @property
    def sentence(self) -> str:
        if not self.levels:
            return SPEED_UP_WITHHELD
        subject = f"Speculation ({self.label})"
        pays, fails = self._where("faster"), self._where("slower", "same")
        unknown = self._where("unknown")
        if not (pays or fails):
            return f"{subject}: the repeats cannot tell whether it pays at {_listed(unknown)}."
        if not (fails or unknown):
            return f"{subject} pays everywhere it was tried, at {_listed(pays)}."
        if not (pays or unknown):
            return f"{subject} pays nowhere it was tried, at {_listed(fails)}."
        doubt = f" The repeats cannot tell at {_listed(unknown)}." if unknown else ""
        if between := self.break_even:
            return (
                f"{subject} breaks even between {_listed(between)}: it pays at {between[0]:,}, "
                f"and no longer at {between[1]:,}.{doubt}"
            )
        found = (("pays", pays), ("does not pay", fails))
        facts = ", and ".join(f"{verb} at {_listed(where)}" for verb, where in found if where)
        return f"{subject} {facts}.{doubt} No break-even point can be named."

    def _where(self, *verdicts: Verdict) -> list[int]:
        return [level.concurrency for level in self.levels if level.verdict in verdicts]


def speed_up_curves(progress: Progress) -> list[Curve]:
    """The curves of an experiment that varies `concurrency`, and `speculate` from none.

    Each combination that speculates is measured against the plain one that is otherwise the same.
    """
    if not {"speculate", "concurrency"} <= progress.experiment.varied.keys():
        return []
    done = [outcome for outcome in progress.outcomes if outcome.finished]
    drafted = [outcome for outcome in done if speculates(outcome.finished[0])]
    undrafted = (outcome for outcome in done if not speculates(outcome.finished[0]))
    plain = {outcome.combination.label_without("speculate"): outcome for outcome in undrafted}
    pairs: dict[str, list[tuple[Outcome, Outcome]]] = defaultdict(list)
    for outcome in drafted:
        if baseline := plain.get(outcome.combination.label_without("speculate")):
            pairs[outcome.combination.label_without("concurrency")].append((baseline, outcome))
    return [_curve(label.replace("speculate=", ""), each) for label, each in pairs.items()]


def _curve(label: str, pairs: Sequence[tuple[Outcome, Outcome]]) -> Curve:
    scope = _scope([run for pair in pairs for outcome in pair for run in outcome.finished])
    if withholds_acceptance(pairs[0][1].finished[0]):
        return Curve(label, [], scope)
    # Settings beyond the number of requests are one load, so their repeats go together.
    loads: dict[int, list[tuple[Outcome, Outcome]]] = defaultdict(list)
    for pair in pairs:
        run = pair[1].finished[0]
        requests = (run.summary or {})["requests"]
        loads[min(run.config["concurrency"] or requests, requests)].append(pair)
    return Curve(label, [_level(load, loads[load]) for load in sorted(loads)], scope)


def _scope(runs: Sequence[RunInfo]) -> str:
    measured = "Measured for {model} on {hardware}, with {workload}.".format_map(subject_of(runs))
    workload = runs[0].config["workload"] or ""
    if workload == WORKLOAD:
        return f"{measured} {WORKLOAD_BIAS} Your own prompts may gain less."
    if is_synthetic(workload):
        return f"{measured} Its prompts are random tokens, which say little about real text."
    return f"{measured} Other prompts may gain more or less."


def _level(concurrency: int, pairs: Sequence[tuple[Outcome, Outcome]]) -> Level:
    plain = SPEED.values([run for baseline, _ in pairs for run in baseline.finished])
    runs = [run for _, outcome in pairs for run in outcome.finished]
    speeds, tokens = SPEED.values(runs), TOKENS_PER_STEP.values(runs)
    return Level(
        concurrency, typical(plain), typical(speeds), typical(tokens), ratio_of(plain, speeds)
    )


def _listed(levels: Sequence[int]) -> str:
    *others, last = (f"{level:,}" for level in levels)
    return f"concurrency {', '.join(others)} and {last}" if others else f"concurrency {last}"


def speed_up_table(curve: Curve) -> list[list[str]]:
    """A header, then a row for each concurrency."""
    header = ["Concurrency", "Plain tokens/s", "Speculating", "Tokens per step"]
    rows = (
        [
            f"{level.concurrency:,}",
            *map(format_number, (level.plain, level.speculating, level.tokens_per_step)),
            ratio_text(level.speed_up) if level.speed_up else MISSING,
            _PAYS[level.verdict],
        ]
        for level in curve.levels
    )
    return [[*header, f"Speed-up ({CONFIDENCE:.0%} interval)", "Pays"], *rows]


def curve_document(curve: Curve) -> dict[str, Any]:
    return {
        "label": curve.label,
        "sentence": curve.sentence,
        "scope": curve.scope,
        "break_even": curve.break_even,
        "levels": [asdict(level) | {"verdict": level.verdict} for level in curve.levels],
    }
