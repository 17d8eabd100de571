"""A GPU that torch counts and cannot use. The failures are injected where CUDA would start."""

import json
import sys
from unittest import mock

import pytest
import torch

import stepscope
from stepscope.engine.gpus import choose_device
from stepscope.store import open_store
from stepscope.worker import service, supervisor
from stepscope.worker.submit import submit
from waiting import eventually
from warm_processes import ForkedPython, command, new_forks

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(torch.cuda.is_available(), reason="CUDA starts here"),
]

OLD_DRIVER = (
    "The NVIDIA driver on your system is too old (found version 12020). Please update your GPU "
    "driver by downloading and installing a new version from the URL: …"
)
HINT = "\nCUDA kernel errors might be asynchronously reported at some other API call."
FAULTS = {
    OLD_DRIVER: "too old (found version 12020). Update the NVIDIA driver",
    f"CUDA error: no kernel image is available for execution on the device{HINT}": "architecture",
    f"CUDA error: CUDA-capable device(s) is/are busy or unavailable{HINT}": "End that program",
    f"CUDA error: out of memory{HINT}": "End that program",
    "CUDA unknown error - this may be due to an incorrectly set up environment": "unknown error",
}
BREAK_CUDA = f"""
import torch
from unittest import mock
torch.cuda.device_count = lambda: 1
torch.cuda._lazy_init = mock.Mock(side_effect=RuntimeError({OLD_DRIVER!r}))
"""
WORKER = f"{BREAK_CUDA}\nimport sys, stepscope.worker.__main__ as w; w.main(*sys.argv[1:])"


@pytest.fixture
def start_cuda(monkeypatch):
    start = mock.Mock(side_effect=RuntimeError(OLD_DRIVER))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "_lazy_init", start)
    return start


def asking(model, **settings):
    return stepscope.RunConfig(model=model, prompts=["Hi"], max_tokens=2, **settings)


@pytest.mark.parametrize(("fault", "advice"), FAULTS.items(), ids=range(len(FAULTS)))
def test_auto_takes_the_cpu_and_cuda_is_refused(tiny_model, start_cuda, fault, advice):
    start_cuda.side_effect = RuntimeError(fault)
    report = stepscope.run(asking(tiny_model))
    assert (report.status, report.setup.device) == ("finished", "cpu")
    assert report.setup.dtype == "float32" and advice in report.setup.fallback
    for device in ("cuda", "cuda:0"):
        with pytest.raises(stepscope.InputError) as refusal:
            stepscope.run(asking(tiny_model, device=device))
        assert advice in str(refusal.value) and "\n" not in str(refusal.value)


def test_a_run_that_asks_for_the_cpu_leaves_cuda_alone(tiny_model, start_cuda):
    stepscope.run(asking(tiny_model))
    start_cuda.reset_mock()
    assert stepscope.run(asking(tiny_model, device="cpu")).setup.fallback is None
    start_cuda.assert_not_called()


def test_the_commands_give_the_reason(tiny_model, start_cuda):
    start_cuda.side_effect = RuntimeError("The NVIDIA driver is too old for this test")
    status, out, err = command("run", "Hi", "--model", tiny_model, "--max-tokens=2", "--json")
    assert status == 0 and "stepscope: The CPU is used instead of the GPU." in err
    assert "Update the NVIDIA driver" in err
    assert "Update the NVIDIA driver" in command("show", json.loads(out)["id"])[1]
    status, out, _ = command("preview", "Hi", "--model", tiny_model, "--json")
    assert (status, json.loads(out)["fit"]["dtype"]) == (0, "float32")
    status, _, err = command("preview", "Hi", "--model", tiny_model, "--device=cuda")
    assert status == 2 and "Update the NVIDIA driver" in err


def test_a_server_gives_the_reason(tiny_model, tmp_path):
    serve = ["serve", "--port=0", f"--model={tiny_model}"]
    log = tmp_path / "log"
    program = f"{BREAK_CUDA}\nimport warm_processes as w; w._write_to({str(log)!r})"
    with new_forks():
        ForkedPython(["-c", f"{program}; w.cli.main({serve})"])
        eventually(lambda: log.exists() and "is serving" in log.read_text())
        assert "Update the NVIDIA driver" in log.read_text()
        assert open_store().runs()[0].setup.device == "cpu"


def test_torch_without_cuda_on_a_machine_with_a_gpu(tiny_model, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.cuda, "_raw_device_count_nvml", lambda: 0)
    assert stepscope.run(asking(tiny_model)).setup.fallback is None
    monkeypatch.setattr(torch.cuda, "_raw_device_count_nvml", lambda: 1)
    assert "built without CUDA" in stepscope.run(asking(tiny_model)).setup.fallback
    with pytest.raises(stepscope.InputError, match="built without CUDA"):
        stepscope.run(asking(tiny_model, device="cuda"))


def test_auto_passes_over_a_busy_gpu_to_a_free_one(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with mock.patch("stepscope.engine.gpus._run_a_kernel", side_effect=[RuntimeError(), None]):
        assert choose_device("auto").name == "cuda:1"


def test_the_pages_runs_go_to_the_cpu_and_no_worker_is_restarted(tiny_model, monkeypatch):
    starts = mock.Mock(side_effect=ForkedPython)
    monkeypatch.setattr(supervisor, "WORKER_COMMAND", [sys.executable, "-c", WORKER])
    monkeypatch.setattr(supervisor, "Popen", starts)
    store, ids = open_store(), [submit(asking(tiny_model, device=d)) for d in ("auto", "cuda")]
    with supervisor.supervised_workers():
        eventually(lambda: all(store.run(run_id).ended for run_id in ids))
        auto, cuda = map(store.run, ids)
        assert (auto.status, auto.setup.device, cuda.status) == ("finished", "cpu", "failed")
        assert FAULTS[OLD_DRIVER] in auto.setup.fallback and FAULTS[OLD_DRIVER] in cuda.error
        eventually(lambda: not any(worker.gpus for worker in store.workers.alive()))
        cpu, gpu = store.workers.alive()
    assert (cpu.device, gpu.device, starts.call_count) == ("cpu", "unusable cuda:0", 2)
    assert FAULTS[OLD_DRIVER] in gpu.description


def test_a_gpus_worker_makes_way_for_a_new_one_once_the_gpu_is_free(monkeypatch):
    seen = []
    monkeypatch.setattr(service, "why_unusable", mock.Mock(side_effect=["Busy.", "Busy.", None]))
    monkeypatch.setattr(service.time, "sleep", lambda _: seen.extend(open_store().workers.alive()))
    service.work("cuda:0", "owner")
    assert [worker.description for worker in seen] == ["Busy."]
    assert open_store().workers.alive() == []
