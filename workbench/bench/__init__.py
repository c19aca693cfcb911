"""`lanework bench`: the suites that measure Lanework's speed and memory targets. No test measures them."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from lanework.engine.errors import InputError, unknown_name

from .baselines import run_baselines
from .classroom import run_class
from .default_run import print_default_run_times
from .lessons import predict_lessons
from .loops import run_loops
from .pages import print_page_times
from .planning import print_planning_times
from .prediction_times import print_prediction_times
from .puzzles import record_puzzles
from .scripts import run_scripts
from .setup_memory import run_setup_memory
from .shapes import run_shapes
from .simulator import print_simulator_errors
from .techniques import run_techniques
from .traces import print_trace_costs
from .training import SUITES, run_suite
from .trust import run_trust
from .zoo.suite import report_zoo, run_zoo


def run_bench(
    suite: str,
    networks: Sequence[str],
    batch: int | None,
    device: str,
    data: Sequence[str],
    out: Path | None,
    schedules: str | None = None,
    budget_s: float | None = None,
) -> int:
    """Run a suite, and return the exit status."""
    if schedules and suite not in ("peers", "zoo", "zoo-report"):
        raise InputError("--schedules is for the peers and zoo suites. The other suites have fixed schedules.")
    if budget_s is not None and suite != "zoo":
        raise InputError("--budget is for the zoo suite.")
    if batch and suite in ("zoo", "zoo-report"):
        raise InputError("The zoo's batch sizes are fixed, so that its figures can be compared. Leave out --batch.")

    def run_kernels() -> int:
        from .kernels import run_kernel_suite  # It imports torch, which most suites leave to their workers.

        return run_kernel_suite(suite, networks, batch, device, out)

    def run_two_streams() -> None:
        from .two_streams import record_two_streams

        record_two_streams(out)

    def run_costs() -> None:
        from .costs.suite import run_cost_suite

        run_cost_suite(networks, device, out)

    def run_predictions() -> None:
        from .costs.evaluation import print_prediction_errors

        print_prediction_errors(networks, out)

    suites: dict[str, Callable[[], int | None]] = {
        "peers": partial(run_baselines, networks, batch, device, out, schedules),
        "loops": partial(run_loops, networks, batch, device, data, out),
        "zoo": partial(run_zoo, networks, device, out, schedules, budget_s),
        "zoo-report": partial(report_zoo, networks, out, schedules),
        "kernels": run_kernels,
        "tiles": run_kernels,
        **{name: partial(run_suite, name, networks, batch, device, out) for name in SUITES},
        "trust": partial(run_trust, networks, device),
        "scripts": partial(run_scripts, networks, device, out),
        "setup-memory": partial(run_setup_memory, networks, device, out),
        "shapes": partial(run_shapes, networks, batch, device),
        "techniques": partial(run_techniques, data, out),
        "puzzles": partial(record_puzzles, out),
        "lessons": partial(predict_lessons, out),
        "two-streams": run_two_streams,
        "simulator": print_simulator_errors,
        "costs": run_costs,
        "predictions": run_predictions,
        "planning": print_planning_times,
        "predict-speed": print_prediction_times,
        "default-run": print_default_run_times,
        "pages": print_page_times,
        "class": run_class,
        "traces": print_trace_costs,
    }
    if suite not in suites:
        raise unknown_name("suite", suite, list(suites))
    return suites[suite]() or 0
