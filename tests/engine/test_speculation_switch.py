"""The automatic mode, on planted step times."""

from recorded_runs import step_row
from stepscope.engine.speculation.switch import AutoSwitch


def fraction_on(switch, running, steps=600):
    """Drafts give 2 tokens a step. They cost little for one request, and much for many."""
    modes = []
    for _ in range(steps):
        on = switch.on
        modes.append(on)
        step_ms = 10 + (running if on else 0)
        tokens = {"decode_tokens": running, "output_tokens": running * (2 if on else 1)}
        switch.observe(step_row(running=running, step_ms=step_ms, **tokens), on)
    return sum(modes) / steps


def test_it_follows_the_load_both_ways():
    switch = AutoSwitch()
    assert fraction_on(switch, running=1) > 0.9
    assert fraction_on(switch, running=32) < 0.1
    assert fraction_on(switch, running=2) > 0.9


def test_steps_that_carry_a_prefill_are_no_evidence():
    switch = AutoSwitch()
    for _ in range(100):
        row = step_row(running=2, step_ms=99, prefill_tokens=50, decode_tokens=1, output_tokens=1)
        switch.observe(row, speculated=True)
        assert switch.on
