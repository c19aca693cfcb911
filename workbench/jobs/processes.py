"""Ends a worker together with the processes that it started. A worker leads its own process group."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil

_EXIT_TIMEOUT_S = 30.0


def kill_group(pid: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        if sys.platform == "win32":
            subprocess.run(["taskkill", "/F", "/T", "/PID", str(pid)], capture_output=True, check=False)
        else:
            os.killpg(pid, signal.SIGKILL)


def kill_group_and_wait(pid: int) -> None:
    """Kill the group and wait until its processes have exited, since a killed process may finish one more write."""
    kill_group(pid)
    deadline = time.monotonic() + _EXIT_TIMEOUT_S
    while _has_live_process(pid) and time.monotonic() < deadline:
        time.sleep(0.02)


def _has_live_process(group: int) -> bool:
    for pid in psutil.pids():
        with suppress(psutil.Error, OSError):
            is_member = pid == group if sys.platform == "win32" else os.getpgid(pid) == group
            if is_member and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                return True
    return False


def memory_bytes(process: psutil.Process) -> int:
    """Return the memory of a process and its children. Forked children share its pages, so only their own count."""
    total = process.memory_info().rss
    for child in process.children():
        with suppress(psutil.Error):
            total += child.memory_full_info().uss
    return total
