"""File modes. The data folder holds prompts and answers, so only its owner may read it."""

import os
import stat
from contextlib import suppress
from pathlib import Path

PRIVATE_FILE, PRIVATE_FOLDER = 0o600, 0o700
_OTHERS = stat.S_IRWXG | stat.S_IRWXO
_FOLDERS = {"runs", "locks", "traces", "trace-summaries", "workloads", "images", "heads", "wandb"}


def make_private_folder(folder: Path) -> None:
    """Missing parents are made private too, which `mkdir(parents=True)` would not do."""
    if not folder.parent.exists():
        make_private_folder(folder.parent)
    folder.mkdir(PRIVATE_FOLDER, exist_ok=True)


def make_home_private(home: Path) -> None:
    """A folder that has other uses, such as /tmp, keeps its mode: only our entries change."""
    ours = [*(home / name for name in _FOLDERS), *home.glob("catalog.db*")]
    for path in filter(is_exposed, [*ours, *home.glob("catalog.damaged-*")]):
        if not path.is_symlink():  # its target is not part of the data folder
            make_private(path)
    with suppress(OSError):
        subfolders = {path.name for path in home.glob("*/") if is_exposed(path)}
        if subfolders <= _FOLDERS and not home.stat().st_mode & stat.S_ISVTX:
            _restrict_to_owner(home)


def make_private(path: Path) -> None:
    """Recursive, as far as this user and this file system allow."""
    _restrict_to_owner(path)
    if not is_exposed(path):
        for inner in path.rglob("*"):
            if not inner.is_symlink():
                _restrict_to_owner(inner)


def is_exposed(path: Path) -> bool:
    with suppress(OSError):
        return bool(path.stat().st_mode & _OTHERS)
    return False


def _restrict_to_owner(path: Path) -> None:
    with suppress(OSError):
        status = path.stat()
        if status.st_mode & _OTHERS and status.st_uid == os.geteuid():
            path.chmod(stat.S_IMODE(status.st_mode) & ~_OTHERS)
