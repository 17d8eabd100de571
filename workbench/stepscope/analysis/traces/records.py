"""A trace's summary, as it is cached and shown. Times are in microseconds."""

from dataclasses import dataclass, fields, replace
from statistics import fmean
from typing import Literal, Self

from stepscope.analysis.traces.kinds import Kind

StepSource = Literal["stepscope", "vllm", "sglang", "profiler", "inferred", "none"]


@dataclass(frozen=True)
class KernelRow:
    name: str
    label: str
    kind: Kind
    launched_by: str
    calls: int
    device_time_us: float
    exclusive_us: float
    """The device time, less that in which an earlier kernel was still running."""
    longest_us: float


@dataclass(frozen=True)
class OperatorRow:
    """One torch operator. Times leave out the operators that it called; totals include them."""

    name: str
    shapes: str | None
    """None in a row that covers inputs of every shape."""
    calls: int
    host_time_us: float
    host_total_us: float
    device_time_us: float
    device_total_us: float


@dataclass(frozen=True)
class Tables:
    """The kernel and operator tables of a step or a trace, each with the longest time first."""

    kernels: list[KernelRow]
    operators: list[OperatorRow]
    operators_by_shape: list[OperatorRow]

    @property
    def operator_calls(self) -> int:
        return sum(row.calls for row in self.operators)

    @property
    def kernel_count(self) -> int:
        return sum(row.calls for row in self.kernels)

    @property
    def kernel_time_us(self) -> float:
        return round(sum(row.device_time_us for row in self.kernels), 3)


@dataclass(frozen=True)
class Batch:
    """The batch that vLLM or SGLang names in a step's label. None where the label does not say."""

    phase: str | None
    """prefill, decode, mixed, or another of SGLang's modes."""
    requests: int
    tokens: int | None


@dataclass(frozen=True)
class Step(Tables):
    number: int
    batch: Batch | None
    start_us: float
    """When the host began the step, on the trace's own clock."""
    end_us: float
    wall_us: float
    """The time since the step before ended, less any wait for requests."""
    busy_us: float
    """The part of `wall_us` with work on the GPU or, on a CPU, in an operator or a collective."""
    launches: int
    """Calls that started kernels. A CUDA graph's replay is one."""
    kinds_us: dict[Kind, float]
    """`wall_us` split by the kind of work that ran in it, whenever that was launched."""
    host_parts_us: dict[str, float]
    """The host's time in schedule, forward, sample and collect, where the trace labels them."""

    @property
    def busy(self) -> float:
        return self.busy_us / self.wall_us if self.wall_us else 0.0


@dataclass(frozen=True)
class MemoryCurve:
    device: str
    time_us: list[float]
    allocated_bytes: list[int]
    reserved_bytes: list[int]

    @property
    def peak_bytes(self) -> int:
        return max(self.allocated_bytes)


@dataclass(frozen=True)
class TraceSummary(Tables):
    """A whole trace. Its own tables include whatever lies outside the steps."""

    gpus: dict[str, str]
    """The name of each GPU that did any work, by index."""
    step_source: StepSource
    steps: list[Step]
    """Never empty: a trace without steps is taken as one."""
    memory: list[MemoryCurve]

    def only(self, step: Step) -> Self:
        """The trace as if it held nothing but this step."""
        tables = {table.name: getattr(step, table.name) for table in fields(Tables)}
        return replace(self, steps=[step], **tables)

    def step(self, number: int | None) -> Step | None:
        return next((step for step in self.steps if step.number == number), None)

    @property
    def on_gpu(self) -> bool:
        return bool(self.gpus)

    @property
    def step_us(self) -> float:
        return fmean(step.wall_us for step in self.steps)

    @property
    def busy(self) -> float:
        return fmean(step.busy_us for step in self.steps) / self.step_us if self.step_us else 0.0

    @property
    def kinds_us(self) -> dict[Kind, float]:
        """The mean step's time by kind, without the kinds that never occur."""
        means = {kind: fmean(step.kinds_us[kind] for step in self.steps) for kind in Kind}
        return {kind: time for kind, time in means.items() if time}
