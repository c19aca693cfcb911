"""Samples utilization, power, memory and energy through NVML while one schedule runs steadily.

SM activity and occupancy come from GPU Performance Monitoring (GPM), which Hopper and later GPUs have.
"""

import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from statistics import fmean, linear_regression
from typing import Any, NamedTuple, TypeVar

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

# NVML averages utilization and power over the recent past, so a warm-up must push earlier work out of them.
_WARM_UP_S = 0.5
_WINDOW_S = 1.1
# On a GPU with GPM only utilization lags that long. If steps are short, the other metrics are read while it settles.
_QUICK_WARM_UP_S = 0.1
_QUICK_WINDOW_S = 0.65
_UTILIZATION_LAG_S = 0.4
_MAX_QUICK_STEP_S = 0.02

_SAMPLE_PERIOD_S = 0.1
_ENERGY_PERIOD_S = 0.015
_CHUNK_MS = 50.0  # The work that is queued between two synchronizations.
_GPM_METRICS = {
    "sm_activity_percent": pynvml.NVML_GPM_METRIC_SM_UTIL,
    "sm_occupancy_percent": pynvml.NVML_GPM_METRIC_SM_OCCUPANCY,
}


def unavailable(reason: str) -> Nvml:
    """Return a result in which every metric is missing for this reason."""
    return Nvml(unavailable=dict.fromkeys((*METRICS, ENERGY), reason))


def watch(step: Work, device: torch.device, on_reading: OnReading) -> Nvml:
    """Repeat `step` for a second or two, and return the GPU's readings over that time."""
    if device.type != "cuda":
        return unavailable("this run used no GPU")
    steps_per_chunk = steps_in(_CHUNK_MS, step, device)

    def run_chunk() -> int:
        for _ in range(steps_per_chunk):
            step()
        synchronize(device)
        return steps_per_chunk

    return sample_during(run_chunk, str(torch.cuda.get_device_properties(device).uuid), on_reading)


def sample_during(work: Callable[[], int], uuid: str, on_reading: OnReading = lambda sample: None) -> Nvml:
    """Call `work` repeatedly while another thread samples the device. `work` returns how many steps it ran."""
    with ExitStack() as cleanup:
        failure = None
        try:
            pynvml.nvmlInit()
            cleanup.callback(pynvml.nvmlShutdown)
            sampler = _NvmlSampler(nvml_devices.find(uuid), cleanup)
        except pynvml.NVMLError as error:
            failure = f"NVML says: {error}"
        if ranks.max_over_ranks(failure is not None):
            return unavailable(failure or "NVML failed on another rank")
        utilization_valid_at = time.perf_counter() + _UTILIZATION_LAG_S
        step_s = _work_for(work, _QUICK_WARM_UP_S)
        needs_long_window = ranks.max_over_ranks(step_s > _MAX_QUICK_STEP_S or not sampler.has_gpm)
        if needs_long_window:
            _work_for(work, _WARM_UP_S - _QUICK_WARM_UP_S)
        stop = threading.Event()
        thread = threading.Thread(
            target=sampler.sample_until, args=(stop, utilization_valid_at, on_reading), name="nvml"
        )
        thread.start()
        try:
            step_s = _work_for(work, _WINDOW_S if needs_long_window else _QUICK_WINDOW_S)
        finally:
            stop.set()
            thread.join()
        return sampler.summary(step_s)


def _work_for(work: Callable[[], int], seconds: float) -> float:
    """Call `work` until this much time has passed, and return the mean time of a step in seconds."""
    started = time.perf_counter()
    steps = 0
    while (elapsed_s := ranks.max_over_ranks(time.perf_counter() - started)) < seconds:
        steps += work()
    return elapsed_s / steps


class _EnergyTick(NamedTuple):
    """A change of NVML's total energy counter."""

    time_s: float
    joules: float


