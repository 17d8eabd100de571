"""The views that panels are given: the run, its reader and a cache of reads.

A panel that needs steps takes a RunView. One that takes a RequestsView shows any kind of run.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, Self, TypeVar, TypeVarTuple, cast

from stepscope.config import RunConfig
from stepscope.config.stored import known_config
from stepscope.store import open_store
from stepscope.ui.widgets.address import chosen
from stepscope_storage.catalog.records import RunInfo
from stepscope_storage.run_file.reader import RunReader
from stepscope_storage.run_file.rows import RunSetup
from stepscope_storage.store import Store

Arguments = TypeVarTuple("Arguments")
Result = TypeVar("Result")


@dataclass(frozen=True)
class RequestsView:
    """A run with requests to show, as it is at this refresh."""

    run: RunInfo
    reader: RunReader

    @property
    def live(self) -> bool:
        return not self.run.ended

    @property
    def one_prompt(self) -> bool:
        """A workload's size is known only once it has ended."""
        typed = len(self.config.prompts) + len(self.config.requests)
        recorded = (self.run.summary or {}).get("requests")
        return self.run.kind not in ("served", "imported") and (recorded or typed) == 1

    @cached_property
    def config(self) -> RunConfig:
        return known_config(self.run)

    @contextmanager
    def connected(self) -> Iterator[Self]:
        """A view that holds one connection open, for many small reads of a live run."""
        with self.reader.connected() as reader:
            yield replace(self, reader=reader)

    def read(
        self, query: Callable[[RunReader, *Arguments], Result], *arguments: *Arguments
    ) -> Result:
        """`query(reader, *arguments)`. An ended run's result is cached, so do not change it."""
        if self.live:
            return query(self.reader, *arguments)
        return cast(Result, _cached(query, self.reader, *arguments))


@dataclass(frozen=True)
class RunView(RequestsView):
    """A run that has made at least one step."""

    setup: RunSetup
    steps: int

    @property
    def step(self) -> int:
        """The step that the user selected, or else the latest of the replica that is shown."""
        selected = chosen("step")
        return (
            self.steps_of(self.replica)[-1] if selected is None else min(selected, self.steps - 1)
        )

    @cached_property
    def replicas(self) -> dict[int, range]:
        return self.read(RunReader.replicas) if self.config.replicas > 1 else {}

    @property
    def replica(self) -> int | None:
        """That of the selected step, or else the selected one, or the first."""
        if (step := chosen("step")) is not None:
            return self.replica_at(step)
        selected = chosen("replica")
        return selected if selected in self.replicas else min(self.replicas, default=None)

    def replica_at(self, step: int) -> int | None:
        return max((n for n, own in self.replicas.items() if own.start <= step), default=None)

    def steps_of(self, replica: int | None) -> range:
        everything = range(self.steps)
        return everything if replica is None else self.replicas.get(replica, everything)


@lru_cache(maxsize=64)
def _cached(query: Callable[..., Any], *arguments: Any) -> Any:
    return query(*arguments)


@lru_cache(maxsize=16)
def _reader(store: Store, run_id: str) -> RunReader:
    """One reader for each run across refreshes, since `_cached` is keyed by it."""
    return store.reader(run_id)


def view_of(run: RunInfo) -> RequestsView | None:
    """The view as of now. None until the run's first step or, over HTTP, until it has begun."""
    reader = _reader(open_store(), run.id)
    if run.over_http:
        return RequestsView(run, reader) if run.began and reader.check_file() else None
    steps = reader.step_count()
    return RunView(run, reader, run.setup, steps) if run.setup and steps else None
