"""The base of all validated input: frozen, strict about names, with one-sentence errors."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from stepscope.errors import InputError

MAX_QUOTED_LENGTH = 60


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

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
