"""No backend passes over a stored tensor or its type, and a preview refuses what a run does."""

import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig

from edited_models import edit_config, edit_tensors
from engine_runs import assert_follows_transformers, run_engine
from medusa_heads import head_tensors, save_heads
from refused_models import ASKED, assert_refused, predicted
from stepscope.config import RunConfig
from stepscope.errors import InputError
from stepscope.models.loading.checkpoint import open_checkpoint
from stepscope.models.loading.weights import load_layers, weight_files
from stepscope.models.sharding import Shard
from tiny_models import TINY, save_tiny_model
from tiny_vision import save_vision_model

DOWN = "model.layers.1.mlp.down_proj.weight"
FLOAT8 = torch.float8_e4m3fn
ONE = torch.ones(1)
GLM = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
each_backend = pytest.mark.parametrize("family", ["llama", "phi3"])


def stored(folder):
    return load_file(folder / "model.safetensors")


def test_a_modelopt_checkpoint_is_refused_without_its_description(tmp_path):
    weight = stored(save_tiny_model(tmp_path, "phi3"))[DOWN]
    scale = weight.abs().max() / 448
    edit_tensors(tmp_path, {DOWN: (weight / scale).to(FLOAT8), f"{DOWN}_scale": scale})
    assert_refused(tmp_path, f"quantized: it stores {DOWN} as F8_E4M3")


@each_backend
def test_an_adapter_is_named_before_the_weights_are_sought(tmp_path, family):
    AutoConfig.for_model(family).save_pretrained(tmp_path)
    (tmp_path / "adapter_config.json").write_text("{}")
    assert_refused(tmp_path, "LoRA.*adapter_config.json")


@each_backend
def test_an_adapter_beside_the_weights_is_not_left_out(tmp_path, family):
    (save_tiny_model(tmp_path, family) / "adapter_model.safetensors").touch()
    assert_refused(tmp_path, "merge_and_unload")


@each_backend
@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.float8_e5m2])
def test_a_narrow_type_under_a_usual_name_is_not_cast(tmp_path, family, dtype):
    edit_tensors(tmp_path, {DOWN: stored(save_tiny_model(tmp_path, family))[DOWN].to(dtype)})
    assert_refused(tmp_path, f"stores {DOWN}")


@each_backend
@pytest.mark.parametrize(
    "changes",
    [
        {f"{DOWN}_scale": ONE},
        {"model.layers.0.mlp.down_proj.lora_A.weight": ONE},
        {"model.layers.2.input_layernorm.weight": ONE},
        {DOWN: None},
        {DOWN: ONE},
    ],
)
def test_a_leftover_missing_or_misshapen_tensor_is_named(tmp_path, family, changes):
    edit_tensors(save_tiny_model(tmp_path, family), changes)
    assert_refused(tmp_path, next(iter(changes)))


@pytest.mark.parametrize(
    ("family", "settings", "extra"),
    [
        (
            "gpt2",
            {},
            {
                "transformer.h.0.attn.bias": torch.ones(1, 1, 8, 8, dtype=torch.uint8),
                "transformer.h.0.attn.masked_bias": ONE,
            },
        ),
        ("olmo2", {}, {"model.layers.0.self_attn.rotary_emb.inv_freq": ONE}),
        ("olmo2", {}, {"medusa_head.0.0.linear.bias": ONE, "vision_tower.norm.bias": ONE}),
        ("glm4_moe", GLM | {"num_nextn_predict_layers": 1}, {"model.layers.2.enorm.weight": ONE}),
    ],
)
def test_buffers_and_modules_that_are_knowingly_not_run_pass(tmp_path, family, settings, extra):
    clean = save_tiny_model(tmp_path / "clean", family, **settings)
    edit_tensors(model := shutil.copytree(clean, tmp_path / "model"), extra)
    assert predicted(model).fits
    assert_follows_transformers(clean, run_engine(model, **ASKED))


@pytest.mark.parametrize("family", ["llava", "qwen2_5_vl"])
def test_a_vision_tower_is_held_to_the_same(tmp_path, family):
    tensors = stored(save_vision_model(tmp_path, family))
    name = max(name for name in tensors if "vis" in name and name.endswith("proj.weight"))
    weight = tensors[name].clone()
    edit_tensors(tmp_path, {name: weight.to(FLOAT8)})
    assert_refused(tmp_path, "F8_E4M3")
    edit_tensors(tmp_path, {name: weight, f"{name}_scale": ONE})
    assert_refused(tmp_path, "proj.weight_scale")


def test_a_draft_model_is_held_to_the_same(tiny_model, tmp_path):
    edit_tensors(tmp_path, {DOWN: stored(save_tiny_model(tmp_path, "phi3"))[DOWN].to(FLOAT8)})
    assert_refused(tiny_model, "F8_E4M3", speculate="draft", draft_model=tmp_path)


@pytest.mark.parametrize("tensor", [None, torch.ones(96, 80, dtype=torch.int8)])
def test_a_rank_refuses_a_fault_in_another_ranks_layers(tmp_path, tensor):
    edit_tensors(save_tiny_model(tmp_path), {DOWN: tensor})
    checkpoint = open_checkpoint(RunConfig(model=tmp_path, prompts="x"))
    with pytest.raises(InputError, match=DOWN):
        files = weight_files(checkpoint, False, float)
        load_layers(checkpoint, files, torch.device("cpu"), torch.float32, float, Shard(pp=2))


def test_the_transformers_backend_reads_the_files_that_were_checked(tmp_path):
    clean = save_tiny_model(tmp_path / "clean", "phi3", shard_size="100KB")
    stale = save_tiny_model(tmp_path / "stale", "phi3", std=0.3)
    model = shutil.copytree(clean, tmp_path / "model")
    shutil.copy(stale / "model.safetensors", model)
    assert_follows_transformers(clean, run_engine(model, **ASKED))


@each_backend
def test_a_head_that_is_called_tied_and_differs_is_counted(tmp_path, family):
    held = sum(tensor.nbytes for tensor in stored(save_tiny_model(tmp_path, family)).values())
    edit_config(tmp_path, tie_word_embeddings=True)
    assert run_engine(tmp_path, **ASKED).setup.weight_bytes == held
    assert predicted(tmp_path).weight_bytes == held


def test_a_step_on_the_transformers_backend_reads_one_tokens_experts(tmp_path):
    setup = run_engine(save_tiny_model(tmp_path, "glm4_moe", **GLM), **ASKED).setup
    idle, embedding = 2 * 3 * 24 * TINY["hidden_size"], TINY["vocab_size"] * TINY["hidden_size"]
    assert setup.weight_bytes - setup.step_weight_bytes == 4 * (idle + embedding)


@pytest.mark.parametrize(
    ("name", "dtype"), [("0.0.linear.weight", FLOAT8), ("0.0.linear.weight_scale", torch.float32)]
)
def test_medusa_heads_are_held_to_the_same(tiny_model, tmp_path, name, dtype):
    tensors = head_tensors()
    tensors[name] = tensors.get(name, ONE).to(dtype)
    heads = save_heads(tmp_path / "heads", "medusa_lm_head.safetensors", tensors)
    with pytest.raises(InputError, match=name):
        run_engine(tiny_model, **ASKED, speculate="medusa", medusa_heads=heads)
