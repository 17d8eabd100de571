"""A preview names the backend that will run a model, or why none will, and guesses no figure."""

import json
import subprocess
import sys
from unittest import mock

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from edited_models import edit_config
from engine_runs import run_engine
from stepscope.cli import main
from stepscope.config import RunConfig
from stepscope.errors import InputError
from stepscope.models.loading import hub
from stepscope.workloads.preview.preview import preview
from tiny_models import TINY, save_tiny_model
from tiny_vision import save_vision_model

pytestmark = pytest.mark.slow

ASKED = {"requests": [{"prompt_token_ids": [1, 2, 3]}], "max_tokens": 2}


def predicted(model, **settings):
    return preview(RunConfig.parse({"model": model, **ASKED, **settings}), 2**50, False).fit


def printed(capsys, model, *flags):
    assert main(["preview", "Hi", "--device=cpu", f"--model={model}", *flags]) == 0
    return capsys.readouterr().out


@pytest.mark.parametrize(
    ("family", "reason"),
    [("deepseek_v32", "sparse attention"), ("glm_moe_dsa", "sparse attention")],
)
def test_a_refused_model_gets_its_reason_and_no_figure(tmp_path, capsys, family, reason):
    AutoConfig.for_model(family).save_pretrained(tmp_path)
    flags = "--dtype=bfloat16", "--random-weights"
    fit = json.loads(printed(capsys, tmp_path, *flags, "--json"))["fit"]
    assert fit["fits"] is False and reason in fit["problem"]
    for absent in ("backend", "weight_bytes", "kv_bytes", "kv_bytes_per_token", "plan"):
        assert fit[absent] is None
    text = printed(capsys, tmp_path, *flags)
    assert text.endswith(f"\n\n{fit['problem']}\n") and "Fits" not in text


@pytest.mark.parametrize(
    ("family", "loader", "backend"),
    [
        ("olmoe", AutoModelForCausalLM, "transformers"),
        ("gpt_bigcode", AutoModelForCausalLM, "transformers"),
        ("mixtral", AutoModelForCausalLM, "native"),
        ("llava", AutoModelForImageTextToText, "native"),
    ],
)
def test_a_full_size_models_weights_are_transformers_count(tmp_path, family, loader, backend):
    (config := AutoConfig.for_model(family)).save_pretrained(tmp_path)
    with torch.device("meta"):
        parameters = loader.from_config(config).num_parameters()
    fit = predicted(tmp_path, random_weights=True, dtype="bfloat16")
    assert (fit.backend, fit.fits, fit.weight_bytes) == (backend, True, 2 * parameters)

    unloadable = predicted(tmp_path, dtype="bfloat16")
    assert (unloadable.backend, unloadable.weight_bytes) == (None, 2 * parameters)
    assert "has no model.safetensors" in unloadable.problem


@pytest.mark.parametrize("family", ["qwen3_moe", "bamba", "gpt2", "phi3", "cohere2", "qwen2_5_vl"])
def test_the_figures_are_the_runs(tmp_path, family):
    (save_vision_model if family == "qwen2_5_vl" else save_tiny_model)(tmp_path, family)
    fit, setup = predicted(tmp_path), run_engine(tmp_path, **ASKED).setup
    assert fit.fits and fit.plan.blocks == setup.blocks
    for name in ("backend", "weight_bytes", "kv_bytes_per_token"):
        assert getattr(fit, name) == getattr(setup, name)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"quantization_config": {"quant_method": "hqq"}}),
        ("llama", {"attn_logit_softcapping": 50.0}),
        ("llama", {"auto_map": {"AutoModelForCausalLM": "mine.Model"}, "model_type": "mine"}),
        ("llama", {"model_type": "unheard_of"}),
        ("llama", {"hidden_size": "wide"}),
        ("phi3", {"num_hidden_layers": 10**6}),
        ("bert", {}),
        ("glm_moe_dsa", {}),
    ],
)
def test_the_reason_is_the_runs(tmp_path, family, changes):
    AutoConfig.for_model(family, **TINY | {"pad_token_id": 0}).save_pretrained(tmp_path)
    edit_config(tmp_path, **changes)
    with pytest.raises(InputError) as refusal:
        run_engine(tmp_path, **ASKED, random_weights=True)
    fit = predicted(tmp_path, random_weights=True)
    assert (fit.backend, fit.problem, fit.weight_bytes) == (None, str(refusal.value), None)


def test_a_hub_model_is_inspected_without_its_weights_or_the_network(tmp_path, monkeypatch):
    AutoConfig.for_model("olmo2", **TINY).save_pretrained(tmp_path)
    monkeypatch.setattr(hub, "local_folder", lambda model: tmp_path)
    monkeypatch.setattr(hub, "download", download := mock.Mock())
    fit = predicted("nobody/half-here")
    assert (fit.backend, fit.fits, download.called) == ("transformers", True, False)


def test_the_command_names_the_backend(tiny_model, tmp_path, capsys):
    assert "The native backend runs" in printed(capsys, tiny_model)
    assert "The Transformers backend runs" in printed(capsys, save_tiny_model(tmp_path, "gpt2"))


def test_a_process_without_torch_asks_another_once_for_the_same_files(tmp_path, monkeypatch):
    expected = predicted(save_tiny_model(tmp_path, "phi3"))
    (tmp_path / "notes.txt").touch()
    ask = mock.Mock(side_effect=subprocess.CalledProcessError(-9, "python"))
    with monkeypatch.context() as patch:
        patch.delitem(sys.modules, "torch")
        patch.setattr(subprocess, "check_output", mock.Mock(wraps=subprocess.check_output))
        assert predicted("llama-3.2-1b", random_weights=True).fits
        assert predicted(RunConfig.model_fields["model"].default).fits
        assert predicted(tmp_path) == predicted(tmp_path) == expected
        assert subprocess.check_output.call_count == 1

        edit_config(tmp_path, notes="changed")
        patch.setattr(subprocess, "check_output", ask)
        assert "stopped early" in predicted(tmp_path).problem
    assert predicted(tmp_path) == expected


@pytest.mark.parametrize(
    ("draft", "reason"),
    [({"family": "mamba"}, "recurrent"), ({"vocab_size": 300, "tokenizer": False}, "vocab_size")],
)
def test_a_draft_model_that_a_run_refuses_does_not_fit(tiny_model, tmp_path, draft, reason):
    settings = {"speculate": "draft", "draft_model": save_tiny_model(tmp_path, **draft)}
    with pytest.raises(InputError, match=reason) as refusal:
        run_engine(tiny_model, **ASKED, **settings)
    assert predicted(tiny_model, **settings).problem == str(refusal.value)
    assert predicted(tiny_model, speculate="draft", draft_model=tiny_model).fits


def test_settings_that_a_run_refuses_do_not_fit(tiny_model):
    assert "Triton attention cannot run here" in predicted(tiny_model, attention="triton").problem
    with pytest.raises(InputError, match="no text can match stop"):
        predicted("attention-mini", random_weights=True, stop="END")


def test_a_prompt_that_was_counted_in_part_is_not_called_exact(tiny_model):
    result = preview(RunConfig(model=tiny_model, prompts="word " * 100_000), 2**50, False)
    assert not (result.exact or result.fit.fits) and "counted only in part" in result.notes[-1]
