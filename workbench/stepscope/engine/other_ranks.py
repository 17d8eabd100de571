"""The engine's interface to a sharded model's other ranks, apart from the forward pass."""

from stepscope.engine.step import LaunchedStep
from stepscope_storage.run_file.rows import RankRow


class OtherRanks:
    """This base class does nothing, as suits a model on one rank."""

    def report(self, step: LaunchedStep | None) -> list[RankRow]:
        """Each rank's times and memory since the last report. Fills in `step.expert_tokens`."""
        return []

    def start_traces(self, first_step: int) -> None:
        pass

    def synchronize(self) -> None:
        """Wait until the ranks have done all that was asked of them."""

    def stop_traces(self) -> None:
        pass

    def traces(self) -> list[bytes]:
        """The traces of ranks 1 and up, as JSON."""
        return []
