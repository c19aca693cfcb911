"""`lanework bench --suite traces`: the time and memory that `lanework trace` takes, by file size."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from ..present import terminal

_SIZES_MB = (25, 50, 100, 200)


def print_trace_costs() -> None:
    """Run `lanework trace` on generated files of several sizes, and print each one's time and peak memory."""
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trace.json")
        for size_mb in _SIZES_MB:
            kernels = _write_trace(path, size_mb * 10**6)
            started = time.perf_counter()
            command = [sys.executable, "-P", "-m", "lanework.workbench", "trace", str(path)]
            _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
            seconds = time.perf_counter() - started
            peak_mb = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
            cost = [f"{seconds:.1f}", f"{peak_mb:,.0f}"] if status == 0 else ["failed"] * 2
            rows.append([str(size_mb), f"{kernels:,}", *cost])
    terminal.say(f"Measured on {os.cpu_count()} cores, with generated traces", style="bold")
    terminal.print_table(["MB", "kernels", "seconds", "peak MB"], rows)


def _write_trace(path: Path, size_bytes: int) -> int:
    """Write a trace of about `size_bytes`, and return its number of kernels.

    It holds only kernels and launches. That is the costly case, since the reader drops most other events.
    """
    count = 0
    with path.open("w") as file:
        written = file.write('{"traceEvents": [{"ph": "M"}')
        while written < size_bytes:
            count += 1
            common_fields = {"ph": "X", "pid": 0, "ts": 1.7e12 + count * 7.125, "dur": 9.25}
            launch = {"grid": [count % 500 + 1, 1, 1], "block": [128, 1, 1], "registers per thread": 32}
            args = {"stream": count % 6, "device": 0, "correlation": count}
            for event in (
                {"cat": "cuda_runtime", "name": "cudaLaunchKernel", "args": {"correlation": count}},
                {"cat": "kernel", "name": f"void elementwise_kernel<{count % 97}>()", "args": args | launch},
            ):
                written += file.write(f",\n{json.dumps(common_fields | event)}")
        file.write("]}")
    return count
