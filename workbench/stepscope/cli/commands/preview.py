"""`stepscope preview`: what `run` would do with the same settings."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING

from stepscope.cli.output import DONE, add_json_flag, complain, print_json
from stepscope.config import RunConfig
from stepscope.config.flags import add_settings, config_from
from stepscope.config.groups import TORCHRUN
from stepscope.config.remote import RemoteSettings

if TYPE_CHECKING:
    from stepscope.workloads.preview.preview import Preview


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings(parser, without=RemoteSettings.model_fields)
    add_json_flag(parser)
    parser.add_argument(
        "--download",
        action="store_true",
        help="Fetch the model's config and tokenizer if they are not here yet; never its weights.",
    )


def execute(args: argparse.Namespace) -> int:
    from stepscope.cli.views.preview import preview_json, print_preview

    config = config_from(args)
    preview_on = _on_torchrun_worker if config.device == TORCHRUN else _on_local_device
    preview_on = _on_simulated_device if config.simulate else preview_on
    result = preview_on(config, args.download)
    if args.json:
        print_json(preview_json(result))
    else:
        print_preview(result)
    return DONE


def _on_local_device(config: RunConfig, download: bool) -> Preview:
    import torch

    from stepscope.engine.devices import open_device
    from stepscope.engine.gpus import choose_device
    from stepscope.workloads.preview.preview import preview

    name, fallback = choose_device(config.device)
    if fallback:
        complain(fallback)
    device = open_device(name)
    free_bytes, gpus = device.memory()[1], None
    if device.is_gpu:
        config = config.changed(dtype=config.dtype or device.default_dtype)
        gpus = torch.cuda.device_count() - device.torch.index
    return preview(config, free_bytes, device.is_gpu, download, gpus)


def _on_torchrun_worker(config: RunConfig, download: bool) -> Preview:
    from stepscope.store import open_store
    from stepscope.worker.routing import torchrun_worker
    from stepscope.workloads.preview.preview import preview

    worker = torchrun_worker(open_store().workers.alive(), config.ranks)
    return preview(config, worker.memory_free_bytes, worker.gpus > 0, download)


def _on_simulated_device(config: RunConfig, download: bool) -> Preview:
    from stepscope.simulation.profile import open_profile
    from stepscope.workloads.preview.preview import preview

    profile = open_profile(str(config.simulate))
    return preview(config, profile.free_bytes, profile.is_gpu, download)
