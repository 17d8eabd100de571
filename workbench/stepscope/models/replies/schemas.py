"""A JSON schema as llguidance can take it."""

from collections.abc import Iterator
from typing import Any

from stepscope.errors import InputError

# It compiles by recursion, and from about 1,200 levels overflows the stack, which ends the process.
MAX_NESTING = 800
KNOWN_FORMATS = ("duration", "email", "hostname", "ipv4", "ipv6", "uri", "uuid")
# llguidance's own have a year 0, a February 29 in every year, and a 60th second in any minute.
_FOURTH = "(0[48]|[2468][048]|[13579][26])"
_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_DAY = "(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_DATE = f"({_YEAR}-({_DAY})|([0-9]{{2}}{_FOURTH}|{_FOURTH}00)-02-29)"
_HOUR = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_HOUR}:[0-5][0-9](\.[0-9]{{1,9}})?(Z|[+-]{_HOUR})"
_PATTERNS = {"date": f"^{_DATE}$", "time": f"^{_TIME}$", "date-time": f"^{_DATE}T{_TIME}$"}
_VALUES = ("const", "enum", "default", "examples")
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")


def compilable(schema: dict[str, Any]) -> dict[str, Any]:
    """A copy that allows no more than the schema does."""
    # A chain of references enters each target once, so it is no deeper than all of them together.
    depths = dict(sorted(_references(schema, 0)))
    if sum(depths.values()) > MAX_NESTING:
        raise InputError(f"The schema refers to {len(depths):,} definitions. Use fewer.")
    return dict(_all_adapted(schema))


def _references(value: Any, depth: int) -> Iterator[tuple[str, int]]:
    """Each $ref, with how deep it lies in its definition."""
    if isinstance(value, list):
        for inner in value:
            yield from _references(inner, depth)
    elif isinstance(value, dict):
        if isinstance(target := value.get("$ref"), str):
            yield target, max(depth - 1, 1)
        yield from _references(list(value.values()), depth + 1)


def _all_adapted(value: Any) -> Any:
    if not isinstance(value, dict):
        return list(map(_all_adapted, value)) if isinstance(value, list) else value
    own = _adapted(value)
    for key, inner in own.items():
        if key in _BY_NAME and isinstance(inner, dict):
            own[key] = {name: _all_adapted(each) for name, each in inner.items()}
        elif key not in _VALUES:
            own[key] = _all_adapted(inner)
    return own


def _adapted(schema: dict[str, Any]) -> dict[str, Any]:
    """An unknown format is only a note. A union's tag, once required, tells its cases apart."""
    own, union = dict(schema), schema.get("discriminator")
    if isinstance(kind := own.get("format"), str) and kind not in KNOWN_FORMATS:
        del own["format"]
        if kind in _PATTERNS and isinstance(others := own.get("allOf", []), list):
            own["allOf"] = [*others, {"pattern": _PATTERNS[kind]}]
    if isinstance(union, dict) and "propertyName" in union and "required" not in own:
        own |= {"type": "object", "required": [union["propertyName"]]}
        if "oneOf" in own and "anyOf" not in own:
            own["anyOf"] = own.pop("oneOf")
    return own
