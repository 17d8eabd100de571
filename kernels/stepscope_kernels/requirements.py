"""What the Triton kernels need of a machine, and what to install where that is missing."""

import os
import shutil
import sysconfig
from importlib.util import find_spec
from pathlib import Path
from subprocess import CalledProcessError

import torch

AMPERE = (8, 0)
NO_COMPILER = (
    "Triton needs a C compiler, and found none. Install gcc or clang (on Debian and Ubuntu: "
    "apt install gcc), or name one in CC."
)


def is_before_ampere(gpu: torch.device) -> bool:
    """ROCm reports capabilities too, on a scale of its own."""
    return not torch.version.hip and torch.cuda.get_device_capability(gpu) < AMPERE


def why_no_triton(gpu: torch.device) -> str | None:
    """Why the kernels cannot run on this GPU, and the remedy; None if they can."""
    if torch.version.hip:
        return "The Triton kernels are written for NVIDIA GPUs, and this is a ROCm GPU."
    if is_before_ampere(gpu):
        return (
            "The Triton kernels need a GPU of the Ampere generation or later, and "
            f"{torch.cuda.get_device_name(gpu)} is older."
        )
    if not find_spec("triton"):
        return "Triton is not installed. Install it: pip install triton."
    try:
        builds_launchers = _start_triton()
    except Exception as error:  # assertions, failed commands, and imports of a broken install
        return _explain(error)
    # What Triton built for its own start may come from a cache that another machine filled.
    return NO_COMPILER if builds_launchers and not _has_compiler() else None


def _start_triton() -> bool:
    """Build the driver's C module and find ptxas, as a first launch does.

    Returns whether this version of Triton also builds a C module for each kernel.
    """
    from triton.backends.nvidia import driver as nvidia
    from triton.compiler.compiler import make_backend
    from triton.runtime.driver import driver

    make_backend(driver.active.get_current_target()).hash()
    return hasattr(nvidia, "make_launcher")


def _has_compiler() -> bool:
    """Looks where Triton does."""
    names = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    return any(map(shutil.which, names))


def _explain(error: Exception) -> str:
    message = str(error).partition("\n")[0]
    if isinstance(error, CalledProcessError):
        if not Path(sysconfig.get_path("include"), "Python.h").exists():
            version = sysconfig.get_python_version()
            return (
                "Triton needs Python's header files, and Python.h is missing. Install them (on "
                f"Debian and Ubuntu: apt install python{version}-dev)."
            )
        return (
            f"Triton could not build its launcher: {error.cmd[0]} failed, and the terminal shows "
            "why. Repair that compiler, or name another in CC."
        )
    if "libcuda" in message:
        return (
            "Triton cannot find the driver's libcuda.so.1. Run ldconfig, or name its folder in "
            "TRITON_LIBCUDA_PATH."
        )
    if "ptxas" in message:
        return "Triton cannot find its assembler, ptxas. Reinstall the triton package."
    if not _has_compiler():
        return NO_COMPILER
    return f"Triton could not start ({type(error).__name__}: {message}). Repair or reinstall it."
