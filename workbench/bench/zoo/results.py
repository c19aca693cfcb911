"""The zoo's results file, which is also its cache: a trial is not run again while its fingerprint stays the same."""

import ast
import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cache
from pathlib import Path

from pydantic import ValidationError

from lanework import engine
from lanework.engine.analysis.kernel_times import KernelTotal
from lanework.engine.errors import InputError
from lanework.engine.runs.input_files import read_bytes
from lanework.engine.runs.output_files import write_atomically
from lanework.engine.runs.run import COMPILED_IN_GRAPH, REDUCE_OVERHEAD, Record

from .catalogue import ZooNetwork

COMPILED = "torch.compile"
BASELINES = (COMPILED_IN_GRAPH, COMPILED, REDUCE_OVERHEAD)

_ZOO = Path(__file__).parent
_LOOP_SOURCES = (_ZOO / "training_loops.py", _ZOO.parent / "user_steps.py")


class Machine(Record):
    """A card and the software on it. Times from two machines are never compared."""

    device: str
    is_gpu: bool  # A CPU gets the tiny networks.
    versions: dict[str, str]


@dataclass(frozen=True)
class Trial:
    """One network, trained in one way."""

    network: ZooNetwork
    method: str  # One of BASELINES, or a schedule for `accelerate`.
    budget_s: float | None = None  # For auto's search.

    def fingerprint(self) -> str:
        """Return a digest of the network's definition and the loop's and, unless it is a baseline, of the engine."""
        builder = _ZOO / "networks" / f"{self.network.builder.partition(':')[0]}.py"
        sources = [_syntax_of(path) for path in (*sorted(_with_relative_imports(builder)), *_LOOP_SOURCES)]
        if self.method not in BASELINES:
            sources += [_engine_digest(), str(self.budget_s)]
        return _digest([repr(replace(self.network, memory_gib=0)), *sources])


class FailureKind(StrEnum):
    ERROR = "error"
    OUT_OF_MEMORY = "out of memory"
    UNCAPTURABLE = "uncapturable"  # Other baselines take this one's place.


class TrialFailure(Record):
    kind: FailureKind = FailureKind.ERROR
    message: str
    details: str = ""  # A traceback, or the end of the process's output.


class TrialFigures(Record):
    step_ms: float
    setup_s: float  # From the first call to the first replay, less the time for which the process was suspended.
    setup_s_by_activity: dict[str, float]
    peak_memory_mib: float | None = None  # Reserved, from building the network until it had been timed.
    first_loss: float
    schedule: str | None = None
    notes: tuple[str, ...] = ()
    kernels: tuple[KernelTotal, ...] = ()


class TrialResult(Record):
    network: str
    method: str
    machine: Machine
    fingerprint: str
    budget_s: float | None = None
    most_neighbours: int = 0  # How many other processes were setting up beside it, at most.
    figures: TrialFigures | None = None
    failure: TrialFailure | None = None

    @property
    def is_uncapturable(self) -> bool:
        return self.failure is not None and self.failure.kind is FailureKind.UNCAPTURABLE


class _Contents(Record):
    results: tuple[TrialResult, ...]


class ResultsFile:
    """Keeps the latest result of each network and method, for each machine. The newest is last."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self.results = _Contents.model_validate_json(read_bytes(path)).results if path.exists() else ()
        except ValidationError as error:
            raise InputError(
                f"{path} does not hold the zoo's results. Move it away, or choose another --out."
            ) from error

    def find(self, network: str, method: str, machine: Machine) -> TrialResult | None:
        matches = (
            item for item in self.results if (item.network, item.method, item.machine) == (network, method, machine)
        )
        return next(matches, None)

    def find_current(self, trial: Trial, machine: Machine) -> TrialResult | None:
        """Return the trial's result, unless the code that it measured has changed since."""
        result = self.find(trial.network.name, trial.method, machine)
        return result if result and result.fingerprint == trial.fingerprint() else None

    def add(self, result: TrialResult) -> None:
        """Add a result, and write the file at once."""
        replaced = self.find(result.network, result.method, result.machine)
        self.results = (*(item for item in self.results if item is not replaced), result)
        write_atomically(self.path, _Contents(results=self.results).model_dump_json().encode())


@cache
def _with_relative_imports(module: Path) -> set[Path]:
    """Return a module's file, and those of the modules that it imports by relative names, directly or not."""
    paths = {module}
    for node in ast.parse(module.read_bytes()).body:
        if isinstance(node, ast.ImportFrom) and node.level:
            for name in [node.module] if node.module else [alias.name for alias in node.names]:
                paths |= _with_relative_imports(module.parents[node.level - 1] / f"{name.replace('.', '/')}.py")
    return paths


@cache
def _syntax_of(module: Path) -> str:
    """Return a module's code without its comments and layout."""
    return ast.unparse(ast.parse(module.read_bytes()))


@cache
def _engine_digest() -> str:
    return _digest(path.read_text(encoding="utf-8") for path in sorted(Path(engine.__file__).parent.rglob("*.py")))


def _digest(texts: Iterable[str]) -> str:
    return hashlib.sha256("\0".join(texts).encode()).hexdigest()[:16]
