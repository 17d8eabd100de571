"""What every reader yields."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from stepscope.request import OutputSettings, RequestSpec
from stepscope.workloads.source import Skip

OUTPUT_NAMES = frozenset(OutputSettings.model_fields)

Read = tuple[RequestSpec | Skip, float | None]
"""What a layout makes of a record: the request, and its time on a trace's own clock."""


class Record(NamedTuple):
    place: str
    request: RequestSpec | Skip
    clock_s: float | None = None
    """The run starts with the earliest."""


class Reading(NamedTuple):
    layout: str
    records: Iterator[Record]
    by_line: bool = True
    unused: Sequence[str] = ()
    """Columns that the user may expect to have an effect, and that have none."""


def own_request(fields: Mapping[str, Any]) -> RequestSpec:
    """A request in our own spelling, where output settings stand beside the prompt."""
    given = {name: value for name, value in fields.items() if value is not None}
    output = {name: given.pop(name) for name in list(given) if name in OUTPUT_NAMES}
    return RequestSpec.parse({"output": output, **given})


def length_request(
    prompt_length: int, output_length: int, prefix_ids: Any = ()
) -> RequestSpec | Skip:
    """A trace's request. Traces log one that failed with a length of 0."""
    if not prompt_length or not output_length:
        return Skip("a length of 0, which marks a failed request")
    return RequestSpec.parse(
        {"prompt_length": prompt_length, "output_length": output_length, "prefix_ids": prefix_ids}
    )
