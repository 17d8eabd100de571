"""Finds the data folder, without loading any database code."""

import os
from pathlib import Path

from platformdirs import user_data_path


def default_home() -> Path:
    home = os.environ.get("STEPSCOPE_HOME") or user_data_path("stepscope", appauthor=False)
    return Path(home).expanduser().absolute()


def runs_folder(home: Path) -> Path:
    return home / "runs"


def run_path(home: Path, run_id: str) -> Path:
    return runs_folder(home) / f"{run_id}.db"
