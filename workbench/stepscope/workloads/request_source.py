"""The engine's interface to its requests, which come from a workload or a server's clients."""

from collections.abc import Iterable, Sequence
from typing import Any, Protocol

from stepscope.scheduler.block_pool import BlockPool
from stepscope.scheduler.cache_plan import CachePlan
from stepscope.scheduler.sizing import RequestSize
from stepscope.workloads.prepared import PreparedRequest


class RequestSource(Protocol):
    """One run's requests as they come. Times are on the run's clock."""

    all_rejected: str | None
    """The message, if no request fits."""
    continues_after_failure: bool
    """Whether the run goes on after a request has failed."""

    def watch(self, pool: BlockPool) -> None:
        """Called once, before any request: a server's clients can ask about the prefix cache."""

    def due(self, now_s: float) -> list[PreparedRequest]:
        """The requests to send now, rejected ones included, in order of arrival."""

    def withdrawn(self) -> Iterable[int]:
        """The requests that nobody waits for any more. They may have ended already."""

    def wait(self, now_s: float) -> bool:
        """Idle until a request may be due or the run may be cancelled. False if none will come."""

    def ended(self, index: int, text: str, now_s: float) -> None:
        """Called for every request that ends, however it does."""

    def drain(self) -> list[PreparedRequest]:
        """Remove and return the requests that were never sent, in input order."""


class ExpectedRequests(Protocol):
    """The requests that a run must be ready for, known before its cache is sized."""

    @property
    def sizes(self) -> Sequence[RequestSize]: ...

    @property
    def has_images(self) -> bool: ...

    @property
    def processes_logits(self) -> bool:
        """Whether any may have a penalty, a bias or a grammar."""

    def values_of(self, setting: str) -> list[Any]:
        """The values that an output setting will take."""

    def arrivals(self, plan: CachePlan) -> RequestSource: ...
