"""The arguments of Qwen's XML calls, which are bare text. Only the tool's schema gives a type."""

import json
from contextlib import suppress
from functools import reduce
from operator import getitem
from typing import Any

_ANNOTATIONS = {"type", "title", "description", "default", "examples"}
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_JSON_TYPES: dict[type, set[str]] = {
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}


def properties_of(function: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Each parameter's schema, or the definition that it refers to."""
    whole = function.get("parameters") or {}

    def resolved(schema: Any) -> dict[str, Any]:
        if isinstance(schema, dict) and "$ref" in schema:
            with suppress(LookupError, TypeError, ValueError):
                return dict(reduce(getitem, str(schema["$ref"]).split("/")[1:], whole))
        return schema if isinstance(schema, dict) else {}

    listed = whole.get("properties")
    return {n: resolved(s) for n, s in listed.items()} if isinstance(listed, dict) else {}


def is_free_text(schema: dict[str, Any]) -> bool:
    return schema.get("type") == "string" and schema.keys() <= _ANNOTATIONS


def listed_texts(schema: dict[str, Any]) -> list[str]:
    """The choices of an enum that holds only text."""
    choices = [schema["const"]] if "const" in schema else schema.get("enum")
    return choices if isinstance(choices, list) and all(type(c) is str for c in choices) else []


def typed(text: str, schema: dict[str, Any]) -> Any:
    """Quotes around a string count as JSON's, unless the schema takes any text."""
    if is_free_text(schema) or text in listed_texts(schema):
        return text
    try:
        value = json.loads(_PYTHON_WORDS.get(text, text))
        json.dumps(value, allow_nan=False)
    except (ValueError, RecursionError):
        return text
    types = _types(schema)
    is_misread = "string" in types and types.isdisjoint(_JSON_TYPES.get(type(value), types))
    return text if is_misread else value


def _types(schema: Any) -> set[str]:
    if not isinstance(schema, dict):
        return set()
    own, options = schema.get("type"), schema.get("anyOf") or schema.get("oneOf")
    named = set(map(str, own if isinstance(own, list) else [own]))
    return named.union(*map(_types, options if isinstance(options, list) else ()))
