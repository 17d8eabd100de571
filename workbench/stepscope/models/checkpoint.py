"""Everything about a model but its weights: enough to refuse a run before the long download."""

import copy
from dataclasses import dataclass
from pathlib import Path

from transformers import (
    AutoConfig,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedTokenizerFast,
)

from stepscope.errors import InputError
from stepscope.models import hub
from stepscope.models.families import FAMILIES
from stepscope.models.pretrained import load_part
from stepscope.models.probe import probe_shape
from stepscope.models.shape import ModelShape, built_in_config, describe, read_config
from stepscope.models.support import refuse_unloadable, refuse_unsupported
from stepscope.models.vision import Vision
from stepscope.setting_groups import ModelSettings


@dataclass(frozen=True)
class Checkpoint:
    model: str
    folder: Path | None
    """None for a built-in shape."""
    config: PreTrainedConfig
    shape: ModelShape
    tokenizer: PreTrainedTokenizerFast | None = None
    eos_tokens: frozenset[int] = frozenset()
    vision: Vision | None = None

    @property
    def text_config(self) -> PreTrainedConfig:
        return self.config.get_text_config()

    @property
    def revision(self) -> str | None:
        """The commit of a model from the hub, after which its folder is named."""
        return None if self.folder is None or hub.is_folder(self.model) else self.folder.name


def open_checkpoint(settings: ModelSettings) -> Checkpoint:
    model = settings.model
    if built_in := built_in_config(settings):
        config = AutoConfig.for_model(**copy.deepcopy(built_in))
        return Checkpoint(model, None, config, describe(config.to_dict()))

    folder = hub.fetch_description(model)
    stated = read_config(folder)
    refuse_unloadable(model, stated)
    is_ours = stated["model_type"] in FAMILIES
    if is_ours:
        describe(stated)  # names a bad size more plainly than transformers does
    config = load_part(AutoConfig, folder, "config.json")
    if is_ours:
        refuse_unsupported(model, stated, config)
    # transformers files a Mistral with layer_types under another family, which computes the same.
    completed = config.to_dict() | {"model_type": stated["model_type"]}
    shape = describe(completed) if is_ours else probe_shape(model, config)
    tokenizer, vision = _tokenizer(folder), None
    if shape.sees_images:
        vision = Vision(folder, config, tokenizer)
        shape = vision.counted_in(shape)
    return Checkpoint(model, folder, config, shape, tokenizer, _eos_tokens(folder, config), vision)


def _tokenizer(folder: Path) -> PreTrainedTokenizerFast | None:
    if not hub.has_tokenizer(folder):
        return None
    tokenizer = load_part(AutoTokenizer, folder, "tokenizer")
    if not isinstance(tokenizer, PreTrainedTokenizerFast):
        raise InputError(f"The tokenizer in {folder} cannot stream. Add a tokenizer.json for it.")
    return tokenizer


def _eos_tokens(folder: Path, config: PreTrainedConfig) -> frozenset[int]:
    ids = getattr(config.get_text_config(), "eos_token_id", None)
    if (folder / "generation_config.json").exists():
        stated = load_part(GenerationConfig, folder, "generation_config.json").eos_token_id
        ids = ids if stated is None else stated
    return frozenset([ids] if isinstance(ids, int) else ids or ())
