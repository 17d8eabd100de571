"""Writing a file in the data folder."""

from contextlib import suppress
from pathlib import Path
from uuid import uuid4

from stepscope.errors import InputError


def write_whole(path: Path, data: bytes | memoryview) -> None:
    """No reader meets the file half written."""
    draft = path.with_name(f"{uuid4()}.part")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(data)
        draft.replace(path)
    except OSError as error:
        with suppress(OSError):
            draft.unlink()
        raise InputError(
            f"Cannot write in {path.parent}: {error.strerror}. Make room there, or set "
            "STEPSCOPE_HOME to another folder."
        ) from None
