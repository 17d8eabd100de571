"""A checkpoint in each published format gives the logits of its dequantized twin."""

import re
from functools import partial

import pytest
import torch

from engine_runs import EXECUTOR, assert_scores_like_transformers, random_prompts, run_engine
from quantized_models import FORMATS, NOT_LINEAR, save_gpt_oss, save_quantized, save_stacked_fp8
from stepscope.config import RunConfig
from stepscope.errors import InputError
from stepscope.workloads.preview.preview import preview
from tiny_families import LATENT, save_family
from tiny_models import save_tiny_model
from tiny_vision import save_picture, save_vision_model, seen_logits

pytestmark = pytest.mark.slow

PROMPTS = random_prompts(23, 1, 9)
# Widths that every group and word divides.
EVEN = {"intermediate_size": 64, "moe_intermediate_size": 32}
FAMILIES = {
    "qwen3_moe": EVEN,
    "mixtral": {"intermediate_size": 64},
    "phi3": {"intermediate_size": 64},
    "gemma3": {"intermediate_size": 64},
    "deepseek_v3": LATENT | EVEN | {"kv_lora_rank": 32, "q_lora_rank": 48, "v_head_dim": 16},
    "qwen3_next": EVEN | {"shared_expert_intermediate_size": 32, "linear_num_value_heads": 4},
}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("llama"), intermediate_size=64, mlp_bias=True)


def held_bytes():
    """Of every tensor that can be reached from the model that ran last."""
    unseen, storages = [EXECUTOR._model.decoder], {}
    while unseen:
        held = unseen.pop()
        if isinstance(held, torch.Tensor):
            storages[held.untyped_storage().data_ptr()] = held.untyped_storage().nbytes()
        elif isinstance(held, list | tuple | dict):
            unseen += held.values() if isinstance(held, dict) else held
        elif type(held).__module__.startswith("stepscope"):
            unseen += getattr(held, "__dict__", {}).values()
    return sum(storages.values())


def assert_matches_twin(model, twin):
    unquantized = run_engine(twin, PROMPTS, prefill_only=True).setup.weight_bytes
    other_bytes = held_bytes() - unquantized  # RoPE's tables, say
    facts = run_engine(model, PROMPTS, prefill_only=True)
    assert_scores_like_transformers(twin, facts)
    assert held_bytes() - other_bytes == facts.setup.weight_bytes < unquantized
    config = RunConfig.parse({"model": model, "requests": [{"prompt_token_ids": [1]}]})
    assert preview(config, None, False).fit.weight_bytes == facts.setup.weight_bytes


@pytest.mark.parametrize("format", FORMATS)
def test_each_format(llama, tmp_path, format):
    assert_matches_twin(*save_quantized(llama, tmp_path, format))


@pytest.mark.parametrize(
    "format", ["fp8 by block", "gptq with activation order", "awq", "modelopt nvfp4"]
)
@pytest.mark.parametrize("name", FAMILIES)
def test_experts_and_fused_projections(tmp_path, name, format):
    source = save_family(tmp_path / "source", name, **FAMILIES[name])
    assert_matches_twin(*save_quantized(source, tmp_path, format))


def test_gpt_oss_as_it_is_published(tmp_path):
    source = save_family(tmp_path / "source", "gpt_oss", intermediate_size=64)
    assert_matches_twin(*save_gpt_oss(source, tmp_path))


@pytest.mark.parametrize("left_alone", [r"layers\.0\.", "k_proj"])
def test_layers_that_were_left_alone(llama, tmp_path, left_alone):
    pattern = re.compile(f"{NOT_LINEAR.pattern}|{left_alone}")
    assert_matches_twin(*save_quantized(llama, tmp_path, "awq", pattern))


def test_a_quantized_head_and_router_are_read(tmp_path):
    source = save_family(tmp_path / "source", "qwen3_moe", **EVEN)
    assert_matches_twin(*save_quantized(source, tmp_path, "fp8 by tensor", re.compile("embed")))


def test_stacked_experts_with_block_scales(tmp_path):
    source = save_vision_model(tmp_path / "source", "qwen3_vl_moe", moe_intermediate_size=32)
    assert_matches_twin(*save_stacked_fp8(source, tmp_path))


def test_a_block_that_spans_two_projections_of_a_stack_is_refused(tmp_path):
    source = save_vision_model(tmp_path / "source", "qwen3_vl_moe", moe_intermediate_size=56)
    with pytest.raises(InputError, match="no multiple of its FP8 blocks"):
        run_engine(save_stacked_fp8(source, tmp_path)[0], PROMPTS)


def test_images_reach_a_quantized_language_model(tmp_path):
    source, pictures = tmp_path / "source", [save_picture(tmp_path / "wide.png", 112, 56)]
    tower = re.compile(f"{NOT_LINEAR.pattern}|visual")
    model, twin = save_quantized(save_vision_model(source, "qwen3_vl"), tmp_path, "awq", tower)
    facts = run_engine(model, ["What is this?"], image=pictures, prefill_only=True)
    assert_scores_like_transformers(twin, facts, partial(seen_logits, pictures))


def test_a_quantized_tower_does_not_lose_its_scales(tmp_path):
    source = save_vision_model(tmp_path / "source", "qwen3_vl")
    with pytest.raises(InputError, match=r"visual\..*_scale"):
        run_engine(save_quantized(source, tmp_path, "fp8 by tensor")[0], PROMPTS)
