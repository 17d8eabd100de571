"""Checking a checkpoint's tensors against its config, and building a rank's blocks from them."""

import re
from pathlib import Path

import torch

from stepscope.models.decoder import NativeDecoder
from stepscope.models.layers.base import Loaded
from stepscope.models.layers.registry import LAYERS
from stepscope.models.layers.rope import Rotary
from stepscope.models.loading import hub
from stepscope.models.loading.checkpoint import Checkpoint
from stepscope.models.loading.hub import Progress
from stepscope.models.loading.leftovers import outside_towers, refuse_leftovers
from stepscope.models.loading.tensors import RandomTensors, StoredTensors, Tensors, open_tensors
from stepscope.models.model_config import HEAD, ModelConfig
from stepscope.models.sharding import UNSHARDED, Shard, Weights

OTHER_SPELLINGS = {
    r"^(model\.language_model|language_model\.model)\.(model\.)?": "model.",
    r"^language_model\.lm_head": "lm_head",
    r"^backbone\.embedding\.": "backbone.embeddings.",
}


def weight_files(checkpoint: Checkpoint, random: bool, progress: Progress) -> list[Path] | None:
    """Downloads them if need be. None for random weights."""
    if random or checkpoint.folder is None:
        return None
    files = hub.fetch_weights(checkpoint.model, checkpoint.folder, progress)
    with open_tensors(checkpoint.model, files) as tensors:
        tensors.refuse_quantized()
    return files


def stored_shape(checkpoint: Checkpoint, files: list[Path]) -> ModelConfig:
    """The shape that loading these files gives. Refuses a native family's that do not fit it."""
    model_config = checkpoint.model_config
    with open_tensors(checkpoint.model, files, _usual_spelling) as tensors:
        # A checkpoint may call its tables tied and store two; like transformers, trust the tensors.
        embedding = _usual_spelling(f"{model_config.embedding}.weight")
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
    place = device, dtype, progress, shard
    if files is None:
        return _build(checkpoint, checkpoint.model_config, RandomTensors(), *place)
    model_config = stored_shape(checkpoint, files)
    with open_tensors(checkpoint.model, files, _usual_spelling) as tensors:
        return _build(checkpoint, model_config, tensors, *place)


def _build(
    checkpoint: Checkpoint,
    model_config: ModelConfig,
    tensors: Tensors,
    device: torch.device,
    dtype: torch.dtype,
    progress: Progress,
    shard: Shard,
) -> NativeDecoder:
    attention = model_config.attention()
    rotary = Rotary.of(checkpoint.text_config, attention[0].head_size) if attention else None

    def load(weights: Weights) -> Loaded:
        loaded = {role: tensors.load(weight, device, dtype) for role, weight in weights.items()}
        return Loaded(loaded, model_config, shard, rotary)

    blocks, layer_specs = [], list(model_config.layer_specs(shard))
    for done, spec in enumerate(layer_specs):
        progress(done / len(layer_specs))
        blocks.append(LAYERS[type(spec)](spec, load(spec.weights(model_config.hidden_size, shard))))
    return NativeDecoder(load(model_config.tables(shard)), blocks, device, dtype)


def _usual_spelling(name: str) -> str:
    for other, usual in OTHER_SPELLINGS.items():
        name = re.sub(other, usual, name)
    return name


def _check_tensors(
    checkpoint: Checkpoint, model_config: ModelConfig, tensors: StoredTensors
) -> None:
    """All of them, whichever a rank takes."""
    groups = [
        model_config.tables(),
        *(spec.weights(model_config.hidden_size, UNSHARDED) for spec in model_config.layer_specs()),
    ]
    pieces = [
        piece._replace(name=piece.name.format(expert))
        for weights in groups
        for weight in weights.values()
        for piece in weight.pieces
        for expert in weight.experts or [None]
    ]
    unread = tensors.names - {HEAD, *(piece.name for piece in pieces)}
    unread = outside_towers(unread) if model_config.takes_images else unread
    refuse_leftovers(checkpoint.model, checkpoint.config, unread)
    for piece in pieces:
        tensors.check(piece)
