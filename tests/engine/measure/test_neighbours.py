"""On busy cores the serial schedule can look several times slower than it is, so a run must warn of them."""

import time
from types import SimpleNamespace

import psutil
import pytest

from lanework.engine.measure.neighbours import CpuWatch


@pytest.mark.parametrize(("other_cores", "machine_cores", "warned"), [(0.1, 2, False), (1.0, 2, True), (1.0, 8, False)])
def test_it_warns_when_other_programs_take_needed_cores(monkeypatch, other_cores, machine_cores, warned):
    def cpu_times():
        return SimpleNamespace(user=time.process_time() + other_cores * time.perf_counter(), system=0)

    monkeypatch.setattr(psutil, "cpu_times", cpu_times)
    monkeypatch.setattr(psutil, "cpu_count", lambda: machine_cores)
    watch = CpuWatch()
    time.sleep(0.3)
    assert (watch.note(cores_needed=2) is not None) == warned
