import pytest

from recorded_runs import record, step_row
from stepscope.analysis.series import MAX_POINTS, MAX_STEPS_READ, step_series
from stepscope.store import open_store
from stepscope_storage.run_file.rows import StepRecord

MEASURES = ["prefill_step_ms", "decode_step_ms", "kv_filled_tokens", "memory_bytes", "profiled"]
SLOW, PREFILL, DIP, PEAK, PROFILED = 333, 334, 501, 702, 803


def planted_run(steps):
    """The cache drains evenly, and five single steps stand out, each in another measure."""

    def write(sink):
        for step in range(steps):
            row = step_row(
                step,
                time_s=step / 100,
                step_ms={SLOW: 90.0, PREFILL: 40.0}.get(step, 10.0),
                prefill_tokens=int(step == PREFILL),
                kv_filled_tokens=steps - step,
                memory_bytes={DIP: 1, PEAK: 999}.get(step, 100),
                profiled=step == PROFILED,
            )
            sink.add_step(StepRecord(row, [], [], []))

    return open_store().reader(record(write))


@pytest.mark.parametrize("steps", [MAX_POINTS, MAX_POINTS + 1, MAX_STEPS_READ + 77])
def test_spikes_and_dips_survive_at_any_length(steps):
    series = step_series(planted_run(steps), MEASURES)

    assert len(series) <= MAX_POINTS
    assert series["step"].is_monotonic_increasing and series["time_s"].is_monotonic_increasing
    assert series.drop_duplicates("step")["bucket_steps"].sum() == steps
    assert series.loc[series["decode_step_ms"].idxmax(), ["step", "decode_step_ms"]].tolist() == [
        SLOW,
        90,
    ]
    assert set(series["prefill_step_ms"].dropna()) == {40}
    assert set(series["memory_bytes"]) == {1, 100, 999}
    assert series["profiled"].sum() == 1
    filled = series["kv_filled_tokens"]
    assert filled.is_monotonic_decreasing and (filled.iloc[0], filled.iloc[-1]) == (steps, 1)


def test_a_narrow_range_gives_the_steps_themselves():
    series = step_series(planted_run(3000), MEASURES, SLOW - 1, PREFILL + 1)

    assert series["step"].tolist() == [SLOW - 1, SLOW, PREFILL]
    assert series["decode_step_ms"].fillna(0).tolist() == [10, 90, 0]
    assert series["prefill_step_ms"].fillna(0).tolist() == [0, 0, 40]


@pytest.mark.parametrize(
    ("first", "end", "rows"), [(-50, 3, 3), (8, 10**9, 2), (20, 30, 0), (-9, -2, 0)]
)
def test_a_range_may_reach_outside_the_run(first, end, rows):
    assert len(step_series(planted_run(10), MEASURES, first, end)) == rows
