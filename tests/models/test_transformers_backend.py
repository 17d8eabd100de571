"""Decoders that run on transformers' own classes: real ones, and those that must be refused."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from edited_models import edit_config, edit_tensors
from engine_runs import (
    GENERATING,
    assert_follows_transformers,
    assert_scores_like_transformers,
    expected_logits,
    random_prompts,
    run_engine,
    transformers_model,
)
from stepscope.config import RunConfig
from stepscope.errors import InputError
from stepscope.workloads.preview.preview import preview
from tiny_models import TINY, randomized, save_tiny_model
from tiny_vision import CLIP

pytestmark = pytest.mark.slow

PROMPTS = ["The capital of France is", "A list of colours: red, green, blue, yellow, and then", "1"]


@pytest.mark.hub
@pytest.mark.parametrize("model", ["openai-community/gpt2", "EleutherAI/pythia-14m"])
def test_a_real_checkpoint(model):
    pressed = {"step_tokens": 8, "kv_tokens": 24, "block_size": 4, "max_tokens": 8}
    facts = run_engine(model, PROMPTS, **GENERATING | pressed)
    assert facts.setup.backend == "transformers" and facts.count("evicted")
    for request, output in zip(facts.requests.values(), facts.outputs, strict=True):
        logits = expected_logits(model, request.prompt_token_ids + output[:-1])
        assert logits[-len(output) :].argmax(1).tolist() == output
    # pythia-14m magnifies rounding: transformers' own float32 is 3e-3 from its float64. Its logits
    # can agree within 1e-3 only where both sum in the same order.
    assert_follows_transformers(model, facts, within=1e-2 if "pythia" in model else 1e-3)
    scored = run_engine(model, PROMPTS, prefill_only=True, max_batch=1)
    assert_scores_like_transformers(model, scored)

    weight_bytes = 4 * transformers_model(model).num_parameters()
    assert facts.setup.weight_bytes == weight_bytes
    fit = preview(RunConfig(prompts="x", model=model), None, on_gpu=False).fit
    assert (fit.backend, fit.weight_bytes) == ("transformers", weight_bytes)
    assert fit.kv_bytes_per_token == facts.setup.kv_bytes_per_token


@pytest.mark.parametrize(
    ("family", "changes", "reason"),
    [
        ("bert", {}, "encoder"),
        ("vit", {}, "encoder"),
        ("t5", {}, "encoder"),
        ("gemma2", TINY, "soft-capped scores"),
        ("gpt_oss", TINY, "attention sinks"),
        ("doge", TINY, "mask or bias of its own"),
        ("qwen2_vl", {}, "only llava, llava_next, qwen2_5_vl"),
        ("bloom", {}, "does not take another attention"),
        ("qwen3_next", {}, "linear_attention layers"),
        ("deepseek_v3", {"num_hidden_layers": 1}, "differ in shape"),
        ("gpt2", {"quantization_config": {"quant_method": "gptq"}}, "quantized"),
        ("gpt2", {"architectures": ["GPT2ForSequenceClassification"]}, "architectures"),
    ],
)
def test_what_cannot_be_served_is_refused_without_weights(tmp_path, family, changes, reason):
    AutoConfig.for_model(family, **changes).save_pretrained(tmp_path)
    with pytest.raises(InputError, match=reason):
        run_engine(tmp_path, [[1, 2]])


def test_remote_code_is_refused(tmp_path):
    AutoConfig.for_model("gpt2").save_pretrained(tmp_path)
    edit_config(tmp_path, model_type="mine", auto_map={"AutoModelForCausalLM": "mine.Model"})
    with pytest.raises(InputError, match="remote code"):
        run_engine(tmp_path, [[1, 2]])


@pytest.mark.parametrize("tensor", [None, torch.ones(5)])
def test_a_missing_or_misshapen_tensor_is_named_and_not_made_up(tmp_path, tensor):
    edit_tensors(save_tiny_model(tmp_path, "olmo2"), {"model.norm.weight": tensor})
    with pytest.raises(InputError, match=r"model\.norm\.weight"):
        run_engine(tmp_path, [[1, 2]])


def test_a_tensor_that_only_remote_code_would_use_is_not_dropped(tmp_path):
    edit_tensors(save_tiny_model(tmp_path, "olmo2"), {"model.extra.weight": torch.ones(5)})
    edit_config(tmp_path, auto_map={"AutoModelForCausalLM": "mine.Model"})
    with pytest.raises(InputError, match=r"model\.extra\.weight, which only its own code"):
        run_engine(tmp_path, [[1, 2]])


def test_longrope_is_served_up_to_the_length_at_which_it_switches(tmp_path):
    factors = {"short_factor": [1.5] * 8, "long_factor": [4.0] * 8}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, **factors}
    save_tiny_model(tmp_path, "phi3", rope_parameters=rope, original_max_position_embeddings=32)
    facts = run_engine(tmp_path, [[7] * 32, [7] * 33], prefill_only=True)
    assert "the model's limit is 32" in facts.ends[1].error
    del facts.requests[1]
    assert_scores_like_transformers(tmp_path, facts)


def test_random_weights_repeat(tmp_path):
    noise = (torch.randn(32, generator=torch.manual_seed(0), dtype=t) for t in (torch.half, None))
    if not torch.allclose(next(noise).float(), next(noise), atol=0.01):
        pytest.skip("this torch samples other numbers in float16 than in float32")
    AutoConfig.for_model("olmo2", **TINY).save_pretrained(tmp_path)
    first, second = (
        run_engine(tmp_path, [[1, 2]], random_weights=True, dtype=dtype, **GENERATING).tokens(0)[0]
        for dtype in ("float32", "float16")
    )
    assert first.logprob == pytest.approx(second.logprob, abs=0.02)


def test_the_language_model_of_a_gemma_3_with_a_tower(tmp_path):
    text = TINY | {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
    tower = {key: value for key, value in CLIP.items() if key != "model_type"}
    config = AutoConfig.for_model(
        "gemma3", text_config=text, vision_config=tower, mm_tokens_per_image=9
    )
    torch.manual_seed(0)
    randomized(AutoModelForCausalLM.from_config(config)).save_pretrained(tmp_path)
    facts = run_engine(tmp_path, random_prompts(30, 3), prefill_only=True, step_tokens=13)
    assert_scores_like_transformers(tmp_path, facts)
