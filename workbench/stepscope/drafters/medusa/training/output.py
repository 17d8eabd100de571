"""The output folder of a training. It appears whole or not at all, and overwrites no file."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from stepscope.atomic_files import atomic_file
from stepscope.errors import InputError
from stepscope_storage.home import default_home
from stepscope_storage.privacy import make_private, make_private_folder


def check_output(folder: Path) -> None:
    """Refuse an unusable folder before any training is done."""
    with _explained(folder):
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise InputError(f"{folder} exists, and is not an empty folder. Choose another output.")
        # A rename cannot replace a mount point, and leaves a shell in a folder that is gone.
        if folder.is_mount() or folder == Path.cwd():
            raise InputError(f"{folder} is in use and cannot be replaced. Name a folder inside it.")
        nearest = next(parent for parent in folder.parents if parent.exists())
        if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
            raise InputError(f"No folder can be made in {nearest}. Choose another output.")


def save_folder(folder: Path, contents: dict[str, bytes]) -> None:
    is_in_home = folder.is_relative_to(default_home().resolve())
    with _explained(folder):
        if is_in_home:
            make_private_folder(folder.parent)
        folder.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".heads-", dir=folder.parent) as private:
            staged = Path(private) / "heads"
            staged.mkdir()
            for name, data in contents.items():
                with atomic_file(staged / name) as file:
                    file.write(data)
            if folder.exists():
                shutil.copymode(folder, staged)
            if is_in_home:
                make_private(staged)
            staged.rename(folder)  # fails if files have appeared there meanwhile


@contextmanager
def _explained(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"Cannot save heads in {folder}: {error.strerror}. Choose another output."
        ) from None
