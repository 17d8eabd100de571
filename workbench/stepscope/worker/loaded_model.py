"""The model that a worker keeps loaded between runs."""

from collections.abc import Callable, Hashable
from functools import partial

import torch

from stepscope.config import RunConfig
from stepscope.engine.devices import Device
from stepscope.engine.warm_prefix import CachedBlocks
from stepscope.models import hub
from stepscope.models.checkpoint import Checkpoint, open_checkpoint
from stepscope.models.decoder import Decoder
from stepscope.models.weights import load_decoder, random_decoder


class LoadedModel:
    """A checkpoint on a device. Its weights load on first use, after the run has been checked."""

    def __init__(self, config: RunConfig, device: Device) -> None:
        self.checkpoint: Checkpoint = open_checkpoint(config)
        self.decoder: Decoder | None = None
        self.cached_blocks: CachedBlocks | None = None
        """What its last run left in the prefix cache."""
        self._config, self._device = config, device
        self._identity = _identity(config)

    def serves(self, config: RunConfig) -> bool:
        return _identity(config) == self._identity

    def load(self, report: Callable[[str, float], None]) -> Decoder:
        if self.decoder is None:
            checkpoint, loading = self.checkpoint, partial(report, "Loading the weights")
            place = self._device.torch, getattr(torch, str(self._config.dtype))
            if checkpoint.folder is None or self._config.random_weights:
                self.decoder = random_decoder(checkpoint, *place, loading)
            else:
                downloading = partial(report, "Downloading the weights")
                files = hub.fetch_weights(checkpoint.model, checkpoint.folder, downloading)
                self.decoder = load_decoder(checkpoint, files, *place, loading)
            self._identity = _identity(self._config)
        return self.decoder


def _identity(config: RunConfig) -> Hashable:
    """Includes the files' times, because a user may save new weights into the same folder."""
    folder = hub.local_folder(config.model)
    files = sorted(folder.glob("*.*")) if folder else []
    stamps = tuple((file, file.stat().st_mtime_ns) for file in files if file.exists())
    return config.model, config.random_weights, config.device, config.dtype, stamps
