"""What NVML reports while one schedule replays steadily."""

import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from statistics import fmean, linear_regression
from typing import Any, TypeVar

import pynvml
import torch

from ..device import nvml_devices, ranks
from ..device.hardware import MIB, synchronize
from ..runs.run import Nvml, NvmlSample
from .timing import Work, steps_in

T = TypeVar("T")
OnReading = Callable[[NvmlSample], None]

METRICS = tuple(name for name in NvmlSample.model_fields if name != "time_s")
ENERGY = "energy_j_per_step"
# Utilization and power are averages over the recent past, so the first readings describe other work.
_STALE_S, _WINDOW_S, _PERIOD_S = 0.5, 1.1, 0.1
# On a card with GPM metrics only utilization lags so long. If steps are short, the rest are read while it settles.
_QUICK_STALE_S, _QUICK_WINDOW_S, _UTILIZATION_STALE_S, _SHORT_STEP_S = 0.1, 0.65, 0.4, 0.02
_ENERGY_PERIOD_S = 0.015
_GPM_METRICS = {
    "sm_activity_percent": pynvml.NVML_GPM_METRIC_SM_UTIL,
    "sm_occupancy_percent": pynvml.NVML_GPM_METRIC_SM_OCCUPANCY,
}


def unavailable(reason: str) -> Nvml:
    return Nvml(unavailable=dict.fromkeys((*METRICS, ENERGY), reason))


def watch(step: Work, device: torch.device, on_reading: OnReading) -> Nvml:
    if device.type != "cuda":
        return unavailable("this run used no GPU")
    # CUDA and NVML number the devices differently, but agree on the UUID.
    uuid = str(torch.cuda.get_device_properties(device).uuid)
    chunk = steps_in(50.0, step, device)

    def work() -> int:
        for _ in range(chunk):
            step()
        synchronize(device)
        return chunk

    return sample_during(work, uuid if uuid.startswith(("GPU-", "MIG-")) else f"GPU-{uuid}", on_reading)


def sample_during(work: Callable[[], int], uuid: str, on_reading: OnReading = lambda sample: None) -> Nvml:
    """Call `work`, which says how many steps it ran, over and over, and read the device meanwhile."""
    with ExitStack() as cleanup:
        reason = None
        try:
            pynvml.nvmlInit()
            cleanup.callback(pynvml.nvmlShutdown)
            reader = _Reader(nvml_devices.find(uuid), cleanup)
        except pynvml.NVMLError as error:
            reason = f"NVML says: {error}"
        if ranks.agreed(reason is not None):
            return unavailable(reason or "NVML failed on another rank")
        started = time.perf_counter()
        step_s = _work_for(work, _QUICK_STALE_S)
        quick = not ranks.agreed(step_s > _SHORT_STEP_S or not reader.has_gpm)
        if not quick:
            _work_for(work, _STALE_S - _QUICK_STALE_S)
        stop = threading.Event()
        thread = threading.Thread(
            target=reader.read_until, args=(stop, started + _UTILIZATION_STALE_S, on_reading), name="nvml"
        )
        thread.start()
        try:
            step_s = _work_for(work, _QUICK_WINDOW_S if quick else _WINDOW_S)
        finally:
            stop.set()
            thread.join()
        return reader.summary(step_s)


def _work_for(work: Callable[[], int], seconds: float) -> float:
    """Gives the mean time of a step, in seconds."""
    started, steps = time.perf_counter(), 0
    while (elapsed := ranks.agreed(time.perf_counter() - started)) < seconds:
        steps += work()
    return elapsed / steps


