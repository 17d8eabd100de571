"""Decoders that run on transformers' own classes: real ones, and those that must be refused."""

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoConfig, AutoModelForCausalLM

from edited_models import edit_config, edit_tensors
from engine_runs import (
    CIRCUMSTANCES,
    GENERATING,
    assert_follows_transformers,
    assert_scores_like_transformers,
    expected_logits,
    random_prompts,
    run_engine,
    transformers_model,
)
from long_tail_models import EAGER, LONG_TAIL, save_long_tail_model
from stepscope.config import RunConfig
from stepscope.errors import InputError
from stepscope.models.loading.checkpoint import open_folder
from stepscope.models.transformers_backend.capture import stays_on_device
from stepscope.models.transformers_backend.fusion import as_rmsnorm
from stepscope.workloads.preview.preview import preview
from tiny_models import TINY, randomized, save_tiny_model

pytestmark = pytest.mark.slow

PROMPTS = ["The capital of France is", "A list of colours: red, green, blue, yellow, and then", "1"]
DYNAMIC = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}
ROPE_BY_LAYER = {"full_attention": DYNAMIC, "sliding_attention": {"rope_type": "default"}}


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
        ("doge", TINY, "mask or bias of its own"),
        ("qwen2_vl", {}, "of the models that take images, only llava"),
        ("bloom", {}, "does not take another attention"),
        ("olmo_hybrid", {}, "linear_attention layers"),
        ("minicpm3", {"num_hidden_layers": 1}, "latent attention"),
        ("gemma3n_text", {}, "num_kv_shared_layers"),
        ("gemma", TINY | {"use_bidirectional_attention": True}, "attend to later ones"),
        ("olmo3", TINY | {"rope_parameters": ROPE_BY_LAYER}, "full_attention layers have dynamic"),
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


@pytest.mark.parametrize(
    ("rope", "positions"),
    [
        (DYNAMIC, 32),
        (
            {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 32}
            | {"short_factor": [1.5] * 8, "long_factor": [4.0] * 8, "factor": 4.0},
            128,
        ),
    ],
)
def test_scaled_rope_is_served_up_to_its_original_length(tmp_path, rope, positions):
    save_tiny_model(tmp_path, "olmo2", rope_parameters=rope, max_position_embeddings=positions)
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


def test_the_language_model_of_a_model_with_a_tower(tmp_path):
    text = TINY | {"model_type": "qwen2"}
    tower = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "mlp_dim": 16}
    config = AutoConfig.for_model("got_ocr2", text_config=text, vision_config=tower)
    torch.manual_seed(0)
    randomized(AutoModelForCausalLM.from_config(config)).save_pretrained(tmp_path)
    facts = run_engine(tmp_path, random_prompts(30, 3), prefill_only=True, step_tokens=13)
    assert facts.setup.backend == "transformers"
    assert_scores_like_transformers(tmp_path, facts)


@pytest.mark.parametrize("name", LONG_TAIL)
def test_the_long_tail_follows_transformers(tmp_path, name):
    model = save_long_tail_model(tmp_path, name)
    scored = run_engine(model, random_prompts(50, 3), prefill_only=True, step_tokens=13)
    assert scored.setup.backend == "transformers"
    assert_scores_like_transformers(model, scored)
    evicted = run_engine(
        model, random_prompts(23, 1, 28, 2, 17), **GENERATING | CIRCUMSTANCES["evicted"]
    )
    assert_follows_transformers(model, evicted)
    assert open_folder(name, model).model_config.capturable == (name not in EAGER)


@pytest.mark.parametrize(
    ("step", "stays"),
    [
        (lambda x: torch.where(x > 0, x, 0.0)[None, x.argsort()] * 2, True),
        (lambda x: x + torch.arange(4, device=x.device), True),
        (lambda x: x if x.max() > 0 else -x, False),
        (lambda x: x.tolist(), False),
        (lambda x: x.nonzero(), False),
        (lambda x: x[x > 0], False),
        (lambda x: x.__setitem__(x > 0, x[:1]), False),
        (lambda x: x[None][:, [0, 2]], False),
        (lambda x: x + torch.arange(4).to(x.device), False),
        (lambda x: x * torch.tensor([2.0], device=x.device), False),
        (lambda x: x * x.new_tensor(2.0), False),
    ],
)
def test_what_rules_out_a_graph(step, stays):
    step(torch.ones(4))  # so it fails, if at all, only for needing the host
    assert stays_on_device(step, torch.ones(4, device="meta")) == stays


class OddRMSNorm(torch.nn.Module):
    def __init__(self, compute):
        super().__init__()
        self.weight, self.eps, self._compute = torch.linspace(0.5, 1.5, 8), 1e-5, compute

    def forward(self, x):
        return self._compute(x, self.weight, self.eps).to(x.dtype)


@pytest.mark.parametrize(
    ("compute", "plain"),
    [
        (lambda x, w, eps: F.rms_norm(x, [8], w, eps), True),
        (lambda x, w, eps: F.rms_norm(x, [8], 1 + w, eps), True),
        (lambda x, w, eps: F.layer_norm(x, [8], w, None, eps), False),
        (lambda x, w, eps: F.rms_norm(x.clamp(-100, 100), [8], w, eps), False),
        (lambda x, w, eps: w * x / (x.square().mean(1, keepdim=True).sqrt() + eps), False),
        (lambda x, w, eps: w * F.rms_norm(x.view(-1, 4), [4], None, eps).view_as(x), False),
    ],
)
def test_only_a_plain_rmsnorm_is_replaced(compute, plain):
    assert (as_rmsnorm(OddRMSNorm(compute), torch.float32) is not None) == plain
