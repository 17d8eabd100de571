"""Checking a checkpoint's tensors against its config, and building a rank's decoder from them."""

import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from stepscope.models.decoder import NativeDecoder
from stepscope.models.families import FAMILIES
from stepscope.models.layers.attention import Attention, LatentAttention
from stepscope.models.layers.base import Layer, LoadedWeights
from stepscope.models.layers.feed_forward import Mlp, Moe, ParallelMoe
from stepscope.models.layers.layer_embedding import LayerEmbedding
from stepscope.models.layers.recurrent import DeltaNet, Lru, Mamba, Mamba2, ShortConv
from stepscope.models.layers.rope import Rope
from stepscope.models.layers.specs import attention, feed_forward, recurrent
from stepscope.models.layers.specs.base import LayerSpec
from stepscope.models.loading import hub
from stepscope.models.loading.checkpoint import Checkpoint
from stepscope.models.loading.checks import outside_towers, refuse_leftovers
from stepscope.models.loading.hub import Progress
from stepscope.models.loading.stored import StoredTensors, open_tensors
from stepscope.models.loading.tensors import RandomTensors, Tensors
from stepscope.models.model_config import HEAD, ModelConfig
from stepscope.models.sharding import UNSHARDED, Shard, Weights

LAYERS: dict[type[LayerSpec], type[Layer[Any]]] = {
    attention.AttentionSpec: Attention,
    attention.LatentAttentionSpec: LatentAttention,
    feed_forward.MlpSpec: Mlp,
    feed_forward.MoeSpec: Moe,
    feed_forward.ParallelMoeSpec: ParallelMoe,
    feed_forward.LayerEmbeddingSpec: LayerEmbedding,
    recurrent.MambaSpec: Mamba,
    recurrent.Mamba2Spec: Mamba2,
    recurrent.LruSpec: Lru,
    recurrent.DeltaNetSpec: DeltaNet,
    recurrent.ShortConvSpec: ShortConv,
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
    refuse_undeclared_quantization(checkpoint, files)
    return files


def refuse_undeclared_quantization(checkpoint: Checkpoint, files: list[Path]) -> None:
    quantization = checkpoint.model_config.quantization
    if not (quantization and quantization.method):
        with open_tensors(checkpoint.model, files) as tensors:
            tensors.refuse_quantized()


def stored_model_config(checkpoint: Checkpoint, files: list[Path]) -> ModelConfig:
    """The config that these files load as. Refuses a native family's tensors that do not fit."""
    model_config = checkpoint.model_config
    with _open_canonical(checkpoint, files) as tensors:
        # A checkpoint may call its LM head tied and store another; like transformers, trust that.
        embedding = _canonical_name(model_config, f"{model_config.embedding}.weight")
        if model_config.tied_embeddings and tensors.differ(HEAD, embedding):
            model_config = model_config.untied()
        elif HEAD not in tensors.names and getattr(checkpoint.config, "tie_word_embeddings", False):
            model_config = replace(model_config, tied_embeddings=True)
        if not model_config.transformers_backend:
            model_config = replace(model_config, quantization=tensors.quantization)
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
        source = _open_canonical(checkpoint, files)
    ropes = _ropes(checkpoint, device)

    def load(tensors: Tensors, weights: Weights, rope: Rope | None = None) -> LoadedWeights:
        loaded = LoadedWeights({}, model_config, shard, rope)
        for role, weight in weights.items():
            if weight.format:
                loaded.quantized[role] = tensors.load_quantized(weight, device, dtype)
            else:
                loaded.tensors[role] = tensors.load(weight, device, dtype)
        return loaded

    sublayers, layer_specs = [], list(model_config.layer_specs(shard))
    with source as tensors:
        for done, spec in enumerate(layer_specs):
            progress(done / len(layer_specs))
            loaded = load(tensors, model_config.weights_of(spec, shard), ropes.get(spec))
            sublayers.append(LAYERS[type(spec)](spec, loaded))
        outer = load(tensors, model_config.outer_weights(shard))
    return NativeDecoder(outer, sublayers, list(set(ropes.values())), device, dtype)


def _ropes(checkpoint: Checkpoint, device: torch.device) -> dict[LayerSpec, Rope]:
    """Layers that turn alike get the same one, and so share its table."""
    model_config = checkpoint.model_config

    @cache
    def rope(spec: attention.RopeSpec, size: int) -> Rope:
        return Rope(checkpoint.text_config, spec, size, model_config.rope_scaling, device)

    return {each: rope(each.rope, each.rope_size) for each in model_config.attention() if each.rope}


@contextmanager
def _open_canonical(checkpoint: Checkpoint, files: list[Path]) -> Iterator[StoredTensors]:
    """The tensors by the names, and in the shapes, that the specs use."""
    model_config = checkpoint.model_config
    with open_tensors(checkpoint.model, files, partial(_canonical_name, model_config)) as tensors:
        if not model_config.transformers_backend:
            stacking = FAMILIES[model_config.family].stacking
            for spec in model_config.experts:
                tensors.unstack(f"{spec.module}.experts", model_config.hidden_size, stacking)
        tensors.quantization = scheme = model_config.quantization
        if scheme and scheme.method:  # the tensors know better than the config's patterns
            stored = tensors.quantized_modules()
            tensors.quantization = replace(scheme, stored=stored) if stored else None
        yield tensors


def _canonical_name(model_config: ModelConfig, name: str) -> str:
    own = {} if model_config.transformers_backend else FAMILIES[model_config.family].tensor_aliases
    for alias, canonical in {**LANGUAGE_MODEL_ALIASES, **own}.items():
        name = re.sub(alias, canonical, name)
    return name


def _check_tensors(
    checkpoint: Checkpoint, model_config: ModelConfig, tensors: StoredTensors
) -> None:
    """Check every tensor, whichever ones this rank takes."""
    pieces = [piece for weight in model_config.weights() for piece in weight.stored_pieces]
    unread = tensors.names - {HEAD, *(name for piece in pieces for name in tensors.names_of(piece))}
    unused = tuple(
        f"{name}." for spec in model_config.layer_specs() for name in spec.unused_modules
    )
    unread = {
        name for name in unread if not (name.startswith(unused) or tensors.is_idle_bias(name))
    }
    unread = unread if checkpoint.text_config is checkpoint.config else outside_towers(unread)
    refuse_leftovers(checkpoint.model, checkpoint.config, unread)
    for piece in pieces:
        tensors.check(piece)