class _NvmlSampler:
    """Reads one device. A metric that NVML refuses is left out, with the reason, and the others are still read."""

    def __init__(self, handle: nvml_devices.NvmlHandle, cleanup: ExitStack) -> None:
        self._device = handle.device
        self._mig_parent = handle.mig_parent
        self._cleanup = cleanup
        self._failures: dict[str, str] = {}  # By metric.
        self._samples: list[NvmlSample] = []
        self._energy_ticks: list[_EnergyTick] = []
        self._gpm_samples = self._try_read(self._start_gpm, *_GPM_METRICS)

    @property
    def has_gpm(self) -> bool:
        return self._gpm_samples is not None

    def sample_until(self, stop: threading.Event, utilization_valid_at: float, on_reading: OnReading) -> None:
        """Take a sample in each period, until `stop` is set."""
        started = time.perf_counter()
        self._try_read(self._read_gpm, *_GPM_METRICS)  # Starts the first GPM interval.
        self._poll_energy_for_one_period(stop)
        while not stop.is_set():
            now = time.perf_counter()
            values = self._read_metrics(has_settled=now >= utilization_valid_at)
            if not stop.is_set():  # Otherwise the work may have ended during the reading.
                self._samples.append(NvmlSample(time_s=round(now - started, 3), **values))
                on_reading(self._samples[-1])
            self._poll_energy_for_one_period(stop)

    def summary(self, step_s: float) -> Nvml:
        """Return the samples, their means, and the energy that a step of this length takes."""
        means: dict[str, Any] = {}
        for name in METRICS:
            values = [getattr(sample, name) for sample in self._samples if getattr(sample, name) is not None]
            if values:
                means[name] = fmean(values)
        ticks = self._energy_ticks[1:]  # The first reading is not a change, so its time means nothing.
        if len(ticks) >= 3:
            power_w = linear_regression([tick.time_s for tick in ticks], [tick.joules for tick in ticks]).slope
            means[ENERGY] = power_w * step_s
        missing = [name for name in (*METRICS, ENERGY) if name not in means]
        processes = self._try_read(lambda: pynvml.nvmlDeviceGetComputeRunningProcesses(self._device))
        return Nvml(
            **means,
            other_processes=None if processes is None else max(len(processes) - 1, 0),
            samples=tuple(self._samples),
            unavailable={name: self._failures.get(name, "NVML gave no reading in time") for name in missing},
        )

    def _read_metrics(self, *, has_settled: bool) -> dict[str, Any]:
        readers: dict[str, Callable[[], float]] = {}
        if has_settled:
            readers["utilization_percent"] = lambda: pynvml.nvmlDeviceGetUtilizationRates(self._device).gpu
        readers["power_w"] = self._read_power_w
        readers["memory_mib"] = lambda: pynvml.nvmlDeviceGetMemoryInfo(self._device).used / MIB
        values = {name: self._try_read(read, name) for name, read in readers.items()}
        gpm_values = self._try_read(self._read_gpm, *_GPM_METRICS) or {}
        if has_settled or self._samples:  # After a short warm-up, the first GPM interval reads low.
            values |= gpm_values
        return values

    def _poll_energy_for_one_period(self, stop: threading.Event) -> None:
        """Note when the energy counter changes. It does so only about ten times in a window, so the times matter."""
        until = time.perf_counter() + _SAMPLE_PERIOD_S
        while time.perf_counter() < until and not stop.wait(_ENERGY_PERIOD_S):
            millijoules = self._try_read(lambda: pynvml.nvmlDeviceGetTotalEnergyConsumption(self._device), ENERGY)
            if millijoules is None:
                continue
            joules = millijoules / 1e3
            if not self._energy_ticks or joules != self._energy_ticks[-1].joules:
                self._energy_ticks.append(_EnergyTick(time.perf_counter(), joules))

    def _try_read(self, read: Callable[[], T], *metrics: str) -> T | None:
        """Return `read()`. If NVML refuses, note why these metrics are missing, and return None."""
        try:
            return read()
        except pynvml.NVMLError as error:
            for metric in metrics:
                reason = f"NVML says: {error}"
                if metric in _GPM_METRICS:
                    reason += " (it needs a Hopper or later GPU)"
                elif self._mig_parent:
                    reason += " (this GPU is a MIG slice)"
                self._failures.setdefault(metric, reason)
            return None

    def _read_power_w(self) -> float:
        """Return the instantaneous power or, if the driver lacks that, the average over the last second."""
        with suppress(pynvml.NVMLError):
            field = pynvml.nvmlDeviceGetFieldValues(self._device, [pynvml.NVML_FI_DEV_POWER_INSTANT])[0]
            if field.nvmlReturn == pynvml.NVML_SUCCESS:
                return float(field.value.uiVal) / 1e3
        return float(pynvml.nvmlDeviceGetPowerUsage(self._device)) / 1e3

    def _start_gpm(self) -> list[Any]:
        """Return two GPM sample buffers, for the start and the end of an interval, with the second one filled."""
        if not pynvml.nvmlGpmQueryDeviceSupport(self._mig_parent or self._device).isSupportedDevice:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        samples = [pynvml.nvmlGpmSampleAlloc() for _ in range(2)]
        for sample in samples:
            self._cleanup.callback(pynvml.nvmlGpmSampleFree, sample)
        self._fill_gpm_sample(samples[1])
        return samples

    def _fill_gpm_sample(self, sample: Any) -> None:
        if self._mig_parent:
            pynvml.nvmlGpmMigSampleGet(self._mig_parent, pynvml.nvmlDeviceGetGpuInstanceId(self._device), sample)
        else:
            pynvml.nvmlGpmSampleGet(self._device, sample)

    def _read_gpm(self) -> dict[str, Any]:
        """Return the GPM metrics, which are averages over the time since the previous call."""
        if self._gpm_samples is None:
            return {}
        self._gpm_samples.reverse()  # The last interval's end is this one's start.
        self._fill_gpm_sample(self._gpm_samples[1])
        query = pynvml.c_nvmlGpmMetricsGet_t()
        query.version = pynvml.NVML_GPM_METRICS_GET_VERSION
        query.numMetrics = len(_GPM_METRICS)
        query.sample1, query.sample2 = self._gpm_samples
        for slot, metric_id in zip(query.metrics, _GPM_METRICS.values(), strict=False):
            slot.metricId = metric_id
        pynvml.nvmlGpmMetricsGet(query)
        return {
            name: slot.value
            for name, slot in zip(_GPM_METRICS, query.metrics, strict=False)
            if slot.nvmlReturn == pynvml.NVML_SUCCESS and slot.value >= 0
        }
