"""Finding and reading the files of Medusa heads, in a folder or on the hub."""

import re
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from stepscope.errors import InputError
from stepscope.models.loading import hub

CONFIG_FILE, HEADS_FILE = "config.json", "medusa_lm_head.safetensors"
# The first kind that is there is the only one fetched and read.
FILE_KINDS = (HEADS_FILE, "medusa_lm_head.pt", "*.safetensors", "pytorch_model*.bin")
_HEAD_TENSOR = re.compile(
    r"(?:medusa_heads?\.)?((?:\d+|blocks|lm_heads)\..+|lm_head\.weight|token_map)"
)


def find_files(source: str, progress: hub.Progress) -> list[Path]:
    folder = hub.local_folder(source)
    on_hub = not hub.is_folder(source)
    files = _weight_files(folder) if folder else []
    # Shards in the hub's cache may be what is left of an interrupted download.
    if on_hub and (not files or "-of-" in files[0].name):
        for kind in FILE_KINDS:
            if files := _weight_files(hub.download(source, [CONFIG_FILE, kind], None, progress)):
                break
    if not files:
        raise InputError(
            f"{source} holds no Medusa heads: it has none of {', '.join(FILE_KINDS)}. "
            "`stepscope train-medusa` makes heads for any model."
        )
    return files


def read_tensors(files: list[Path]) -> dict[str, Tensor]:
    """Read the heads' tensors, without their prefix. A whole model's other tensors stay unread."""
    tensors: dict[str, Tensor] = {}
    for file in files:
        try:
            tensors |= _read(file)
        except Exception:  # a damaged pickle raises all kinds
            raise InputError(
                f"{file} is damaged, or holds more than tensors and is not safe to load. "
                "Fetch it again, or save it as safetensors."
            ) from None
    return tensors


def _weight_files(folder: Path) -> list[Path]:
    return next(filter(None, (sorted(folder.glob(kind)) for kind in FILE_KINDS)), [])


def _read(file: Path) -> dict[str, Tensor]:
    if file.suffix == ".safetensors":
        with safe_open(file, "pt") as holder:
            names = _head_names(dict.fromkeys(holder.keys()))
            return {short: holder.get_tensor(name) for name, short in names.items()}
    saved = torch.load(file, map_location="cpu", weights_only=True, mmap=True)
    return {short: saved[name].detach() for name, short in _head_names(saved).items()}


def _head_names(tensors: Mapping[str, object]) -> dict[str, str]:
    return {name: match[1] for name in tensors if (match := _HEAD_TENSOR.fullmatch(name))}
