"""Chooses the answers to score, within a bound on the work and on the logits' memory."""

from collections import Counter
from typing import NamedTuple

from stepscope_storage.run_file.reader import RunReader

MAX_ANSWERS, MAX_TOKENS = 32, 2048
MAX_LOGITS = 2**28  # a gibibyte for each side


class Answer(NamedTuple):
    request: int
    prompt: list[int]
    tokens: list[int]


def choose_answers(reader: RunReader, vocab_size: int) -> list[Answer]:
    """The starts of answers spread evenly over the run. Short ones leave room for the others."""
    lengths = Counter[int](reader.token_table(("request",))["request"].tolist())
    answered, count = sorted(lengths), min(len(lengths), MAX_ANSWERS)
    chosen = [answered[index * len(answered) // count] for index in range(count)]
    room, answers = min(MAX_TOKENS, MAX_LOGITS // vocab_size), list[Answer]()
    for request in sorted(chosen, key=lengths.__getitem__):
        tokens = reader.token_ids(request)[: room // (count - len(answers))]
        room -= len(tokens)
        (row,) = reader.requests(request, request + 1)
        answers.append(Answer(request, row.prompt_token_ids, tokens))
    return sorted(answers)
