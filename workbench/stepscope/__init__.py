"""An LLM inference workbench that records and explains every step."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from stepscope.api.comparing import capacity, compare, sweep
    from stepscope.api.runs import RunReport, load, run, runs
    from stepscope.config import RunConfig
    from stepscope.errors import InputError, RunError

__all__ = [
    "InputError",
    "RunConfig",
    "RunError",
    "RunReport",
    "capacity",
    "compare",
    "load",
    "run",
    "runs",
    "sweep",
]

NEEDS_WSL = "On Windows, Stepscope runs only in WSL 2. Install that with `wsl --install`."
# Imported on first use: they bring pandas and Plotly, which `--help` must do without.
_MODULES = {
    **dict.fromkeys(("InputError", "RunError"), "stepscope.errors"),
    "RunConfig": "stepscope.config",
    **dict.fromkeys(("RunReport", "load", "run", "runs"), "stepscope.api.runs"),
    **dict.fromkeys(("capacity", "compare", "sweep"), "stepscope.api.comparing"),
}


def __dir__() -> list[str]:
    return __all__


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if sys.platform == "win32" and name != "InputError":
        raise __getattr__("InputError")(NEEDS_WSL)
    return getattr(import_module(_MODULES[name]), name)
