"""An experiment's plan: the shared settings, those that vary, and the number of repeats."""

import csv
import itertools
import json
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

from pydantic import Field, model_validator

from stepscope.config import RunConfig
from stepscope.config.base import Settings
from stepscope.config.groups import LabelSettings, RepeatSettings
from stepscope.config.remote import RemoteSettings
from stepscope.config.requests.json_values import JSON_SETTINGS
from stepscope.config.run import with_changes
from stepscope.errors import InputError

MAX_RUNS = 2000
DEFAULT = "default"
"""The value that leaves a varied setting unset."""
_FIXED = {*LabelSettings.model_fields, *RepeatSettings.model_fields, "requests", "imported"}
VARIABLE_SETTINGS = tuple(name for name in RunConfig.model_fields if name not in _FIXED)
# Settings that say the same thing in another way: to give one replaces the others.
_EITHER_OR = ({"kv_tokens", "kv_memory"}, {"prompts", "requests", "workload"})

_JSON_VALUE = re.compile(r'(?:(?:"[^"]*"|[^",])*?,)*?\s*(?=[\[{])')
"""Up to the first value that opens with a bracket, outside quotes."""


@dataclass(frozen=True)
class Combination:
    """One point of the grid. It has either a config or the reason why it cannot run."""

    values: dict[str, str]
    config: RunConfig | None
    error: str | None

    @property
    def label(self) -> str:
        return self.label_without() or "repeats"

    def label_without(self, *names: str) -> str:
        return ", ".join(f"{key}={value}" for key, value in self.values.items() if key not in names)


class Plan(Settings):
    base: dict[str, Any]
    """The settings that all runs share. They may lack what `vary` supplies, such as a workload."""
    vary: dict[str, tuple[str, ...]]
    repeats: int = Field(5, ge=1)
    warmup: bool = True
    """Run each combination once first, and leave that run out of the results."""

    @model_validator(mode="after")
    def _check_grid(self) -> Self:
        for name, values in self.vary.items():
            if name not in VARIABLE_SETTINGS:
                raise ValueError(
                    f"There is no setting called {name!r} to vary. "
                    f"Choose from {', '.join(VARIABLE_SETTINGS)}."
                )
            if not values:
                raise ValueError(f"{name} has no values. List them with commas between.")
            if len(set(values)) < len(values):
                raise ValueError(f"A value of {name} is given twice. Quote one that has commas.")
        # The plan is stored, and a faulty url may hold a key.
        for url in {self.base.get("url"), *self.vary.get("url", ())} - {DEFAULT}:
            RemoteSettings.parse({"url": url})
        if self.run_count > MAX_RUNS:
            raise ValueError(
                f"This experiment has {self.run_count:,} runs, and the limit is {MAX_RUNS:,}. "
                "Use fewer values or repeats."
            )
        return self

    @property
    def run_count(self) -> int:
        return math.prod(map(len, self.vary.values())) * (self.warmup + self.repeats)

    def combinations(self) -> list[Combination]:
        """The grid, with the last setting changing fastest."""
        points = itertools.product(*self.vary.values())
        return [self._combination(dict(zip(self.vary, point, strict=True))) for point in points]

    def _combination(self, values: dict[str, str]) -> Combination:
        shared = {name: value for name, value in self.base.items() if name not in values}
        given = {name: value for name, value in values.items() if value != DEFAULT}
        # Merely left out, they would get the values of a built-in workload.
        unset = {name: RunConfig.model_fields[name].default for name in values.keys() - given}
        try:
            config = RunConfig.parse(overridden(shared, given) | unset)
        except InputError as error:
            return Combination(values, None, str(error))
        return Combination(values, config, None)


def overridden(settings: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """`settings` with `changes`, less any setting that a change says in another way."""
    replaced = {name for names in _EITHER_OR if names & changes.keys() for name in names}
    kept = {name: value for name, value in settings.items() if name not in replaced}
    return with_changes(kept, changes)


def value_text(value: object) -> str:
    """A setting's value as `vary` takes it."""
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, dict) or (isinstance(value, list | tuple) and dict in map(type, value)):
        return json.dumps(value, ensure_ascii=False)
    return DEFAULT if value is None else str(value)


def split_values(text: str) -> tuple[str, ...]:
    """Split at commas. As in CSV, double quotes keep a value with commas whole."""
    try:
        rows = list(csv.reader([text], skipinitialspace=True, strict=True))
    except csv.Error:
        raise InputError(
            f'The values {text!r} cannot be read. Put a value with commas in quotes: "a, b",c.'
        ) from None
    return tuple(value.strip() for value in rows[0] if value.strip())


def setting_values(name: str, text: str) -> tuple[str, ...]:
    """For a setting that takes JSON, an array or an object is one value, whatever its commas."""
    if name not in (*JSON_SETTINGS, "medusa_choices") or not (found := _JSON_VALUE.match(text)):
        return split_values(text)
    try:
        _, end = json.JSONDecoder().raw_decode(text, found.end())
    except (ValueError, RecursionError) as error:
        raise InputError(f"A value of {name} is not valid JSON: {error}.") from None
    before, value = split_values(found[0]), text[found.end() : end]
    return (*before, value, *setting_values(name, text[end:]))


def parse_vary(options: Iterable[str]) -> dict[str, tuple[str, ...]]:
    """Read options such as `cache=static,dynamic`. Naming a setting again adds values to it."""
    vary: dict[str, tuple[str, ...]] = {}
    for option in options:
        flag, equals, values = option.partition("=")
        if not equals:
            raise InputError(f"Cannot vary {option!r}. Write it like cache=static,dynamic.")
        name = flag.strip().lstrip("-").replace("-", "_")
        vary[name] = vary.get(name, ()) + setting_values(name, values)
    return vary
