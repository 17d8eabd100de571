"""From the model's own answers to saved heads: fit, measure, choose a tree, save."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path

import psutil
import torch
from safetensors.torch import save

from stepscope.config import RunConfig
from stepscope.drafters.medusa.files import CONFIG_FILE, HEADS_FILE
from stepscope.drafters.medusa.formats import original_tensors
from stepscope.drafters.medusa.heads import Heads
from stepscope.drafters.medusa.training import measuring
from stepscope.drafters.medusa.training.examples import split_examples
from stepscope.drafters.medusa.training.fitting import fit_heads
from stepscope.drafters.medusa.training.output import save_folder
from stepscope.drafters.medusa.training.results import TrainingResult
from stepscope.drafters.medusa.training.settings import TrainingSettings
from stepscope.drafters.medusa.training.transcripts import TranscriptRecorder
from stepscope.engine.loaded_model import Report
from stepscope.errors import InputError
from stepscope.models.model_config import ELEMENT_BYTES, ModelConfig

STATE_COPIES = 2  # while the answers' hidden states are joined into one tensor


def check_memory(tokens: int, hidden_size: int, config: RunConfig) -> None:
    token_bytes = STATE_COPIES * hidden_size * ELEMENT_BYTES[config.dtype or "float32"]
    capacity = psutil.virtual_memory().available // token_bytes
    if tokens > capacity:
        raise InputError(
            f"The answers may reach {tokens:,} tokens, and the host's free memory holds the "
            f"hidden states of {capacity:,}. Lower limit or max_tokens."
        )


def train_heads(
    recorder: TranscriptRecorder,
    config: RunConfig,
    settings: TrainingSettings,
    report: Report,
    on_losses: Callable[[float, list[float]], None],
) -> TrainingResult:
    """`on_losses` gets the fraction that is done, and each head's loss on the last batch."""
    report("Training the heads", 0.0)
    decoder = recorder.decoder
    training, held_out = split_examples(recorder.take_transcripts(), settings.heads, config.seed)

    def on_step(done: float, losses: list[float]) -> None:
        report("Training the heads", done)
        on_losses(done, losses)

    heads = fit_heads(training, decoder.head(), settings, config.seed, on_step)
    progress = partial(report, "Measuring on held-out prompts")
    ranks = measuring.right_ranks(heads, decoder.head(), held_out, progress)
    accuracies = measuring.rank_accuracies(ranks, held_out)
    choices = measuring.choose_tree(accuracies, settings.drafts)
    result = TrainingResult(
        accuracies=accuracies,
        choices=choices,
        estimated_tokens_per_step=measuring.replayed_tokens_per_step(ranks, held_out, choices),
        training_prompts=training.prompts,
        training_tokens=len(training.states),
        held_out_prompts=held_out.prompts,
        held_out_tokens=len(held_out.states),
    )
    report("Saving", None)
    save_heads(Path(settings.output), heads, config.model, decoder.model_config, result)
    return result


def save_heads(
    folder: Path, heads: Heads, model: str, model_config: ModelConfig, result: TrainingResult
) -> None:
    """In the original trainer's format, with the tree and the accuracies added."""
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
