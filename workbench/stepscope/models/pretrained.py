"""Loading through transformers: quietly, with no remote code and no pickle, and with our errors."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig
from transformers.utils import logging

from stepscope.errors import InputError, one_line


@contextmanager
def loading(part: str, folder: Path) -> Iterator[None]:
    try:
        yield
    except (InputError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # transformers and tokenizers raise all kinds for a bad file
        raise InputError(
            f"The {part} in {folder} cannot be loaded ({one_line(error)}). "
            "Mend it, or fetch it again."
        ) from None


def load_part(loader: Any, folder: Path, part: str, **options: Any) -> Any:
    with loading(part, folder):
        return loader.from_pretrained(folder, trust_remote_code=False, **options)


def load_modules(
    loader: Any, config: PreTrainedConfig, folder: Path | None, dtype: torch.dtype, **options: Any
) -> Any:
    """A model of transformers', on the host. With no folder, its weights are seeded noise."""
    if folder is None:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            return loader.from_config(config, dtype=dtype, **options).eval()
    options |= {"config": config, "dtype": dtype, "use_safetensors": True}
    options |= {"output_loading_info": True, "ignore_mismatched_sizes": True}
    with quiet():
        model, found = load_part(loader, folder, "weights", **options)
    for name in sorted(found["missing_keys"]):
        raise InputError(f"{folder} lacks the tensor {name}. Fetch it again.")
    for name in sorted(found["unexpected_keys"] if hasattr(config, "auto_map") else ()):
        raise InputError(
            f"{folder} has the tensor {name}, which only its own code knows how to use. "
            "Stepscope runs no code from a checkpoint: choose another model."
        )
    for name, stored, wanted in sorted(found["mismatched_keys"]):
        raise InputError(
            f"{folder} has {name} as {list(stored)}, but its config calls for {list(wanted)}. "
            "Use one that matches."
        )
    return model


@contextmanager
def quiet() -> Iterator[None]:
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()
