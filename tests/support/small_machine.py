"""Gives the calling process a small disk or little memory, for good. Linux only."""

import ctypes
import errno
import os
import resource
from pathlib import Path

import psutil
import pytest

from stepscope.worker.service import open_worker

NEW_USERS = 0x1000_0000
NEW_USERS_AND_MOUNTS = NEW_USERS | 0x0002_0000
REMOUNT_READ_ONLY = 0x20 | 0x1
_libc = ctypes.CDLL(None)


def mount_small_disk(folder, size):
    """In a namespace of its own, which needs no rights. Says whether the system allowed it."""
    options = f"size={size}".encode()
    return _own_mounts() and not _libc.mount(b"tmpfs", bytes(folder), b"tmpfs", 0, options)


def remount_read_only(folder):
    return not _libc.mount(None, bytes(folder), None, REMOUNT_READ_ONLY, None)


def heed_permissions():
    """In a namespace where it has no name, even root is held to a file's mode."""
    return os.getuid() != 0 or not _libc.unshare(NEW_USERS)


def fill(path):
    with path.open("ab", buffering=0) as file, pytest.raises(OSError) as full:
        while True:
            file.write(bytes(4096))
    assert full.value.errno == errno.ENOSPC


def _own_mounts():
    user, group = os.getuid(), os.getgid()
    try:
        _libc.unshare(NEW_USERS_AND_MOUNTS)
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"0 {user} 1")
        Path("/proc/self/gid_map").write_text(f"0 {group} 1")
    except (AttributeError, OSError):
        return False
    return True


def cap_memory(more_bytes):
    most = psutil.Process().memory_info().vms + more_bytes
    resource.setrlimit(resource.RLIMIT_AS, (most, most))


def work_until_a_run_fails():
    open_worker("cpu", "worker").serve()
