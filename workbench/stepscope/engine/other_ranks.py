"""What the engine asks of a model's other ranks, beyond their part in the forward pass."""

from stepscope.engine.step import LaunchedStep
from stepscope_storage.run_file.rows import RankRow


class OtherRanks:
    """A model on one rank has none."""

    def report(self, step: LaunchedStep | None) -> list[RankRow]:
        """Every rank's account since the last. Completes the step's `expert_tokens`."""
        return []

    def start_traces(self, first_step: int) -> None:
        pass

    def synchronize(self) -> None:
        """Wait until they have done all that was asked of them."""

    def stop_traces(self) -> None:
        pass

    def traces(self) -> list[bytes]:
        """Of ranks 1 and up, as JSON."""
        return []
