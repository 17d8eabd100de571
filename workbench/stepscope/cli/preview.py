"""`stepscope preview`: what `run` would do with the same settings."""

import argparse
from dataclasses import asdict
from typing import Any

import numpy as np

from stepscope.analysis.preview_text import cache_line, headline, too_long_line
from stepscope.analysis.units import MISSING, format_bytes, format_number
from stepscope.cli.flags import add_settings, config_from
from stepscope.cli.output import DONE, add_json_flag, one_line, print_json, print_table, printable
from stepscope.workloads.preview import Glimpse, Prediction, Preview, preview

QUANTILES = {"min": 0, "p50": 0.5, "p90": 0.9, "max": 1}
TEXT_WIDTH = 60


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings(parser)
    add_json_flag(parser)
    parser.add_argument(
        "--download",
        action="store_true",
        help="Fetch the model's config and tokenizer if they are not here yet; never its weights.",
    )


def execute(args: argparse.Namespace) -> int:
    config = config_from(args)

    # Only torch knows the devices. It is slow to load, and --help does without it.
    from stepscope.engine.devices import full_device_name, open_device

    device = open_device(full_device_name(config.device))
    _, free_bytes = device.memory()
    seen = preview(config, free_bytes, device.is_gpu, args.download)
    if args.json:
        print_json(_document(seen))
    else:
        _print(seen)
    return DONE


def _spread(lengths: list[int]) -> dict[str, int]:
    values = np.quantile(lengths, list(QUANTILES.values()), method="inverted_cdf")
    return {**dict(zip(QUANTILES, map(int, values), strict=True)), "total": sum(lengths)}


def _document(seen: Preview) -> dict[str, Any]:
    fit = seen.fit
    return asdict(seen) | {
        "requests": seen.requests,
        "prompt_tokens": _spread(seen.prompt_tokens),
        "output_tokens": _spread(seen.output_tokens),
        "first": [glimpse._asdict() for glimpse in seen.first],
        "fit": fit and asdict(fit) | {"kv_bytes": fit.kv_bytes, "fits": fit.fits},
    }


def _print(seen: Preview) -> None:
    print(printable("\n".join([headline(seen), *seen.notes])), end="\n\n")
    spreads = {"prompt": _spread(seen.prompt_tokens), "answer": _spread(seen.output_tokens)}
    print_table(
        ([name, *(f"{n:,}" for n in spread.values())] for name, spread in spreads.items()),
        ["tokens", *spreads["prompt"]],
    )
    print()
    print_table(map(_row, seen.first), ["request", "arrives, s", "prompt", "answer", "text"])
    print()
    if seen.fit:
        print(printable("\n".join(filter(None, [*_fit_lines(seen.fit), too_long_line(seen)]))))
    else:
        print("The model is not here yet. Add --download to fetch its config and predict the fit.")


def _row(glimpse: Glimpse) -> list[object]:
    request, arrival_s, prompt_tokens, max_tokens, text = glimpse
    excerpt = one_line(text or MISSING, TEXT_WIDTH)
    return [request, format_number(arrival_s), f"{prompt_tokens:,}", f"{max_tokens:,}", excerpt]


def _fit_lines(fit: Prediction) -> list[str]:
    sizes = f"KV cache {format_bytes(fit.kv_bytes)}, weights {format_bytes(fit.weight_bytes)}."
    verdict = fit.problem or f"Fits in the {format_bytes(fit.free_bytes)} that is free."
    return [sizes, cache_line(fit), verdict]
