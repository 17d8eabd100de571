"""The adapter to torch-tb-profiler, which builds the tree of operators and their tables.

On current traces it reports no device time, because it knows neither of the categories that
launches now have. So it is fed events of our making. Its steps, Tensor Core shares, occupancy
and advice are wrong on recent GPUs and are never asked for, nor is its table of kernels by
operator, which loses those of CUDA graphs and Triton.
"""

import logging
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch_tb_profiler.profiler.event_parser import NodeParserMixin
from torch_tb_profiler.profiler.op_agg import aggregate_ops
from torch_tb_profiler.profiler.op_tree import OpTreeBuilder
from torch_tb_profiler.profiler.trace import create_trace_event
from torch_tb_profiler.utils import get_logger

from stepscope.analysis.traces.events import Event, Events
from stepscope.analysis.traces.records import OperatorRow

# It warns of every operator missing from its list of Tensor Core users.
get_logger().setLevel(logging.CRITICAL)


class OperatorCall(NamedTuple):
    stack: tuple[str, ...]
    """Operators' names, from the outermost to this one."""
    shapes: str
    start: int
    self_time: int
    launched_under: set[int]
    """The `operator_id` of its launches."""
    node: Any


def operator_calls(events: Events) -> list[OperatorCall]:
    threads, *_ = NodeParserMixin().parse_nodes(_plugin_events(events))
    roots = OpTreeBuilder().build_tree(threads, {}, [], {})
    return [call for root in roots.values() for call in _calls_under(root, ())]


def operator_tables(calls: Sequence[OperatorCall]) -> tuple[list[OperatorRow], list[OperatorRow]]:
    """By name, and by name and input shapes."""
    by_name, by_shape = aggregate_ops(
        [call.node for call in calls], [lambda op: op.name, lambda op: (op.name, op.input_shape)]
    )
    return (
        _by_time([_row(total, None) for total in by_name.values()]),
        _by_time([_row(total, total.input_shape) for total in by_shape.values()]),
    )


def _plugin_events(events: Events) -> Iterator[Any]:
    threads: dict[tuple[int | str, int | str], int] = {}

    def convert(event: Event, category: str) -> Any:
        return create_trace_event(
            {
                "cat": category,
                "name": event.name,
                "ts": event.start,
                "dur": event.end - event.start,
                "tid": threads.setdefault((event.process, event.thread), len(threads)),
                "args": {
                    "External id": event.operator_id,
                    "correlation": event.launch_id,
                    "Input Dims": event.shapes,
                },
            },
            is_pytorch_lightning=False,
        )

    # It would hand all launches made outside operators to the first operator without an id.
    launches = [launch for launch in events.launches if launch.operator_id]
    for category, group in [
        ("cpu_op", events.operators),
        ("runtime", launches),
        ("kernel", events.kernels),
        ("memcpy", events.copies),
    ]:
        yield from (convert(event, category) for event in group)


def _calls_under(parent: Any, callers: tuple[str, ...]) -> Iterator[OperatorCall]:
    for node in parent.children:
        stack = (*callers, node.name)
        launched_under = {launch.external_id for launch in node.runtimes}
        yield OperatorCall(
            stack, node.input_shape, node.start_time, node.self_host_duration, launched_under, node
        )
        yield from _calls_under(node, stack)


def _row(total: Any, shapes: str | None) -> OperatorRow:
    return OperatorRow(
        name=total.name,
        shapes=shapes,
        calls=total.calls,
        host_time_us=total.self_host_duration / 1000,
        host_total_us=total.host_duration / 1000,
        device_time_us=total.self_device_duration / 1000,
        device_total_us=total.device_duration / 1000,
    )


def _by_time(rows: list[OperatorRow]) -> list[OperatorRow]:
    return sorted(rows, key=lambda row: (-row.device_time_us, -row.host_time_us))
