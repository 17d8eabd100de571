"""Plugins: a user's policy, drafter or attention function, given as MODULE:NAME.

Settings also come from saved runs, from the page and from other processes, and to import a module
is to run it. So a process loads only the plugins that its own user named: on its command line, in
its environment, or in Python. They are the allowed ones.
"""

import os
import re
import sys
from collections.abc import Callable, Mapping
from typing import Annotated, Any

from pydantic import StringConstraints

from stepscope.errors import InputError

PLUGIN_SETTINGS = ("policy", "speculate", "attention")
VARIABLE = "STEPSCOPE_PLUGINS"
_DOTTED = r"[^\W\d]\w*(\.[^\W\d]\w*)*"
_REFERENCE = re.compile(f"{_DOTTED}:{_DOTTED}")

Reference = Annotated[str, StringConstraints(pattern=":")]
"""The type of MODULE:NAME in a setting. `choice_or_reference` checks it in full."""

_allowed: dict[tuple[str, str], None] = {}


def is_reference(value: object) -> bool:
    return isinstance(value, str) and bool(_REFERENCE.fullmatch(value))


def choice_or_reference(setting: str, choices: tuple[str, ...]) -> Callable[[Any], Any]:
    """A setting's validator. It turns a class or a function into its MODULE:NAME."""

    def validate(value: Any) -> Any:
        if callable(value):
            value = reference_to(setting, value)
            allow({setting: value})  # no stored setting is an object
        if value is None or value in choices or is_reference(value):
            return value
        raise ValueError(
            f"{setting} cannot be {value!r}. Use {', '.join(choices)}, or your own as "
            "MODULE:NAME, such as mine:Name for Name in mine.py."
        )

    return validate


def plugins_in(settings: Mapping[str, Any]) -> dict[str, str]:
    """The references among these settings, by setting."""
    return {name: settings[name] for name in PLUGIN_SETTINGS if is_reference(settings.get(name))}


def allow(settings: Mapping[str, Any]) -> None:
    """Call it only with what the user typed, never with the settings of a stored run."""
    _allowed.update(dict.fromkeys(plugins_in(settings).items()))


def allowed(setting: str) -> list[str]:
    every = dict.fromkeys([*_from_environment(), *_allowed])
    return [reference for name, reference in every if name == setting]


def require_allowed(settings: Mapping[str, Any]) -> None:
    for setting, reference in plugins_in(settings).items():
        if reference not in allowed(setting):
            raise InputError(
                f"{setting} {reference} is code that was not named when this Stepscope was "
                "started, so it is not imported. If you trust it, start Stepscope with "
                f"--{setting} {reference}, or with {VARIABLE}={setting}={reference}."
            )


def child_environment() -> dict[str, str]:
    """The variable with which a child process allows the same plugins."""
    pairs = (f"{name}={reference}" for name in PLUGIN_SETTINGS for reference in allowed(name))
    return {VARIABLE: ",".join(pairs)}


def source_key(setting: str) -> str:
    """Where a run's environment keeps the hash of a plugin's source."""
    return f"{setting}_sha256"


def _from_environment() -> list[tuple[str, str]]:
    pairs = []
    for entry in os.environ.get(VARIABLE, "").replace(",", " ").split():
        setting, _, reference = entry.partition("=")
        if setting not in PLUGIN_SETTINGS or not is_reference(reference):
            raise InputError(
                f"{VARIABLE} cannot hold {entry!r}. "
                "Write it like policy=mine:Policy,speculate=mine:Drafter,attention=mine:attend."
            )
        pairs.append((setting, reference))
    return pairs


def reference_to(setting: str, given: Any) -> str:
    module, name = getattr(given, "__module__", ""), getattr(given, "__qualname__", "")
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, part, None)
    if found is not given:
        raise ValueError(
            f"{setting} must be a class or a function at the top level of a module, "
            "so that the run can record its name."
        )
    return f"{module}:{name}"
