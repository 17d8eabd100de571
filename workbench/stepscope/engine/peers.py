"""What the engine asks of a model's other ranks, beyond their part in the forward pass."""

from pathlib import Path

from stepscope.engine.step import LaunchedStep
from stepscope_storage.rows import RankRow


class Peers:
    """A model on one rank has none."""

    def report(self, step: LaunchedStep | None) -> list[RankRow]:
        """Every rank's account since the last. Completes the step's `expert_tokens`."""
        return []

    def start_traces(self, first_step: int) -> None:
        pass

    def save_traces(self, beside: Path) -> None:
        """`beside` is where rank 0's own trace is."""
