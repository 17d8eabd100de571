"""The native families beyond Llama's on the GPU's path, or without a GPU, in the interpreter."""

from functools import partial

import pytest
import torch

from engine_runs import (
    CIRCUMSTANCES,
    GENERATING,
    assert_follows_transformers,
    assert_scores_like_transformers,
    expected_logits,
    random_prompts,
    run_engine,
)
from padded_steps import padded_steps
from tiny_families import FULL, NATIVE, SLIDING, save_family
from tiny_vision import FAMILIES, save_picture, save_vision_model, seen_logits

pytestmark = pytest.mark.slow

ONE_LAYER = {"num_hidden_layers": 1}
# One layer of each kind: the interpreter takes a second for it.
SHALLOW = {
    "mamba": ONE_LAYER,
    "bamba": {"num_hidden_layers": 2, "attn_layer_indices": [0]},
    "recurrent_gemma": {"num_hidden_layers": 2, "block_types": ["attention", "recurrent"]},
    "gemma4_moe": {"num_hidden_layers": 2, "layer_types": [SLIDING, FULL], "sliding_window": 2},
    "gpt_oss": ONE_LAYER,
    "deepseek_v3": ONE_LAYER | {"first_k_dense_replace": 0},
    "qwen3_next": {"mlp_only_layers": [0]},
    "llama4": ONE_LAYER | {"no_rope_layer_interval": 1, "floor_scale": 2, "moe_layers": [0]},
    "qwen3_vl": {"num_hidden_layers": 2},
}


def saved(folder, name, **config):
    """The model, the settings that it needs, and its oracle."""
    if name not in FAMILIES:
        return save_family(folder, name, **config), {}, expected_logits
    picture = save_picture(folder / "picture.png", 112, 56)
    model = save_vision_model(folder, name, **config)
    return model, {"image": picture}, partial(seen_logits, [picture])


@pytest.mark.skipif(torch.cuda.is_available(), reason="the real thing runs below")
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, about the junk in padding rows
@pytest.mark.parametrize("name", SHALLOW)
def test_padded_steps_in_the_interpreter(tmp_path, name):
    model, settings, oracle = saved(tmp_path, name, **SHALLOW[name])
    prompts, lengths = random_prompts(3, 1, 2), {"max_tokens": 2, "max_length": 32}
    with padded_steps():
        facts = run_engine(model, prompts, max_batch=4, **GENERATING | lengths | settings)
    assert facts.setup.graphs
    assert_follows_transformers(model, facts, oracle)


@pytest.mark.gpu
@pytest.mark.parametrize("name", [*NATIVE, *FAMILIES])
def test_float32_follows_transformers(tmp_path, monkeypatch, name):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)  # a tower's first convolution
    model, settings, oracle = saved(tmp_path, name)
    settings |= {"device": "cuda", "dtype": "float32"}
    scored = run_engine(model, random_prompts(150, 3, 70), prefill_only=True, **settings)
    assert_scores_like_transformers(model, scored, oracle)
    prompts = random_prompts(23, 1, 28, 2, 17)  # the smallest cache must hold each with its image
    drafted = {"speculate": "lookahead", "prefix_cache": True, "block_size": 4}
    extras = [] if scored.setup.state_bytes_per_slot else [drafted]
    for circumstance in [*CIRCUMSTANCES.values(), *extras]:
        facts = run_engine(model, prompts, **GENERATING | circumstance | settings)
        assert facts.setup.attention == "triton" and facts.setup.graphs
        assert not any(step.compiled for step in facts.steps)
        assert_follows_transformers(model, facts, oracle)


@pytest.mark.gpu
@pytest.mark.parametrize("name", NATIVE)
def test_bfloat16_is_as_near_float32_as_transformers_own(saved_family, name):
    model, ours, theirs = saved_family(name), [], []
    facts = run_engine(model, random_prompts(*range(1, 70, 3)), device="cuda", **GENERATING)
    for index, request in facts.requests.items():
        tokens, prompt = facts.tokens(index), request.prompt_token_ids
        ids = [token.token_id for token in tokens]
        exact, rounded = (
            expected_logits(model, prompt + ids, "cuda", dtype)[len(prompt) - 1 :].log_softmax(1)[
                range(len(ids)), ids
            ]
            for dtype in (torch.float32, torch.bfloat16)
        )
        ours.append(torch.tensor([token.logprob for token in tokens]) - exact)
        theirs.append(rounded - exact)
    # Medians, since one flipped choice of expert outweighs all rounding.
    assert torch.cat(ours).abs().median() < 2 * torch.cat(theirs).abs().median()
