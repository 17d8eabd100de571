"""GPUs that the Triton kernels cannot serve. Triton's failures are its own, on a pretended GPU."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
from types import SimpleNamespace

import pytest
import torch
from triton import knobs
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia import compiler
from triton.backends.nvidia import driver as nvidia
from triton.runtime import build
from triton.runtime.driver import driver

import stepscope
from engine_runs import random_prompts, run_engine
from stepscope.engine.devices import CudaDevice
from stepscope.engine.runner.execution_path import choose_path
from stepscope.worker.executor import Executor
from stepscope_kernels.operations import torch_operations
from warm_processes import command

pytestmark = pytest.mark.slow

pretended = pytest.mark.skipif(torch.cuda.is_available(), reason="Triton starts here")


def forget_searches():
    for module in (build, compiler, nvidia):
        for each in vars(module).values():
            getattr(each, "cache_clear", list)()


@pytest.fixture
def gpu(monkeypatch, tmp_path):
    """An A100, and a Triton that has never run."""
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 0))
    monkeypatch.setattr(nvidia.CudaDriver, "is_active", lambda: True)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("TRITON_LIBCUDA_PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    forget_searches()
    yield CudaDevice("cuda:0")
    forget_searches()


@pytest.fixture
def started(gpu, monkeypatch):
    """Triton's driver has come up, as it does from a cache."""
    active = SimpleNamespace(get_current_target=lambda: GPUTarget("cuda", 80, 32))
    monkeypatch.setattr(driver, "_active", active)


def assert_falls_back(gpu, advice):
    path = choose_path(stepscope.RunConfig(prompts=["Hi"]), gpu)
    assert (path.ops, path.graphs, path.overlap) == (torch_operations(), False, False)
    assert advice in path.fallback
    with pytest.raises(stepscope.InputError, match=advice):
        choose_path(stepscope.RunConfig(prompts=["Hi"], attention="triton"), gpu)


@pretended
def test_a_sound_machine_keeps_the_kernels(gpu, started):
    path = choose_path(stepscope.RunConfig(prompts=["Hi"]), gpu)
    assert (path.attention, path.fallback, gpu.default_dtype) == ("triton", None, "bfloat16")


@pretended
@pytest.mark.parametrize("variable", ["PATH", "CC"])
def test_no_compiler(gpu, monkeypatch, tmp_path, variable):
    monkeypatch.setenv(variable, str(tmp_path / "nothing"))
    assert_falls_back(gpu, "Install gcc")


@pretended
def test_no_compiler_for_launchers_that_the_cache_lacks(gpu, started, monkeypatch, tmp_path):
    monkeypatch.setattr(nvidia, "make_launcher", None, raising=False)  # as Triton 3.6 has
    monkeypatch.setenv("PATH", str(tmp_path))
    assert_falls_back(gpu, "Install gcc")


@pretended
@pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")
def test_no_python_headers(gpu, monkeypatch, tmp_path):
    paths = sysconfig.get_paths() | {"include": str(tmp_path)}
    monkeypatch.setattr(sysconfig, "get_paths", lambda *_, **__: paths)
    assert_falls_back(gpu, "Python.h is missing")


@pretended
def test_no_libcuda(gpu, monkeypatch):
    monkeypatch.delenv("TRITON_LIBCUDA_PATH")
    assert_falls_back(gpu, "TRITON_LIBCUDA_PATH")


@pretended
def test_no_ptxas(gpu, started, monkeypatch):
    monkeypatch.setattr(knobs.NvidiaTool, "from_path", lambda _: None)
    assert_falls_back(gpu, "ptxas")


@pretended
def test_rocm(gpu, started, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 4))
    assert_falls_back(gpu, "ROCm")
    assert gpu.default_dtype == "bfloat16"


@pretended
def test_a_t4_defaults_to_float16(gpu, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Tesla T4")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr("stepscope.engine.gpus.why_unusable", lambda _: None)
    assert_falls_back(gpu, "Tesla T4 is older")
    for asked, given in [(None, "float16"), ("bfloat16", "bfloat16")]:
        config = stepscope.RunConfig(prompts=["Hi"], dtype=asked)
        assert Executor().resolve(config).config.dtype == given


@pretended
def test_the_reason_reaches_the_terminal_and_the_record(gpu, monkeypatch, tiny_model):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr("stepscope.worker.executor.choose_path", lambda c, _: choose_path(c, gpu))
    status, out, err = command("run", "Hi", "--model", tiny_model, "--max-tokens=2", "--json")
    assert status == 0 and "ROCm" in err and "ROCm" in command("show", json.loads(out)["id"])[1]


@pytest.mark.gpu
def test_a_real_gpu_without_a_compiler_gives_the_cpus_tokens(tiny_model, tmp_path):
    bare = {name: value for name, value in os.environ.items() if name != "CC"}
    bare |= {"PATH": str(tmp_path), "TRITON_CACHE_DIR": str(tmp_path / "cache")}
    words = [sys.executable, "-m", "stepscope", "run", "Hello", "--model", tiny_model, "--json"]
    words += ["--dtype=float32", "--max-tokens=8", "--ignore-eos"]
    ran = subprocess.run(words, env=bare, capture_output=True, text=True)
    assert ran.returncode == 0 and "Install gcc" in ran.stderr, ran.stderr
    report = json.loads(ran.stdout)
    assert (report["setup"]["device"], report["setup"]["attention"]) == ("cuda:0", "sdpa")
    on_cpu = run_engine(tiny_model, ["Hello"], max_tokens=8, ignore_eos=True)
    assert [report["requests"][0]["token_ids"]] == on_cpu.outputs


@pytest.mark.gpu
def test_a_real_gpu_with_all_it_needs_has_no_fallback(tiny_model):
    setup = run_engine(tiny_model, random_prompts(5), device="auto", max_tokens=2).setup
    assert (setup.device, setup.attention, setup.fallback) == ("cuda:0", "triton", None)
