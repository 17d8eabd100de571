"""An experiment's results, as text or as JSON."""

from stepscope.analysis.comparison.wording import outputs_sentence
from stepscope.cli.output import print_json, print_table, printable
from stepscope.cli.views.comparison import print_conclusions, print_quality, print_warnings
from stepscope.experiments.break_even import Curve, speed_up_table
from stepscope.experiments.conclusions import Conclusions
from stepscope.experiments.context_length import context_table
from stepscope.experiments.load_curve import load_table
from stepscope.experiments.progress import Progress
from stepscope.experiments.quantization import cost_table, varies_quantization
from stepscope.experiments.results import outcomes_table
from stepscope_storage.store import Store


def print_experiment(store: Store, progress: Progress, as_json: bool) -> None:
    found = Conclusions.of(store, progress)
    if as_json:
        print_json(found.document)
        return
    comparison, curves, contexts, loads = (
        found.comparison,
        found.speed_ups,
        found.contexts,
        found.loads,
    )
    print(f"Experiment {progress.experiment.id}. {progress.standing}.")
    print(printable(f"On {progress.models}."), end="\n\n")
    print_table(context_table(contexts) if contexts else outcomes_table(progress))
    for error in progress.errors:
        print(printable(f"Could not run {error}"))
    for curve in curves:
        _print_curve(curve)
    for load in loads:
        print(printable(f"\n{load.sentence}"))
        print_table(load_table(load))
    if comparison and (curves or loads):
        print(printable(f"\n{outputs_sentence(comparison)}"))
        print_warnings(comparison)
    elif comparison:
        print()
        print_conclusions(comparison)
    if comparison and varies_quantization(progress.experiment):
        print()
        print_table(cost_table(comparison))
    elif comparison:
        print_quality(comparison)


def _print_curve(curve: Curve) -> None:
    print(printable(f"\n{curve.sentence}"))
    print(printable(curve.scope))
    if curve.levels:
        print_table(speed_up_table(curve))
