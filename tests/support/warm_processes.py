"""Real Stepscope processes that start at once: forks of one that has done the slow imports."""

import atexit
import gc
import multiprocessing
import os
import runpy
import signal
import socket
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import (
    ExitStack,
    contextmanager,
    nullcontext,
    redirect_stderr,
    redirect_stdout,
    suppress,
)
from io import StringIO
from multiprocessing import forkserver, reduction, spawn
from operator import methodcaller
from pathlib import Path
from unittest import mock

import psutil
import torch
import torch.distributed as dist

from stepscope import cli
from stepscope.engine.devices import Device
from waiting import eventually

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(
    [
        "stepscope.worker.service",
        "stepscope.cli.follow",
        "stepscope.cli.commands.serve",
        "stepscope.cli.commands.show",
        "stepscope.parallel.launch",
        "stepscope.serving.api.app",
        "stepscope.serving.server",
        "stepscope.ui.server.app",
        "stepscope.worker.torchrun_worker",
        "pytest",
        "torch.distributed.run",
        "transformers.models.llama.configuration_llama",
        "unittest.mock",
    ]
)
OFFLINE = "TEST_OFFLINE"
"""With this variable set, a fork cannot look up a name or connect, and says if it tries."""
# Those that start workers, the API's process and ranks.
STARTERS = (
    "stepscope.worker.supervisor",
    "stepscope.serving.server",
    "torch.distributed.elastic.multiprocessing.subprocess_handler.subprocess_handler",
)


def start_stepscope(log, *words, cold=False):
    """The command, with both its streams in the file `log`.

    What it starts are forks too; with `cold`, they are new interpreters, as they are for users.
    """
    process = FORKS.Process(target=_stepscope, args=(dict(os.environ), log, words, cold))
    process.start()
    return process


def start_torchrun(log, listener, *words):
    """torchrun, whose store serves on `listener` if one is given, and not on every interface."""
    process = FORKS.Process(target=_torchrun, args=(dict(os.environ), log, listener, words))
    process.start()
    return process


def other_process(prepare=None, *arguments):
    """An executor with one process, for what would spoil the tests' own."""
    return ProcessPoolExecutor(1, FORKS, _begin, (dict(os.environ), prepare, *arguments))


def command(*words):
    """Its status, output and errors."""
    with redirect_stdout(StringIO()) as out, redirect_stderr(StringIO()) as err:
        return cli.main(list(map(str, words))), out.getvalue(), err.getvalue()


@contextmanager
def forked_children():
    """In the block, the workers, ranks and API processes that this process starts are forks."""
    with ExitStack() as stack:
        for module in STARTERS:
            stack.enter_context(mock.patch(f"{module}.Popen", _popen))
        yield


def living_forks():
    forkserver.ensure_running()
    return set(psutil.Process(forkserver._forkserver._forkserver_pid).children(recursive=True))


@contextmanager
def new_forks():
    """Gives a function that lists the living forks made in the block. None outlives the block."""
    earlier = living_forks()

    def living():
        return living_forks() - earlier

    def none_left():
        for process in (left := living()):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        return not left

    try:
        yield living
    finally:
        eventually(none_left)


def gone(process):
    """Whether a psutil process has ended, though nobody may have waited for it yet."""
    with suppress(psutil.NoSuchProcess):
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    return True


@atexit.register
def _end_template():
    """Left to end by itself, it would spend seconds on taking its libraries apart."""
    if pid := forkserver._forkserver._forkserver_pid:
        os.kill(pid, signal.SIGKILL)


class ForkedPython:
    """A Popen of `python -m MODULE …` or `python -c CODE …`, as far as Stepscope uses one."""

    def __init__(self, args, stdin=None, stdout=None, env=None, pass_fds=(), **_):
        self.stdout = None
        with ExitStack() as ours_to_close:
            reading, writing = os.pipe()
            ours_to_close.callback(os.close, reading)
            self.stdin = os.fdopen(writing, "w")
            output = 1
            if stdout == subprocess.PIPE:
                from_child, output = os.pipe()
                ours_to_close.callback(os.close, output)
                self.stdout = os.fdopen(from_child)
            streams = list(map(_Descriptor, (reading, output, 2)))
            passed = {str(number): _Descriptor(number) for number in pass_fds}
            words = [passed.get(word, word) for word in args]
            self._process = FORKS.Process(
                target=_python, args=(dict(env or os.environ), streams, words)
            )
            self._process.start()
        if stdin != subprocess.PIPE:
            self.stdin.close()
        # Or this process would wait for it at its own end, and other threads would poll it.
        multiprocessing.process._children.discard(self._process)
        self.pid, self.kill = self._process.pid, self._process.kill

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def wait(self, timeout=None):
        self._process.join(timeout)
        return self.returncode

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for stream in filter(None, (self.stdin, self.stdout)):
            stream.close()
        self.wait()


def _popen(args, **options):
    """CUDA does not survive a fork."""
    on_gpu = any(word.startswith("cuda") for word in args)
    return (subprocess.Popen if on_gpu else ForkedPython)(args, **options)


class _Descriptor(int):
    """Arrives in a fork as the number of a copy."""

    def __reduce__(self):
        return methodcaller("detach"), (reduction.DupFd(int(self)),)


def _begin(environment, prepare=None, *arguments):
    os.environ.clear()
    os.environ.update(environment)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    torch.set_num_threads(1)
    Device._probe_bytes = 2**20  # measuring the bandwidth would cost more than most runs
    gc.freeze()  # a collection would copy every page that it shares with the template
    gc.unfreeze = lambda: None
    forkserver._forkserver.ensure_running = lambda: None  # its own forks are of the same template
    spawn.get_preparation_data = _without_main
    if OFFLINE in environment:
        sys.addaudithook(_refuse_contact)
    if prepare:
        prepare(*arguments)


def _without_main(name):
    """A new fork would run this one's __main__, which Streamlit replaces with a page's script."""
    return {"sys_path": sys.path, "dir": str(Path.cwd())}


def _refuse_contact(event, arguments):
    looks_up = event in ("socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr")
    connects = (
        event in ("socket.connect", "socket.sendto") and arguments[0].family != socket.AF_UNIX
    )
    if looks_up or connects:
        print(f"Contact: {event}{arguments}", file=sys.stderr, flush=True)
        raise OSError("This test allows no contact.")


def _write_to(log):
    with Path(log).open("ab") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())


def _stepscope(environment, log, words, cold):
    _begin(environment)
    _write_to(log)
    with nullcontext() if cold else forked_children():
        sys.exit(cli.main(list(map(str, words))))


def _torchrun(environment, log, listener, words):
    from torch.distributed.run import main

    _begin(environment | {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1)})
    _write_to(log)
    if listener:  # torchrun shares a server that its process already has on that port
        address = listener.getsockname()
        _server = dist.TCPStore(
            *address, is_master=True, multi_tenant=True, master_listen_fd=listener.detach()
        )
    with forked_children():
        main(list(map(str, words)))


def _python(environment, streams, words):
    os.setsid()
    _begin(environment)
    for stream, descriptor in zip((sys.stdin, sys.stdout, sys.stderr), streams, strict=True):
        os.dup2(descriptor, stream.fileno())
        os.close(descriptor)
    starter = multiprocessing.parent_process()
    os.getppid = lambda: starter.pid if starter.is_alive() else 1
    start = next(place for place, word in enumerate(words) if word in ("-m", "-c"))
    way, *sys.argv = map(str, words[start:])
    with forked_children():
        if way == "-m":
            runpy.run_module(sys.argv[0], run_name="__main__")
        else:
            exec(sys.argv[0], {"__name__": "__main__"})
