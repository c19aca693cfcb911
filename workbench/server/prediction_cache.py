"""The latest predictions, shared by all visitors, so that a class's common example is predicted only once."""

import hashlib
import threading
from dataclasses import dataclass

from lanework.engine.runs.run import Run
from lanework.engine.spec.files import network_inputs
from lanework.engine.spec.settings import Settings

from ..present.wording import network_name

_MAX_RUNS = 32
_runs: dict["PredictionKey", Run] = {}  # Ordered by last use, the most recent last.
_lock = threading.Lock()


@dataclass(frozen=True)
class PredictionKey:
    """What a prediction depends on. A prototxt is identified by its content, wherever it is."""

    settings: Settings
    file_digest: str | None

    @classmethod
    def of(cls, settings: Settings) -> "PredictionKey":
        files = [source.path for source in network_inputs(settings.network) if source.path.is_file()]
        if not files:
            return cls(settings, file_digest=None)
        if files[0].suffix.lower() != ".py":  # A Python file may import its neighbours, so its folder matters.
            settings = settings.model_copy(update={"network": network_name(settings.network)})
        return cls(settings, hashlib.sha256(files[0].read_bytes()).hexdigest())


def find(key: PredictionKey) -> Run | None:
    with _lock:
        if key in _runs:
            _runs[key] = _runs.pop(key)
        return _runs.get(key)


def add(key: PredictionKey, run: Run) -> None:
    with _lock:
        _runs[key] = run
        if len(_runs) > _MAX_RUNS:
            del _runs[next(iter(_runs))]
