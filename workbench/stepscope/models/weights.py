"""Checking a checkpoint's tensors against its config, and building a rank's blocks from them."""

import re
from pathlib import Path

import torch

from stepscope.models import hub
from stepscope.models.architecture import HEAD, ModelShape
from stepscope.models.blocks import BLOCKS
from stepscope.models.blocks.block import Loaded
from stepscope.models.checkpoint import Checkpoint
from stepscope.models.decoder import BlockDecoder
from stepscope.models.hub import Progress
from stepscope.models.leftovers import outside_towers, refuse_leftovers
from stepscope.models.rotary import Rotary
from stepscope.models.share import WHOLE, Share, Weights
from stepscope.models.tensors import RandomTensors, StoredTensors, Tensors, open_tensors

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


def stored_shape(checkpoint: Checkpoint, files: list[Path]) -> ModelShape:
    """The shape that loading these files gives. Refuses a native family's that do not fit it."""
    shape = checkpoint.shape
    with open_tensors(checkpoint.model, files, _usual_spelling) as tensors:
        # A checkpoint may call its tables tied and store two; like transformers, trust the tensors.
        embedding = _usual_spelling(f"{shape.embedding}.weight")
        if shape.tied_embeddings and tensors.differ(HEAD, embedding):
            shape = shape.untied()
        if not shape.borrowed:
            _check_tensors(checkpoint, shape, tensors)
    return shape


def load_blocks(
    checkpoint: Checkpoint,
    files: list[Path] | None,
    device: torch.device,
    dtype: torch.dtype,
    progress: Progress,
    share: Share = WHOLE,
) -> BlockDecoder:
    """With no files, the weights are random."""
    place = device, dtype, progress, share
    if files is None:
        return _build(checkpoint, checkpoint.shape, RandomTensors(), *place)
    shape = stored_shape(checkpoint, files)
    with open_tensors(checkpoint.model, files, _usual_spelling) as tensors:
        return _build(checkpoint, shape, tensors, *place)


def _build(
    checkpoint: Checkpoint,
    shape: ModelShape,
    tensors: Tensors,
    device: torch.device,
    dtype: torch.dtype,
    progress: Progress,
    share: Share,
) -> BlockDecoder:
    attention = shape.attention()
    rotary = Rotary.of(checkpoint.text_config, attention[0].head_size) if attention else None

    def load(weights: Weights) -> Loaded:
        loaded = {role: tensors.load(weight, device, dtype) for role, weight in weights.items()}
        return Loaded(loaded, shape, share, rotary)

    blocks, parts = [], list(shape.parts(share))
    for done, part in enumerate(parts):
        progress(done / len(parts))
        blocks.append(BLOCKS[type(part)](part, load(part.weights(shape.hidden_size, share))))
    return BlockDecoder(load(shape.tables(share)), blocks, device, dtype)


def _usual_spelling(name: str) -> str:
    for other, usual in OTHER_SPELLINGS.items():
        name = re.sub(other, usual, name)
    return name


def _check_tensors(checkpoint: Checkpoint, shape: ModelShape, tensors: StoredTensors) -> None:
    """All of them, whichever a rank takes."""
    groups = [shape.tables(), *(part.weights(shape.hidden_size, WHOLE) for part in shape.parts())]
    pieces = [
        piece._replace(name=piece.name.format(expert))
        for weights in groups
        for weight in weights.values()
        for piece in weight.pieces
        for expert in weight.experts or [None]
    ]
    unread = tensors.names - {HEAD, *(piece.name for piece in pieces)}
    unread = outside_towers(unread) if shape.sees_images else unread
    refuse_leftovers(checkpoint.model, checkpoint.config, unread)
    for piece in pieces:
        tensors.check(piece)
