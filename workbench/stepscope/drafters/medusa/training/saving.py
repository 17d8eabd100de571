"""Saves new heads in the original trainer's format, with their tree and accuracies."""

import json
from pathlib import Path

import torch
from safetensors.torch import save

from stepscope.drafters.medusa.files import CONFIG_FILE, HEADS_FILE
from stepscope.drafters.medusa.formats import original_tensors
from stepscope.drafters.medusa.heads import Heads
from stepscope.drafters.medusa.training.output import save_folder
from stepscope.drafters.medusa.training.results import TrainingResult
from stepscope.models.loading.configs import ModelConfig


def save_heads(
    folder: Path, heads: Heads, model: str, model_config: ModelConfig, result: TrainingResult
) -> None:
    config = {
        "base_model_name_or_path": model,
        "hidden_size": model_config.hidden_size,
        "vocab_size": model_config.vocab_size,
        "medusa_num_heads": len(heads),
        "medusa_num_layers": len(heads.weights),
        "medusa_choices": result.choices,
        "medusa_accuracies": result.accuracies,
    }
    tensors = original_tensors(heads.first(len(heads), torch.device("cpu"), torch.float32))
    save_folder(folder, {CONFIG_FILE: json.dumps(config).encode(), HEADS_FILE: save(tensors)})
