"""Finding a model's files in a folder, in the hub's cache or on the hub, in that order.

A model on the hub is OWNER/NAME, or OWNER/NAME@REVISION with a branch, a tag or a commit.
"""

import json
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen
from typing import Any

from huggingface_hub import (
    constants,
    errors,
    get_cached_repo_tree,
    is_offline_mode,
    snapshot_download,
    try_to_load_from_cache,
)
from huggingface_hub.utils import validate_repo_id

from stepscope.errors import InputError

Progress = Callable[[float], None]

# -P: a file in the user's directory must not shadow a library.
DOWNLOADER_COMMAND = [sys.executable, "-P", "-m", "stepscope.models.loading.downloader"]
DOWNLOADER_SETTINGS = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_XET_TELEMETRY_ENABLED": "0",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_HUB_VERBOSITY": "error",
}
# How long the hub may stay silent, and how long if a cached copy will do.
TIMEOUT_S = 60.0
REFRESH_TIMEOUT_S = 5.0
# As in git, no part begins with a dot. A revision is also a path in the cache.
REVISION = re.compile(r"(?=.{,200}$)\w[\w.+=,@#-]*(/\w[\w.+=,@#-]*)*")

# ModelOpt, AutoGPTQ and AutoAWQ may say so in a file of their own, and not in config.json.
QUANTIZATION_FILES = ("hf_quant_config.json", "quantize_config.json", "quant_config.json")
OLDER_TOKENIZER_FILES = ["tokenizer.model*", "vocab.json", "merges.txt"]
METADATA_FILES = [
    "config.json",
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    *QUANTIZATION_FILES,
    "adapter_config.json",
    "model.safetensors.index.json",
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.*",
    "additional_chat_templates/tool_use.jinja",
    *OLDER_TOKENIZER_FILES,
]


def is_folder(model: str) -> bool:
    return os.path.isdir(model)  # noqa: PTH112 (Path's raises for an overlong name)


def pinned(model: str, commit: str | None) -> str:
    """The name of the model at that commit. A folder or a built-in shape has none, and stays."""
    return model if commit is None or is_folder(model) else f"{model.partition('@')[0]}@{commit}"


def local_folder(model: str) -> Path | None:
    """The model's folder if its config and tokenizer are local, though its weights may not be."""
    if is_folder(model):
        return Path(model)
    repo, revision = _split(model)
    partial = _is_listed(repo, revision) and not _cached_snapshot(repo, revision, METADATA_FILES)
    return None if partial else _config_folder(repo, revision)


def fetch_description(model: str, progress: Progress = lambda _: None) -> Path:
    """The folder with the config and the tokenizer. A complete copy is used without asking."""
    if is_folder(model):
        if any(Path(model).glob("*.gguf")) and not any(Path(model).glob("*.safetensors")):
            raise _gguf_refusal(model)
        return Path(model)
    folder = _config_folder(*_split(model))
    # Once the weights are here their commit stays, wherever its branch goes.
    commit = folder.name if folder and all(map(Path.exists, _weight_files(folder))) else None
    return download(model, METADATA_FILES, commit, progress)


def fetch_weights(model: str, folder: Path, progress: Progress) -> list[Path]:
    """The safetensors files of the model whose config is in `folder`."""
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


def may_have_weights(model: str, folder: Path) -> bool:
    """Whether a download could bring the weights that `folder` lacks, as far as the cache knows."""
    if is_folder(model):
        return False
    repo, _ = _split(model)
    if not _is_listed(repo, folder.name):
        return True
    listed = {file.path for file in get_cached_repo_tree(repo, revision=folder.name)}
    return all(file.name in listed for file in _weight_files(folder))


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


