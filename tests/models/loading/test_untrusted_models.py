"""Whatever a model's files would like to run, nothing is."""

import json
import os
import shutil

import pytest
import torch

from tiny_models import save_tiny_model
from warm_processes import command

pytestmark = pytest.mark.slow


@pytest.fixture
def sign(tmp_path):
    """What such code makes if it is run."""
    yield tmp_path / "it ran"
    assert not (tmp_path / "it ran").exists()


@pytest.fixture
def pickle_with_code(sign):
    class Code:
        def __reduce__(self):
            return os.mkdir, (str(sign),)

    return {"weight": Code()}


def generate(model, *flags):
    return command("run", "Hi", "--model", model, "--device=cpu", "--max-tokens=1", *flags)


@pytest.mark.parametrize(
    ("file", "classes"),
    [
        ("config.json", {"AutoConfig": "mine.Mine"}),
        ("tokenizer_config.json", {"AutoTokenizer": [None, "mine.Mine"]}),
    ],
)
def test_code_in_a_models_folder_is_never_run(tiny_model, tmp_path, sign, file, classes):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    (model / "mine.py").write_text(f"open({str(sign)!r}, 'w')")
    stated = json.loads((model / file).read_text())
    (model / file).write_text(json.dumps(stated | {"auto_map": classes, "tokenizer_class": "Mine"}))
    assert generate(model)[0] in (0, 2)


@pytest.mark.parametrize("family", ["llama", "gpt2"], ids=["our class", "transformers' class"])
def test_pickled_weights_are_not_opened(tmp_path, pickle_with_code, family):
    model = save_tiny_model(tmp_path / "model", family)
    (model / "model.safetensors").unlink()
    torch.save(pickle_with_code, model / "pytorch_model.bin")
    status, _, errors = generate(model)
    assert status == 2 and "safetensors" in errors


def test_medusa_heads_that_hold_code_are_refused(tiny_model, tmp_path, pickle_with_code):
    torch.save(pickle_with_code, heads := tmp_path / "medusa_lm_head.pt")
    status, _, errors = generate(tiny_model, "--speculate=medusa", "--medusa-heads", heads.parent)
    assert status == 2 and heads.name in errors
