"""What holds for any trace, however its events overlap and whichever are missing. Seeded."""

from dataclasses import asdict

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pytest import approx

from made_traces import HOST, MadeTrace
from stepscope.analysis.traces.kinds import Kind

SEEDED = settings(
    max_examples=150,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
STEP_LABELS = ["step {}", "ProfilerStep#{}", "step[DECODE bs={}]", "execute_new_0_cached_{}", "no"]
RANGES = ["collect 0", "collect 1", "wait for requests", "sample", "communication"]
LINKS = [{"correlation": number, "External id": 1 + number % 2} for number in range(4)]
THREADS = [HOST, HOST | {"tid": 994}]
STREAMS = [{"pid": gpu, "tid": stream} for gpu in (0, 1) for stream in (7, 8)]


def events(category, names, places, **sizes):
    """Crowded into 100 µs. A duration of None is left out of the file."""
    event = st.tuples(
        st.just(category),
        st.sampled_from(names),
        st.integers(0, 100),
        st.sampled_from([None, 0, 0.001, 1, 3, 10, 25.5, 60]),
        st.sampled_from(places),
        st.sampled_from([*LINKS, {}]),
    )
    return st.lists(event, max_size=6, **sizes)


@st.composite
def traces(draw):
    label, made = draw(st.sampled_from(STEP_LABELS)), MadeTrace()
    steps = draw(events("user_annotation", [label], THREADS))
    drawn = [(step[0], label.format(number), *step[2:]) for number, step in enumerate(steps)]
    operators = ["aten::mm", "aten::add", "aten::argmax", "aten::embedding"]
    drawn += draw(events("cpu_op", operators, THREADS, min_size=1))
    drawn += draw(events("user_annotation", RANGES, THREADS))
    drawn += draw(events("cuda_runtime", ["cudaLaunchKernel", "cudaGraphLaunch"], THREADS))
    drawn += draw(events("gpu_memcpy", ["Memcpy"], STREAMS))
    if draw(st.booleans()):
        drawn += draw(events("kernel", ["gemm", "attention", "relu"], STREAMS, min_size=1))
    for *event, args in drawn:
        made.add(*event, **args)
        if made.events[-1]["dur"] is None:
            del made.events[-1]["dur"]
    return made


def numbers_in(value):
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from numbers_in(item)
    elif isinstance(value, int | float):
        yield value


@SEEDED
@given(made=traces())
def test_no_time_is_negative(summary, made):
    trace = summary(made)
    assert min(numbers_in(asdict(trace))) >= 0
    assert all(step.end_us >= step.start_us for step in trace.steps)


@SEEDED
@given(made=traces())
def test_the_kinds_add_up_to_the_step(summary, made):
    trace = summary(made)
    for step in trace.steps:
        assert sum(step.kinds_us.values()) == approx(step.wall_us)
        assert step.kinds_us[Kind.IDLE] >= 0  # or it could hide work that was counted twice
        assert step.busy_us + step.kinds_us[Kind.IDLE] == approx(step.wall_us)
    assert sum(trace.kinds_us.values()) == approx(trace.step_us)
