"""Replays a stock optimizer's update from inside its own `step()`, for `train` and `accelerate_module`.

    step():  pre-hooks ─ closure ─┬─ gradients at a recorded address ─▶ one graph launch ─┬─ post-hooks
                                  └─ any other gradient ──────────────▶ PyTorch's update ─┘

So hooks, closures, schedulers and GradScaler all run as they are written. A graph holds addresses, and a parameter is
therefore recorded only once its gradient has stayed at one address for a few steps, as a replayed module's do.
"""

import math
import os
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from operator import attrgetter, eq
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..activity import logger
from ..capture.host_calls import parameters_of
from ..capture.optimizers.group_config import SUPPORTED_OPTIMIZERS
from ..capture.optimizers.persistent_views import PersistentViews
from ..capture.optimizers.recorded import RecordedUpdate
from ..capture.optimizers.static_state import forget_static_buffers
from ..capture.optimizers.support import SCALER_MAY_SKIP, why_unsupported_group, why_unsupported_optimizer
from ..capture.segment_step import replay_modes
from ..device.streams import capturing, is_capturing
from ..device.torch_private import (
    dispatch_modes,
    is_under_dynamo,
    select_stepped_parameters,
    set_update_callback,
    unowned,
)
from ..errors import type_and_message
from ..tape.tape import Tape

_MAX_RECORDINGS = 4
_MIN_STEPS_AT_ADDRESS = 2  # It doubles after every second attempt to record, so that attempts become rare.
_MISSES_BETWEEN_STALE_CHECKS = 16
_NOTABLE_SHARE = 0.04
_COMPILE_S = 2.0
_REPLAYS_TIMED = 12
_UNFUSED_S_PER_ELEMENT = 2e-11
_MOVING_GRADIENTS = "its gradients had not settled at fixed addresses"
_ON_CPU = "a replay on the CPU is no faster"
_TOO_CHEAP = "its step was too cheap to repay compiling a replay yet"
_NO_FASTER = "its replay was no faster"
_TRACED = "its step was being compiled, traced or captured"


@dataclass
class OptimizerStats:
    name: str
    is_supported: bool = True  # If not, its steps are not counted.
    steps: int = 0
    replays: int = 0  # The steps in which at least some parameters were updated by a replay.
    setup_s: float = 0.0
    miss_reasons: Counter[str] = field(default_factory=Counter)  # Each completes "because".


