"""How the repeats of a side fared against SLOs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from stepscope.analysis.comparison.sides import Side
from stepscope.analysis.http.environment import lists_every_request
from stepscope.analysis.latency.objectives import SloReport, judge
from stepscope.analysis.latency.slo_wording import standing_text
from stepscope.config.slo import Slo
from stepscope_storage.catalog.records import RunInfo
from stepscope_storage.store import Store


@dataclass(frozen=True)
class Attainment:
    reports: list[SloReport]
    """One for each run that counts."""
    left_out: int
    """Repeats that failed or were cancelled. Leaving them out must not improve the verdict."""

    @property
    def runs(self) -> int:
        return len(self.reports) + self.left_out

    @property
    def unfinished(self) -> int:
        return self.runs - sum(report.finished for report in self.reports)

    @property
    def met(self) -> bool:
        return not self.unfinished and all(report.met for report in self.reports)

    @property
    def standing(self) -> str:
        return standing_text(sum(report.met for report in self.reports), self.runs)

    def measured_ms(self, slo: Slo) -> list[float]:
        results = (each for report in self.reports for each in report.results)
        values = (each.measured_ms for each in results if each.slo == str(slo))
        return [value for value in values if value is not None]

    def meeting(self, slo: Slo) -> int:
        """How many runs finished and met it."""
        results = (each for report in self.reports if report.finished for each in report.results)
        return sum(each.met for each in results if each.slo == str(slo))

    def document(self, slos: Sequence[Slo]) -> dict[str, Any]:
        results = [
            {
                "slo": str(slo),
                "measured_ms": self.measured_ms(slo),
                "limit_ms": slo.limit_ms,
                "met": self.meeting(slo) == self.runs,
            }
            for slo in slos
        ]
        return {"met": self.met, "unfinished_runs": self.unfinished, "results": results}


def why_unjudged(store: Store, sides: Sequence[Side]) -> str | None:
    for side in sides:
        if not all(lists_every_request(run, store.reader(run.id)) for run in side.runs):
            return (
                f"No SLO can be judged, since the file of {side.label} does not list every request."
            )
    return None


def attainment_of(store: Store, side: Side, slos: Sequence[Slo]) -> Attainment:
    def report(run: RunInfo) -> SloReport:
        finished, duration_s = run.status == "finished", (run.summary or {}).get("duration_s")
        return judge(store.reader(run.id), slos, finished=finished, duration_s=duration_s)

    return Attainment(
        list(map(report, side.runs)),
        left_out=sum(each.reason in ("failed", "cancelled") for each in side.left_out),
    )


def with_goodput(side: Side, attainment: Attainment) -> Side:
    """The side with its goodput under these SLOs, in place of that under each run's own."""
    runs = (
        run._replace(summary=run.summary and run.summary | {"goodput_per_s": report.goodput_per_s})
        for run, report in zip(side.runs, attainment.reports, strict=True)
    )
    return replace(side, runs=tuple(runs))
