"""Checking a checkpoint's tensors against its config, and building a rank's decoder from them."""

import re
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch

from stepscope.models.decoder import NativeDecoder
from stepscope.models.families import FAMILIES
from stepscope.models.layers import specs
from stepscope.models.layers.attention import Attention
from stepscope.models.layers.base import Layer, LoadedWeights
from stepscope.models.layers.feed_forward import Mlp, Moe
from stepscope.models.layers.recurrent import Lru, Mamba, Mamba2
from stepscope.models.layers.rope import Rope
from stepscope.models.loading import hub
from stepscope.models.loading.checkpoint import Checkpoint
from stepscope.models.loading.checks import outside_towers, refuse_leftovers
from stepscope.models.loading.hub import Progress
from stepscope.models.loading.tensors import RandomTensors, StoredTensors, Tensors, open_tensors
from stepscope.models.model_config import HEAD, ModelConfig
from stepscope.models.sharding import UNSHARDED, Shard, Weights

LAYERS: dict[type[specs.LayerSpec], type[Layer[Any]]] = {
    specs.AttentionSpec: Attention,
    specs.MlpSpec: Mlp,
    specs.MoeSpec: Moe,
    specs.MambaSpec: Mamba,
    specs.Mamba2Spec: Mamba2,
    specs.LruSpec: Lru,
}
# Where transformers has kept the language model of a multimodal checkpoint, on either backend.
LANGUAGE_MODEL_ALIASES = {
    r"^(model\.language_model|language_model\.model)\.(model\.)?": "model.",
    r"^language_model\.lm_head": "lm_head",
}


def weight_files(checkpoint: Checkpoint, random: bool, progress: Progress) -> list[Path] | None:
    """The checkpoint's safetensors files, downloaded if need be. None for random weights."""
    if random or checkpoint.folder is None:
        return None
    files = hub.fetch_weights(checkpoint.model, checkpoint.folder, progress)
    with open_tensors(checkpoint.model, files) as tensors:
        tensors.refuse_quantized()
    return files


def stored_model_config(checkpoint: Checkpoint, files: list[Path]) -> ModelConfig:
    """The config that these files load as. Refuses a native family's tensors that do not fit."""
    model_config = checkpoint.model_config
    rename = partial(_canonical_name, model_config)
    with open_tensors(checkpoint.model, files, rename) as tensors:
        # A checkpoint may call its LM head tied and store another; like transformers, trust that.
        embedding = rename(f"{model_config.embedding}.weight")
        if model_config.tied_embeddings and tensors.differ(HEAD, embedding):
            model_config = model_config.untied()
        if not model_config.transformers_backend:
            _check_tensors(checkpoint, model_config, tensors)
    return model_config


def load_layers(
    checkpoint: Checkpoint,
    files: list[Path] | None,
    device: torch.device,
    dtype: torch.dtype,
    progress: Progress,
    shard: Shard = UNSHARDED,
) -> NativeDecoder:
    """With no files, the weights are random."""
    model_config = checkpoint.model_config
    source: AbstractContextManager[Tensors] = nullcontext(RandomTensors())
    if files is not None:
        model_config = stored_model_config(checkpoint, files)
        source = open_tensors(checkpoint.model, files, partial(_canonical_name, model_config))
    attention = model_config.attention()
    rope = Rope.of(checkpoint.text_config, attention[0].head_size) if attention else None

    def load(tensors: Tensors, weights: Weights) -> LoadedWeights:
        loaded = {role: tensors.load(weight, device, dtype) for role, weight in weights.items()}
        return LoadedWeights(loaded, model_config, shard, rope)

    sublayers, layer_specs = [], list(model_config.layer_specs(shard))
    with source as tensors:
        for done, spec in enumerate(layer_specs):
            progress(done / len(layer_specs))
            loaded = load(tensors, spec.weights(model_config.hidden_size, shard))
            sublayers.append(LAYERS[type(spec)](spec, loaded))
        outer = load(tensors, model_config.outer_weights(shard))
    return NativeDecoder(outer, sublayers, device, dtype)


def _canonical_name(model_config: ModelConfig, name: str) -> str:
    own = {} if model_config.transformers_backend else FAMILIES[model_config.family].tensor_aliases
    for alias, canonical in {**LANGUAGE_MODEL_ALIASES, **own}.items():
        name = re.sub(alias, canonical, name)
    return name


def _check_tensors(
    checkpoint: Checkpoint, model_config: ModelConfig, tensors: StoredTensors
) -> None:
    """Check every tensor, whichever ones this rank takes."""
    pieces = [
        piece._replace(name=piece.name.format(expert))
        for weight in model_config.weights()
        for piece in weight.pieces
        for expert in weight.experts or [None]
    ]
    unread = tensors.names - {HEAD, *(piece.name for piece in pieces)}
    unread = outside_towers(unread) if model_config.takes_images else unread
    refuse_leftovers(checkpoint.model, checkpoint.config, unread)
    for piece in pieces:
        tensors.check(piece)
