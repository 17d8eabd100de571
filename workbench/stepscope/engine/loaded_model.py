"""The model that a worker keeps loaded between runs."""

from collections.abc import Callable, Hashable
from functools import partial
from pathlib import Path

import torch

from stepscope.config import RunConfig
from stepscope.engine.devices import Device
from stepscope.engine.warm_prefix import CachedBlocks
from stepscope.models.decoder import Decoder
from stepscope.models.loading import hub
from stepscope.models.loading.checkpoint import Checkpoint, open_checkpoint
from stepscope.models.loading.weights import load_layers, weight_files
from stepscope.models.model_config import ModelConfig
from stepscope.models.sharding import Shard
from stepscope.models.transformers_backend.decoder import TransformersDecoder

Report = Callable[[str, float | None], None]


class LoadedModel:
    """A checkpoint on a device. Its weights load on first use, after the run has been checked.

    For a sharded model, this is rank 0's shard.
    """

    def __init__(self, config: RunConfig, device: Device, report: Report) -> None:
        self.checkpoint: Checkpoint = open_checkpoint(config, partial(report, "Reading the model"))
        self.decoder: Decoder | None = None
        self.cached_blocks: CachedBlocks | None = None
        """The prefix cache that its last run left."""
        self.shard = Shard.of(config)
        self._config, self._device = config, device
        self._identity = _identity(config, self.checkpoint.folder)

    @property
    def model_config(self) -> ModelConfig:
        return (self.decoder or self.checkpoint).model_config

    @property
    def weight_bytes(self) -> int:
        return self.model_config.weight_bytes(self._config.dtype or "float32", self.shard)

    def serves(self, config: RunConfig) -> bool:
        return _identity(config, hub.local_folder(config.model)) == self._identity

    def load(self, report: Report, on_download: Callable[[], None] = lambda: None) -> Decoder:
        """`on_download` is called once the files are here, if they are about to be read."""
        if self.decoder is None:
            checkpoint, random = self.checkpoint, self._config.random_weights
            files = weight_files(checkpoint, random, partial(report, "Downloading the weights"))
            on_download()
            loading = partial(report, "Loading the weights")
            placement = self._device.torch, getattr(torch, str(self._config.dtype))
            loading(0.0)
            if checkpoint.vision and self.shard.ranks == 1:
                checkpoint.vision.load(random, *placement)
            if checkpoint.model_config.transformers_backend:
                self.decoder = TransformersDecoder(checkpoint, random, *placement)
            else:
                self.decoder = load_layers(checkpoint, files, *placement, loading, self.shard)
            self._identity = _identity(self._config, checkpoint.folder)
        return self.decoder


def _identity(config: RunConfig, folder: Path | None) -> Hashable:
    """Identifies a model by its files, not its name: a branch and its commit are one model,
    and a user may save new weights into the same folder."""
    files = sorted(folder.resolve().glob("*.*")) if folder else []
    stamps = tuple((file, file.stat().st_mtime_ns) for file in files if file.exists())
    placement = config.device, config.dtype, config.quantize, config.tp, config.pp, config.ep
    # A snapshot that is given as a folder has no revision in its runs' records.
    return stamps or config.model, hub.is_folder(config.model), config.random_weights, placement
