"""Ends a worker and the processes that it started, or lowers their priority. A worker leads its own session."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

_EXIT_TIMEOUT_S = 30.0
_LOW_PRIORITY_NICE = 12  # About a fifteenth of a contended core. With less, a busy machine would starve a run.


def lower_priority(pid: int) -> None:
    """Make a worker yield the CPU to other programs, as far as the system allows. It still gets every idle core."""
    with suppress(OSError, psutil.Error):
        if sys.platform == "win32":
            psutil.Process(pid).nice(psutil.BELOW_NORMAL_PRIORITY_CLASS)
        else:
            os.setpriority(os.PRIO_PGRP, pid, _LOW_PRIORITY_NICE)
    # Linux's autogroups share the CPU equally among sessions, and a process's nice value counts only within its own.
    with suppress(OSError):
        Path(f"/proc/{pid}/autogroup").write_text(str(_LOW_PRIORITY_NICE))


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
