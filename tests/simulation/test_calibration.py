"""Fitting a profile, reading one, and pricing other models from it."""

import json

import numpy as np
import pytest
from pytest import approx

from made_profiles import LLAMA, made_profile, save_profile, simulated, work_of
from stepscope import InputError
from stepscope.cli import main
from stepscope.config.simulation import SHIPPED_PROFILES
from stepscope.scheduler.cache_plan import CachePlan
from stepscope.simulation.calibration import fit_profile
from stepscope.simulation.fitting import TimedStep, fit_costs
from stepscope.simulation.pricing import Prices
from stepscope.simulation.profile import open_profile
from stepscope.simulation.work import StepWork, step_work
from stepscope.store import open_store

PLAN = CachePlan(16, 1000, 4096, 256, 4096, 1, "")


def test_a_steps_work():
    llama, kv_bytes = work_of(LLAMA), 32 * 2 * 8 * 128 * 2
    pairs = 200 * (1000 + 200 / 2)
    assert step_work(llama, [500, 1000], [1, 200], (256, 4096)) == approx(
        (208, 1500 * kv_bytes / 1e9, pairs * 32 * 4 * 4096 / 1e12, 1, 2, 0)
    )
    assert step_work(llama, [5] * 3, [1] * 3, (256, 4096)).tokens == 4
    assert step_work(llama, [5] * 3, [1] * 3, None).tokens == 3
    # Of Gemma's 34 layers, 29 see only 1,024 tokens.
    gemma = step_work(work_of("gemma-3-4b"), [9000], [1], None)
    assert gemma.cache_gb == approx((29 * 1024 + 5 * 9000) * 2 * 4 * 256 * 2 / 1e9)


def test_a_fit_finds_the_costs_behind_noisy_steps_and_stalls():
    rng, steps = np.random.default_rng(0), []
    for number in range(2000):
        tokens, prefill = int(2 ** rng.integers(11)), number % 3 == 0
        work = StepWork(
            tokens, rng.uniform(0, 9), prefill * rng.uniform(), prefill, rng.integers(9), 0
        )
        ms = (4 + 0.02 * tokens + 0.25 * work.cache_gb + 2 * work.attention_tflop) * rng.normal(
            1, 0.01
        )
        steps.append(TimedStep(work, ms + 50 * (number % 101 == 1)))
    costs, error = fit_costs(steps)
    assert costs.curve == approx([4 + 0.02 * tokens for tokens in costs.tokens], rel=0.01)
    assert (costs.terms["cache_gb"], costs.terms["attention_tflop"]) == approx((0.25, 2), rel=0.02)
    assert 0.005 < error < 0.02
    assert costs.throttling == 0


@pytest.mark.parametrize("seed", range(5))
def test_light_runs_give_no_throttling(seed):
    rng, work = np.random.default_rng(seed), StepWork(1, 0, 0, 0, 1, 0)
    steps = [TimedStep(work, rng.normal(5, 0.1), rng.uniform(0, 0.003)) for _ in range(200)]
    assert fit_costs(steps)[0].throttling == 0


def test_a_step_is_slower_just_after_heavy_ones_and_not_after_a_pause(tmp_path):
    """57.2 TFLOP of matmuls and 4.4 of attention take 100 ms. 1 − e⁻² of that rate is kept."""
    profile = save_profile(tmp_path, {1: 100, 4096: 100}, throttling=0.5)
    run = simulated(profile, (4096, 1, 0), (4096, 1, 0), (4096, 1, 9), step_tokens=4096)
    times = open_store().reader(run.id).steps()["device_ms"].tolist()
    assert times == approx([100, 100 * (1 + 0.5 * (0.616 * 0.865) ** 2), 100], rel=1e-3)


