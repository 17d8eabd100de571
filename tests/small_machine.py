"""Gives the calling process a small disk or little memory, for good. Linux only."""

import ctypes
import os
import resource
from pathlib import Path

import psutil

from stepscope.worker.service import open_worker

NEW_USERS_AND_MOUNTS = 0x1000_0000 | 0x0002_0000


def mount_small_disk(folder, size):
    """In a namespace of its own, which needs no rights. Says whether the system allowed it."""
    libc, user, group = ctypes.CDLL(None), os.getuid(), os.getgid()
    try:
        libc.unshare(NEW_USERS_AND_MOUNTS)
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"0 {user} 1")
        Path("/proc/self/gid_map").write_text(f"0 {group} 1")
    except (AttributeError, OSError):
        return False
    return libc.mount(b"tmpfs", bytes(folder), b"tmpfs", 0, f"size={size}".encode()) == 0


def cap_memory(more_bytes):
    most = psutil.Process().memory_info().vms + more_bytes
    resource.setrlimit(resource.RLIMIT_AS, (most, most))


def work_until_a_run_fails():
    open_worker("cpu", "worker").serve()
