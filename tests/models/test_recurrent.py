"""What is particular to recurrent state: its slots, its sizing, and what it rules out."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import __version__ as transformers_version

from edited_models import edit_config
from engine_runs import (
    EXECUTOR,
    GENERATING,
    assert_follows_transformers,
    assert_scores_like_transformers,
    random_prompts,
    run_engine,
)
from stepscope.config import RunConfig
from stepscope.errors import InputError
from stepscope.models.families import describe
from stepscope.models.memory import MemorySizes
from stepscope.models.shapes import SHAPES
from stepscope.scheduler.sizing import RequestSize, plan_cache
from tiny_models import save_tiny_model

GIB = 2**30


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("bamba"), "bamba")


@pytest.fixture(scope="module")
def mamba(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("mamba2"), "mamba2")


def test_state_and_kv_have_gauges_of_their_own(hybrid):
    facts = run_engine(hybrid, random_prompts(*[20] * 6), max_batch=4, kv_tokens=1600, max_tokens=2)
    first = facts.steps[0]
    assert (first.state_slots_used, facts.setup.max_batch) == (4, 4)
    assert first.kv_allocated_tokens / first.kv_capacity_tokens == 0.08
    assert facts.records[0].state_slots == [(0, 0), (1, 1), (2, 2), (3, 3)]
    assert facts.steps[-1].state_slots_used == 2


def test_a_paused_request_keeps_its_slot(hybrid):
    settings = {"kv_tokens": 120, "block_size": 4, "pressure": "reserve"}
    facts = run_engine(hybrid, random_prompts(23, 1, 40, 2, 17), **GENERATING | settings)
    assert any(step.paused for step in facts.steps)
    assert all(step.state_slots_used == step.running + step.paused for step in facts.steps)


def test_a_model_without_attention_reports_no_kv(mamba):
    facts = run_engine(mamba, random_prompts(30, 5), **GENERATING)
    assert (facts.setup.kv_bytes_per_token, facts.setup.blocks) == (0, 0)
    for record in facts.records:
        counts = [value for name, value in record.row._asdict().items() if name.startswith("kv_")]
        assert not any(counts) and not record.block_events


def test_the_recorded_bytes_are_those_allocated(hybrid):
    setup = run_engine(hybrid, ["hello"], max_tokens=1, dtype="bfloat16").setup
    memory = EXECUTOR._model.decoder.allocate(
        MemorySizes(10, requests=3, max_length=10, grouped=True)
    )
    assert memory.kv[0].nbytes == 10 * setup.kv_bytes_per_token
    assert sum(x.nbytes for state in memory.states for x in state) == 3 * setup.state_bytes_per_slot


def test_the_batch_shrinks_to_the_slots_that_fit():
    model_config, config = describe(SHAPES["mamba2-2.7b"]), RunConfig(prompts="x")
    assert model_config.state_bytes_per_slot("bfloat16") == 64 * (80 * 64 * 128 * 4 + 3 * 5376 * 2)
    plan = plan_cache(config, model_config, [RequestSize(100, 100)] * 256, 10 * GIB, on_gpu=True)
    assert 7 * GIB < plan.state_bytes < 9 * GIB


@pytest.mark.parametrize("settings", [{"speculate": "ngram"}, {"prefix_cache": True}, {"tp": 2}])
def test_what_needs_a_cache_is_refused_by_name(hybrid, settings):
    with pytest.raises(InputError, match=f"{next(iter(settings))}.*recurrent state"):
        run_engine(hybrid, ["hello"], **settings)


@pytest.mark.parametrize("changes", [{"mamba_n_groups": 5}, {"attn_rotary_emb": 16}])
def test_sizes_that_do_not_fit_together_are_named(tmp_path, changes):
    edit_config(save_tiny_model(tmp_path, "bamba"), **changes)
    with pytest.raises(InputError, match=next(iter(changes))):
        run_engine(tmp_path, ["hello"])


def test_a_recurrent_draft_model_is_refused(tiny_model, mamba):
    with pytest.raises(InputError, match=r"draft model.*recurrent state"):
        run_engine(tiny_model, ["hello"], speculate="draft", draft_model=mamba)


def test_the_published_tensor_names_of_mamba_load(tmp_path):
    folder = save_tiny_model(tmp_path / "new", "mamba")
    published = save_tiny_model(tmp_path / "published", "mamba")
    edit_config(published, rms_norm=True, fused_add_norm=True, d_model=48, n_layer=2, ssm_cfg={})
    tensors = load_file(published / "model.safetensors")
    tensors["backbone.embedding.weight"] = tensors.pop("backbone.embeddings.weight")
    save_file({name: x.clone() for name, x in tensors.items()}, published / "model.safetensors")
    assert_follows_transformers(folder, run_engine(published, ["hello"], **GENERATING))


@pytest.mark.skipif(transformers_version.startswith("5.17."), reason="its norm has no groups")
def test_mamba2_with_groups(tmp_path):
    folder = save_tiny_model(tmp_path, "mamba2", n_groups=3)
    facts = run_engine(folder, random_prompts(70, 9), prefill_only=True, step_tokens=30)
    assert_scores_like_transformers(folder, facts)


def test_half_precision_stays_close(mamba):
    def logits(dtype):
        return run_engine(mamba, random_prompts(40), prefill_only=True, dtype=dtype).logits[0]

    assert torch.allclose(logits("bfloat16"), logits("float32"), atol=0.15)
