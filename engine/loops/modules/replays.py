"""Attaches replays to a script's modules, and keeps count of what they did."""

from weakref import WeakSet

from torch import nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

from ...compiler.cache_entry import CacheEntry
from ...device.torch_private import call_override_of, is_compile_wrapper, set_call_override
from ...errors import UnreplayableError
from ...spec.settings import Settings
from ..optimizer_replay import OptimizerReplay
from .module_call import ModuleCall, ModuleReport, SharedState


class ModuleReplays:
    """The replays of any number of modules. It keeps none of those modules alive."""

    def __init__(self, settings: Settings) -> None:
        self.optimizers: list[OptimizerReplay] = []  # Those to detach and explain together with the modules.
        self._shared = SharedState(settings)
        self._calls: WeakSet[ModuleCall] = WeakSet()
        self._reports: list[ModuleReport] = []

    @property
    def passes(self) -> int:
        """How many forward passes have needed gradients. Of a module with a graph break, its submodules' count."""
        return self._shared.passes

    @property
    def replays(self) -> int:
        """How many of those passes have been replayed."""
        return self._shared.replays

    @property
    def paused(self) -> bool:
        """While this is set, passes run eagerly, and are only counted."""
        return self._shared.is_paused

    @paused.setter
    def paused(self, paused: bool) -> None:
        self._shared.is_paused = paused

    @property
    def setup_calls(self) -> int:
        """A count that grows whenever a pass is watched, recorded, compiled or audited."""
        return self._shared.setup_calls

    @property
    def entries(self) -> list[CacheEntry]:
        return [entry for call in self._calls for entry in call.entries]

    def attach(self, module: nn.Module, name: str | None = None) -> None:
        """Replay the module from its next call on, or those of its submodules that are called in its place."""
        self._attach(module, name or type(module).__name__)

    def detach(self) -> None:
        """Leave every module and optimizer as it was, and free the replays' memory."""
        for call in list(self._calls):
            call.update_report()
            call.close()
            if call_override_of(call.module) is call:
                set_call_override(call.module, None)
        self._calls.clear()
        for optimizer in self.optimizers:
            optimizer.remove()

    def reports(self) -> list[ModuleReport]:
        """Return a report for each module that has taken a call itself, outer modules first."""
        for call in self._calls:
            call.update_report()
        return [report for report in self._reports if report.passes or report.graph_breaks]

    def explain(self) -> str:
        """Return how many passes were replayed, and why the others were not."""
        lines = [f"Replayed {self.replays} of {self.passes} forward passes."]
        for report in self.reports():
            lines += _describe(report)
        for stats in (optimizer.stats for optimizer in self.optimizers):
            lines.append(f"{stats.name}: {stats.replays} of {stats.steps} steps replayed.")
            lines += [f"  {count} ran eagerly, because {reason}." for reason, count in stats.miss_reasons.most_common()]
        return "\n".join(lines)

    def _attach(self, module: nn.Module, name: str) -> bool:
        """Return whether the module is free of torch.compile, whose results a replay would not repeat."""
        current = call_override_of(module)
        if is_compile_wrapper(module) or not (current is None or isinstance(current, ModuleCall)):
            return self._shared.settings.fuse
        if isinstance(module, DataParallel) and len(module.device_ids) > 1:  # Its replicas would call the original.
            return False
        position = len(self._reports)
        children = [self._attach(child, f"{name}.{key}") for key, child in module.named_children()]
        is_wrapper = isinstance(module, DataParallel | DistributedDataParallel)
        is_attached = isinstance(current, ModuleCall) and current.shared is self._shared
        if all(children) and not is_wrapper and not is_attached and next(module.parameters(), None) is not None:
            if isinstance(current, ModuleCall):
                current.close()
            call = ModuleCall(module, name, self._shared)
            call.owner = self
            set_call_override(module, call)
            self._calls.add(call)
            self._reports.insert(position, call.report)
        return all(children) and not is_wrapper


def _describe(report: ModuleReport) -> list[str]:
    line = f"{report.name}: {report.replays} of {report.passes} replayed"
    if report.schedule:
        line += f", under {report.schedule}"
    if report.eager_ms and report.replay_ms:
        line += f". Both passes took {report.eager_ms:.3g} ms eagerly, and {report.replay_ms:.3g} ms replayed"
    details = [f"{count} ran eagerly, because {reason}." for reason, count in report.eager_reasons.most_common()]
    details += report.remarks
    details += str(UnreplayableError(report.graph_breaks)).splitlines()
    return [f"{line}.", *(f"  {detail}" for detail in details)]
