"""The heads and the tree that a run asks for."""

from typing import Annotated, Any

import torch
from pydantic import BeforeValidator, ConfigDict, Field

from stepscope.config import RunConfig
from stepscope.config.base import Settings
from stepscope.config.medusa_choices import Choice, parse_choices, spelling
from stepscope.drafters.medusa.choices import best_tree, by_worth, typical_accuracies
from stepscope.drafters.medusa.drafter import MedusaDrafter
from stepscope.drafters.medusa.files import CONFIG_FILE, find_files, read_tensors
from stepscope.drafters.medusa.heads import Heads
from stepscope.drafters.medusa.layouts import SavedHeads
from stepscope.engine.devices import Device
from stepscope.errors import InputError
from stepscope.models.loading.checkpoint import Checkpoint
from stepscope.models.loading.configs import read_config
from stepscope.models.loading.hub import Progress

GENERIC_DRAFTS = 63


class TreeAdvice(Settings):
    """What the heads' config.json may say of their tree."""

    model_config = ConfigDict(extra="ignore")

    medusa_choices: Annotated[list[Choice], BeforeValidator(parse_choices)] = Field([])
    medusa_accuracies: list[list[Annotated[float, Field(ge=0, le=1)]]] = Field([])


def open_medusa(
    config: RunConfig, target: Checkpoint, device: Device, progress: Progress
) -> MedusaDrafter:
    source = str(config.medusa_heads)
    files = find_files(source, progress)
    folder = files[0].parent
    stated = read_config(folder) if (folder / CONFIG_FILE).exists() else {}
    heads = SavedHeads(source, stated, read_tensors(files), target).assemble()
    choices = _choices(config, _advice(source, stated), heads, target)[: config.draft_tokens]
    used = heads.first(max(map(len, choices)), device.torch, getattr(torch, str(config.dtype)))
    return MedusaDrafter(used, choices, device)


def _advice(source: str, stated: dict[str, Any]) -> TreeAdvice:
    try:
        return TreeAdvice.parse({key: value for key, value in stated.items() if value is not None})
    except InputError as error:
        raise InputError(f"In the {CONFIG_FILE} of {source}: {error}") from None


def _choices(
    config: RunConfig, advice: TreeAdvice, heads: Heads, target: Checkpoint
) -> list[Choice]:
    """Best first."""
    tokens = target.model_config.vocab_size if heads.token_map is None else len(heads.token_map)
    typical = [by_rank[:tokens] for by_rank in typical_accuracies(len(heads))]
    given = parse_choices(config.medusa_choices) if config.medusa_choices else advice.medusa_choices
    for choice in given:
        if len(choice) > len(heads):
            cause = f"needs {len(choice)} heads, and {config.medusa_heads} has {len(heads)}"
        elif choice[-1] >= tokens:
            cause = f"needs rank {choice[-1]}, and the heads know only {tokens} tokens"
        else:
            continue
        raise InputError(f"The path {spelling(choice)} of medusa_choices {cause}. Drop it.")
    measured = advice.medusa_accuracies
    accuracies = measured if len(measured) == len(heads) else typical
    return by_worth(given or best_tree(typical, GENERIC_DRAFTS), accuracies)
