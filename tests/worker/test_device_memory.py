"""Running out of memory, and not running out of it slowly. In one process, as under `run`.

A worker is replaced after such a failure, so it has the easier task.
"""

import gc
from itertools import cycle, islice

import pytest
import torch

from stepscope import RunConfig, run
from stepscope.engine import loaded_model
from stepscope_storage.gc_pause import gc_paused
from stepscope_storage.run_file.recorder import Recorder
from tiny_models import save_tiny_model

ON_A_GPU = pytest.mark.gpu
ON_EACH_DEVICE = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=ON_A_GPU)])
USUAL = {"prompts": ["Hello", "Why?"], "dtype": "float32", "max_tokens": 8, "ignore_eos": True}


def generate(model, device, **settings):
    return run(RunConfig.parse({"model": model, "device": device} | USUAL | settings))


def answers(report):
    assert report.status == "finished", report.error
    return [request.token_ids for request in report.requests]


@pytest.fixture
def bytes_held(monkeypatch):
    """By tensors, and on a GPU also all that the driver has handed out, graphs included."""

    def measure(device):
        if device == "cpu":
            return sum(each.nbytes for each in gc.get_objects() if type(each) is torch.Tensor), 0
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info()
        return torch.cuda.memory_stats()["requested_bytes.all.current"], total - free

    for name in ("freeze", "unfreeze"):  # so that all that is made from here on is listed
        monkeypatch.setattr(gc, name, lambda: None)
    with gc_paused():  # a run must give its memory back without a lucky collection
        yield measure


def exhaust(device):
    if device == "cpu":
        raise torch.OutOfMemoryError
    torch.empty(2**48, device=device)


@ON_EACH_DEVICE
def test_the_next_run_works_after_running_out_of_memory_at_load(tmp_path, monkeypatch, device):
    model, load = save_tiny_model(tmp_path), loaded_model.load_layers
    with monkeypatch.context() as patch:
        patch.setattr(loaded_model, "load_layers", lambda *given: (load(*given), exhaust(device)))
        failed = generate(model, device)
    assert (failed.status, failed.summary.steps) == ("failed", 0)
    assert "ran out of memory" in failed.error
    assert answers(generate(model, device)) == answers(generate(model, "cpu"))


@ON_EACH_DEVICE
def test_the_next_run_works_after_running_out_of_memory_midway(
    tiny_model, monkeypatch, bytes_held, device
):
    expected, add_step = answers(generate(tiny_model, device)), Recorder.add_step
    before, _ = bytes_held(device)

    def add_three_steps(recorder, record):
        return add_step(recorder, record) if record.row.step < 3 else exhaust(device)

    with monkeypatch.context() as patch:
        patch.setattr(Recorder, "add_step", add_three_steps)
        failed = generate(tiny_model, device)
    assert (failed.status, failed.summary.steps) == ("failed", 3)
    assert bytes_held(device)[0] <= before
    assert "ran out of memory" in failed.error
    assert answers(generate(tiny_model, device)) == expected


@ON_A_GPU
def test_weights_that_the_allocator_refuses_halfway_are_given_back(tiny_model):
    expected, before = answers(generate(tiny_model, "cuda")), torch.cuda.memory_allocated()
    room = torch.cuda.memory_reserved() + 2**30  # the weights take 4.6 GiB
    torch.cuda.set_per_process_memory_fraction(room / torch.cuda.mem_get_info()[1])
    try:
        failed = generate("llama-3.2-1b", "cuda", random_weights=True)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert failed.status == "failed" and "ran out of memory" in failed.error
    assert answers(generate(tiny_model, "cuda")) == expected
    assert torch.cuda.memory_allocated() < before + 2**28


@pytest.mark.parametrize(
    ("device", "runs"), [("cpu", 10), pytest.param("cuda", 50, marks=ON_A_GPU)]
)
def test_memory_does_not_grow_over_changing_models_and_settings(
    tiny_model, tmp_path, bytes_held, device, runs
):
    other = save_tiny_model(tmp_path, "qwen3")
    changes = [
        (tiny_model, {"cache": "static"}),
        (tiny_model, {"speculate": "draft", "draft_model": other}),
        (other, {"prefix_cache": True, "temperature": 0.8}),
        (other, {"dtype": "bfloat16", "kv_tokens": 8192}),
        (tiny_model, {"speculate": "ngram"}),
    ]
    held = []
    for model, settings in islice(cycle(changes), runs):
        answers(generate(model, device, **settings))
        held.append(bytes_held(device))
    (first_tensors, first_in_all), (last_tensors, last_in_all) = held[len(changes) - 1], held[-1]
    assert last_tensors <= first_tensors
    assert last_in_all <= first_in_all + 2**25
