"""Everything about a model but its weights: enough to refuse a run before the long download."""

import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import (
    AutoConfig,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedTokenizerFast,
)

from stepscope.errors import InputError
from stepscope.models import hub
from stepscope.models.shape import ModelShape, built_in_config, read_config
from stepscope.models.support import refuse_unsupported
from stepscope.setting_groups import ModelSettings


@dataclass(frozen=True)
class Checkpoint:
    model: str
    folder: Path | None
    """None for a built-in shape."""
    config: PreTrainedConfig
    shape: ModelShape
    tokenizer: PreTrainedTokenizerFast | None
    eos_tokens: frozenset[int]

    @property
    def windows(self) -> list[int | None]:
        """Each layer's sliding window."""
        window = getattr(self.config, "sliding_window", None)
        kinds = getattr(self.config, "layer_types", None)
        if not kinds:
            return [window] * self.shape.layers
        return [window if kind == "sliding_attention" else None for kind in kinds]


def open_checkpoint(settings: ModelSettings) -> Checkpoint:
    model = settings.model
    if built_in := built_in_config(settings):
        config = AutoConfig.for_model(**copy.deepcopy(built_in))
        return Checkpoint(model, None, config, ModelShape.from_config(built_in), None, frozenset())

    folder = hub.fetch_description(model)
    stated = read_config(folder)
    shape = ModelShape.from_config(stated)
    config = _load(AutoConfig, folder, "config.json", trust_remote_code=False)
    refuse_unsupported(model, stated, config)
    return Checkpoint(model, folder, config, shape, _tokenizer(folder), _eos_tokens(folder, config))


def _tokenizer(folder: Path) -> PreTrainedTokenizerFast | None:
    if not hub.has_tokenizer(folder):
        return None
    tokenizer = _load(AutoTokenizer, folder, "tokenizer", trust_remote_code=False)
    if not isinstance(tokenizer, PreTrainedTokenizerFast):
        raise InputError(f"The tokenizer in {folder} cannot stream. Add a tokenizer.json for it.")
    return tokenizer


def _eos_tokens(folder: Path, config: PreTrainedConfig) -> frozenset[int]:
    ids = config.eos_token_id
    if (folder / "generation_config.json").exists():
        stated = _load(GenerationConfig, folder, "generation_config.json").eos_token_id
        ids = ids if stated is None else stated
    return frozenset([ids] if isinstance(ids, int) else ids or ())


def _load(loader: Any, folder: Path, part: str, **options: Any) -> Any:
    try:
        return loader.from_pretrained(folder, **options)
    except Exception as error:  # transformers and tokenizers raise all kinds for a bad file
        cause = " ".join(str(error).split())[:300]
        raise InputError(
            f"The {part} in {folder} cannot be loaded ({cause}). Mend it, or fetch it again."
        ) from None
