"""Real Stepscope processes that start at once: forks of one that has done the slow imports."""

import gc
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO
from multiprocessing import forkserver
from pathlib import Path
from types import SimpleNamespace

import psutil
import torch.distributed as dist

from stepscope import cli
from stepscope.engine.devices import Device
from stepscope.worker import __main__ as worker
from stepscope.worker import supervisor

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(
    [
        "pytest",
        "stepscope.api",
        "stepscope.cli.show",
        "stepscope.ui.server",
        "stepscope.worker.service",
        "transformers.models.llama.configuration_llama",
    ]
)


def start_stepscope(log, *words):
    """The command, with both its streams in the file `log`."""
    process = FORKS.Process(target=_stepscope, args=(dict(os.environ), log, list(map(str, words))))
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


def living_forks():
    forkserver.ensure_running()
    template = psutil.Process(forkserver._forkserver._forkserver_pid)
    return template.children(recursive=True)


def _begin(environment, prepare=None, *arguments):
    os.environ.clear()
    os.environ.update(environment)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    Device._probe_bytes = 2**20  # measuring the bandwidth would take each of them a second
    gc.freeze()  # a collection would copy every page that it shares with the template
    if prepare:
        prepare(*arguments)


def _write_to(log):
    with Path(log).open("ab") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())


def _stepscope(environment, log, words):
    _begin(environment)
    _write_to(log)
    # Its workers are forks too, of the same template.
    forkserver._forkserver.ensure_running = lambda: None
    supervisor.subprocess = SimpleNamespace(
        **vars(subprocess) | {"Popen": lambda words, env, **_: _Worker(words, env, log)}
    )
    sys.exit(cli.main(words))


def _torchrun(environment, log, listener, words):
    from torch.distributed.run import main

    _begin(environment | {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1)})
    _write_to(log)
    if listener:  # torchrun shares a server that its process already has on that port
        address = listener.getsockname()
        _server = dist.TCPStore(
            *address, is_master=True, multi_tenant=True, master_listen_fd=listener.detach()
        )
    # A rank that is forked must not keep the agent's handler.
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    main(list(map(str, words)))


class _Worker:
    """What the supervisor uses of a Popen."""

    def __init__(self, words, environment, log):
        lifeline, self.stdin = FORKS.Pipe(duplex=False)
        arguments = words[len(supervisor.WORKER_COMMAND) :]
        self._process = FORKS.Process(target=_work, args=(environment, log, lifeline, arguments))
        with lifeline:
            self._process.start()
        self.pid, self.kill = self._process.pid, self._process.kill

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stdin.close()
        self._process.join()


def _work(environment, log, lifeline, arguments):
    os.setsid()
    _begin(environment)
    _write_to(log)
    os.dup2(lifeline.fileno(), sys.stdin.fileno())
    worker.main(*arguments)
