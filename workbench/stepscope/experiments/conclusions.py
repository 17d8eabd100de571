"""All that an experiment's runs show: their comparison, and whichever curves its grid draws."""

from dataclasses import dataclass
from typing import Any, Self

from stepscope.analysis.comparison.comparison import Comparison, compare
from stepscope.analysis.comparison.document import comparison_document
from stepscope.analysis.comparison.sides import MAX_SIDES
from stepscope.experiments.break_even import Curve, curve_document, speed_up_curves
from stepscope.experiments.context_length import ContextCurve, context_curves
from stepscope.experiments.load_curve import LoadCurve, load_curves, load_document
from stepscope.experiments.progress import Progress
from stepscope.experiments.results import experiment_document
from stepscope.experiments.sides import combination_sides
from stepscope_storage.store import Store


@dataclass(frozen=True)
class Conclusions:
    progress: Progress
    comparison: Comparison | None
    speed_ups: list[Curve]
    contexts: list[ContextCurve]
    loads: list[LoadCurve]

    @classmethod
    def of(cls, store: Store, progress: Progress) -> Self:
        sides = combination_sides(progress)
        comparison = compare(store, sides) if 2 <= len(sides) <= MAX_SIDES else None
        curves = speed_up_curves(progress), context_curves(progress), load_curves(store, progress)
        return cls(progress, comparison, *curves)

    @property
    def document(self) -> dict[str, Any]:
        """As `stepscope sweep --json` prints it."""
        return experiment_document(self.progress) | {
            "comparison": self.comparison and comparison_document(self.comparison),
            "speculation": list(map(curve_document, self.speed_ups)),
            "context": {c.label: [point._asdict() for point in c.points] for c in self.contexts},
            "load": list(map(load_document, self.loads)),
        }
