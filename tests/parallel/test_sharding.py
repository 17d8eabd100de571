"""Real ranks on the CPU, against transformers in one process. The tests of one size share them."""

import gzip
import json
import signal

import pytest
import torch

from engine_runs import (
    CIRCUMSTANCES,
    EXECUTOR,
    GENERATING,
    Facts,
    assert_circumstance_arose,
    assert_follows_transformers,
    assert_scores_like_transformers,
    expected_logits,
    random_prompts,
    run_engine,
    stepwise_logits,
)
from medusa_heads import save_trainer_heads
from quantized_models import save_quantized
from stepscope.config.groups import FIRST_RUN_MODEL
from stepscope.errors import InputError, RunError
from stepscope.parallel.launch import local_devices
from tiny_models import save_longrope_model, save_tiny_model
from warm_processes import forked_children, new_forks

pytestmark = pytest.mark.slow

PROMPTS = random_prompts(23, 1, 40, 2, 17)
BRIEFLY = {"max_tokens": 4, "step_tokens": 32, "block_size": 4}
TWO = {
    "tp": ("dense", {"tp": 2}),
    "tp with sp": ("dense", {"tp": 2, "sp": True}),
    "pp": ("dense", {"pp": 2}),
    "ep": ("experts", {"ep": 2}),
    "tp of experts": ("experts", {"tp": 2}),
    "ep of mixtral": ("mixtral", {"ep": 2}),
}
FOUR = {
    "tp and pp": ("dense", {"tp": 2, "pp": 2}),
    "tp, sp and ep": ("experts", {"tp": 2, "ep": 2, "sp": True}),
    "pp and ep": ("experts", {"pp": 2, "ep": 2}),
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    biases = {"attention_bias": True, "mlp_bias": True, "vocab_size": 259}
    few = {"vocab_size": 5, "bos_token_id": 0, "eos_token_id": 1}
    return {
        "five tokens": save_tiny_model(tmp_path_factory.mktemp("few"), tokenizer=False, **few),
        "dense": save_tiny_model(tmp_path_factory.mktemp("dense"), "llama", **biases),
        "mixtral": save_tiny_model(tmp_path_factory.mktemp("mixtral"), "mixtral"),
        "experts": save_tiny_model(
            tmp_path_factory.mktemp("experts"), "qwen3_moe", tie_word_embeddings=True
        ),
    }


@pytest.fixture(scope="module", autouse=True)
def followers():
    with forked_children(), new_forks() as forks:
        yield forks
        EXECUTOR.unload()


def assert_serves_like_one_process(model, split):
    scored = run_engine(model, random_prompts(33, 1, 7), prefill_only=True, step_tokens=19, **split)
    assert_scores_like_transformers(model, scored)
    for name, tokens in {"batched": 3, "evicted": 6, "static": 3, "uncached": 2}.items():
        settings = GENERATING | CIRCUMSTANCES[name] | {"max_tokens": tokens}
        facts = run_engine(model, PROMPTS, **settings | split)
        assert_circumstance_arose(name, facts)
        assert_follows_transformers(model, facts)


@pytest.mark.parametrize("name", FOUR)
def test_four_ranks(models, followers, name):
    assert_serves_like_one_process(models[FOUR[name][0]], FOUR[name][1])
    assert len(followers()) == 3


@pytest.mark.parametrize("name", ["gemma4_moe", "gpt_oss", "deepseek_v3", "llama4"])
def test_shared_experts_biases_and_post_norms_on_four_ranks(saved_family, name):
    model, split = saved_family(name), {"tp": 2, "ep": 2, "sp": name != "gpt_oss"}
    assert_follows_transformers(model, run_engine(model, PROMPTS, **GENERATING | split | BRIEFLY))


@pytest.mark.parametrize("name", TWO)
def test_two_ranks(models, followers, name):
    assert_serves_like_one_process(models[TWO[name][0]], TWO[name][1])
    assert len(followers()) == 1


@pytest.mark.parametrize(
    ("name", "split"),
    [
        *((name, {"tp": 2}) for name in ("gemma2", "deepseek_v2", "minimax_m2", "phi3", "granite")),
        ("gpt_oss", {"pp": 2}),  # each stage has another group of the cache
    ],
)
def test_newer_families_on_two_ranks(saved_family, name, split):
    model = saved_family(name)
    assert_follows_transformers(model, run_engine(model, PROMPTS, **GENERATING | split | BRIEFLY))


@pytest.mark.parametrize(
    "format", ["fp8 by block", "awq", "gptq with activation order", "compressed nvfp4"]
)
def test_ranks_whose_columns_cut_through_groups(models, tmp_path, format):
    model, twin = save_quantized(models["dense"], tmp_path, format)
    assert_follows_transformers(twin, run_engine(model, PROMPTS, tp=2, **GENERATING | BRIEFLY))


@pytest.mark.parametrize("split", [{"tp": 2}, {"ep": 2}], ids=str)
def test_every_split_rounds_to_the_same_weights(models, split):
    asked = {"prefill_only": True, "quantize": "int4"}
    alone = run_engine(models["experts"], PROMPTS[:1], **asked).logits[0]
    sharded = run_engine(models["experts"], PROMPTS[:1], **asked | split).logits[0]
    assert (sharded - alone).abs().max() < 1e-3


def test_every_rank_switches_longrope(tmp_path):
    model = save_longrope_model(tmp_path)
    facts = run_engine(model, PROMPTS[:3], tp=2, **GENERATING | BRIEFLY)
    assert_follows_transformers(model, facts, stepwise_logits)


EITHER_SPLIT = pytest.mark.parametrize("split", [{"tp": 2}, {"pp": 2}], ids=["tp", "pp"])


@EITHER_SPLIT
@pytest.mark.parametrize("drafter", ["draft", "medusa"])
def test_drafters_with_weights(tiny_model, tmp_path, split, drafter):
    drafting = {"speculate": drafter, "draft_model": tiny_model, "prefix_cache": True}
    if drafter == "medusa":
        drafting["medusa_heads"] = save_trainer_heads(tmp_path / "heads")
    facts = run_engine(tiny_model, PROMPTS[:3], **GENERATING | drafting | split)
    assert any(step.drafted_tokens for step in facts.steps)
    assert drafter != "draft" or any(step.accepted_tokens for step in facts.steps)
    assert_follows_transformers(tiny_model, facts)


@pytest.mark.parametrize("split", [{"tp": 2}, {"tp": 2, "sp": True}, {"pp": 2}], ids=str)
@pytest.mark.parametrize("drafter", ["ngram", "lookahead"])
def test_drafters_that_guess(models, split, drafter):
    """Their guesses come true, and lookahead's lie where every rank has to move them from."""
    model, prompts = models["five tokens"], random_prompts(30, 9, vocab_size=5)
    drafting = {"speculate": drafter, "lookahead": "5,3,5", "max_tokens": 16, "prefix_cache": True}
    facts = run_engine(model, prompts, **GENERATING | drafting | split)
    assert any(step.accepted_tokens for step in facts.steps)
    nodes = torch.tensor([n for record in facts.records for n in record.drafts.nodes]).view(-1, 4)
    is_draft, accepted = nodes[:, 1] >= 0, nodes[:, 3].bool()
    assert drafter == "ngram" or (is_draft[1:] & accepted[1:] & ~accepted[:-1]).any()
    assert_follows_transformers(model, facts)


def test_each_rank_holds_its_shard_and_accounts_for_each_step(models):
    facts = run_engine(models["dense"], PROMPTS, tp=2, **GENERATING)
    whole = sum(path.stat().st_size for path in models["dense"].glob("*.safetensors"))
    assert facts.setup.rank_devices == ["cpu", "cpu"]
    assert all(0.49 < held / whole < 0.51 for held in facts.setup.rank_weight_bytes)
    for record in facts.records:
        assert record.row.memory_bytes == sum(rank.memory_bytes for rank in record.ranks)
        assert all(rank.compute_ms > 0 < rank.communication_ms for rank in record.ranks)
        assert record.ranks[0].compute_ms + record.ranks[0].communication_ms < record.row.device_ms


def test_every_stage_counts_its_experts(models):
    totals = (
        run_engine(models["experts"], PROMPTS, pp=2, prefill_only=True).records[-1].expert_tokens
    )
    assert totals.sum(1).tolist() == [3 * sum(map(len, PROMPTS))] * 2


def test_a_trace_for_each_rank(models, tmp_path):
    run_engine(models["dense"], PROMPTS, tp=2, profile="1:3", facts=Facts(tmp_path), **GENERATING)
    paths = sorted(tmp_path.glob("steps-1-3.*"))
    assert ["rank-1" in path.name for path in paths] == [False, True]
    for path in paths:
        events = json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
        assert {"step 1", "step 2", "communication"} <= {event["name"] for event in events}


@pytest.mark.hub
def test_a_real_model_writes_the_same_text_in_two_stages():
    facts = run_engine(FIRST_RUN_MODEL, ["Why is the sky blue?"], pp=2, max_tokens=16)
    prompt, answer = facts.requests[0].prompt_token_ids, facts.outputs[0]
    logits = expected_logits(FIRST_RUN_MODEL, prompt + answer)[len(prompt) - 1 : -1]
    assert logits.argmax(1).tolist() == answer and "sky" in facts.ends[0].text


@pytest.mark.parametrize(
    ("sent", "message"),
    [(signal.SIGKILL, "Rank 1 died of signal 9"), (signal.SIGSTOP, "did not answer in 5 s")],
)
def test_a_rank_that_dies_or_hangs_fails_the_run(models, followers, monkeypatch, sent, message):
    class Interfering(Facts):
        def add_step(self, record):
            if record.row.step == 2:
                (rank,) = followers()
                rank.send_signal(sent)
            return super().add_step(record)

    EXECUTOR.unload()  # ranks read their timeout as they start
    monkeypatch.setenv("STEPSCOPE_RANK_TIMEOUT_S", "5")
    facts = Interfering()
    with pytest.raises(RunError, match=message):
        run_engine(models["dense"], PROMPTS, tp=2, facts=facts, **GENERATING)
    assert [step.step for step in facts.steps] == [0, 1, 2]
    assert len(facts.ends) == len(PROMPTS) and not followers()


@pytest.mark.parametrize(
    ("split", "message"),
    [
        ({"tp": 3}, r"6 heads, 2 KV heads.*Sizes that work: 1, 2\."),
        ({"pp": 3}, r"2 layers\. Sizes that work: 1, 2\."),
        ({"ep": 4}, r"6 experts\. Sizes that work: 1, 2, 3, 6\."),
        ({"sp": True}, "Raise tp"),
    ],
)
def test_sizes_that_do_not_divide_are_refused_with_those_that_do(models, split, message):
    with pytest.raises(InputError, match=message):
        run_engine(models["experts"], PROMPTS, **split)


def test_more_ranks_than_gpus_are_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    assert local_devices("cuda:2", 2) == ["cuda:2", "cuda:3"]
    with pytest.raises(InputError, match="product is 4 or less"):
        local_devices("cuda:0", 8)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["dense", "experts"])
def test_two_ranks_share_a_gpu(models, monkeypatch, kind):
    monkeypatch.setenv("STEPSCOPE_TEST_SHARE_GPU", "1")
    on_the_gpu = {"device": "cuda", "dtype": "float32", "tp": 2}
    assert_serves_like_one_process(models[kind], on_the_gpu)
