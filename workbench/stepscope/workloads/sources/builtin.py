"""Small workloads that each make one point. `config.presets` has the settings that bring it out."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import cycle

from stepscope.config.requests.spec import RequestSpec
from stepscope.workloads.sources import builtin_texts as texts


@dataclass(frozen=True)
class Builtin:
    title: str
    point: str
    then_try: str
    """The change of settings that shows the other side of the point."""
    requests: Callable[[], list[RequestSpec]]


def _mixed_lengths() -> list[RequestSpec]:
    # The first eight are brief, so that they can be run many times over.
    lengths = (8, 14, 6, 12, 10, 16, 6, 12, 64, 12, 24, 128, 8, 40, 16, 32)
    prompts = (texts.summary_request(notes=3), *texts.QUESTIONS)
    return [
        RequestSpec(prompt=prompt, output_length=length)
        for prompt, length in zip(prompts, lengths, strict=True)
    ]


def _shared_prefix() -> list[RequestSpec]:
    return [
        RequestSpec.parse(
            {
                "messages": [
                    {"role": "system", "content": texts.HOUSE_RULES},
                    {"role": "user", "content": question},
                ],
                "output_length": 16,
            }
        )
        for question in texts.VISITOR_QUESTIONS
    ]


def _cache_pressure() -> list[RequestSpec]:
    return [RequestSpec(prompt=question, output_length=96) for question in texts.QUESTIONS[:6]]


def _long_prompt() -> list[RequestSpec]:
    streams = [RequestSpec(prompt=question, output_length=96) for question in texts.QUESTIONS[:3]]
    # At concurrency 3, the long prompt is sent when the first stream ends, on any device.
    opener = streams[0].changed(output_length=32)
    long = RequestSpec(prompt=texts.summary_request(notes=40), output_length=16)
    return [opener, *streams[1:], long]


def _copy_and_answer() -> list[RequestSpec]:
    pairs = zip(map(texts.copy_request, range(1, 65)), cycle(texts.QUESTIONS))
    return [RequestSpec(prompt=prompt, output_length=32) for pair in pairs for prompt in pair]


BUILTINS = {
    "mixed-lengths": Builtin(
        "Mixed lengths",
        "Short and long requests share one cache: blocks on demand run them all at once.",
        "The static cache has two slots in the same memory, and both stay mostly empty.",
        _mixed_lengths,
    ),
    "shared-prefix": Builtin(
        "Shared system prompt",
        "Eight chats open with the same long system prompt, which is computed only once.",
        "Without the prefix cache, every chat pays for the system prompt again.",
        _shared_prefix,
    ),
    "cache-pressure": Builtin(
        "Cache under pressure",
        "Six answers outgrow a small cache, so the newest are evicted and computed again.",
        "The reserve policy pauses requests instead.",
        _cache_pressure,
    ),
    "long-prompt": Builtin(
        "A long prompt stalls others",
        "Two answers are streaming when a long prompt arrives; they stall while it is read.",
        "A step budget of 64 tokens turns the stall into many small delays.",
        _long_prompt,
    ),
    "copy-and-answer": Builtin(
        "Copying and answering",
        "Every other request repeats its prompt, which is easy to guess; the rest write new text.",
        "Set speculate to ngram to see which tokens a drafter gets right.",
        _copy_and_answer,
    ),
}

QUICK_MIXED_LENGTHS = {"workload": "mixed-lengths", "limit": 8}
"""Settings for a version short enough to repeat a dozen times in a minute on a CPU."""
