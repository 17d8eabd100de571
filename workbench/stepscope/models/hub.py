"""Finding a model's files in a folder, in the hub's cache or on the hub, in that order."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from huggingface_hub import errors, snapshot_download, try_to_load_from_cache
from tqdm import tqdm

from stepscope.errors import InputError, one_line

Progress = Callable[[float], None]

DESCRIPTION_FILES = [
    "config.json",
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "hf_quant_config.json",
    "quantize_config.json",
    "adapter_config.json",
    "model.safetensors.index.json",
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.*",
    "vocab.json",
    "merges.txt",
]


def is_folder(model: str) -> bool:
    return os.path.isdir(model)  # noqa: PTH112 (Path's raises for an overlong name)


def local_folder(model: str) -> Path | None:
    """The model's folder if it is on this machine, though its weights may not be."""
    if is_folder(model):
        return Path(model)
    try:
        config = try_to_load_from_cache(model, "config.json")
    except errors.HFValidationError:
        raise InputError(
            f"The model {model!r} is neither a folder nor a hub id. "
            "Give the folder that holds config.json, or an id of the form owner/name."
        ) from None
    return Path(config).parent if isinstance(config, str) else None


def fetch_description(model: str) -> Path:
    """The folder with the config and the tokenizer. A complete copy is used without asking."""
    folder = local_folder(model)
    if folder and (is_folder(model) or _is_complete(folder)):
        return folder
    return download(model, DESCRIPTION_FILES, None, lambda _: None)


def fetch_weights(model: str, folder: Path, progress: Progress) -> list[Path]:
    """The safetensors files of the model whose description is in `folder`."""
    files = _weight_files(folder)
    if not is_folder(model) and not all(map(Path.exists, files)):
        # The snapshot's name is its commit: the weights must match the config already read.
        download(model, [file.name for file in files], folder.name, progress)
    for file in files:
        if not file.exists():
            raise InputError(
                f"{model} has no {file.name}. Weights must be complete and in safetensors files; "
                "transformers' save_pretrained converts other formats."
            )
    return files


def has_tokenizer(folder: Path) -> bool:
    names = ("tokenizer.json", "tokenizer.model", "vocab.json")
    return any((folder / name).exists() for name in names)


def _weight_files(folder: Path) -> list[Path]:
    index = folder / "model.safetensors.index.json"
    if not index.exists():
        return [folder / "model.safetensors"]
    try:
        names = set(json.loads(index.read_bytes())["weight_map"].values())
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{index} is damaged ({error}). Fetch the model again.") from None
    return [folder / name for name in sorted(names)]


def _is_complete(folder: Path) -> bool:
    files = [folder / "tokenizer_config.json", *_weight_files(folder)]
    return has_tokenizer(folder) and all(map(Path.exists, files))


def _silent_bar(progress: Progress) -> Any:
    class Bar(tqdm):  # type: ignore[misc]
        def __init__(self, *args: Any, name: str = "", **options: Any) -> None:
            super().__init__(*args, **{**options, "disable": False, "leave": False})

        def display(self, *_: Any, **__: Any) -> None:
            pass

        def update(self, n: float | None = 1) -> None:
            """`progress` raises to cancel. From `display`, that would leave tqdm's lock held."""
            super().update(n)
            if self.unit == "B" and self.total:
                progress(min(self.n / self.total, 1.0))

    return Bar


def _remove_abandoned_parts(snapshot: Path) -> None:
    """The hub's client never resumes or removes what a killed process had fetched of a file."""
    for part in (snapshot.parents[1] / "blobs").glob("*.incomplete"):
        if part.with_name(part.name.partition(".")[0]).exists():
            part.unlink(missing_ok=True)


def download(model: str, files: list[str], revision: str | None, progress: Progress) -> Path:
    bar = _silent_bar(progress)
    try:
        folder = snapshot_download(model, revision=revision, allow_patterns=files, tqdm_class=bar)
        _remove_abandoned_parts(Path(folder))
        return Path(folder)
    except errors.GatedRepoError:
        raise InputError(
            f"{model} is gated. Accept its terms on the model hub, then run `hf auth login`."
        ) from None
    except (errors.RepositoryNotFoundError, errors.LocalEntryNotFoundError) as error:
        missing = isinstance(error, errors.RepositoryNotFoundError)
        cause = "has no such model" if missing else "could not be reached or would not serve it"
        raise InputError(
            f"The model {model!r} is not a folder here, and the model hub {cause}. "
            "Check the spelling and the network; for a private model, run `hf auth login`."
        ) from None
    except Exception as error:  # the hub's client passes on those of HTTP, JSON and the disk
        raise InputError(
            f"{model} could not be downloaded ({one_line(error)}). "
            "Check the network and the free disk space, then run it again."
        ) from None
