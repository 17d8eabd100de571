"""A comparison as `stepscope compare --json` prints it."""

from dataclasses import asdict
from typing import Any

from stepscope.analysis.comparison.comparison import Comparison
from stepscope.analysis.comparison.ratio import Ratio, speed_verdict
from stepscope.analysis.comparison.subject import subject_of
from stepscope.analysis.comparison.wording import sentences
from stepscope.analysis.results import SPEED


def comparison_document(comparison: Comparison) -> dict[str, Any]:
    ratios = (speed.ratio for speed in comparison.measurements[SPEED][1:])
    speeds = [{"verdict": speed_verdict(ratio), **_ratio_fields(ratio)} for ratio in ratios]
    qualities = [asdict(each) if each else None for each in comparison.quality]
    return {
        "sentences": sentences(comparison),
        "sides": [
            {
                "label": side.label,
                "reference": side.reference,
                "runs": [run.id for run in side.runs],
                "pending": [run.id for run in side.pending],
                "left_out": list(map(asdict, side.left_out)),
                **subject_of(side.runs),
                "speed": speed,
                "quality": quality,
            }
            for side, speed, quality in zip(
                comparison.sides, [None, *speeds], [None, *qualities], strict=True
            )
        ],
        "settings": comparison.settings,
        "warnings": comparison.warnings,
        "speed": speeds[0],
        "quality": qualities[0],
        "results": {
            result.key: [{"values": side.values, **_ratio_fields(side.ratio)} for side in each]
            for result, each in comparison.measurements.items()
        },
        "outputs": {
            "identical": comparison.identical,
            "differences": list(map(asdict, comparison.differences)),
        },
    }


def _ratio_fields(ratio: Ratio | None) -> dict[str, Any]:
    return {"ratio": ratio and ratio.value, "interval": ratio and ratio.interval}
