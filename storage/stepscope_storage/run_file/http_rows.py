"""The facts of a run that was timed over HTTP, beside its requests and their ends.

A request's `arrival_s` is then the time at which it was sent.
"""

from typing import NamedTuple


class Chunk(NamedTuple):
    """The output that one read of a response brought. A read with none makes no chunk."""

    request: int
    position: int
    """Among the request's chunks, from 0."""
    time_s: float
    tokens: int
    """At least this many: not every server counts them as it goes."""
    text: str


class Response(NamedTuple):
    """How a request that was sent ended, well or badly."""

    request: int
    late_ms: float | None
    """How long after it was due the client sent it."""
    ended_s: float
    status: int | None
    """HTTP's. None if no response came."""
    counted: bool
    """Whether its end has a count of its output tokens, and not only that of its chunks."""
    prompt_tokens: int | None
    cached_tokens: int | None
    """Of those, the ones that the server found in its prefix cache."""


class ServerSample(NamedTuple):
    """One reading of the server's /metrics, which counts all its clients. None if not given."""

    time_s: float
    running: float | None = None
    waiting: float | None = None
    kv_usage: float | None = None
    """From 0 to 1."""
    preemptions: float | None = None
    """Since the server started, like `prefix_hit_tokens`."""
    prefix_hit_tokens: float | None = None


class ClientLag(NamedTuple):
    time_s: float
    lag_ms: float
    """Since the sample before, the mean delay with which the client noticed a timer."""


HttpFact = Chunk | Response | ServerSample | ClientLag
