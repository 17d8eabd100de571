"""Everything about a model but its weights: enough to refuse a run before the long download."""

import copy
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from sentencepiece import SentencePieceProcessor
from tokenizers import Tokenizer, decoders, normalizers
from transformers import (
    CONFIG_MAPPING,
    AutoConfig,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
)

from stepscope.config.groups import ModelSettings
from stepscope.errors import InputError
from stepscope.models.families import FAMILIES, describe
from stepscope.models.loading import checks, hub
from stepscope.models.loading.configs import built_in_config, read_config
from stepscope.models.loading.pretrained import load_pretrained, loading, quiet
from stepscope.models.model_config import ModelConfig
from stepscope.models.quantization.schemes import read_quantization
from stepscope.models.replies.constraints import Grammars
from stepscope.models.text.tokenizer import DEFINITION, ModelTokenizer, tokenizer_settings
from stepscope.models.transformers_backend.probe import probe_model_config
from stepscope.models.vision.tower import Vision
from stepscope.models.vision.towers import TOWERS


@dataclass(frozen=True)
class Checkpoint:
    model: str
    folder: Path | None
    """None for a built-in shape."""
    config: PreTrainedConfig
    model_config: ModelConfig
    tokenizer: ModelTokenizer | None = None
    eos_tokens: frozenset[int] = frozenset()
    vision: Vision | None = None

    @property
    def text_config(self) -> PreTrainedConfig:
        return self.config.get_text_config()

    @cached_property
    def grammars(self) -> Grammars:
        return Grammars(self.tokenizer, self.model_config.vocab_size, self.eos_tokens)

    @property
    def revision(self) -> str | None:
        """The commit of a model from the hub, after which its folder is named."""
        return None if self.folder is None or hub.is_folder(self.model) else self.folder.name


def open_checkpoint(settings: ModelSettings, progress: hub.Progress = lambda _: None) -> Checkpoint:
    model = settings.model
    if built_in := built_in_config(settings):
        config = AutoConfig.for_model(**copy.deepcopy(built_in))
        checkpoint = Checkpoint(model, None, config, describe(config.to_dict()))
    else:
        checkpoint = open_folder(model, hub.fetch_description(model, progress))
    return replace(checkpoint, model_config=checkpoint.model_config.quantized(settings))


def open_folder(model: str, folder: Path) -> Checkpoint:
    """Open a checkpoint from local files, without the network."""
    checks.refuse_adapters(model, folder)
    raw = read_config(folder)
    checks.refuse_unloadable(model, raw)
    side_files = (name for name in hub.QUANTIZATION_FILES if (folder / name).exists())
    quantization = read_quantization(
        model, raw, {name: read_config(folder, name) for name in side_files}
    )
    if raw["model_type"] in FAMILIES:
        config, model_config = _native_configs(model, folder, raw)
        model_config = replace(model_config, quantization=quantization)
    elif quantization:
        raise InputError(
            f"{model} is quantized, and its family, {raw['model_type']}, runs on the Transformers "
            "backend, which reads no quantized weights. Use its unquantized checkpoint."
        )
    else:
        config = load_pretrained(AutoConfig, folder, "config.json")
        model_config = probe_model_config(model, config)
    tokenizer, vision = _tokenizer(folder), None
    if model_config.takes_images:
        vision = TOWERS[model_config.family](folder, config, tokenizer)
        model_config = vision.with_parameter_count(model_config)
    elif raw.get("vision_config"):
        model_config = replace(model_config, has_unused_tower=True)
    eos_tokens = _eos_tokens(folder, config, tokenizer)
    return Checkpoint(model, folder, config, model_config, tokenizer, eos_tokens, vision)


def _native_configs(
    model: str, folder: Path, raw: dict[str, Any]
) -> tuple[PreTrainedConfig, ModelConfig]:
    describe(raw)  # names a bad size more plainly than transformers does
    config_type = FAMILIES[raw["model_type"]].config_type
    loader = CONFIG_MAPPING[config_type] if config_type else AutoConfig
    with quiet():
        config = load_pretrained(loader, folder, "config.json")
    for each in (config, config.get_text_config()):  # or transformers would act on it for a tower
        vars(each).pop("quantization_config", None)
    # transformers files a Mistral with layer_types under another family, which computes the same.
    completed = config.to_dict() | {"model_type": raw["model_type"]}
    if not raw.get("vision_config"):  # transformers makes one up
        completed.pop("vision_config", None)
    if "text_config" in raw and "tie_word_embeddings" not in raw:
        completed.pop("tie_word_embeddings", None)  # its default is wrong for Mistral Small 3
    model_config = describe(completed)
    checks.refuse_unsupported(model, raw, config, model_config)
    return config, model_config


def _tokenizer(folder: Path) -> ModelTokenizer | None:
    if (folder / DEFINITION).exists():
        return ModelTokenizer(folder)
    if not hub.has_tokenizer(folder):
        return None
    with quiet(), loading("tokenizer", folder):  # transformers converts the older formats
        # SentencePiece's models were trained with a BOS, which transformers adds only if told to.
        bos = tokenizer_settings(folder).get("add_bos_token", (folder / "tokenizer.model").exists())
        converted = load_pretrained(AutoTokenizer, folder, "tokenizer", add_bos_token=bos)
    if not hasattr(converted, "backend_tokenizer"):
        raise InputError(f"The tokenizer in {folder} cannot stream. Add a {DEFINITION} for it.")
    backend = converted.backend_tokenizer
    if backend.pre_tokenizer is None and tokenizer_settings(folder).get("add_prefix_space", True):
        _restore_prefix_space(backend, folder / "tokenizer.model")
    return ModelTokenizer(folder, backend.to_str())


def _restore_prefix_space(backend: Tokenizer, file: Path) -> None:
    """transformers 5.17 leaves out the space that SentencePiece puts before a text."""
    wanted = file.exists() and SentencePieceProcessor(str(file)).encode("a", out_type=str)
    if wanted and "".join(wanted) == "▁a" and backend.normalizer.normalize_str("a") == "a":
        backend.normalizer = normalizers.Sequence([backend.normalizer, normalizers.Prepend("▁")])
        backend.decoder = decoders.Sequence([backend.decoder, decoders.Strip(" ", left=1)])


def _eos_tokens(
    folder: Path, config: PreTrainedConfig, tokenizer: ModelTokenizer | None
) -> frozenset[int]:
    """When a base model is tuned for chat, often only its tokenizer names the new EOS."""
    ids = getattr(config.get_text_config(), "eos_token_id", None)
    if (folder / "generation_config.json").exists():
        listed = load_pretrained(GenerationConfig, folder, "generation_config.json").eos_token_id
        ids = ids if listed is None else listed
    ends = [*(ids if isinstance(ids, list) else [ids]), tokenizer and tokenizer.eos_token_id]
    return frozenset(end for end in ends if isinstance(end, int))
