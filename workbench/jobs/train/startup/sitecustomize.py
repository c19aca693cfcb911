"""Python runs this as it starts under `lanework train`, and then runs the script itself, in the usual way.

Nothing of Lanework's is imported until the script has imported torch, since a script may first set variables such as
CUDA_VISIBLE_DEVICES. The processes that the script starts, such as the ranks of `mp.spawn`, run this file too.
"""

from __future__ import annotations

import atexit
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from types import ModuleType


class _AfterImport:
    """An import hook that calls a function once a module has been imported, and then removes itself."""

    def __init__(self, name: str, callback: Callable[[], None]) -> None:
        self._name = name
        self._callback = callback
        self._is_searching = False

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name != self._name or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = find_spec(name)
        finally:
            self._is_searching = False
        if spec and spec.loader and spec.origin:
            loader, execute = spec.loader, spec.loader.exec_module

            def execute_and_call(module: ModuleType) -> None:
                del loader.exec_module
                execute(module)
                sys.meta_path.remove(self)
                self._callback()

            loader.exec_module = execute_and_call  # type: ignore[method-assign]
        return spec


class _ScriptProcess:
    def __init__(self) -> None:
        self._is_first = os.environ.pop("LANEWORK_TRAIN_FIRST_PROCESS", None) is not None
        self._request = os.environ["LANEWORK_TRAIN_REQUEST"]
        self._finish: Callable[[], None] | None = None
        self._has_started = False

    def import_torch(self) -> None:
        """Start now. If one of Lanework's own modules imported torch, it would be half imported at the start."""
        if not self._has_started:
            import_module("torch")

    def start(self) -> None:
        self._has_started = True
        try:
            with _without_scripts_modules():
                process = import_module("lanework.workbench.jobs.train.process")
                self._finish = process.start(self._request, is_first=self._is_first)
        except Exception as error:  # noqa: BLE001 - Lanework never stops the script.
            message = f"Replayed 0 of 0 forward passes: Lanework failed to start, with {error!r}."
            self._finish = lambda: print(message, file=sys.stderr)

    def finish(self) -> None:
        if self._finish is None and self._is_first:  # The script never imported torch.
            self.start()
        if self._finish:
            self._finish()
        if getattr(sys, "last_type", None) is KeyboardInterrupt:
            # Python ends by SIGINT only if the latest `exec` raised this, and importing a dataclass runs one.
            with suppress(KeyboardInterrupt):
                exec("raise KeyboardInterrupt")


@contextmanager
def _without_scripts_modules() -> Iterator[None]:
    """Import the standard library's modules in the block, even if the script has a `secrets.py` or a `statistics.py`.

    The script gets its own again afterwards.
    """
    path = sys.path
    folder = os.path.dirname(os.path.realpath(sys.argv[0] if sys.argv else ""))  # noqa: PTH120
    names = {name for name in sys.stdlib_module_names if (spec := PathFinder.find_spec(name, [folder])) and spec.origin}

    def take_out(condition: Callable[[str], bool]) -> dict[str, ModuleType]:
        tops = {name for name in names & set(sys.modules) if condition(name)}
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in tops}

    scripts_modules = take_out(lambda name: str(getattr(sys.modules[name], "__file__", "")).startswith(folder + os.sep))
    already_imported = set(sys.modules)
    if names:
        sys.path = sorted(path, key=lambda entry: entry == folder)
    try:
        yield
    finally:
        sys.path = path
        take_out(lambda name: name not in already_imported)
        sys.modules.update(scripts_modules)


def _run_replaced_sitecustomize() -> None:
    """Run the `sitecustomize` that this file hides, if there is one."""
    this_module = sys.modules.pop(__name__)
    try:
        if find_spec(__name__):
            import_module(__name__)
    finally:
        sys.modules.setdefault(__name__, this_module)


if __name__ == "sitecustomize":
    sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]  # noqa: PTH120
    _run_replaced_sitecustomize()
    if os.environ.get("LANEWORK_TRAIN_PREFIX") == sys.prefix:  # The script may start a Python that has no Lanework.
        _process = _ScriptProcess()
        atexit.register(_process.finish)  # The first to be registered runs last.
        if "torch" in sys.modules:
            _process.start()
        else:
            sys.meta_path.insert(0, _AfterImport("torch", _process.start))
            sys.meta_path.insert(0, _AfterImport("lanework.engine", _process.import_torch))