class OptimizerReplay:
    """Creating one installs it on the optimizer. Whatever cannot be replayed is left to PyTorch."""

    def __init__(
        self, optimizer: Optimizer, *, exact: bool, forced: bool = False, stats: OptimizerStats | None = None
    ) -> None:
        """With `exact`, the replay must be bit-identical to PyTorch's update. With `forced`, it need not pay."""
        self.stats = stats or OptimizerStats(type(optimizer).__name__)
        self._optimizer = optimizer
        self._exact = exact
        self._forced = forced
        self._pid = os.getpid()
        self._recordings: list[_UpdateRecording] = []  # The most recently used is first.
        self._remaining: Iterator[list[Tensor]] = iter(())  # What the running step's replay left of each group.
        self._streaks: dict[tuple[int, int], int] = {}  # Steps in a row, by a parameter's id and gradient's address.
        self._attempts = 0
        self._misses_in_a_row = 0  # The steps that no recording has fitted.
        self._refusal: str | None = None  # Why the latest attempt to record left parameters out.
        self._has_given_up = False
        self._cost: _UpdateCost | None = None  # Set until a replay has proved faster.
        if isinstance(optimizer, SUPPORTED_OPTIMIZERS):
            if exact and not forced:  # Fusion loads Triton anyway.
                self._cost = _UpdateCost(optimizer)
            select_stepped_parameters(optimizer, self._left_to_pytorch)
        else:
            self.stats.is_supported = False

    def remove(self) -> None:
        select_stepped_parameters(self._optimizer, None)
        self._recordings.clear()
        if self._cost:
            self._cost.close()

    def _left_to_pytorch(self, group: dict[str, Any]) -> list[Tensor]:
        """Return the parameters of a group that PyTorch must update. The first group's call replays for all."""
        if group is self._optimizer.param_groups[0]:
            self._remaining = iter(())
            self._step()
        return next(self._remaining, group["params"])

    def _step(self) -> None:
        self.stats.steps += 1
        if reason := self._why_not_now():
            self.stats.miss_reasons[reason] += 1
            return
        try:
            recording = self._choose_recording()
        except Exception as error:  # noqa: BLE001 - nothing has been updated yet, so PyTorch can take the step.
            logger.debug("Replaying %s failed.", self.stats.name, exc_info=True)
            self._refusal = f"setting up its replay failed with {type_and_message(error)}"
            self._has_given_up = True
            self._recordings.clear()
            recording = None
        if recording is None:
            self.stats.miss_reasons[self._refusal or _MOVING_GRADIENTS] += 1
            return
        if self._cost:
            self._cost.is_replaying = True
        recording.replay()
        self._remaining = iter(recording.others)
        self.stats.replays += 1

    def _why_not_now(self) -> str | None:
        groups = self._optimizer.param_groups
        if is_under_dynamo() or dispatch_modes() or is_capturing():
            return _TRACED
        if self._has_given_up:
            return self._refusal
        if not self._forced and all(group["params"][0].is_cpu for group in groups if group["params"]):
            return _ON_CPU
        if os.getpid() != self._pid:
            return "the process has forked"
        if getattr(self._optimizer, "found_inf", None) is not None:  # A fused optimizer decides that on the device.
            return SCALER_MAY_SKIP
        if self._cost and self._cost.has_timed_replays:
            if not self._cost.is_replay_faster:
                self._refusal, self._has_given_up = _NO_FASTER, True
                self._recordings.clear()
            self._cost.close()
            self._cost = None
            return self._refusal if self._has_given_up else None
        if self._cost and not self._cost.begin_step():
            return _TOO_CHEAP
        return None

    def _choose_recording(self) -> "_UpdateRecording | None":
        """Return a recording that fits this step, making a new one if that would cover more parameters."""
        recording = next((recording for recording in self._recordings if recording.fits()), None)
        self._misses_in_a_row = 0 if recording else self._misses_in_a_row + 1
        if self._misses_in_a_row % _MISSES_BETWEEN_STALE_CHECKS == 1:
            # One whose state has been replaced never fits, but would keep the old tensors alive.
            self._recordings = [other for other in self._recordings if not other.is_stale]
        if recording and recording is not self._recordings[0]:
            self._recordings.remove(recording)
            self._recordings.insert(0, recording)
        if recording and not recording.leaves_gradients():
            self._streaks = {}
        else:
            settled = self._settled_parameters()
            if len(settled) > (recording.considered if recording else 0):
                recording = self._record(settled) or recording
        return recording

    def _settled_parameters(self) -> list[Tensor]:
        """Note each gradient's address, and return the parameters whose gradients have kept theirs for long enough."""
        keys = {
            (id(parameter), gradient.data_ptr()): parameter
            for parameter in parameters_of(self._optimizer)
            if type(gradient := parameter.grad) is Tensor and gradient.layout == torch.strided
        }
        self._streaks = {key: self._streaks.get(key, 0) + 1 for key in keys}
        needed = _MIN_STEPS_AT_ADDRESS << (self._attempts // 2)
        return [parameter for key, parameter in keys.items() if self._streaks[key] >= needed]

    def _record(self, settled: Sequence[Tensor]) -> "_UpdateRecording | None":
        self._attempts += 1
        self._streaks = {}
        device = settled[0].device
        started = time.perf_counter()
        forget_static_buffers(self._optimizer)  # The script may hold views of its state, old or new.
        try:
            with replay_modes(device), torch.no_grad():
                recordable = self._recordable(settled, device)
                if not recordable:
                    return None
                recording = _UpdateRecording(self._optimizer, recordable, considered=len(settled))
        finally:
            self.stats.setup_s += time.perf_counter() - started
        self._recordings = [recording, *self._recordings[: _MAX_RECORDINGS - 1]]
        self._misses_in_a_row = 0
        return recording

    def _recordable(self, settled: Sequence[Tensor], device: torch.device) -> list[Tensor]:
        """Return those of the parameters whose groups can be recorded.

        PyTorch chooses its kernels by all of a group's tensors, so those that have not settled are checked too.
        """
        optimizer = self._optimizer
        self._refusal = why_unsupported_optimizer(optimizer)
        if self._refusal:
            return []
        recordable = []
        is_settled = set(settled)
        for group in optimizer.param_groups:
            members = [parameter for parameter in group["params"] if parameter in is_settled]
            if not members:
                continue
            gradients = {parameter: parameter.grad for parameter in group["params"] if parameter.grad is not None}
            if any(gradient.layout != torch.strided or gradient.device != device for gradient in gradients.values()):
                self._refusal = "some of its gradients are sparse, or on another device"
                continue
            views = PersistentViews(Tape(device, (), {}, {}, {}, {}))
            gradient_views = {parameter: views.view(gradient) for parameter, gradient in gradients.items()}
            if reason := why_unsupported_group(optimizer, group, gradient_views, views.tape, exact=self._exact):
                self._refusal = reason
            else:
                recordable += members
        return recordable


class _UpdateCost:
    """Times updates, to decide when a replay will repay compiling its kernel, and then whether it is faster."""

    def __init__(self, optimizer: Optimizer) -> None:
        parameters = [parameter for parameter in parameters_of(optimizer) if not torch.nn.parameter.is_lazy(parameter)]
        # The host's clock does not see the further passes over memory that an unfused update makes.
        elements = 0 if optimizer.defaults.get("fused") else sum(parameter.numel() for parameter in parameters)
        self._device_s = elements * _UNFUSED_S_PER_ELEMENT
        self._host_s = math.inf  # The shortest so far.
        self._replays_s: list[float] = []
        self._is_worth_compiling = False
        self.is_replaying = False  # In the step that is running.
        self._began_s: float | None = None
        self._steps = 0
        self._optimizer = optimizer
        set_update_callback(optimizer, self._end_step)

    @property
    def has_timed_replays(self) -> bool:
        return len(self._replays_s) >= _REPLAYS_TIMED

    @property
    def is_replay_faster(self) -> bool:
        return min(self._replays_s) < max(self._host_s, self._device_s)

    def begin_step(self) -> bool:
        """Return whether the update is a notable share of a step, or has by now taken as long as compiling would."""
        previous_s, self._began_s = self._began_s, time.perf_counter()
        self._steps += 1
        self.is_replaying = False
        if previous_s is None or self._host_s == math.inf:
            return False
        update_s = max(self._host_s, self._device_s)
        is_notable = update_s > _NOTABLE_SHARE * (self._began_s - previous_s)
        self._is_worth_compiling |= is_notable or update_s * self._steps > _COMPILE_S
        return self._is_worth_compiling

    def close(self) -> None:
        set_update_callback(self._optimizer, None)

    def _end_step(self) -> None:
        if self._began_s is None:
            return
        taken_s = time.perf_counter() - self._began_s
        if self.is_replaying:
            self._replays_s.append(taken_s)
            self.is_replaying = False
        else:
            self._host_s = min(self._host_s, taken_s)


class _UpdateRecording:
    """The update of some parameters, for as long as they and their gradients stay where they are."""

    def __init__(self, optimizer: Optimizer, parameters: list[Tensor], *, considered: int) -> None:
        self.considered = considered  # How many parameters had settled, including those that cannot be recorded.
        self.device = parameters[0].device
        self._update = RecordedUpdate(optimizer, parameters)
        recorded = set(parameters)
        # For each group, the parameters that it leaves to PyTorch.
        self.others = [[item for item in group["params"] if item not in recorded] for group in optimizer.param_groups]
        self._layout = list(self._read_layout())
        gradients = dict(zip(parameters, map(unowned, _gradients(parameters)), strict=True))
        self._launch = self._capture(self._update.bound_to(gradients))

    def fits(self) -> bool:
        try:
            has_layout = all(map(eq, self._read_layout(), self._layout))
        except (TypeError, RuntimeError):  # A gradient is None, or sparse.
            return False
        return has_layout and self._update.is_unchanged()

    @property
    def is_stale(self) -> bool:
        return not self._update.is_unchanged()

    def leaves_gradients(self) -> bool:
        """Return whether PyTorch has any parameter to update in this step."""
        return any(parameter.grad is not None for others in self.others for parameter in others)

    def replay(self) -> None:
        self._update.load()
        self._launch()
        self._update.count()

    def _capture(self, run: Callable[[], None]) -> Callable[[], None]:
        """Return a function that launches the update. It owns no gradient, so PyTorch may still free any."""
        if self.device.type != "cuda":
            return run
        graph = torch.cuda.CUDAGraph()
        with capturing(graph, self.device):
            run()
        return graph.replay

    def _read_layout(self) -> Iterator[list[Any]]:
        """Yield where the tensors are, and each group's members. What is most likely to have changed comes first."""
        parameters = self._update.stepped
        gradients = _gradients(parameters)
        yield list(map(Tensor.data_ptr, gradients))
        yield list(map(Tensor.stride, gradients))
        yield list(map(Tensor.data_ptr, parameters))
        yield [list(map(id, group["params"])) for group in self._update.optimizer.param_groups]


def _gradients(parameters: Sequence[Tensor]) -> list[Tensor]:
    return list(map(attrgetter("grad"), parameters))
