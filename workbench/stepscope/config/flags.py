"""RunConfig as flags, and back. A new setting appears here by itself."""

import argparse
import json
import shlex
from collections.abc import Collection, Iterable
from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from stepscope.config.base import Settings
from stepscope.config.groups import MODEL_DEFAULTS, SETTING_GROUPS, NameOrPath, RepeatSettings
from stepscope.config.plugins import PLUGIN_SETTINGS
from stepscope.config.requests.json_values import JSON_FILE_SETTINGS, JSON_SETTINGS
from stepscope.config.run import RunConfig, with_implied_settings
from stepscope.errors import InputError

UNSET = "default"
"""The value that leaves a number to Stepscope, where a built-in workload would set it."""
_PLACEHOLDERS = {
    **dict.fromkeys(("requests", "logit_bias", "chat_template_kwargs"), "JSON"),
    **dict.fromkeys(JSON_FILE_SETTINGS, "FILE"),
}


class _AppendText(argparse.Action):
    """As "append", but `--stop=--` keeps its value, which argparse drops before Python 3.13."""

    def __call__(self, parser: Any, args: Any, text: Any, option: str | None = None) -> None:
        vars(args).setdefault(self.dest, []).append("--" if text == [] else text)


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def add_settings(
    parser: argparse.ArgumentParser,
    groups: Iterable[type[Settings]] = SETTING_GROUPS,
    without: Collection[str] = (),
) -> None:
    """Values stay as they were typed: RunConfig converts them, and words every refusal."""
    for settings in groups:
        group = parser.add_argument_group(settings.__doc__, argument_default=argparse.SUPPRESS)
        for name, field in settings.model_fields.items():
            if name in without:
                continue
            if name == "prompts":
                group.add_argument(name, nargs="*", metavar="PROMPT", help=field.description)
            else:
                group.add_argument(flag(name), help=_help(field), **_options(name, field))


def _options(name: str, field: FieldInfo) -> dict[str, Any]:
    if field.annotation is bool:
        return {"action": argparse.BooleanOptionalAction}
    if _is_repeatable(field):
        return {"action": _AppendText, "metavar": "FILE" if name == "image" else "TEXT"}
    kinds = (field.annotation, *get_args(field.annotation))
    choices = [choice for kind in kinds if get_origin(kind) is Literal for choice in get_args(kind)]
    choices += ["MODULE:NAME"] * (name in PLUGIN_SETTINGS)
    placeholder = _PLACEHOLDERS.get(name) or name.split("_")[-1].upper()
    return {"metavar": "|".join(choices) or placeholder}


def _is_repeatable(field: FieldInfo) -> bool:
    return field.annotation in (tuple[str, ...], tuple[NameOrPath, ...])


def _help(field: FieldInfo) -> str:
    text = field.description or ""
    if _is_repeatable(field):
        text += " May be repeated."
    elif field.default:
        text += f" Default: {'on' if field.default is True else field.default}."
    return text.replace("%", "%%")


def settings_from(args: argparse.Namespace) -> dict[str, Any]:
    """Only the settings that were typed."""
    given = {name: value for name, value in vars(args).items() if name in RunConfig.model_fields}
    if "requests" in given:
        try:
            given["requests"] = json.loads(given["requests"])
        except (ValueError, RecursionError) as error:
            raise InputError(f"--requests must be a JSON array of requests: {error}.") from None
    return {name: None if _unsets(name, value) else value for name, value in given.items()}


def _unsets(name: str, value: Any) -> bool:
    kinds = get_args(RunConfig.model_fields[name].annotation)
    return value == UNSET and type(None) in kinds and str not in kinds


def config_from(args: argparse.Namespace) -> RunConfig:
    return RunConfig.parse(settings_from(args))


def command_line(config: RunConfig) -> str:
    """The shell command that runs `config`, with no flag that changes nothing."""
    settings = fewest_settings(config)
    command = ["stepscope", "serve" if settings.pop("served", False) else "run"]
    flags = flag_words(settings)
    if any(prompt.startswith("-") for prompt in config.prompts):
        return shlex.join([*command, *flags, "--", *config.prompts])
    return shlex.join([*command, *config.prompts, *flags])


def flag_words(settings: dict[str, Any]) -> list[str]:
    return [word for name, value in settings.items() for word in _words(name, value)]


def fewest_settings(config: RunConfig) -> dict[str, Any]:
    """The fewest settings that give `config`. What a built-in workload implies depends on them."""
    values = config.model_dump(mode="json", exclude={"prompts", *RepeatSettings.model_fields})
    values["requests"] = [each.model_dump(exclude_defaults=True) for each in config.requests]
    defaults = RunConfig(prompts=("any",)).model_dump(mode="json")
    given = {name: values[name] for name in ("url", "workload") if values[name]}
    if config.served:  # there, even a default value matters
        left = values.pop("model_defaults")
        given |= {
            n: values[n] for n in (MODEL_DEFAULTS if left else ["temperature"]) if n not in left
        }
    while True:
        implied = defaults | with_implied_settings(given)
        if not (more := {name: value for name, value in values.items() if value != implied[name]}):
            return given
        given |= more


def _words(name: str, value: Any) -> list[str]:
    if isinstance(value, bool):
        return [flag(name if value else f"no_{name}")]
    if _is_repeatable(RunConfig.model_fields[name]):
        return [word for text in value for word in _pair(name, text)]
    if name == "requests" or (name in JSON_SETTINGS and value is not None):
        return _pair(name, json.dumps(value, ensure_ascii=False))
    if isinstance(value, list):
        return _pair(name, ":".join(map(str, value)))
    return _pair(name, UNSET if value is None else str(value))


def _pair(name: str, text: str) -> list[str]:
    return [f"{flag(name)}={text}"] if text.startswith("-") else [flag(name), text]
