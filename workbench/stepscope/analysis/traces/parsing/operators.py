"""The tree of operators, with each launch under the operator around it, and their tables.

torch-tb-profiler adds up the times. Its own tree is not used: that follows a launch's
`External id`, which in older traces names no operator, and drops operators that overlap.
"""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from math import inf
from typing import Any, NamedTuple

from torch_tb_profiler.profiler.node import OperatorNode, RuntimeNode
from torch_tb_profiler.profiler.op_agg import aggregate_ops
from torch_tb_profiler.profiler.trace import EventTypes
from torch_tb_profiler.utils import get_logger

from stepscope.analysis.traces.parsing.events import Event, Events
from stepscope.analysis.traces.parsing.intervals import grouped, without_overlap
from stepscope.analysis.traces.records import OperatorRow

# It warns of every operator missing from its list of Tensor Core users.
get_logger().setLevel(logging.CRITICAL)


class OperatorCall(NamedTuple):
    stack: tuple[str, ...]
    """Operators' names, from the outermost to this one."""
    shapes: str
    start: int
    node: Any

    def launch_ids(self) -> list[int | None]:
        return [launch.external_id for launch in self.node.runtimes]

    def own_intervals(self) -> Iterator[tuple[int, int]]:
        """The intervals in which this is the innermost operator."""
        start = self.start
        for child in self.node.children:
            yield start, child.start_time
            start = child.end_time
        yield start, self.node.end_time


def operator_calls(events: Events) -> Iterator[OperatorCall]:
    device_time: Counter[int | None] = Counter()
    for event in events.kernels + events.copies:
        if event.launch_id is not None:
            device_time[event.launch_id] += event.end - event.start
    launches = grouped(events.launches, _thread)
    for thread, operators in grouped(events.operators, _thread).items():
        # A runtime call may hold a driver call, whose time must not count twice.
        launch_nodes = [
            _launch_node(launch, start, device_time.pop(launch.launch_id, 0))
            for launch, start in without_overlap(launches.get(thread, []))
        ]
        root = _tree([*map(_operator_node, operators), *launch_nodes])
        _merge_redispatches(root)
        root.fill_stats()
        yield from _calls_under(root, ())


def operator_tables(calls: Sequence[OperatorCall]) -> tuple[list[OperatorRow], list[OperatorRow]]:
    """Two tables: by name, and by name and input shapes."""
    by_name, by_shape = aggregate_ops(
        [call.node for call in calls], [lambda op: op.name, lambda op: (op.name, op.input_shape)]
    )
    return _table(by_name.values(), with_shapes=False), _table(by_shape.values(), with_shapes=True)


def _thread(event: Event) -> tuple[int | str, int | str]:
    return event.process, event.thread


def _operator_node(operator: Event) -> Any:
    return OperatorNode(
        name=operator.name,
        start_time=operator.start,
        end_time=operator.end,
        type=EventTypes.OPERATOR,
        tid=operator.thread,
        input_shape=operator.shapes,
    )


def _launch_node(launch: Event, start: int, device_time: int) -> Any:
    return RuntimeNode(
        name=launch.name,
        start_time=start,
        end_time=launch.end,
        type=EventTypes.RUNTIME,
        tid=launch.thread,
        external_id=launch.launch_id,
        device_duration=device_time,
    )


def _tree(nodes: list[Any]) -> Any:
    """Nests one thread's operators and launches by time."""

    def position(node: Any) -> tuple[int, float]:
        # Older traces round to microseconds, so either end of a launch may lie outside its caller.
        if isinstance(node, RuntimeNode):
            return (node.start_time + node.end_time) // 2, inf
        return node.start_time, -node.end_time

    root = OperatorNode(name=None, start_time=-inf, end_time=inf, type=EventTypes.PYTHON, tid=None)
    stack = [root]
    for node in sorted(nodes, key=position):
        time, _ = position(node)
        while stack[-1].end_time <= time:
            stack.pop()
        parent = stack[-1]
        if isinstance(node, RuntimeNode):
            parent.runtimes.append(node)
        else:
            node.end_time = min(node.end_time, parent.end_time)
            parent.children.append(node)
            stack.append(node)
    return root


def _merge_redispatches(node: Any) -> None:
    """An operator that calls only itself is one call, as in torch's own tables."""
    while len(node.children) == 1 and node.children[0].name == node.name:
        node.runtimes += node.children[0].runtimes
        node.children = node.children[0].children
    for child in node.children:
        _merge_redispatches(child)


def _calls_under(parent: Any, callers: tuple[str, ...]) -> Iterator[OperatorCall]:
    for node in parent.children:
        stack = (*callers, node.name)
        node.self_host_duration = max(0, node.self_host_duration)  # a launch may overhang it
        yield OperatorCall(stack, node.input_shape, node.start_time, node)
        yield from _calls_under(node, stack)


def _table(totals: Iterable[Any], with_shapes: bool) -> list[OperatorRow]:
    rows = (
        OperatorRow(
            name=total.name,
            shapes=total.input_shape if with_shapes else None,
            calls=total.calls,
            host_time_us=total.self_host_duration / 1000,
            host_total_us=total.host_duration / 1000,
            device_time_us=total.self_device_duration / 1000,
            device_total_us=total.device_duration / 1000,
        )
        for total in totals
    )
    return sorted(rows, key=lambda row: (-row.device_time_us, -row.host_time_us))
