"""Which worker gets which run on a machine with several GPUs, over a real queue."""

import threading
import time
from contextlib import ExitStack
from dataclasses import replace

import pytest
import torch

from stepscope.engine.devices import open_device
from stepscope.store import open_store
from stepscope.worker import service
from stepscope.worker.jobs.lifecycle import Outcome
from stepscope.worker.routing import claim_for, devices_of, fail_stranded, gpu_names, unusable_name
from stepscope_storage.catalog.records import NewRun, Priority, WorkerInfo
from waiting import eventually


def asking(device="auto", model="m", **sizes):
    return NewRun({"device": device, "model": model, **sizes}, device)


class Machine:
    """Workers that only claim."""

    def __init__(self, stack, gpus, loaded=None, others=()):
        self.store, self.gpus = open_store(), gpus
        names = ["cpu", *gpu_names(gpus), *others]
        self.owners = {name: stack.enter_context(self.store.owners.hold()) for name in names}
        for name, owner in self.owners.items():
            model = (loaded or {}).get(name)
            self.store.workers.beat(WorkerInfo(name, "", 0, 0, model, owner, 0, time.time(), gpus))

    def submit(self, *runs):
        return self.store.queue.submit(runs)

    def started(self):
        """The devices of each run that starts now. The last worker asks first."""
        claims = reversed(self.owners.items())
        runs = [claim_for(self.store, owner, name, self.gpus) for name, owner in claims]
        return {run.id: devices_of(run) for run in runs if run}

    def finish(self, *run_ids):
        for run_id in run_ids:
            self.store.finish(run_id, "finished")


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


def test_independent_runs_spread_over_the_gpus(stack):
    machine = Machine(stack, gpus=2)
    first, second, third, on_cpu = machine.submit(asking(), asking("cuda"), asking(), asking("cpu"))
    assert machine.started() == {first: ["cuda:0"], second: ["cuda:1"], on_cpu: ["cpu"]}
    assert machine.started() == {}
    machine.finish(second)
    assert machine.started() == {third: ["cuda:1"]}


@pytest.mark.parametrize(
    ("gpus", "device", "worker"),
    [(0, "auto", "cpu"), (0, "cuda", "cpu"), (2, "cuda:1", "cuda:1"), (2, "cuda:7", "cpu")],
)
def test_every_run_has_a_worker_if_only_to_refuse_it(stack, gpus, device, worker):
    machine = Machine(stack, gpus)
    (run_id,) = machine.submit(asking(device))
    assert machine.started() == {run_id: [worker]}


def test_a_run_goes_where_its_model_is_loaded(stack):
    machine = Machine(stack, gpus=3, loaded={"cuda:0": "other", "cuda:2": "m"})
    (run_id,) = machine.submit(asking())
    assert machine.started() == {run_id: ["cuda:2"]}


def test_an_experiment_keeps_to_one_gpu_and_to_its_order(stack):
    machine = Machine(stack, gpus=2, loaded={"cuda:1": "m"})
    repeat = replace(asking(), priority=Priority.SWEEP, experiment_id="e")
    for run_id in machine.submit(repeat, repeat, repeat):
        assert (machine.started(), machine.started()) == ({run_id: ["cuda:0"]}, {})
        machine.finish(run_id)


def test_a_sharded_run_reserves_its_gpus_and_is_not_starved(stack):
    machine = Machine(stack, gpus=3)
    early = machine.submit(asking(), asking())
    machine.started()
    sharded, *later = machine.submit(asking(tp=2), asking(), asking(), asking("cuda:1"))
    assert machine.started() == {later[0]: ["cuda:2"]}
    machine.finish(early[0])
    assert machine.started() == {}
    machine.finish(early[1])
    assert (machine.started(), machine.started()) == ({sharded: ["cuda:0", "cuda:1"]}, {})
    machine.finish(sharded)
    assert machine.started() == {later[1]: ["cuda:0"], later[2]: ["cuda:1"]}


def test_two_sharded_runs_share_a_machine_and_one_too_large_holds_none_up(stack):
    machine = Machine(stack, gpus=4)
    first, second = machine.submit(asking(tp=2), asking(pp=2))
    assert machine.started() == {first: ["cuda:0", "cuda:1"], second: ["cuda:2", "cuda:3"]}
    machine.finish(first)
    assert list(machine.submit(asking(tp=8))) == list(machine.started())


@pytest.mark.parametrize(("tp", "gpus"), [(1, [["cuda:0"], ["cuda:1"]]), (2, [])])
def test_a_command_reserves_gpus_only_if_it_is_sharded(stack, tp, gpus):
    machine = Machine(stack, gpus=2)
    machine.submit(asking("cuda:0", tp=tp))
    machine.store.queue.claim(stack.enter_context(machine.store.owners.hold()))
    first, _ = machine.submit(asking(), asking())
    started = machine.started()
    assert sorted(started.values()) == gpus and started.get(first) != ["cuda:0"]


def test_a_run_for_torchrun_needs_a_worker_of_its_size(stack):
    machine = Machine(stack, gpus=0, others=["torchrun:4"])
    wrong, right = machine.submit(asking("torchrun", tp=2), asking("torchrun", tp=2, pp=2))
    fail_stranded(machine.store, machine.owners["cpu"])
    assert "product is 4" in machine.store.run(wrong).error
    assert machine.started() == {right: ["torchrun:4"]}


class Holder:
    """An executor that knows only which gpus its weights are on."""

    held_bytes, loaded_model, gpus, loads = 0, None, (), 0

    def unload(self):
        self.gpus, self.loaded_model = (), None


def test_weights_leave_a_gpu_before_another_worker_uses_it(monkeypatch):
    holders, seen = [Holder(), Holder()], []

    def execute_job(store, run, holder, device, **_):
        if run.config["model"] == "last":
            return Outcome(EOFError())
        holder.loads += not holder.gpus
        holder.gpus, holder.loaded_model = devices_of(run), "m"
        seen.append((device, [len(each.gpus) for each in holders]))
        store.finish(run.id, "finished")
        return Outcome()

    monkeypatch.setattr(service, "execute_job", execute_job)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    store, threads = open_store(), []
    for name, owner, holder in zip(gpu_names(2), "ab", holders, strict=True):
        worker = service.GpuWorker(name, owner, open_device("cpu"), holder)
        threads.append(threading.Thread(target=worker.serve, daemon=True))
        threads[-1].start()
    for run in (asking("cuda:1"), asking(tp=2), asking(tp=2), asking("cuda:1"), asking("cuda:0")):
        (run_id,) = store.queue.submit([run])
        eventually(lambda run_id=run_id: store.run(run_id).ended)
    store.queue.submit([asking(name, "last") for name in gpu_names(2)])
    eventually(lambda: not any(thread.is_alive() for thread in threads))

    assert [gpus for _, gpus in seen] == [[0, 1], [2, 0], [2, 0], [0, 1], [1, 1]]
    assert [device for device, _ in seen] == ["cuda:1", "cuda:0", "cuda:0", "cuda:1", "cuda:0"]
    assert holders[0].loads == 2, "the sharded model stays loaded for its next run"


def test_runs_avoid_a_gpu_that_torch_cannot_use(stack):
    machine = Machine(stack, gpus=2, others=[unusable_name("cuda:0")])
    repeat = replace(asking(), priority=Priority.SWEEP, experiment_id="e")
    swept, refused = machine.submit(repeat, asking("cuda:0"))
    assert machine.started() == {swept: ["cuda:1"], refused: ["cpu"]}
