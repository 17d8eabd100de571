"""The job of a served run, whose requests come from clients."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from stepscope.access import Access
from stepscope.analysis.naming import short_model_name
from stepscope.config import RunConfig
from stepscope.config.requests.output import DEFAULT_MAX_TOKENS
from stepscope.models.loading.checkpoint import Checkpoint
from stepscope.scheduler.cache_plan import CachePlan
from stepscope.scheduler.sizing import RequestSize
from stepscope.serving.clients import Clients
from stepscope.serving.defaults import default_sampling
from stepscope.serving.intake import Intake
from stepscope.serving.link import LinkToApi, Ready
from stepscope.serving.sinks import Private, Relay
from stepscope.worker.jobs.run import RunJob
from stepscope_storage.catalog.records import RunInfo
from stepscope_storage.run_file.rows import RunSetup
from stepscope_storage.store import Store

# A recurrent model has no limit, and every row of the batch has a table of the full length.
MAX_DEFAULT_LENGTH = 2**17


@dataclass(frozen=True)
class Endpoint:
    link: LinkToApi
    access: Access
    model_name: str
    on_ready: Callable[[], None]
    url: str


class AsLongAsFits(RequestSize):
    """A request that is never too long for the cache: it takes what there is."""

    @property
    def fewest_tokens(self) -> int:
        return self.prompt_tokens + 1


@dataclass(frozen=True)
class UnknownRequests:
    config: RunConfig
    checkpoint: Checkpoint
    clients: Clients
    processes_logits = True

    @property
    def has_images(self) -> bool:
        return self.checkpoint.vision is not None and self.config.ranks == 1

    @property
    def sizes(self) -> list[RequestSize]:
        """A full batch of the longest requests. A CPU shares its memory, so there only one is."""
        length = self.config.max_length or min(
            self.checkpoint.model_config.max_positions, MAX_DEFAULT_LENGTH
        )
        longest = AsLongAsFits(1, length - 1)
        other = RequestSize(1, DEFAULT_MAX_TOKENS - 1) if self.config.device == "cpu" else longest
        return [longest, *[other] * (self.config.max_batch - 1)]

    def values_of(self, setting: str) -> list[Any]:
        return [getattr(self.config, setting)]

    def arrivals(self, plan: CachePlan) -> Clients:
        self.clients.open(Intake(self.config, self.checkpoint, plan))
        return self.clients


class ServedJob(RunJob):
    poll_s = 1.0  # all that an idle server does

    def __init__(self, endpoint: Endpoint, store: Store, run: RunInfo, config: RunConfig) -> None:
        super().__init__(store, run, config)
        self._endpoint, self._clients = endpoint, Clients(endpoint.link)
        record = Private(self.sink) if config.private else self.sink
        self.sink = Relay(endpoint.link, record, self._clients.cached_blocks)

    def _read_requests(self, config: RunConfig, checkpoint: Checkpoint) -> UnknownRequests:
        self._tokenizer = checkpoint.tokenizer
        self._demand = UnknownRequests(config, checkpoint, self._clients)
        return self._demand

    def begin(self, setup: RunSetup | None, environment: dict[str, Any]) -> None:
        assert setup
        endpoint, config = self._endpoint, self._demand.config
        sampling = default_sampling(config, self._demand.checkpoint)
        super().begin(setup, environment | {"api_url": endpoint.url, "default_sampling": sampling})
        with_a_block = setup.blocks // setup.tables or setup.max_batch
        ready = Ready(
            access=endpoint.access,
            model_names=[endpoint.model_name, config.model, short_model_name(config.model)],
            max_length=setup.max_length,
            max_requests=min(setup.max_batch, with_a_block) + config.max_queue,
            prefix_cache=config.prefix_cache,
            tokenizer=self._tokenizer,
            takes_images=self._demand.has_images,
        )
        endpoint.link.send(ready)
        endpoint.on_ready()

    def cancel(self) -> None:
        super().cancel()
        self._clients.close()
