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
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, logging

from stepscope.errors import InputError
from stepscope.formatting import one_line
from stepscope.models.loading.checks import outside_towers, refuse_leftovers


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
    loader: Any, config: PreTrainedConfig, folder: Path | None, dtype: torch.dtype, **options: Any
) -> Any:
    """Load a transformers model on the host. With no folder, its weights are seeded noise.

    `loader` is AutoModelForCausalLM for a language model, or AutoModel for its vision tower.
    """
    if folder is None:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            return loader.from_config(config, dtype=dtype, **options).eval()
    options |= {
        "config": _with_weights_file(config, folder),
        "dtype": dtype,
        "use_safetensors": True,
    }
    options |= {"output_loading_info": True, "ignore_mismatched_sizes": True}
    with quiet():
        model, found = load_pretrained(loader, folder, "weights", **options)
    _refuse_mismatches(loader, config, folder, found)
    return model


def check_modules(
    loader: Any, config: PreTrainedConfig, folder: Path, shapes: Mapping[str, tuple[int, ...]]
) -> None:
    """Refuses what `load_modules` would, from the stored tensors' names and shapes alone.

    These are from_pretrained's own steps. It takes the meta device only with accelerate installed.
    """
    with loading("weights", folder), quiet():
        with torch.device("meta"):
            model = loader.from_config(copy.deepcopy(config))
            tensors = {name: torch.empty(shape) for name, shape in shapes.items()}
        settings = LoadStateDictConfig(
            ignore_mismatched_sizes=True,
            device_map={"": torch.device("meta")},
            weight_mapping=get_model_conversion_mapping(model),  # type: ignore[arg-type]
        )
        found, _ = model._load_pretrained_model(model, tensors, None, settings)
        found = model._finalize_model_loading(model, settings, found)
    _refuse_mismatches(loader, config, folder, found.to_dict())


def _with_weights_file(config: PreTrainedConfig, folder: Path) -> PreTrainedConfig:
    """Left to itself, transformers may read other files than those that were checked."""
    config, sharded = copy.deepcopy(config), (folder / SAFE_WEIGHTS_INDEX_NAME).exists()
    for each in (config, config.get_text_config()):
        each.transformers_weights = SAFE_WEIGHTS_INDEX_NAME if sharded else SAFE_WEIGHTS_NAME
    return config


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
