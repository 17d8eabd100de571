"""Loading through transformers: quietly, with no remote code and no pickle, and with our errors."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModel, PreTrainedConfig
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.modeling_utils import LoadStateDictConfig
from transformers.utils import logging

from stepscope.errors import InputError
from stepscope.formatting import one_line
from stepscope.models.loading import hub
from stepscope.models.loading.checks import outside_towers, refuse_leftovers

HOST, META = torch.device("cpu"), torch.device("meta")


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


def load_pretrained(loader: Any, folder: Path, part: str, **options: Any) -> Any:
    with loading(part, folder):
        return loader.from_pretrained(folder, trust_remote_code=False, **options)


def load_modules(
    loader: Any,
    config: PreTrainedConfig,
    folder: Path | None,
    dtype: torch.dtype,
    device: torch.device = HOST,
    **options: Any,
) -> Any:
    """Load a transformers model straight onto a device. With no folder, it gets seeded noise.

    `loader` is AutoModelForCausalLM for a language model, or AutoModel for its vision tower.
    """
    if folder is None:
        with torch.random.fork_rng([device] if device.type == "cuda" else []), device:
            torch.manual_seed(0)
            model = loader.from_config(copy.deepcopy(config), dtype=dtype, **options)
        return model.to(device).eval()  # the legacy constructors of tensors ignore the context
    files = [str(file) for file in hub.fetch_weights(str(folder), folder, lambda _: None)]
    return _load(loader, config, folder, device, files=files, dtype=dtype, **options)


def check_modules(
    loader: Any, config: PreTrainedConfig, folder: Path, shapes: Mapping[str, tuple[int, ...]]
) -> None:
    """Refuses what `load_modules` would, from the stored tensors' names and shapes alone."""
    tensors = {name: torch.empty(shape, device=META) for name, shape in shapes.items()}
    _load(loader, config, folder, META, tensors=tensors)


def _load(
    loader: Any,
    config: PreTrainedConfig,
    folder: Path,
    device: torch.device,
    files: list[str] | None = None,
    tensors: dict[str, torch.Tensor] | None = None,
    dtype: torch.dtype = torch.float32,
    **options: Any,
) -> Any:
    """These are from_pretrained's own steps. It takes a device only with accelerate installed."""
    with loading("weights", folder), quiet():
        with META:
            model = loader.from_config(copy.deepcopy(config), dtype=dtype, **options)
        settings = LoadStateDictConfig(
            ignore_mismatched_sizes=True,
            device_map={"": device},
            dtype=dtype,
            dtype_plan=model._get_dtype_plan(dtype),
            weight_mapping=get_model_conversion_mapping(model),  # type: ignore[arg-type]
        )
        found, _ = model._load_pretrained_model(model, tensors, files, settings)
        found = model._finalize_model_loading(model, settings, found)
    _refuse_mismatches(loader, config, folder, found.to_dict())
    return model.eval()


def _refuse_mismatches(
    loader: Any, config: PreTrainedConfig, folder: Path, found: Mapping[str, Any]
) -> None:
    for name in sorted(found["missing_keys"]):
        raise InputError(f"{folder} lacks the tensor {name}. Fetch it again.")
    unread = set(found["unexpected_keys"])
    outside = outside_towers(unread)
    refuse_leftovers(str(folder), config, unread - outside if loader is AutoModel else outside)
    for name, stored, wanted in sorted(found["mismatched_keys"]):
        raise InputError(
            f"{folder} has {name} as {list(stored)}, but its config calls for {list(wanted)}. "
            "Use one that matches."
        )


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
