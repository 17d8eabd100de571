"""The base of all validated input: frozen, strict about names, with one-sentence errors."""

import re
from collections.abc import Mapping
from typing import Any, Self, get_args, get_origin

from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo, field_validator

from stepscope.errors import InputError

MAX_QUOTED_LENGTH = 60
_GROUPED_NUMBER = re.compile(r"[1-9]\d{0,2}(,\d{3})+(\.\d+)?")


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @field_validator("*", mode="before")
    @classmethod
    def _read_thousands(cls, value: Any, info: ValidationInfo) -> Any:
        """1,000 is a number, as we print it. 0,5 and 1,5 are not."""
        grouped = isinstance(value, str) and _GROUPED_NUMBER.fullmatch(value)
        if grouped and _is_number(cls.model_fields[str(info.field_name)].annotation):
            return value.replace(",", "")
        return value

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Validate `values`, or raise an InputError with one sentence on the first fault."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise InputError(_first_fault(error)) from None

    def changed(self, **changes: Any) -> Self:
        """A validated copy with some settings replaced."""
        return self.parse({**dict(self), **changes})


class Lenient(Settings):
    """Another tool's object, which may have keys that we ignore."""

    model_config = ConfigDict(extra="ignore")


def _is_number(kind: Any) -> bool:
    return kind in (int, float) or (
        get_origin(kind) is not tuple and any(map(_is_number, get_args(kind)))
    )


def _first_fault(error: ValidationError) -> str:
    fault = error.errors()[0]
    name = ".".join(map(str, fault["loc"]))
    if fault["type"] == "extra_forbidden":
        return f"There is no setting called {name!r}."
    if fault["type"] == "missing":
        return f"{name} is missing."
    if fault["type"] == "value_error":
        return str(fault["ctx"]["error"])
    rule = fault["msg"][0].lower() + fault["msg"][1:]
    return f"{name} cannot be {repr(fault['input'])[:MAX_QUOTED_LENGTH]}: {rule}."
