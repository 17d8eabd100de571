"""Building a rank's blocks from a checkpoint's tensors."""

import re
from dataclasses import replace
from pathlib import Path

import torch

from stepscope.errors import InputError
from stepscope.models import hub
from stepscope.models.architecture import HEAD, ModelShape
from stepscope.models.blocks import BLOCKS
from stepscope.models.blocks.block import Loaded
from stepscope.models.checkpoint import Checkpoint
from stepscope.models.decoder import BlockDecoder
from stepscope.models.hub import Progress
from stepscope.models.rotary import Rotary
from stepscope.models.share import WHOLE, Share, Weights
from stepscope.models.tensors import RandomTensors, StoredTensors, Tensors, open_tensors

# Old checkpoints store the rotary frequencies, which follow from the config. Medusa-2's hold
# their heads too, which the drafter reads.
READ_ELSEWHERE = re.compile(rf".*rotary_emb\.inv_freq|medusa_head\..*|{HEAD}")
VISION = re.compile(r"(model\.)?(visual|vision_tower|multi_modal_projector|image_newline)\b.*")
OTHER_SPELLINGS = {
    r"^(model\.language_model|language_model\.model)\.(model\.)?": "model.",
    r"^language_model\.lm_head": "lm_head",
    r"^backbone\.embedding\.": "backbone.embeddings.",
}


def weight_files(checkpoint: Checkpoint, random: bool, progress: Progress) -> list[Path] | None:
    """Downloads them if need be. None for random weights."""
    if random or checkpoint.folder is None:
        return None
    return hub.fetch_weights(checkpoint.model, checkpoint.folder, progress)


def load_blocks(
    checkpoint: Checkpoint,
    files: list[Path] | None,
    device: torch.device,
    dtype: torch.dtype,
    progress: Progress,
    share: Share = WHOLE,
) -> BlockDecoder:
    """With no files, the weights are random."""
    shape = checkpoint.shape
    if files is None:
        return _build(checkpoint, shape, RandomTensors(), device, dtype, progress, share)
    with open_tensors(checkpoint.model, files, _usual_spelling) as tensors:
        _refuse_foreign_tensors(checkpoint, tensors)
        # A checkpoint may call its tables tied and store two; like transformers, trust the tensors.
        if shape.tied_embeddings and tensors.differ(HEAD, f"{shape.embedding}.weight"):
            shape = replace(shape, tied_embeddings=False)
        return _build(checkpoint, shape, tensors, device, dtype, progress, share)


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


def _refuse_foreign_tensors(checkpoint: Checkpoint, tensors: StoredTensors) -> None:
    shape = checkpoint.shape
    groups = [shape.tables(), *(part.weights(shape.hidden_size, WHOLE) for part in shape.parts())]
    known = {
        piece.name.format(expert)
        for weights in groups
        for weight in weights.values()
        for piece in weight.pieces
        for expert in weight.experts or [None]
    }
    for name in sorted(tensors.names - known):
        if not (READ_ELSEWHERE.fullmatch(name) or (shape.sees_images and VISION.fullmatch(name))):
            raise InputError(
                f"{checkpoint.model} has a tensor {name}, which Stepscope does not implement. "
                "Use a checkpoint without it."
            )
