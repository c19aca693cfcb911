"""The replays of all of a script's modules and optimizers."""

import sys
import time
from collections import Counter
from dataclasses import replace
from weakref import WeakSet

from torch import nn
from torch.optim import Optimizer

from ...spec.schedules import AUTO
from ...spec.settings import Settings
from ..modules.module_call import PAUSED, ModuleReport
from ..modules.replays import ModuleReplays
from ..optimizer_replay import OptimizerReplay, OptimizerStats

_MAX_UNREPAID_SHARE = 0.05  # Of the script's time.


class ScriptReplays:
    def __init__(self, settings: Settings) -> None:
        self.modules = ModuleReplays(settings)
        self.optimizer_stats: dict[type, OptimizerStats] = {}  # Optimizers of one class share theirs.
        self.earlier_passes: Counter[str] = Counter()  # Those from before each module was added, by its name.
        self._settings = settings
        self._name_counts: Counter[str] = Counter()
        self._optimizers: WeakSet[Optimizer] = WeakSet()
        self._optimizer_replays: WeakSet[OptimizerReplay] = WeakSet()  # Each is kept alive by its optimizer.
        self._last_setup: object = None
        self._started_s = time.perf_counter()
        self._is_forced = AUTO not in settings.schedules[-1].split("+")

    @property
    def setup_s(self) -> float:
        modules_s = sum(report.setup_s for report in self.modules.reports())
        return modules_s + sum(stats.setup_s for stats in self.optimizer_stats.values())

    def can_afford_setup(self) -> bool:
        """Return whether the replays so far have about repaid their set-up, so that further modules may have some.

        Federated learning and Reptile train each copy of a model for too few steps.
        """
        if self._is_forced:
            return True
        timed = ((report.replays, report.eager_ms, report.replay_ms) for report in self.modules.reports())
        saved_ms = sum(count * (eager - replay) for count, eager, replay in timed if eager and replay)
        return self.setup_s - saved_ms / 1e3 <= _MAX_UNREPAID_SHARE * (time.perf_counter() - self._started_s)

    def add_module(self, module: nn.Module, *, earlier_passes: int) -> None:
        """Replay the module from its next call on. It is named by its class, unless that would not tell it apart."""
        name = type(module).__name__
        if name in self._name_counts or type(module).__module__.startswith("torch."):
            name = _global_name_of(module) or name
        self._name_counts[name] += 1
        if self._name_counts[name] > 1:
            name += f"#{self._name_counts[name]}"
        self.earlier_passes[name] += earlier_passes
        self.modules.attach(module, name)

    def module_reports(self) -> list[ModuleReport]:
        """Return the modules' reports, with their earlier passes added."""
        reports = {report.name: report for report in self.modules.reports()}
        for name, passes in self.earlier_passes.items():
            report = reports.get(name) or ModuleReport(name)
            reasons = report.eager_reasons + Counter({PAUSED: passes})
            reports[name] = replace(report, passes=report.passes + passes, eager_reasons=reasons)
        return list(reports.values())

    def has_optimizer(self, optimizer: Optimizer) -> bool:
        return optimizer in self._optimizers

    def add_optimizer(self, optimizer: Optimizer) -> None:
        """Replay the optimizer from its next step on."""
        self._optimizers.add(optimizer)
        settings = self._settings
        stats = self._stats_of(optimizer)
        self._optimizer_replays.add(
            OptimizerReplay(optimizer, exact=not settings.fuse, forced=self._is_forced, stats=stats)
        )

    def count_earlier_step(self, optimizer: Optimizer) -> None:
        """Count a step that the optimizer has just taken, if it has not been added yet."""
        if optimizer not in self._optimizers:
            stats = self._stats_of(optimizer)
            stats.steps += 1
            stats.miss_reasons[PAUSED] += 1

    def was_steady(self) -> bool:
        """Return whether nothing has been traced, recorded or compiled since the last call."""
        previous = self._last_setup
        self._last_setup = self.modules.setup_calls, [stats.setup_s for stats in self.optimizer_stats.values()]
        return self._last_setup == previous

    def remove(self) -> None:
        self.modules.detach()
        for replay in list(self._optimizer_replays):
            replay.remove()

    def _stats_of(self, optimizer: Optimizer) -> OptimizerStats:
        return self.optimizer_stats.setdefault(type(optimizer), OptimizerStats(type(optimizer).__name__))


def _global_name_of(module: nn.Module) -> str | None:
    """Return the path to the module from one of the script's global variables, such as `agent.critic`."""
    for variable, value in list(vars(sys.modules["__main__"]).items()):
        if issubclass(type(value), nn.Module):  # `isinstance` would make a lazy object load itself.
            for path, submodule in value.named_modules(prefix=variable):
                if submodule is module:
                    return path
    return None
