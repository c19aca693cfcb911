import time
from types import SimpleNamespace

import pynvml
import pytest

from lanework.engine.measure import nvml
from lanework.engine.measure.timing import speedup_interval


def unsupported(*_):
    raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)


def ten_steps():
    time.sleep(0.02)
    return 10


def test_an_older_gpu_lacks_sm_activity_and_keeps_the_rest(monkeypatch):
    fakes = {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetHandleByUUID": lambda uuid: uuid,
        "nvmlGpmQueryDeviceSupport": lambda _: SimpleNamespace(isSupportedDevice=0),
        "nvmlDeviceGetFieldValues": unsupported,
        "nvmlDeviceGetPowerUsage": lambda _: 200_000,
        "nvmlDeviceGetTotalEnergyConsumption": lambda _: int(time.perf_counter() * 10) * 20_000,
        "nvmlDeviceGetUtilizationRates": lambda _: SimpleNamespace(gpu=99),
        "nvmlDeviceGetMemoryInfo": unsupported,
        "nvmlDeviceGetComputeRunningProcesses": lambda _: ["this process", "another"],
    }
    for name, fake in fakes.items():
        monkeypatch.setattr(pynvml, name, fake)
    readings = nvml.sample_during(ten_steps, "GPU-1")
    assert (readings.utilization_percent, readings.power_w, readings.other_processes) == (99, 200, 1)
    assert readings.energy_j_per_step == pytest.approx(200 * 0.002, rel=0.5)
    assert (readings.sm_activity_percent, readings.memory_mib) == (None, None)
    assert "Hopper" in readings.unavailable["sm_activity_percent"]
    assert "Not Supported" in readings.unavailable["memory_mib"]


def test_a_newer_gpu_is_read_sooner_but_its_stale_readings_are_left_out(monkeypatch):
    started = time.perf_counter()

    activity = iter([0, 20, *[50] * 20])  # The first call only starts an interval.

    def utilization(_):
        return SimpleNamespace(gpu=99 if time.perf_counter() - started > 0.39 else 5)

    for name in ("nvmlInit", "nvmlShutdown", "nvmlDeviceGetHandleByUUID"):
        monkeypatch.setattr(pynvml, name, lambda *_: None)
    for name in ("TotalEnergyConsumption", "MemoryInfo", "ComputeRunningProcesses"):
        monkeypatch.setattr(pynvml, f"nvmlDeviceGet{name}", unsupported)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetUtilizationRates", utilization)
    monkeypatch.setattr(nvml._NvmlSampler, "_start_gpm", lambda _: [])
    monkeypatch.setattr(nvml._NvmlSampler, "_read_gpm", lambda _: {"sm_activity_percent": next(activity)})
    monkeypatch.setattr(nvml._NvmlSampler, "_read_power_w", lambda _: 200)
    reported = []
    readings = nvml.sample_during(ten_steps, "GPU-1", reported.append)
    assert (readings.utilization_percent, readings.sm_activity_percent) == (99, 50)
    assert tuple(reported) == readings.samples and len(reported) < 8


def test_without_nvml_every_metric_is_unavailable(monkeypatch):
    monkeypatch.setattr(pynvml, "nvmlInit", unsupported)
    readings = nvml.sample_during(ten_steps, "GPU-1")
    assert readings.power_w is None and len(readings.unavailable) == 6


def test_pairing_cancels_a_drift_that_affects_both_steps():
    assert speedup_interval([2, 4, 8], [1, 2, 4]) == pytest.approx((2, 2))
    assert speedup_interval([2, 2, 2], [1, 2, 4]) == pytest.approx((0.1787, 5.595), rel=1e-3)


def test_a_mig_slice_gives_its_own_readings_and_not_those_of_its_gpu(monkeypatch):
    def answer(query):
        query.metrics[0].value, query.metrics[0].nvmlReturn = 40, pynvml.NVML_SUCCESS

    sampled = set()
    fakes = {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetHandleByUUID": lambda uuid: "slice" if uuid == "MIG-1" else unsupported(),
        "nvmlDeviceGetDeviceHandleFromMigDeviceHandle": lambda _: "card",
        "nvmlDeviceGetGpuInstanceId": lambda _: 5,
        "nvmlGpmQueryDeviceSupport": lambda handle: SimpleNamespace(isSupportedDevice=handle == "card"),
        "nvmlGpmSampleAlloc": pynvml.c_nvmlGpmSample_t,
        "nvmlGpmSampleFree": lambda _: None,
        "nvmlGpmMigSampleGet": lambda handle, instance, _: sampled.add((handle, instance)),
        "nvmlGpmMetricsGet": answer,
        "nvmlDeviceGetFieldValues": unsupported,
        "nvmlDeviceGetPowerUsage": lambda handle: 300_000 if handle == "card" else unsupported(),
        "nvmlDeviceGetMemoryInfo": lambda handle: SimpleNamespace(used=2**20 * (7 if handle == "slice" else 70)),
    }
    for name, fake in fakes.items():
        monkeypatch.setattr(pynvml, name, fake)
    readings = nvml.sample_during(ten_steps, "GPU-1")
    assert (readings.sm_activity_percent, readings.memory_mib, readings.power_w) == (40, 7, None)
    assert sampled == {("card", 5)} and "MIG slice" in readings.unavailable["power_w"]
