"""Finds the data folder, without loading any database code."""

import os
from pathlib import Path

from platformdirs import user_data_path


def default_home() -> Path:
    home = os.environ.get("STEPSCOPE_HOME") or user_data_path("stepscope", appauthor=False)
    return Path(home).expanduser().absolute()
