"""`lanework bench`: every speed and memory target is measured here, and none in a test."""

from collections.abc import Sequence
from pathlib import Path

from lanework.engine.errors import InputError, unknown_name

from .default_run import print_default_run_times
from .loops import run_loops
from .pages import print_page_times
from .peers import run_peers
from .planning import print_planning_times
from .puzzles import record_puzzles
from .simulator import print_simulator_fit
from .techniques import run_techniques
from .traces import print_trace_costs
from .training import SUITES, run_suite
from .trust import run_trust

_WITHOUT_TRAINING = {
    "simulator": print_simulator_fit,
    "planning": print_planning_times,
    "default-run": print_default_run_times,
    "pages": print_page_times,
    "traces": print_trace_costs,
}


def run_bench(
    suite: str,
    networks: Sequence[str],
    batch: int | None,
    device: str,
    data: Sequence[str],
    out: Path | None,
    schedules: str | None = None,
) -> int:
    """Gives the exit status."""
    if schedules and suite != "peers":
        raise InputError("--schedules is for the peers suite. The other suites have fixed schedules.")
    if suite in SUITES:
        return run_suite(suite, networks, batch, device, out)
    if suite == "peers":
        return run_peers(networks, batch, device, out, schedules)
    if suite in ("kernels", "tiles"):
        from .kernels import run_kernel_suite  # It needs torch, which the other suites leave to their workers.

        return run_kernel_suite(suite, networks, batch, device, out)
    if suite == "loops":
        return run_loops(networks, batch, device, data, out)
    if suite == "trust":
        return run_trust(networks, device)
    if suite == "techniques":
        return run_techniques(data, out)
    if suite == "puzzles":
        return record_puzzles(out)
    if suite not in _WITHOUT_TRAINING:
        own = "peers", "loops", "kernels", "tiles", *SUITES, "trust", "techniques", "puzzles"
        raise unknown_name("suite", suite, [*own, *_WITHOUT_TRAINING])
    _WITHOUT_TRAINING[suite]()
    return 0
