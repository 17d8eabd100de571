"""A sharded model is priced from a rank's shard, and from stated links."""

import gzip
import json
from collections import Counter

import pytest
from pytest import approx

import stepscope
from made_profiles import LLAMA, save_profile, simulated
from stepscope import InputError, RunConfig
from stepscope.analysis.ranks import rank_steps
from stepscope.cli import main
from stepscope.store import open_store

pytestmark = pytest.mark.slow

FREE_LINKS = {"link_speed": 1e12, "link_latency_us": 0}
HIDDEN_BYTES, LOGIT_BYTES, SUBLAYERS = 4096 * 2, 128_256 * 2, 64


def ttft_ms(profile, **settings):
    return simulated(profile, (1000, 1, 0), **settings).requests[0].ttft_ms


@pytest.mark.parametrize(
    ("split", "operations", "sent_bytes"),
    [
        ({"pp": 4}, 4, 4 * 1000 * HIDDEN_BYTES),
        (
            {"tp": 4},
            1 + SUBLAYERS + 2,
            (1 + SUBLAYERS) * 1.5 * 1000 * HIDDEN_BYTES + HIDDEN_BYTES + 0.75 * LOGIT_BYTES,
        ),
        (
            {"tp": 2, "sp": True},
            1 + 2 * SUBLAYERS + 1 + 2,
            (1 + SUBLAYERS + 0.5) * 1000 * HIDDEN_BYTES + HIDDEN_BYTES + 0.5 * LOGIT_BYTES,
        ),
    ],
)
def test_links_add_their_latency_and_their_bytes(tmp_path, split, operations, sent_bytes):
    profile = save_profile(tmp_path)
    free = ttft_ms(profile, **split | FREE_LINKS)
    late = ttft_ms(profile, **split | FREE_LINKS | {"link_latency_us": 1000})
    slow = ttft_ms(profile, **split | FREE_LINKS | {"link_speed": 1})
    assert (late - free, slow - free) == approx((operations, sent_bytes / 1e6))


def test_it_counts_the_collectives_that_a_real_step_makes(tiny_model, tmp_path):
    config = RunConfig(
        model=tiny_model, prompts=["Hi"], max_tokens=4, ignore_eos=True, tp=2, sp=True
    )
    real = stepscope.run(config.changed(device="cpu", profile=(2, 3)))
    with gzip.open(min(open_store().trace_folder(real.id).iterdir())) as trace:
        made = sum(event["name"] == "communication" for event in json.load(trace)["traceEvents"])
    free = config.changed(simulate=save_profile(tmp_path), **FREE_LINKS)
    fast, late = (stepscope.run(free.changed(link_latency_us=us)).summary for us in (0, 1000))
    assert late.tpot_p50_ms - fast.tpot_p50_ms == approx(made) and made


def test_tp_divides_the_work_and_pp_does_not(tmp_path):
    """The profile is all bytes and FLOPs: a small step takes only its weights' reading."""
    profile = save_profile(tmp_path, {1: 5, 64: 5, 4096: 200}, attention_tflop=4)
    whole = ttft_ms(profile)
    assert ttft_ms(profile, tp=4, **FREE_LINKS) == approx(whole / 4, rel=0.01)
    assert ttft_ms(profile, pp=4, **FREE_LINKS) == approx(whole)


def test_a_model_too_large_for_one_gpu_fits_on_four(tmp_path):
    report = simulated(save_profile(tmp_path), (8, 4, 0), model="llama-3.1-70b", tp=2, pp=2)
    simulation = report.environment["simulation"]
    assert simulation["basis"] == "extrapolated" and "450 GB/s after 10 µs" in simulation["note"]
    assert report.setup.weight_bytes == approx(2 * 70.55e9, rel=0.001)
    ranks = rank_steps(open_store().reader(report.id))
    assert Counter(ranks["rank"]) == dict.fromkeys(range(4), 4)
    assert set(ranks["memory_bytes"] + ranks["memory_free_bytes"]) == {80 << 30}
    assert report.summary.rank_idle_share == approx(0.5)


def test_ep_reads_a_part_of_the_experts(tmp_path):
    profile, model = save_profile(tmp_path, {1: 5, 4096: 200}), {"model": "qwen3-30b-a3b"}
    whole, split = (ttft_ms(profile, ep=ep, **model, **FREE_LINKS) for ep in (1, 4))
    assert whole / 4 < split < whole / 2


def test_a_cpus_ranks_are_refused(tmp_path):
    with pytest.raises(InputError, match="ranks share its cores"):
        simulated(save_profile(tmp_path, is_gpu=False), (8, 2, 0), model=LLAMA, tp=2)


def test_a_comparison_says_that_the_links_are_assumed(tmp_path, capsys):
    ids = [simulated(save_profile(tmp_path), (8, 9, 0), **{name: 2}).id for name in ("tp", "pp")]
    assert main(["compare", *ids]) == 0
    printed = capsys.readouterr().out
    assert "whose speed is assumed" in printed and "turns CUDA graphs" not in printed
