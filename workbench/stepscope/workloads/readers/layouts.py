"""The known layouts (ShareGPT, Alpaca, Mooncake…): which columns give which request fields."""

import difflib
import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from stepscope.config.requests.openai_bodies import NEUTRAL_VALUES
from stepscope.config.requests.output import OutputSettings
from stepscope.config.requests.spec import PREFIX_ID_TOKENS
from stepscope.errors import InputError

MISSPELLING_SIMILARITY = 0.85
SECONDS, MILLISECONDS, DATES = "seconds", "milliseconds", "dates"


def _same(*names: str) -> dict[str, str]:
    return {name: name for name in names}


SETTINGS = _same(
    *OutputSettings.model_fields,
    *("max_completion_tokens", "top_logprobs", "response_format", "arrival_s", "output_length"),
    *("system", "raw", "later_turns", "recorded_answer", "prefix_ids", "prefix_id_tokens"),
) | {"output_tokens": "output_length", "system_prompt": "system"}
# These change the answer, so they are never ignored. Only a neutral value is accepted.
UNSUPPORTED = _same("n", "history", "image", "images", *(NEUTRAL_VALUES.keys() - {"store"}))
SETTING_ALIASES = {
    "max_tokens": ("max_new_tokens", "max_output_tokens", "num_predict", "max_gen_toks"),
    "temperature": ("temp",),
    "stop": ("stop_sequences", "stop_strings", "stop_words", "until"),
    "arrival_s": ("arrival", "arrival_time"),
}
NOT_SETTINGS = (
    *("completiontokens", "systemid", "contextid", "inputid", "inputids", "priorityid"),
    *("tool", "toolid", "toolcalls", "ntokens", "intokens"),
)
# Where other tools keep a request's settings.
SETTINGS_OBJECTS = ("output", "options", "parameters", "settings", "generation_config")


@lru_cache(maxsize=1024)
def key_of(name: str) -> str:
    """A column's name without case, spaces or punctuation."""
    return re.sub(r"[\W_]", "", name).casefold() or name


_COMMON = {key_of(name): field for name, field in (SETTINGS | UNSUPPORTED).items()}


class Layout(NamedTuple):
    name: str
    required: Mapping[str, str]
    """The field that each column gives. Every layout also reads the SETTINGS."""
    optional: Mapping[str, str] = {}
    time_unit: str | None = None
    prefix_id_tokens: int = PREFIX_ID_TOKENS

    def field(self, column: str) -> str | None:
        key = key_of(column)
        own = (*self.required.items(), *self.optional.items())
        return next((field for name, field in own if key_of(name) == key), _COMMON.get(key))


def _trace(time: str, prompt_length: str, output_length: str) -> dict[str, str]:
    return {time: "time", prompt_length: "prompt_length", output_length: "output_length"}


OWN = "prompts"
_FORMS = _same("prompt", "messages", "prompt_token_ids", "prompt_length")
_HASHES = {"hash_ids": "prefix_ids"}
_CONTEXT = {"input": "context", "context": "context"}

# The first layout whose required columns are all there is taken.
LAYOUTS = (
    Layout("ShareGPT", _same("conversations")),
    Layout("prompt and completion", {"prompt": "prompt", "completion": ""}, _FORMS),
    *(Layout(OWN, _same(form), _FORMS) for form in _FORMS),
    Layout("OpenAI batch", _same("body"), _same("url")),
    Layout("MT-Bench", _same("turns")),
    Layout("chats", {"conversation": "messages"}),
    Layout("Alpaca", {"instruction": "prompt"}, _CONTEXT),
    Layout("question and answer", {"question": "prompt"}, {"context": "context"}),
    Layout("texts", {"text": "prompt"}),
    Layout(
        "Qwen-Bailian trace",
        {"chat_id": "", **_trace("timestamp", "input_length", "output_length")},
        _HASHES,
        SECONDS,
        prefix_id_tokens=16,
    ),
    Layout(
        "Mooncake trace",
        {"input_length": "prompt_length", "output_length": "output_length"},
        {"timestamp": "time", **_HASHES},
        MILLISECONDS,
    ),
    Layout("Azure trace", _trace("TIMESTAMP", "ContextTokens", "GeneratedTokens"), {}, DATES),
    Layout("BurstGPT trace", _trace("Timestamp", "Request tokens", "Response tokens"), {}, SECONDS),
    Layout(
        "Vidur trace",
        {"num_prefill_tokens": "prompt_length", "num_decode_tokens": "output_length"},
        {"arrived_at": "time"},
        SECONDS,
    ),
)
# In a table these cells hold JSON, so a chosen column of such a name is not taken as text.
_STRUCTURED = _same("messages", "conversations", "turns", "prompt_token_ids") | {
    "conversation": "messages"
}


def find_layout(names: Iterable[str], prompt_column: str | None = None) -> Layout | None:
    keys = set(map(key_of, names))
    layouts = LAYOUTS
    if prompt_column:
        field = _STRUCTURED.get(prompt_column.lower(), "prompt")
        layouts = (Layout(f"the column {prompt_column!r}", {prompt_column: field}),)
    return next((each for each in layouts if keys.issuperset(map(key_of, each.required))), None)


def match_columns(layout: Layout, names: Iterable[str]) -> dict[str, str]:
    """The column that gives each field. Any other is ignored, unless it may be a setting."""
    columns: dict[str, str] = {}
    for name in filter(None, names):
        field = layout.field(name)
        if field in columns:
            raise InputError(
                f"Two columns give {field}: {columns[field]!r} and {name!r}. Keep one."
            )
        if field:
            columns[field] = name
        elif field is None and (setting := _misspelled(name, layout)):
            raise InputError(f"{name!r} looks like {setting}. Rename it, or remove it.")
    return columns


def refuse_nested_settings(layout: Layout, values: Mapping[str, Any]) -> None:
    for name in SETTINGS_OBJECTS:
        for key in nested if isinstance(nested := values.get(name), dict) else ():
            if key_of(str(key)) in _COMMON or _misspelled(str(key), layout):
                raise InputError(f"{name} holds {key}. Put each setting beside the prompt.")


def _misspelled(name: str, layout: Layout) -> str | None:
    if (key := key_of(name)) in NOT_SETTINGS:
        return None
    for setting, aliases in SETTING_ALIASES.items():
        if key in map(key_of, aliases):
            return setting
    settings = {key_of(each): each for each in (*SETTINGS, *layout.optional) if each not in _FORMS}
    for other, setting in settings.items():
        is_shuffled = key[0] == other[0] and sorted(key) == sorted(other)
        is_alike = difflib.SequenceMatcher(None, key, other).ratio() >= MISSPELLING_SIMILARITY
        if is_shuffled or (is_alike and len(other) > 3):
            return setting
    return None