class _Reader:
    def __init__(self, found: nvml_devices.Handle, cleanup: ExitStack) -> None:
        self._handle, self._whole_card, self._cleanup = found.device, found.whole_card, cleanup
        self._reasons: dict[str, str] = {}
        self._samples: list[NvmlSample] = []
        self._energy: list[tuple[float, float]] = []  # When the counter moved, and to how many joules.
        self._gpm = self._attempt(self._start_gpm, *_GPM_METRICS)

    @property
    def has_gpm(self) -> bool:
        return self._gpm is not None

    def read_until(self, stop: threading.Event, settled_at: float, on_reading: OnReading) -> None:
        handle, started = self._handle, time.perf_counter()
        self._attempt(self._read_gpm, *_GPM_METRICS)  # Starts the first interval.
        while not self._follow_energy(stop):
            time_s = time.perf_counter() - started
            readers = {
                "utilization_percent": lambda: pynvml.nvmlDeviceGetUtilizationRates(handle).gpu,
                "power_w": self._power_w,
                "memory_mib": lambda: pynvml.nvmlDeviceGetMemoryInfo(handle).used / MIB,
            }
            if time.perf_counter() < settled_at:
                del readers["utilization_percent"]
            values = {name: self._attempt(read, name) for name, read in readers.items()}
            gpm = self._attempt(self._read_gpm, *_GPM_METRICS) or {}
            if self._samples or "utilization_percent" in readers:  # An early first interval reads low.
                values |= gpm
            if not stop.is_set():
                self._samples.append(NvmlSample(time_s=round(time_s, 3), **values))
                on_reading(self._samples[-1])

    def summary(self, step_s: float) -> Nvml:
        means: dict[str, Any] = {}
        for name in METRICS:
            if values := [v for sample in self._samples if (v := getattr(sample, name)) is not None]:
                means[name] = fmean(values)
        if len(self._energy) > 3:  # The first reading is no tick: it is however old the last one was.
            means[ENERGY] = linear_regression(*zip(*self._energy[1:], strict=True)).slope * step_s
        missing = [name for name in (*METRICS, ENERGY) if name not in means]
        processes = self._attempt(lambda: pynvml.nvmlDeviceGetComputeRunningProcesses(self._handle))
        return Nvml(
            **means,
            other_processes=None if processes is None else max(len(processes) - 1, 0),
            samples=tuple(self._samples),
            unavailable={name: self._reasons.get(name, "NVML gave no reading in time") for name in missing},
        )

    def _follow_energy(self, stop: threading.Event) -> bool:
        """Pass one period, noting the counter's ticks. They are a tenth of the window, so their times matter."""
        until = time.perf_counter() + _PERIOD_S
        while time.perf_counter() < until and not stop.wait(_ENERGY_PERIOD_S):
            millijoules = self._attempt(lambda: pynvml.nvmlDeviceGetTotalEnergyConsumption(self._handle), ENERGY)
            if millijoules is not None and (not self._energy or millijoules / 1e3 != self._energy[-1][1]):
                self._energy.append((time.perf_counter(), millijoules / 1e3))
        return stop.is_set()

    def _attempt(self, read: Callable[[], T], *metrics: str) -> T | None:
        try:
            return read()
        except pynvml.NVMLError as error:
            for metric in metrics:
                needs = " (it needs a Hopper or later GPU)" if metric in _GPM_METRICS else ""
                needs = " (this GPU is a MIG slice)" if self._whole_card and not needs else needs
                self._reasons.setdefault(metric, f"NVML says: {error}{needs}")
            return None

    def _power_w(self) -> float:
        with suppress(pynvml.NVMLError):  # The older call, below, averages over the last second.
            field = pynvml.nvmlDeviceGetFieldValues(self._handle, [pynvml.NVML_FI_DEV_POWER_INSTANT])[0]
            if field.nvmlReturn == pynvml.NVML_SUCCESS:
                return float(field.value.uiVal) / 1e3
        return float(pynvml.nvmlDeviceGetPowerUsage(self._handle)) / 1e3

    def _start_gpm(self) -> list[Any]:
        if not pynvml.nvmlGpmQueryDeviceSupport(self._whole_card or self._handle).isSupportedDevice:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        samples = [pynvml.nvmlGpmSampleAlloc() for _ in range(2)]
        for sample in samples:
            self._cleanup.callback(pynvml.nvmlGpmSampleFree, sample)
        self._sample_gpm(samples[1])
        return samples

    def _sample_gpm(self, sample: Any) -> None:
        if self._whole_card:
            pynvml.nvmlGpmMigSampleGet(self._whole_card, pynvml.nvmlDeviceGetGpuInstanceId(self._handle), sample)
        else:
            pynvml.nvmlGpmSampleGet(self._handle, sample)

    def _read_gpm(self) -> dict[str, Any]:
        """GPM metrics are averages between two samples: the last one, and a new one."""
        if self._gpm is None:
            return {}
        self._gpm.reverse()
        self._sample_gpm(self._gpm[1])
        query = pynvml.c_nvmlGpmMetricsGet_t()
        query.version, query.numMetrics = pynvml.NVML_GPM_METRICS_GET_VERSION, len(_GPM_METRICS)
        query.sample1, query.sample2 = self._gpm
        for slot, metric in zip(query.metrics, _GPM_METRICS.values(), strict=False):
            slot.metricId = metric
        pynvml.nvmlGpmMetricsGet(query)
        answers = zip(_GPM_METRICS, query.metrics, strict=False)
        return {name: a.value for name, a in answers if a.nvmlReturn == pynvml.NVML_SUCCESS and a.value >= 0}
