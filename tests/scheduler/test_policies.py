"""Any policy keeps the scheduler's guarantees, and a faulty one fails with the reason."""

import random
import sys
import time
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from checked_scheduler import (
    SEEDED,
    Simulation,
    crowd,
    simulations,
)
from stepscope.errors import RunError
from stepscope.models.layers.specs.attention import RopeScaling, Window
from stepscope.scheduler import watchdog
from stepscope.scheduler.policies import BUILT_IN, Policy


class Capricious(Policy):
    def __init__(self):
        self.choice = random.Random(0).choice

    def admit(self, state):
        return self.choice([*state.waiting, *[None] * bool(state.running)])

    def preempt(self, state):
        return self.choice(state.running)


class AgainstTheOldest(Policy):
    """Preempts whoever is furthest on, and takes that one back first."""

    def preempt(self, state):
        return state.running[0]


@settings(SEEDED, max_examples=150)
@given(simulations(), st.sampled_from([Capricious, AgainstTheOldest, *BUILT_IN]), st.booleans())
def test_no_policy_loses_a_block_changes_an_output_or_preempts_for_ever(case, policy, overlap):
    simulation, requests = case
    simulation = simulation.under(policy).run(requests, overlap, stop_at_eos=overlap)
    simulation.assert_all_ended_with_their_own_output(requests)
    assert not simulation.scheduler._policy._views


@pytest.mark.parametrize("policy", [Capricious, AgainstTheOldest, *BUILT_IN])
@pytest.mark.parametrize(
    "limits",
    [
        {"prefix_cache": True, "step_tokens": 5},
        {"batching": "static"},
        {"blocks": 40, "windows": [None, Window(4)], "step_tokens": 9},
        {"rope_scaling": RopeScaling(12, recomputes=True), "prefix_cache": True, "step_tokens": 9},
    ],
)
def test_any_request_can_be_preempted_again_and_again(policy, limits):
    draw = random.Random(0).randint
    requests = [(n, [draw(1, 2)] * draw(1, 9), draw(8, 15), draw(0, 3)) for n in range(16)]
    sizes = {"blocks": 20, "block_size": 2, "max_length": 24} | limits
    simulation = Simulation(**sizes, policy=policy).run(requests, overlap=True)
    assert len(simulation.events("evicted")) > 3
    simulation.assert_all_ended_with_their_own_output(requests)


@settings(SEEDED, max_examples=80)
@given(simulations(), st.booleans())
def test_a_policy_that_overrides_nothing_is_fifo(case, overlap):
    def decisions(simulation):
        plans = simulation.run(requests, overlap).plans
        return [(plan.recorded_spans, plan.wait_reason) for plan in plans]

    fifo, requests = case
    assert decisions(fifo.under(Policy)) == decisions(fifo)


@pytest.mark.parametrize(
    ("policy", "order"),
    [("fifo", [0, 1, 2, 3]), ("shortest-first", [2, 0, 3, 1]), ("priority", [3, 1, 2, 0])],
)
def test_a_policy_admits_in_its_order_and_equals_by_arrival(policy, order):
    requests = [(0, [1] * 2, 4, 5), (0, [2] * 7, 1, 0), (0, [3] * 3, 2, 0), (0, [4] * 5, 1, -1)]
    simulation = Simulation(9, 4, 8, max_batch=1, policy=policy).run(requests)
    assert [event.request for event in simulation.events("admitted")] == order


def test_priority_preempts_an_older_request_that_the_step_had_already_served():
    # Both need a block in the same step, and the older takes the last one first.
    requests = [(0, [1] * 3, 9, 1), (1, [2] * 4, 8, 0)]
    simulation = Simulation(3, 4, 12, policy="priority").run(requests)
    (event,) = simulation.events("evicted")
    assert (event.request, event.because_of, event.step, event.tokens) == (0, 1, 2, 4)
    simulation.assert_all_ended_with_their_own_output(requests)


class Stalls(Policy):
    def admit(self, state):
        return None


class AdmitsTwice(Policy):
    def admit(self, state):
        return (state.running or state.waiting)[0]


class PreemptsTheWaiting(Policy):
    def preempt(self, state):
        return state.waiting[0]


class PreemptsNobody(Policy):
    def preempt(self, state):
        pass


class EmptiesTheQueue(Policy):
    def admit(self, state):
        return state.waiting.pop()


class Lengthens(Policy):
    def key(self, request):
        request.max_tokens = 99


class ForgetsItsKey(Policy):
    def key(self, request):
        pass


class Exits(Policy):
    def __init__(self):
        sys.exit(3)


@pytest.mark.parametrize(
    ("policy", "reason"),
    [
        (Stalls, "stalled in step 0: it admitted none of 7 waiting while nothing ran"),
        (AdmitsTwice, "in step 0: admit returned request 0, which is not one of state.waiting"),
        (PreemptsTheWaiting, "preempt returned request 6, which is not one of state.running"),
        (PreemptsNobody, "preempt returned None"),
        (EmptiesTheQueue, r"failed in admit. AttributeError.* \(test_policies.py, line \d+\)"),
        (Lengthens, "failed in key. AttributeError"),
        (ForgetsItsKey, "gave request 0 a key that cannot be sorted"),
        (Exits, "failed in __init__. SystemExit: 3"),
    ],
)
def test_a_faulty_policy_fails_with_the_reason(policy, reason):
    with pytest.raises(RunError, match=f"The policy .*:{policy.__name__} .*{reason}"):
        Simulation(blocks=6, block_size=4, max_length=16, policy=policy).run(crowd(7))


class Spins(Policy):
    def admit(self, state):
        while True:
            with suppress(Exception):
                sum(range(1000))


class WaitsAtABreakpoint(Policy):
    def __init__(self):
        time.sleep(3 * watchdog.POLL_S)


def test_a_call_that_computes_for_ever_fails_and_one_that_waits_does_not(monkeypatch):
    monkeypatch.setattr(watchdog, "LIMIT_S", 0.2)
    sizes = {"blocks": 6, "block_size": 4, "max_length": 16}
    with pytest.raises(RunError, match=r"hung in admit.* 0.2 s \(test_policies.py, line \d+\)"):
        Simulation(**sizes, policy=Spins).run(crowd(7))
    Simulation(**sizes, policy=WaitsAtABreakpoint).run(crowd(7))
