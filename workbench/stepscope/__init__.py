"""An LLM inference workbench that records and explains every step."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from stepscope.analysis.report import RunReport
    from stepscope.api import run
    from stepscope.config import RunConfig
    from stepscope.errors import InputError

__all__ = ["InputError", "RunConfig", "RunReport", "run"]

NEEDS_WSL = "On Windows, Stepscope runs only in WSL 2. Install that with `wsl --install`."
# Imported on first use: `run` brings torch, which the page and `--help` must do without.
_MODULES = {
    "InputError": "stepscope.errors",
    "RunConfig": "stepscope.config",
    "RunReport": "stepscope.analysis.report",
    "run": "stepscope.api",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if sys.platform == "win32" and name != "InputError":
        raise __getattr__("InputError")(NEEDS_WSL)
    return getattr(import_module(_MODULES[name]), name)
