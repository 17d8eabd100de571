"""What a run in progress may ask of the process that carries it."""

from pathlib import Path
from typing import Any, Protocol

from stepscope_storage.run_file.rows import RunSetup, Sink


class Job(Protocol):
    @property
    def sink(self) -> Sink: ...

    @property
    def trace_folder(self) -> Path: ...

    def cancelled(self) -> bool:
        """Asked before every step, so it must answer from memory."""
        ...

    def take_profile_request(self) -> int:
        """How many steps the user just asked to profile, usually 0. Answers from memory too."""
        ...

    def report(self, stage: str, fraction: float | None = None) -> None:
        """Progress before the first step: downloading, loading, warming up."""
        ...

    def begin(self, setup: RunSetup, environment: dict[str, Any]) -> None:
        """Called once, just before the run's clock starts."""
        ...


class Unrecorded:
    """A sink that keeps nothing."""

    def _ignore(self, *facts: object, **named: object) -> None:
        pass

    add_request = add_event = end_request = _ignore

    def add_step(self, record: object) -> float:
        return 0.0
