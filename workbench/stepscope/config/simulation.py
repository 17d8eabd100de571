"""The settings of a simulated run, and those that it cannot have."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, NonNegativeFloat

from stepscope.config.base import Settings
from stepscope.errors import InputError

Route = Literal["round-robin", "least-loaded", "prefix"]
SHIPPED_PROFILES = ("h100", "h200")
MAX_REPLICAS = 64
UNPRICED = {
    "speculate": None,
    "image": (),
    "served": False,
    "profile": None,
    "warm_prefix": False,
    "attention": "auto",
    "graphs": True,
    "overlap": True,
}
"""The settings whose effect no profile measures, each with the value that it must have."""


def _profile_name(name: Any) -> str | None:
    """A file gets its full path, since a worker may start elsewhere."""
    if name in (None, "none", ""):
        return None
    return str(name if name in SHIPPED_PROFILES else Path(name).absolute())


class SimulationSettings(Settings):
    """Simulation"""

    simulate: Annotated[str | None, BeforeValidator(_profile_name)] = Field(
        None,
        description=f"Run no model, and take each step's time from a profile: "
        f"{', '.join(SHIPPED_PROFILES)}, or a file from `stepscope calibrate`.",
    )
    replicas: int = Field(
        1, ge=1, le=MAX_REPLICAS, description="Simulated engines, each with its own GPUs and cache."
    )
    route: Route = Field(
        "round-robin",
        description="Which replica gets a request. least-loaded: that with the fewest requests. "
        "prefix: that which was sent most of its prompt, unless it is much busier than others.",
    )
    link_speed: float = Field(
        450,
        ge=0.001,
        description="Between simulated ranks, in GB/s each way. The default is NVLink 4's.",
    )
    link_latency_us: NonNegativeFloat = Field(
        10, le=1e6, description="What each simulated collective or send takes, beyond its bytes."
    )


def unpriced_setting(config: Settings) -> str | None:
    return next((name for name, plain in UNPRICED.items() if getattr(config, name) != plain), None)


def refuse_unpriced(config: Settings) -> None:
    if setting := unpriced_setting(config):
        raise InputError(f"A simulation cannot price {setting}. Drop it, or drop simulate.")
