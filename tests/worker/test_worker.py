"""Real workers under the real supervisor. The tests share them."""

import os
import signal

import psutil
import pytest

from stepscope import RunConfig
from stepscope.analysis.report import run_report
from stepscope.config.stored import new_run
from stepscope.store import open_store
from stepscope.worker.supervisor import supervised_workers
from waiting import eventually
from warm_processes import forked_children

pytestmark = pytest.mark.slow

ENDLESS = {"max_tokens": 8000, "cache": "none"}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STEPSCOPE_HOME", str(tmp_path_factory.mktemp("home")))
        with forked_children(), supervised_workers():
            yield open_store()


@pytest.fixture
def queue(store, tiny_model):
    def submit(**settings):
        usual = {"model": tiny_model, "device": "cpu", "prompts": "Hi", "max_tokens": 5}
        config = RunConfig.parse(usual | {"ignore_eos": True} | settings)
        return store.queue.submit([new_run(config)])[0]

    return submit


def ended(store, run_id):
    return eventually(lambda: (run := store.run(run_id)).ended and run)


def cpu_worker(store):
    return eventually(lambda: [each for each in store.workers.alive() if each.device == "cpu"])[0]


def test_runs_are_served_in_order_by_one_worker_that_keeps_its_model(store, queue, tiny_model):
    run_ids = [queue(seed=seed) for seed in range(3)]
    first, second, third = (ended(store, run_id) for run_id in run_ids)
    assert first.ended_at <= second.started_at <= second.ended_at <= third.started_at
    assert {run.owner for run in (first, second, third)} == {cpu_worker(store).owner}
    assert (third.status, third.summary["output_tokens"]) == ("finished", 5)
    assert (third.config["dtype"], third.setup.attention) == ("float32", "sdpa")
    assert store.reader(third.id).description() == third
    assert cpu_worker(store).model == str(tiny_model)


def test_bad_input_fails_its_run_and_spares_the_worker(store, queue):
    worker = cpu_worker(store)
    run = ended(store, queue(device="cuda:99"))
    assert run.status == "failed" and "Use cpu or auto" in run.error
    assert ended(store, queue()).owner == worker.owner


def test_a_running_run_can_be_profiled_and_cancelled(store, queue):
    run_id, worker = queue(**ENDLESS), cpu_worker(store)
    eventually(store.reader(run_id).step_count)
    store.queue.request_profile(run_id, 2)
    eventually(lambda: list(store.trace_folder(run_id).glob("*.pt.trace.json.gz")))
    store.queue.cancel(run_id)
    run = ended(store, run_id)
    assert (run.status, run.error, run.summary["profiled_steps"]) == ("cancelled", None, 2)
    assert run_report(store, run_id).requests[0].finish_reason == "cancelled"
    assert ended(store, queue()).owner == worker.owner


def test_a_killed_worker_leaves_a_failed_run_and_the_queue_goes_on(store, queue):
    doomed, next_up = queue(**ENDLESS), queue()
    seen = eventually(store.reader(doomed).step_count)
    os.kill(cpu_worker(store).pid, signal.SIGKILL)
    assert ended(store, next_up).status == "finished"
    report = run_report(store, doomed)
    assert report.status == "failed" and "killed (SIGKILL)" in report.error
    assert len(report.requests[0].token_ids) == report.summary.steps >= seen
    assert store.reader(doomed).description().setup is not None


def test_cancel_does_not_wait_for_a_load_that_blocks(store, queue, tmp_path):
    config_file = tmp_path / "config.json"
    os.mkfifo(config_file)
    run_id, worker = queue(model=tmp_path), cpu_worker(store)
    with config_file.open("w"):  # returns once the worker is reading, and gives it nothing
        store.queue.cancel(run_id)
        assert ended(store, run_id).status == "cancelled"
    eventually(lambda: not psutil.pid_exists(worker.pid))


@pytest.mark.gpu
def test_a_queued_run_goes_through_the_gpu_worker_into_sqlite(store):
    requests = [{"prompt_length": 128}]
    config = RunConfig(
        model="llama-3.2-1b",
        random_weights=True,
        requests=requests,
        max_tokens=256,
        ignore_eos=True,
    )
    run = ended(store, store.queue.submit([new_run(config)])[0])
    assert (run.status, run.error) == ("finished", None)
    assert (run.config["device"], run.config["dtype"]) == ("cuda:0", "bfloat16")
    assert (run.setup.attention, run.setup.graphs, run.setup.overlap) == ("triton", True, True)
    steps = store.reader(run.id).steps()
    assert steps["kv_filled_tokens"].tolist() == list(range(128, 384))
    assert (steps["device_ms"] > 0).all() and (steps["memory_bytes"] > run.setup.weight_bytes).all()
    assert (run.summary["output_tokens"], run.summary["kv_bytes_per_token"]) == (256, 32768)
    (worker,) = (each for each in store.workers.alive() if each.device == "cuda:0")
    assert (worker.owner, worker.description) == (run.owner, run.environment["device_name"])