def test_a_fit_finds_the_throttling_in_a_runs_record(tmp_path):
    profile = save_profile(tmp_path, {1: 5, 4096: 100}, throttling=0.3)
    lengths = np.random.default_rng(0).integers((2, 2), (4096, 30), (90, 2)).tolist()
    traffic = [(*each, number // 3 * 0.4) for number, each in enumerate(lengths)]
    store = open_store()
    run = store.run(simulated(profile, *traffic, step_tokens=4096).id)
    as_if_real = run._replace(config=run.config | {"simulate": None, "random_weights": True})
    [fitted] = fit_profile(store, [as_if_real]).calibrations
    assert fitted.costs.throttling == approx(0.3, rel=0.01)
    true_curve = np.interp(fitted.costs.tokens, [1, 4096], [5, 100])
    assert fitted.costs.curve == approx(true_curve.tolist(), rel=0.01)


def test_another_model_is_priced_by_its_bytes_and_flops():
    """The profile is at its roofline: 15.01 GB at 3 TB/s, and 2 × 6.98 G a token at 480 TFLOP/s."""
    profile = made_profile({1: 5.003, 128: 5.003, 4096: 119.1})
    small, moe = (
        Prices(profile, work_of(name), PLAN) for name in ("llama-3.2-1b", "qwen3-30b-a3b")
    )
    assert small.step_ms([0], [1]) == approx(2.472 / 3, rel=0.01)
    assert small.step_ms([0], [4096]) == approx(2 * 0.973 * 4096 / 480, rel=0.01)
    assert moe.step_ms([0], [1]) == approx(6.08 / 3, rel=0.01)
    assert moe.step_ms([0] * 128, [1] * 128) == approx(60.4 / 3, rel=0.01)  # every expert


@pytest.mark.parametrize("name", SHIPPED_PROFILES)
def test_a_shipped_profile_knows_its_shapes_as_they_are_now(name):
    calibrations = open_profile(name).calibrations
    assert len(calibrations) == 5
    for calibration in calibrations:
        shape, _, quantize = calibration.name.partition(" in ")
        assert calibration.model == work_of(shape, quantize=quantize or None)


@pytest.mark.parametrize("quantize", ["fp8", "int4"])
def test_a_quantized_model_is_priced_from_one_of_its_width(quantize):
    """By its bytes alone a small FP8 model is nearest to the 8B in int4, whose prefill is slow."""
    prices = Prices(open_profile("h100"), work_of("llama-3.2-1b", quantize=quantize), PLAN)
    assert prices.calibration.name == f"{LLAMA} in {quantize}"
    assert prices.describe()["step_error"] is None


def test_a_scaled_price_has_the_error_of_scaling_the_profiles_own_models():
    """The two differ too little for scaling to tell, and one takes twice as long."""
    quick, slow = made_profile(), made_profile({1: 20, 4096: 20}).calibrations[0]
    twin = slow.model_copy(update={"model": slow.model.model_copy(update={"dtype": "float16"})})
    profile = quick.with_only([*quick.calibrations, twin])
    described = Prices(profile, work_of("llama-3.2-1b"), PLAN).describe()
    assert described["step_error"] == approx((1 + 0.5) / 2)
    assert "own models were off by 75%" in described["note"]


def test_that_error_is_the_profiles_whatever_the_run_allows():
    profile, small = open_profile("h100"), work_of("llama-3.2-1b")
    plans = PLAN, CachePlan(16, 10, 64, 1, 64, 1, "")
    [error] = {Prices(profile, small, plan).describe()["step_error"] for plan in plans}
    assert error > 0


@pytest.mark.parametrize("shape", ["deepseek-v2-lite", "mamba2-2.7b"])
def test_no_error_is_claimed_for_a_kind_of_layer_that_was_not_calibrated(shape):
    described = Prices(open_profile("h100"), work_of(shape), PLAN).describe()
    assert described["step_error"] is None and "other kernels" in described["note"]


def test_experts_are_priced_by_a_steps_requests():
    """Each of 128 experts has 3 × 2,048 × 768 weights in 48 layers, and a token takes 8."""
    moe, expert_gb = work_of("qwen3-30b-a3b"), 48 * 3 * 2048 * 768 * 2 / 1e9
    assert step_work(moe, [0], [500], None).experts_gb == 0
    assert step_work(moe, [9, 9], [1, 1], None).experts_gb == approx(7.5 * expert_gb)
    note = Prices(open_profile("h100"), moe, PLAN).describe()["note"]
    assert "Random weights chose the experts" in note


@pytest.mark.parametrize("quantize", [None, "fp8", "int4"])
@pytest.mark.parametrize("shape", ["qwen3-30b-a3b", "gpt-oss-20b", "llama-3.2-1b"])
def test_a_decode_step_grows_with_its_batch_and_never_beats_its_bytes(shape, quantize):
    profile, model = open_profile("h100"), work_of(shape, quantize=quantize)
    prices, batches = Prices(profile, model, PLAN), (1, 8, 64, 256)
    times = [prices.step_ms([100] * batch, [1] * batch) for batch in batches]
    assert times == sorted(times)
    for batch, ms in zip(batches, times, strict=True):
        read = model.weight_bytes + model.more_expert_bytes(batch)
        assert ms > 1000 * read / profile.bandwidth_bytes_per_s


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text[:-9], "Invalid JSON"),
        (lambda text: text.replace("profile_2", "profile_9"), "format: "),
        (lambda text: text.replace("[10.0,10.0]", "[10.0]"), "one time for each"),
        (lambda text: text.replace("[10.0,10.0]", "[10.0,-1]"), "curve.1: "),
        (lambda text: text.replace("cache_gb", "cache"), "the terms must be"),
        (lambda text: text.replace('"top_k":0', '"top_k":2'), "more experts than there are"),
        (lambda text: text.replace('"throttling":0.0', '"throttling":1e308'), "throttling: "),
        (lambda text: text + " " * 2**20, "larger than 1 MiB"),
    ],
)
def test_a_damaged_profile_is_refused_with_the_cause(tmp_path, damage, cause):
    (path := tmp_path / "bad.json").write_text(damage(made_profile().model_dump_json()))
    with pytest.raises(InputError, match=cause):
        open_profile(str(path))


