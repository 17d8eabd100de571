"""A profile: one device, and the step costs that were fitted on it for each of some models."""

import hashlib
from importlib.resources import files
from pathlib import Path
from typing import Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    model_validator,
)

from stepscope.config.base import Settings
from stepscope.config.simulation import SHIPPED_PROFILES
from stepscope.errors import InputError
from stepscope.formatting import one_line
from stepscope.simulation.throttling import MAX_THROTTLING
from stepscope.simulation.work import ModelWork, StepWork

MAX_PROFILE_BYTES = 2**20


class Costs(Settings):
    """In ms. A step takes what the curve gives for its tokens, plus each term times its work."""

    tokens: tuple[PositiveInt, ...] = Field(min_length=1)
    curve: tuple[NonNegativeFloat, ...]
    terms: dict[str, NonNegativeFloat]
    """By field of `StepWork`, after `tokens`."""
    throttling: float = Field(0.0, ge=0, le=MAX_THROTTLING)
    """The sum is stretched by this fraction times the `RecentLoad`."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if list(self.tokens) != sorted(set(self.tokens)) or len(self.tokens) != len(self.curve):
            raise ValueError("the curve needs one time for each of its ascending sizes")
        if self.terms.keys() != set(StepWork._fields[1:]):
            raise ValueError(f"the terms must be {', '.join(StepWork._fields[1:])}")
        return self


class Calibration(Settings):
    name: str
    model: ModelWork
    random_weights: bool
    costs: Costs
    max_batch: PositiveInt
    max_length: PositiveInt
    """The most that any measured step had."""
    error: NonNegativeFloat
    """The mean relative error of a step's price, on steps that were left out of a trial fit."""


class Profile(Settings):
    format: Literal["profile_2"] = "profile_2"
    device_name: str
    is_gpu: bool
    memory_bytes: PositiveInt
    overhead_bytes: int = Field(ge=0)
    """In use beyond the weights and the cache."""
    bandwidth_bytes_per_s: PositiveFloat
    calibrations: tuple[Calibration, ...] = Field(min_length=1)

    @property
    def free_bytes(self) -> int:
        return self.memory_bytes - self.overhead_bytes

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.model_dump_json().encode()).hexdigest()[:12]

    def with_only(self, calibrations: list[Calibration]) -> Self:
        return self.model_copy(update={"calibrations": tuple(calibrations)})


def open_profile(name: str) -> Profile:
    shipped = name in SHIPPED_PROFILES
    path = Path(str(files(__package__) / "profiles" / f"{name}.json") if shipped else name)
    if not path.is_file():
        raise InputError(
            f"There is no profile {path}. Use {', '.join(SHIPPED_PROFILES)}, or a file that "
            "`stepscope calibrate` wrote."
        )
    try:
        if path.stat().st_size > MAX_PROFILE_BYTES:
            raise InputError(f"{path} is no profile: it is larger than 1 MiB.")
        return Profile.model_validate_json(path.read_bytes().decode("utf-8-sig"))
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"The profile {path} cannot be read: {one_line(error)}.") from None
    except ValidationError as error:
        fault = error.errors()[0]
        where = ".".join(map(str, fault["loc"]))
        cause = one_line(f"{where}: {fault['msg']}" if where else fault["msg"])
        raise InputError(
            f"{path} is damaged, or is no profile ({cause}). Make one with `stepscope calibrate`."
        ) from None


def shipped_profile_of(device_name: object) -> str | None:
    return next((n for n in SHIPPED_PROFILES if open_profile(n).device_name == device_name), None)
