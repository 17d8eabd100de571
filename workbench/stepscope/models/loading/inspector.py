"""A run's checks of a model, without its weights or the network. Also runs as a subprocess."""

import pickle
import sys
from contextlib import redirect_stdout
from pathlib import Path

from transformers import AutoModel, AutoModelForCausalLM

from stepscope.errors import InputError
from stepscope.formatting import one_line
from stepscope.models.loading import hub
from stepscope.models.loading.checkpoint import Checkpoint, open_folder
from stepscope.models.loading.pretrained import check_modules
from stepscope.models.loading.stored import open_tensors
from stepscope.models.loading.verdict import Verdict
from stepscope.models.loading.weights import refuse_undeclared_quantization, stored_model_config
from stepscope.models.model_config import ModelConfig


def inspect_folder(model: str, folder: Path, random_weights: bool) -> Verdict:
    try:
        checkpoint = open_folder(model, folder)
        if random_weights:
            return Verdict(checkpoint.model_config)
        try:
            files = hub.fetch_weights(str(folder), folder, lambda _: None)
        except InputError as error:
            if hub.may_have_weights(model, folder):
                return Verdict(checkpoint.model_config)
            return Verdict(checkpoint.model_config, str(error).replace(str(folder), model, 1))
        return Verdict(_check_weights(checkpoint, folder, files))
    except InputError as error:
        return Verdict(None, str(error))
    except Exception as error:  # it would fail the run too
        return Verdict(None, f"{model} cannot be opened ({one_line(error)}). Check its files.")


def _check_weights(checkpoint: Checkpoint, folder: Path, files: list[Path]) -> ModelConfig:
    refuse_undeclared_quantization(checkpoint, files)
    with open_tensors(checkpoint.model, files) as tensors:
        shapes = {name: tensors.shape(name) for name in tensors.names}
    model_config = stored_model_config(checkpoint, files)
    if model_config.transformers_backend or model_config.takes_images:
        loader = AutoModelForCausalLM if model_config.transformers_backend else AutoModel
        check_modules(loader, checkpoint.config, folder, shapes)
    return model_config


if __name__ == "__main__":
    with redirect_stdout(sys.stderr):
        verdict = inspect_folder(*pickle.load(sys.stdin.buffer))
    pickle.dump(verdict, sys.stdout.buffer)
