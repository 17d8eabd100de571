"""`stepscope preview`: what `run` would do with the same settings."""

import argparse
from dataclasses import asdict
from typing import Any

import numpy as np

from stepscope.cli.output import DONE, complain, print_json, print_table, printable
from stepscope.config import RunConfig
from stepscope.config.flags import config_from
from stepscope.config.groups import TORCHRUN
from stepscope.formatting import MISSING, format_bytes, format_number, one_line
from stepscope.workloads.preview.prediction import Prediction
from stepscope.workloads.preview.preview import Glimpse, Preview, preview
from stepscope.workloads.preview.wording import (
    NO_PREDICTION,
    amounts,
    cache_line,
    headline,
    smallest_split_line,
    smallest_splits_title,
    too_long_line,
)

QUANTILES = {"min": 0, "p50": 0.5, "p90": 0.9, "max": 1}
TEXT_WIDTH = 60


def execute(args: argparse.Namespace) -> int:
    config = config_from(args)
    preview_on = _torchrun_worker if config.device == TORCHRUN else _own_device
    seen = preview_on(config, args.download)
    if args.json:
        print_json(_document(seen))
    else:
        _print(seen)
    return DONE


def _own_device(config: RunConfig, download: bool) -> Preview:
    # Only torch knows the devices. It is slow to load, and --help does without it.
    import torch

    from stepscope.engine.devices import open_device
    from stepscope.engine.gpus import choose_device

    name, fallback = choose_device(config.device)
    if fallback:
        complain(fallback)
    device = open_device(name)
    free_bytes, gpus = device.memory()[1], None
    if device.is_gpu:
        config = config.changed(dtype=config.dtype or device.default_dtype)
        gpus = torch.cuda.device_count() - device.torch.index
    return preview(config, free_bytes, device.is_gpu, download, gpus)


def _torchrun_worker(config: RunConfig, download: bool) -> Preview:
    from stepscope.store import open_store
    from stepscope.worker.routing import torchrun_worker

    worker = torchrun_worker(open_store().workers.alive(), config.ranks)
    return preview(config, worker.memory_free_bytes, worker.gpus > 0, download)


def _spread(lengths: list[int]) -> dict[str, int]:
    values = np.quantile(lengths, list(QUANTILES.values()), method="inverted_cdf")
    return {**dict(zip(QUANTILES, map(int, values), strict=True)), "total": sum(lengths)}


def _document(seen: Preview) -> dict[str, Any]:
    fit = seen.fit
    derived = ("kv_bytes", "state_bytes", "fits")
    return asdict(seen) | {
        "requests": seen.requests,
        "prompt_tokens": _spread(seen.prompt_tokens),
        "output_tokens": _spread(seen.output_tokens),
        "first": [glimpse._asdict() for glimpse in seen.first],
        "fit": fit and asdict(fit) | {name: getattr(fit, name) for name in derived},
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
        print(NO_PREDICTION, "--download fetches it.")


def _row(glimpse: Glimpse) -> list[object]:
    request, arrival_s, prompt_tokens, max_tokens, text = glimpse
    excerpt = one_line(text or MISSING, TEXT_WIDTH)
    return [request, format_number(arrival_s), f"{prompt_tokens:,}", f"{max_tokens:,}", excerpt]


def _fit_lines(fit: Prediction) -> list[str]:
    sizes = " ".join(f"{name}: {amount}." for name, amount in amounts(fit).items())
    verdict = fit.problem or f"Fits in the {format_bytes(fit.free_bytes)} that is free."
    advice = [f"  {smallest_split_line(each)}" for each in fit.smallest_splits]
    return [sizes, cache_line(fit), verdict, *(advice and [smallest_splits_title(fit), *advice])]
