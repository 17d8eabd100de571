"""What a table's row means: a prompt with settings, or a line of the Azure or BurstGPT trace."""

from collections.abc import Callable
from typing import NamedTuple

from stepscope.workloads.readers.cells import Row
from stepscope.workloads.readers.records import OUTPUT_NAMES, Read, length_request, own_request

DECIMALS = ("arrival_s", "temperature", "top_p", "min_p")
COUNTS = ("max_tokens", "output_length", "top_k", "logprobs")


def _prompt(row: Row) -> Read:
    fields: dict[str, object] = {name: cell for name, cell in row.cells.items() if cell}
    fields |= {name: row.decimal(name) for name in DECIMALS if name in fields}
    fields |= {name: row.count(name) for name in COUNTS if name in fields}
    return own_request({"prompt": "", **fields}), None


def _azure(row: Row) -> Read:
    request = length_request(row.count("ContextTokens"), row.count("GeneratedTokens"))
    return request, row.moment("TIMESTAMP")


def _burstgpt(row: Row) -> Read:
    request = length_request(row.count("Request tokens"), row.count("Response tokens"))
    return request, row.decimal("Timestamp")


class Layout(NamedTuple):
    name: str
    read: Callable[[Row], Read]
    required: tuple[str, ...]
    optional: tuple[str, ...] = ()


PROMPTS = Layout(
    "CSV of prompts", _prompt, ("prompt",), ("arrival_s", "output_length", *OUTPUT_NAMES)
)
LAYOUTS = (
    PROMPTS,
    Layout("Azure trace", _azure, ("TIMESTAMP", "ContextTokens", "GeneratedTokens")),
    Layout("BurstGPT trace", _burstgpt, ("Timestamp", "Request tokens", "Response tokens")),
)
