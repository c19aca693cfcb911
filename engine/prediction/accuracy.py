"""How far predictions were from measurements, on networks that the cost model was not fitted on."""

from functools import cache
from pathlib import Path

from ..runs.run import ErrorRange, Record

ACCURACY_FILE = Path(__file__).parent / "fitted" / "accuracy.json"


class HeldOutAccuracy(Record):
    """The result of `lanework bench --suite predictions`."""

    speedup: ErrorRange
    step_time: ErrorRange
    peak_memory: ErrorRange
    held_out_networks: tuple[str, ...]
    fitted_networks: tuple[str, ...]


@cache
def held_out_accuracy() -> HeldOutAccuracy:
    return HeldOutAccuracy.model_validate_json(ACCURACY_FILE.read_bytes())