@pytest.mark.slow
def test_calibrate_measures_a_device_and_adds_to_its_profile(
    tiny_model, tmp_path, capsys, monkeypatch
):
    def printed(*words):
        assert main([*map(str, words), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    monkeypatch.setattr("stepscope.simulation.calibration.CPU_SHRINKS_BY", 32)
    file, model = tmp_path / "cpu.json", ["--model", tiny_model, "--device", "cpu"]
    [measured] = printed("calibrate", "--output", file, *model)["calibrations"]
    assert measured["max_batch"] == 8 and measured["costs"]["tokens"][0] == 1
    assert measured["costs"]["throttling"] == 0
    prompt = ["Hello", "--max-tokens", "30", "--ignore-eos", *model]
    ours = printed("run", *prompt, "--simulate", file)
    assert ours["environment"]["simulation"]["basis"] == "interpolated"

    other = printed("run", *prompt, "--kv-dtype", "fp8")
    both = printed("calibrate", other["id"], "--output", file)["calibrations"]
    assert [each["name"] for each in both] == [
        f"{tiny_model}",
        f"{tiny_model} with an FP8 KV cache",
    ]
    kept = file.read_text()
    for run, output, message in (
        (ours["id"], file, "has simulate set"),
        (other["id"], save_profile(tmp_path), "A profile is of one device"),
    ):
        assert main(["calibrate", run, "--output", str(output)]) == 2
        assert message in capsys.readouterr().err
    assert file.read_text() == kept
    before = len(open_store().runs())
    assert main(["calibrate", "--output", save_profile(tmp_path), *map(str, model)]) == 2
    assert "A profile is of one device" in capsys.readouterr().err
    assert len(open_store().runs()) == before + 1
