"""`lanework bench --suite costs --out FOLDER`: time operations and steps on a GPU, and fit the cost model to them.

Cases that the folder already holds are not measured again. With `--device cpu`, only the fit is repeated.
"""

from collections.abc import Sequence
from pathlib import Path

import psutil
import torch

from lanework.engine.device.hardware import choose_device
from lanework.engine.errors import InputError, unknown_name
from lanework.engine.prediction.fitted_model import MODEL_FILE
from lanework.engine.runs.output_files import write_atomically

from ...present import terminal
from .cases import CostCase, fitted_cases, held_out_cases
from .evaluation import MEASUREMENTS_FILE, measurements_as_json
from .fit import fit_model, timed_operations
from .networks import FITTED, HELD_OUT
from .records import SUFFIX, read_records
from .sharing_fit import fit_sharing
from .workers import collect

_ROUNDS = 4
_MAX_WORKERS = 15
_GPU_BYTES_PER_WORKER = 9 * 2**30
_TIME_LIMIT_S = 3600


def run_cost_suite(networks: Sequence[str], device_name: str, out: Path | None) -> None:
    """Measure the cases of the named networks, or all. Then fit the model to every record in `out`."""
    if out is None:
        raise InputError("The costs suite needs --out FOLDER, for its measurements and the fitted model.")
    missing = [case for case in _cases_of(networks) if not (out / (case.name + SUFFIX)).exists()]
    device = choose_device(device_name)
    if device.type == "cuda" and missing:
        room = torch.cuda.get_device_properties(device).total_memory // _GPU_BYTES_PER_WORKER
        workers = min((psutil.cpu_count() or 1) - 1, room, _MAX_WORKERS)
        terminal.say(f"Measuring {len(missing)} cases.")
        collect(missing, out, device, workers, _TIME_LIMIT_S)
    _fit(out)


def _cases_of(networks: Sequence[str]) -> list[CostCase]:
    cases = [*held_out_cases(), *(case for number in range(_ROUNDS) for case in fitted_cases(number))]
    known = sorted({case.settings.network for case in cases})
    for network in set(networks).difference(known):
        raise unknown_name("network of the costs suite", network, known)
    return [case for case in cases if not networks or case.settings.network in networks]


def _fit(folder: Path) -> None:
    records = list(read_records(folder))
    for record in records:
        if record.error:
            terminal.say(f"{record.case.name} failed: {record.error.splitlines()[-1]}")
        elif record.was_disturbed:
            terminal.say(f"{record.case.name} was disturbed, and is left out. To measure it again, delete its file.")
    records = [record for record in records if not record.was_disturbed]
    held_out_names = {network.name for network in HELD_OUT}
    held_out = [record for record in records if record.case.settings.network in held_out_names]
    fitted = [record for record in records if record.case.settings.network not in held_out_names]
    if not any(record.traced for record in fitted):
        raise InputError(f"{folder} holds no measurements to fit. Run this suite on a GPU first.")

    measured_names = {record.case.settings.network for record in fitted if record.signatures}
    operations = timed_operations(fitted, held_out)
    model = fit_model(operations, [network.name for network in FITTED if network.name in measured_names])
    write_atomically(folder / MODEL_FILE.name, model.to_bytes())
    write_atomically(folder / MEASUREMENTS_FILE.name, measurements_as_json(held_out))
    terminal.say(
        f"Fitted {model.header.operations:,} distinct operations of {len(model.header.networks)} networks. "
        f"Wrote {MODEL_FILE.name} and {MEASUREMENTS_FILE.name} into {folder}."
    )
    if any(record.schedules for record in fitted):
        terminal.say(f"The simulator's constants: {fit_sharing(fitted, model)}")
