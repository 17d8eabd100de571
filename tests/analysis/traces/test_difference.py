"""What changed from one trace to another."""

from made_traces import eager_trace, engine_trace
from stepscope.analysis.traces.difference import difference


def test_a_difference_is_per_step_whatever_the_traces_lengths(summary):
    first = summary(engine_trace(range(10, 13)))
    second = summary(engine_trace(range(9, 14), attention_us=150, sampler="sample_sorted"))
    changes = difference(first, second)
    assert {row.name: (row.change, row.difference_us) for row in changes.kernels} == {
        "decode_attention": ("shrank", -150),
        "sample_tokens": ("went", -11),
        "sample_sorted": ("came", 11),
        "qkv_matvec": ("same", 0),
    }
    assert changes.headline.endswith("“attention”: 150 µs less.")
    assert changes.warnings == []
    assert difference(second, first).kernels[0].change == "grew"


def test_a_difference_warns_of_a_trace_without_steps(summary):
    changes = difference(summary(eager_trace()), summary(eager_trace(None)))
    assert changes.warnings == ["The second trace has no steps, so the whole of it counts as one."]
    mm = changes.operators_on_device[0]
    assert (mm.name, mm.first_calls, mm.second_calls) == ("aten::mm", 1, 3)
