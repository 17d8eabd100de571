"""The checks that a run makes of a model, without loading its weights or using the network."""

import pickle
import sys
from contextlib import redirect_stdout
from pathlib import Path

from transformers import AutoModel, AutoModelForCausalLM

from stepscope.errors import InputError, one_line
from stepscope.models import hub
from stepscope.models.architecture import ModelShape
from stepscope.models.checkpoint import Checkpoint, open_folder
from stepscope.models.pretrained import check_modules
from stepscope.models.tensors import open_tensors
from stepscope.models.verdict import Verdict
from stepscope.models.weights import stored_shape


def inspect_folder(model: str, folder: Path, random_weights: bool) -> Verdict:
    try:
        checkpoint = open_folder(model, folder)
        if random_weights:
            return Verdict(checkpoint.shape)
        try:
            files = hub.fetch_weights(str(folder), folder, lambda _: None)
        except InputError as error:
            problem = str(error).replace(str(folder), model, 1)
            return Verdict(
                checkpoint.shape, None if hub.may_have_weights(model, folder) else problem
            )
        return Verdict(_checked_shape(checkpoint, folder, files))
    except InputError as error:
        return Verdict(None, str(error))
    except Exception as error:  # it would fail the run too
        return Verdict(None, f"{model} cannot be opened ({one_line(error)}). Check its files.")


def _checked_shape(checkpoint: Checkpoint, folder: Path, files: list[Path]) -> ModelShape:
    with open_tensors(checkpoint.model, files) as tensors:
        tensors.refuse_quantized()
        shapes = {name: tensors.shape(name) for name in tensors.names}
    shape = stored_shape(checkpoint, files)
    if shape.borrowed or shape.sees_images:
        loader = AutoModelForCausalLM if shape.borrowed else AutoModel
        check_modules(loader, checkpoint.config, folder, shapes)
    return shape


if __name__ == "__main__":
    with redirect_stdout(sys.stderr):
        verdict = inspect_folder(*pickle.load(sys.stdin.buffer))
    pickle.dump(verdict, sys.stdout.buffer)
