"""Where a run's model lives: on the worker's own device, or spread over ranks."""

from collections import Counter
from contextlib import suppress
from functools import partial

from stepscope.config import RunConfig
from stepscope.engine.devices import Device
from stepscope.engine.loaded_model import LoadedModel, Report
from stepscope.engine.other_ranks import OtherRanks
from stepscope.errors import RunError
from stepscope.models.decoder import Decoder, NativeDecoder
from stepscope.parallel import leader
from stepscope.parallel.messages import Status
from stepscope.parallel.world import World


def fullest_free_bytes(ranks: list[Status]) -> int:
    """Ranks on one CPU share its memory."""
    sharing = Counter((rank.host, rank.device) for rank in ranks)
    return min(rank.free_bytes // sharing[rank.host, rank.device] for rank in ranks)


class Placement:
    """A model on one device, for one run."""

    def __init__(self, config: RunConfig, model: LoadedModel, device: Device) -> None:
        self._config, self._model, self._device = config, model, device
        self.devices: list[str] = []
        """Each rank's device, if there are several ranks."""

    def free_bytes(self) -> int:
        """What the fullest rank will have left once the weights are on it."""
        return self._device.memory()[1] - self._bytes_to_load

    def load(self, report: Report) -> tuple[Decoder, OtherRanks]:
        return self._model.load(report), OtherRanks()

    def close(self) -> None:
        pass

    @property
    def _bytes_to_load(self) -> int:
        return 0 if self._model.decoder else self._model.weight_bytes


class ShardedPlacement(Placement):
    """The other ranks keep their weights for as long as rank 0 keeps its own."""

    def __init__(self, config: RunConfig, model: LoadedModel, world: World) -> None:
        super().__init__(config, model, world.device)
        self._world = world
        leader.release(world, weights_too=model.decoder is None)
        self._ranks = leader.statuses(world)
        several_hosts = len({rank.host for rank in self._ranks}) > 1
        self.devices = [
            f"{rank.device} on {rank.host}" if several_hosts else rank.device
            for rank in self._ranks
        ]

    def free_bytes(self) -> int:
        return fullest_free_bytes(self._ranks) - self._bytes_to_load

    def load(self, report: Report) -> tuple[Decoder, OtherRanks]:
        world, model = self._world, self._model
        announce = partial(leader.announce, world, self._config, model.checkpoint.revision)
        if model.decoder:
            announce(keep_weights=True)
        try:
            own = model.load(report, on_download=partial(announce, keep_weights=False))
            leader.await_loads(world, partial(report, "Waiting for the other ranks", None))
        except BaseException:
            model.decoder = None
            raise
        assert isinstance(own, NativeDecoder)
        decoder = leader.ShardedDecoder(world, own, self._config.sp)
        return decoder, decoder

    def close(self) -> None:
        if self._world.alive:
            with suppress(RunError):  # the run is whole, and the next will start new ranks
                leader.release(self._world, weights_too=self._model.decoder is None)