def download(model: str, files: list[str], revision: str | None, progress: Progress) -> Path:
    """The snapshot with those of the model's files that match `files`; the cached one if the hub
    fails. `revision` overrides the model's own.

    `progress` is called several times a second, however silent the hub, and may raise to cancel.
    """
    repo, named = _split(model)
    revision = revision or named
    cached = _cached_snapshot(repo, revision, files)
    if cached and cached.name == revision:
        return cached
    timeout_s = REFRESH_TIMEOUT_S if cached else max(TIMEOUT_S, constants.HF_HUB_DOWNLOAD_TIMEOUT)
    job = {"model": model, "repo": repo, "revision": revision, "files": files}
    try:
        return _run_downloader(job | {"timeout_s": timeout_s}, progress)
    except InputError:
        # Asked anew: the hub's listing may have come meanwhile, and show that files are missing.
        if cached := _cached_snapshot(repo, revision, files):
            return cached
        raise


def _gguf_refusal(model: str) -> InputError:
    return InputError(
        f"{model} is in llama.cpp's GGUF format, which Stepscope does not read. Use the "
        "safetensors checkpoint that it was made from, with quantize set to fp8 or int4."
    )


def _split(model: str) -> tuple[str, str | None]:
    repo, at, revision = model.partition("@")
    if repo.lower().endswith("gguf"):
        raise _gguf_refusal(model)
    try:
        validate_repo_id(repo)
    except errors.HFValidationError:
        raise InputError(
            f"The model {model!r} is neither a folder nor a hub id. "
            "Give the folder that holds config.json, or an id of the form owner/name."
        ) from None
    if at and not REVISION.fullmatch(revision):
        raise InputError(
            f"{revision!r} cannot be a revision of {repo}. After the @, give a branch, a tag or "
            "a commit."
        )
    return repo, revision or None


def _config_folder(repo: str, revision: str | None) -> Path | None:
    config = try_to_load_from_cache(repo, "config.json", revision=revision)
    return Path(config).parent if isinstance(config, str) else None


def _is_listed(repo: str, revision: str | None) -> bool:
    """Whether the cache has the hub's list of files. transformers fetches files without it."""
    try:
        get_cached_repo_tree(repo, revision=revision)
    except errors.CachedRepoTreeNotFoundError:
        return False
    return True


def _cached_snapshot(repo: str, revision: str | None, files: list[str]) -> Path | None:
    """The cached snapshot, or None if it lacks one of `files`.

    Without the hub's listing, a tokenizer must do as proof that it is complete.
    """
    folder = _config_folder(repo, revision)
    needless = OLDER_TOKENIZER_FILES if folder and (folder / "tokenizer.json").exists() else []
    try:
        found = snapshot_download(
            repo,
            revision=revision,
            allow_patterns=files,
            ignore_patterns=needless,
            local_files_only=True,
        )
    except OSError:
        return None
    folder = Path(found)
    has_metadata = has_tokenizer(folder) and (folder / "tokenizer_config.json").exists()
    whole = _is_listed(repo, revision) or (files == METADATA_FILES and has_metadata)
    return folder if whole else None


def _run_downloader(job: dict[str, Any], progress: Progress) -> Path:
    if is_offline_mode():
        raise InputError(
            f"{job['model']} is not wholly on this machine, and offline mode forbids a download. "
            "Unset HF_HUB_OFFLINE and TRANSFORMERS_OFFLINE, or give a folder."
        )
    with Popen(
        [*DOWNLOADER_COMMAND, json.dumps(job)],
        stdin=DEVNULL,
        stdout=PIPE,
        env=os.environ | DOWNLOADER_SETTINGS | {"HF_HUB_CACHE": constants.HF_HUB_CACHE},
        start_new_session=True,  # Ctrl-C in the terminal is for this process to handle
    ) as process:
        # Leaving the block closes the pipe, which ends the process at its next tick.
        for message in map(json.loads, process.stdout or ()):
            if "folder" in message:
                return Path(message["folder"])
            if "error" in message:
                raise InputError(message["error"])
            progress(message["fraction"])
    raise InputError(
        f"The download of {job['model']} ended with status {process.returncode}. Run it again."
    )
