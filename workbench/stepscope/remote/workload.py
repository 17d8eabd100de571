"""A workload for a server, which has the tokenizer: text is sent as text, and lengths as ids."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from stepscope.config import RunConfig
from stepscope.errors import InputError
from stepscope.remote.connection import Connection
from stepscope.remote.server import Server, count_tokens
from stepscope.workloads.encoding import ByteTokenizer
from stepscope.workloads.preview.token_counts import EstimatingTokenizer
from stepscope.workloads.random_prompts import RandomPrompts
from stepscope.workloads.sources.dataset import Dataset
from stepscope.workloads.workload import Workload
from stepscope_storage.run_file.rows import LengthLimit

SMALLEST_VOCABULARY = 256  # a server does not say how large its own is


class ServerRoom(NamedTuple):
    max_length: int
    limit: str
    limited_by: LengthLimit


class _NoTokenizer(ByteTokenizer):
    """Any text is one token, so that only the server can find it too long."""

    makes_text = True

    def encode(self, text: str, *, add_special_tokens: bool) -> Sequence[int]:
        return (0,)


class RemoteWorkload(Workload):
    def __init__(self, config: RunConfig, dataset: Dataset) -> None:
        super().__init__(config, dataset, _NoTokenizer(), vocab_size=sys.maxsize)
        self._random_prompts = RandomPrompts(config.seed, SMALLEST_VOCABULARY)
        if any(self.values_of("prefill_only")):
            raise InputError("A request is prefill_only, which needs our own engine. Drop url.")
        if any(count is not None for count in self.values_of("prompt_logprobs")):
            raise InputError("A request has prompt_logprobs, which needs our own engine. Drop url.")
        if config.image and not all(turn.prompt.chat or turn.is_later for turn in self.turns):
            raise InputError("A server takes images only in a chat. Drop raw, or image.")


def room_of(config: RunConfig, server: Server) -> ServerRoom:
    theirs = server.max_length or sys.maxsize
    if config.max_length and config.max_length < theirs:
        return ServerRoom(config.max_length, f"max_length is {config.max_length:,}", "max_length")
    return ServerRoom(theirs, f"the server takes {theirs:,} tokens", "model")


async def with_answer_lengths(
    dataset: Dataset, connection: Connection, server: Server
) -> tuple[Dataset, bool]:
    """The dataset with each recorded answer as its length, and whether all those are exact."""
    entries, exact = [], True
    for entry in dataset.entries:
        if answer := entry.spec.recorded_answer:
            length = await count_tokens(connection, server, answer) if exact else None
            if not (exact := length is not None):
                length = len(EstimatingTokenizer().encode(answer, add_special_tokens=False))
            changes = {"recorded_answer": None, "output_length": length or 1}
            entry = entry._replace(spec=entry.spec.model_copy(update=changes))
        entries.append(entry)
    return replace(dataset, entries=entries), exact
