"""A preview, as text or as JSON."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import numpy as np

from stepscope.cache_costs import HEADS, cost_rows
from stepscope.cli.output import print_table, printable
from stepscope.formatting import MISSING, format_bytes, format_number, one_line
from stepscope.workloads.preview import wording
from stepscope.workloads.preview.prediction import Prediction
from stepscope.workloads.preview.preview import Preview, RequestPreview

QUANTILES = {"min": 0, "p50": 0.5, "p90": 0.9, "max": 1}
TEXT_WIDTH = 60


def _quantiles(lengths: list[int]) -> dict[str, int]:
    values = np.quantile(lengths, list(QUANTILES.values()), method="inverted_cdf")
    return {**dict(zip(QUANTILES, map(int, values), strict=True)), "total": sum(lengths)}


def preview_json(preview: Preview) -> dict[str, Any]:
    fit = preview.fit
    derived = ("kv_bytes", "state_bytes", "fits")
    return asdict(preview) | {
        "requests": preview.requests,
        "prompt_tokens": _quantiles(preview.prompt_tokens),
        "output_tokens": _quantiles(preview.output_tokens),
        "first": [request._asdict() for request in preview.first],
        "fit": fit and asdict(fit) | {name: getattr(fit, name) for name in derived},
    }


def print_preview(preview: Preview) -> None:
    print(printable("\n".join([wording.headline(preview), *preview.notes])), end="\n\n")
    lengths = {
        "prompt": _quantiles(preview.prompt_tokens),
        "answer": _quantiles(preview.output_tokens),
    }
    print_table(
        ([name, *(f"{n:,}" for n in quantiles.values())] for name, quantiles in lengths.items()),
        ["tokens", *lengths["prompt"]],
    )
    print()
    print_table(map(_row, preview.first), ["request", "arrives, s", "prompt", "answer", "text"])
    print()
    if preview.fit:
        if cost := preview.fit.longest_by_layer:
            print(f"{wording.BY_LAYER}:")
            print_table(cost_rows(cost.groups, cost.state_bytes), HEADS)
            print()
        warnings = wording.too_long_line(preview), wording.cut_short_line(preview)
        lines = filter(None, [*_fit_lines(preview.fit), *warnings])
        print(printable("\n".join(lines)))
    else:
        print(wording.NO_PREDICTION, "--download fetches it.")


def _row(request: RequestPreview) -> list[object]:
    index, arrival_s, prompt_tokens, max_tokens, text = request
    excerpt = one_line(text or MISSING, TEXT_WIDTH)
    return [index, format_number(arrival_s), f"{prompt_tokens:,}", f"{max_tokens:,}", excerpt]


def _fit_lines(fit: Prediction) -> Iterator[str]:
    yield " ".join(f"{name}: {amount}." for name, amount in wording.amounts(fit).items())
    yield wording.cache_line(fit)
    yield fit.problem or f"Fits in the {format_bytes(fit.free_bytes)} that is free."
    if fit.smallest_splits:
        yield wording.smallest_splits_title(fit)
        yield from (f"  {wording.smallest_split_line(each)}" for each in fit.smallest_splits)
