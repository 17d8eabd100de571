"""Random Medusa heads for the tiny models, and the trees that a run drafted."""

import json

import torch
from safetensors.torch import save_file

from tiny_models import TINY

HIDDEN, VOCABULARY = TINY["hidden_size"], TINY["vocab_size"]


def head_tensors(heads=3, layers=1, layer="{}.{}.linear", bias=True, std=0.01, size=HIDDEN):
    """With a small `std`, each head guesses that a likely next token comes again."""
    generator, tensors = torch.Generator().manual_seed(0), {}
    for name in (layer.format(head, n) for head in range(heads) for n in range(layers)):
        tensors[f"{name}.weight"] = std * torch.randn(size, size, generator=generator)
        if bias:
            tensors[f"{name}.bias"] = std * torch.randn(size, generator=generator)
    return tensors


def save_heads(folder, file, tensors, **config):
    folder.mkdir(exist_ok=True)
    (save_file if file.endswith(".safetensors") else torch.save)(tensors, folder / file)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def save_trainer_heads(folder, **config):
    return save_heads(folder, "medusa_lm_head.safetensors", head_tensors(), **config)


def drafted_trees(facts, request=0):
    """For each tree: the tokens output before it, and its (parent, token, accepted) nodes."""
    output = []
    for record in facts.records:
        flat = record.drafts.nodes if record.drafts else []
        nodes = [flat[at + 1 : at + 4] for at in range(0, len(flat), 4) if flat[at] == request]
        if nodes:
            yield list(output), nodes
        output += [token.token_id for token in record.tokens if token.request == request]
