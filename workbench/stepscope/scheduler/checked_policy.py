"""Between the scheduler and a policy: shows it read-only requests, and checks its answers."""

from bisect import insort
from collections import abc, deque
from collections.abc import Callable, Iterator
from itertools import count
from typing import Any, TypeVar

from stepscope.config.plugin_loading import PLUGIN_FAULTS, describe_fault, load
from stepscope.errors import InputError, RunError
from stepscope.scheduler.block_pool import BlockPool
from stepscope.scheduler.cache_plan import CachePlan
from stepscope.scheduler.plan import Plan
from stepscope.scheduler.policies import BUILT_IN, Policy, Request, State
from stepscope.scheduler.sequence import Sequence
from stepscope.scheduler.watchdog import Overdue, watched

Answer = TypeVar("Answer")


def policy_class(name: str) -> type[Policy]:
    kind = BUILT_IN.get(name) or load("policy", name)
    if not (isinstance(kind, type) and issubclass(kind, Policy)):
        raise InputError(f"policy {name} must be a subclass of {Policy.__module__}.Policy.")
    return kind


class _Requests(abc.Sequence[Request]):
    """A view of one of the scheduler's lists. A copy would cost a long queue dearly."""

    def __init__(self, sequences: abc.Sequence[Sequence], views: dict[Sequence, Request]) -> None:
        self._sequences, self._views = sequences, views

    def __len__(self) -> int:
        return len(self._sequences)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return list(self)[index]
        return self._views[self._sequences[index]]

    def __iter__(self) -> Iterator[Request]:
        return map(self._views.__getitem__, self._sequences)


class CheckedPolicy:
    def __init__(
        self,
        name: str,
        waiting: deque[Sequence],
        running: list[Sequence],
        pool: BlockPool,
        cache: CachePlan,
    ) -> None:
        self._name, self._waiting, self._running = name, waiting, running
        self._pool, self._cache = pool, cache
        self._views: dict[Sequence, Request] = {}
        self._lists = _Requests(waiting, self._views), _Requests(running, self._views)
        self._keys: dict[Sequence, tuple[Any, int]] = {}
        """The policy's key, and the order of arrival."""
        self._arrivals = count()
        self._policy = self._call("__init__", policy_class(name))

    def enqueue(self, sequence: Sequence) -> None:
        """Put a new or a preempted request in its place in the queue."""
        view = self._views.setdefault(sequence, Request(sequence))
        arrival = self._keys[sequence][1] if sequence in self._keys else next(self._arrivals)
        self._keys[sequence] = (key := self._call("key", self._policy.key, view)), arrival
        try:
            _ = key < key  # now, and not only once two requests happen to wait together
            insort(self._waiting, sequence, key=self._keys.__getitem__)
        except PLUGIN_FAULTS as error:
            cause = describe_fault(error, self._name)
            raise self._failure(f"gave {view} a key that cannot be sorted. {cause}") from error

    def forget(self, sequence: Sequence) -> None:
        self._views.pop(sequence, None)
        self._keys.pop(sequence, None)

    def next_to_admit(self, plan: Plan) -> Sequence | None:
        answer = self._call("admit", self._policy.admit, self._state(plan))
        if answer is None and not self._running:
            raise self._failure(
                f"stalled in step {plan.step}: it admitted none of {len(self._waiting):,} waiting "
                "while nothing ran. When state.running is empty, admit must return a request."
            )
        return None if answer is None else self._one_of("waiting", answer, "admit", plan)

    def victim(self, plan: Plan) -> Sequence:
        answer = self._call("preempt", self._policy.preempt, self._state(plan))
        return self._one_of("running", answer, "preempt", plan)

    def _state(self, plan: Plan) -> State:
        free = self._cache.tokens_of(self._pool.available)
        return State(*self._lists, plan.time_s, free, self._cache.capacity_tokens)

    def _one_of(self, listed: str, answer: object, method: str, plan: Plan) -> Sequence:
        sequences = self._running if listed == "running" else self._waiting
        if isinstance(answer, Request) and answer._sequence in sequences:
            return answer._sequence
        raise self._failure(
            f"broke a rule in step {plan.step}: {method} returned {answer!r:.60}, "
            f"which is not one of state.{listed}."
        )

    def _call(self, method: str, function: Callable[..., Answer], *arguments: object) -> Answer:
        try:
            return function(*arguments) if self._name in BUILT_IN else watched(function, *arguments)
        except Overdue as error:
            raise self._failure(f"hung in {method}. {describe_fault(error, self._name)}") from None
        except PLUGIN_FAULTS as error:
            cause = describe_fault(error, self._name)
            raise self._failure(f"failed in {method}. {cause}") from error

    def _failure(self, what: str) -> RunError:
        return RunError(f"The policy {self._name} {what}")
