from collections import Counter

import numpy as np
import pytest

from stepscope.analysis.comparison.ratio import Ratio, ratio_of, speed_verdict

TRIALS = 400


def verdicts(speed, noise, other_noise=None):
    rng = np.random.default_rng(4)

    def repeats(mean, spread):
        return list(mean * (1 + spread * rng.standard_normal(5)))

    return Counter(
        speed_verdict(ratio_of(repeats(100, noise), repeats(100 * speed, other_noise or noise)))
        for _ in range(TRIALS)
    )


@pytest.mark.parametrize("noises", [(0.02, 0.02), (0.15, 0.15), (0.01, 0.1)])
def test_equal_runs_are_called_different_at_most_5_times_in_100(noises):
    found = verdicts(1.0, *noises)
    assert found["faster"] + found["slower"] <= 0.05 * TRIALS


@pytest.mark.parametrize("speed", [0.9, 1 / 1.1])
def test_a_10_percent_slowdown_under_2_percent_noise_is_found_95_times_in_100(speed):
    assert verdicts(speed, 0.02)["slower"] >= 0.95 * TRIALS


def test_the_interval_matches_one_worked_from_a_t_table():
    # Logarithms of -0.1, 0 and 0.1 on both sides: 4 degrees of freedom, so t is 4.604.
    before = np.exp([-0.1, 0.0, 0.1])
    ratio = ratio_of(list(before), list(2 * before))
    reach = np.exp(4.604 * 0.1 * np.sqrt(2 / 3))
    assert ratio.value == pytest.approx(2)
    assert ratio.interval == pytest.approx((2 / reach, 2 * reach), rel=1e-4)


@pytest.mark.parametrize(
    ("interval", "verdict"),
    [
        ((0.98, 1.02), "same"),
        ((1.01, 1.02), "same"),
        ((0.975, 0.99), "same"),
        ((0.99, 1.04), "unknown"),
        ((0.5, 2.0), "unknown"),
        ((1.01, 1.04), "faster"),
        ((0.96, 0.99), "slower"),
    ],
)
def test_the_verdict_follows_the_interval(interval, verdict):
    assert speed_verdict(Ratio(sum(interval) / 2, interval)) == verdict


@pytest.mark.parametrize("baseline", [[100], [99, 100, 101]])
def test_a_side_with_one_run_gives_a_ratio_and_no_verdict(baseline):
    ratio = ratio_of(baseline, [250])
    assert ratio.value == pytest.approx(2.5, rel=1e-3)
    assert speed_verdict(ratio) == "unknown"


@pytest.mark.filterwarnings("error")
def test_values_that_repeat_exactly_have_an_interval_of_no_width():
    assert ratio_of([90, 90, 90], [3, 3, 3]).interval == pytest.approx((1 / 30, 1 / 30))


def test_there_is_no_ratio_to_zero_or_nothing():
    assert ratio_of([0, 0], [1, 2]) is None
    assert ratio_of([], [1, 2]) is None
