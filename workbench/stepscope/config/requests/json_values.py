"""The settings whose values are JSON. A flag, a form or a table's cell gives them as text."""

import json
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from pydantic import ValidationInfo

JSON_FILE_SETTINGS = ("json_schema", "tools")
JSON_SETTINGS = (*JSON_FILE_SETTINGS, "chat_template_kwargs", "logit_bias", "stop_token_ids")
MAX_FILE_BYTES = 4 * 2**20


def from_text(value: Any, info: ValidationInfo) -> Any:
    if not isinstance(value, str):
        return value
    return None if value.strip() in ("", "none") else _parsed(value, str(info.field_name))


def unset_if_empty(value: Any) -> Any:
    return value or None


def with_files_read(settings: Mapping[str, Any]) -> dict[str, Any]:
    """For a run's own settings, which then hold the contents. No request can name a file."""
    files = {name: settings[name] for name in JSON_FILE_SETTINGS if _is_path(settings.get(name))}
    return {**settings, **{name: _read(name, Path(path)) for name, path in files.items()}}


def _is_path(value: Any) -> bool:
    if isinstance(value, str):
        return value.strip() not in ("", "none") and value.strip()[0] not in "{["
    return isinstance(value, PathLike)


def _read(name: str, path: Path) -> Any:
    try:
        with path.expanduser().open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except (OSError, RuntimeError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise ValueError(f"{name} {str(path)!r} cannot be read: {cause}.") from None
    if len(data) > MAX_FILE_BYTES:
        raise ValueError(f"{name} {str(path)!r} is over the limit of {MAX_FILE_BYTES >> 20} MiB.")
    return _parsed(data, f"{name} {str(path)!r}")


def _parsed(text: str | bytes, name: str) -> Any:
    try:
        return json.loads(text)
    except UnicodeDecodeError:
        raise ValueError(f"{name} is not in UTF-8, as JSON must be. Save it so.") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{name} is not valid JSON: {error}.") from None
