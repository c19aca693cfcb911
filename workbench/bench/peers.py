"""`lanework bench`: Lanework, unfused and fused, beside eager, a plain graph and torch.compile.

Each network has a process. Several load, compile and check side by side, and do whatever is timed one at a time.
"""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lanework.engine.errors import LaneworkError
from lanework.engine.runs import folders
from lanework.engine.runs.run_file import load_run, save_run
from lanework.engine.spec.settings import Settings

from ..present import terminal
from .peer_tables import FUSED, OWN, merged, print_comparison, print_summary
from .phases import Phases, how_many_fit, run_in_phases
from .training import ADAMW, LANGUAGE_MODEL, TEXT, bench_settings, file_name

CNNS = tuple(f"torchvision:{name}" for name in ("googlenet", "squeezenet1_1", "inception_v3", "resnet50"))
# The ten, each with how its settings differ from batch 32 and SGD.
NETWORKS: dict[str, dict[str, Any]] = {
    **{name: {} for name in (*CNNS, "torchvision:efficientnet_b0")},
    "torchvision:convnext_tiny": ADAMW,
    "timm:vit_small_patch16_224": ADAMW,
    "hf:bert-base-classifier": TEXT | {"batch": 16, "input_shape": (128,)},
    "hf:gpt2-small": LANGUAGE_MODEL | {"batch": 4},
    "hf:llama-small": LANGUAGE_MODEL | {"batch": 4},
}
_SCHEDULES = ("eager", "serial", "branch-parallel", "auto", OWN, FUSED)
_MIB_EACH, _CORES_EACH = 13_000, 1.5  # A process holds its peers' graphs on the GPU, and compiles on the host.


def settings_for(network: str, batch: int | None, **changes: Any) -> Settings:
    values = {"batch": 32} | NETWORKS.get(network, {}) | ({"batch": batch} if batch else {})
    return bench_settings(network, **values | changes)


def run_peers(
    networks: Sequence[str], batch: int | None, device: str, out: Path | None, schedules: str | None = None
) -> int:
    """Gives the exit status. The last table also has the networks that earlier calls left in `out`."""
    chosen = schedules.split(",") if schedules else _SCHEDULES
    wanted = {"schedules": chosen, "plain_graph": True, "compiled_peers": True, "profile": False, "steps": 3}
    every = [settings_for(network, batch, device=device, **wanted) for network in networks or NETWORKS]
    runs, exit_status, cut_short, at_a_time = [], 0, None, how_many_fit(device, _MIB_EACH, _CORES_EACH)
    while every and not cut_short:
        group, every = every[:at_a_time], every[at_a_time:]
        paths = [folders.new_run_path(settings.network) for settings in group]
        ending = run_in_phases(_work, list(zip(group, paths, strict=True)))
        runs += (new := [load_run(path) for path in paths if path.exists()])
        exit_status, cut_short = max(exit_status, ending.exit_status), ending.cut_short
        if out:
            for run in new:
                save_run(run, out / file_name(run.settings))
    if runs:
        print_comparison(runs)
        print_summary(merged(runs, out), list(NETWORKS))
    if cut_short:
        terminal.say(cut_short, style="red", stderr=True)
    return exit_status


def _work(settings: Settings, path: Path, phases: Phases) -> None:
    from lanework.engine.compiler.compiler import Untimed
    from lanework.engine.device.hardware import choose_device, release_cached_memory
    from lanework.engine.experiment.experiment import explain, run_experiment

    from ..jobs.networks import load_workload

    was_untimed = True

    def progress(done: float, doing: str) -> None:
        nonlocal was_untimed
        phases.share(untimed := isinstance(doing, Untimed))
        if untimed != was_untimed:
            terminal.say(f"{settings.network}: {doing}", stderr=True)
        was_untimed = untimed

    exit_status, error = 1, None
    phases.begin()
    try:
        phases.share(True)
        if (device := choose_device(settings.device)).type != "cuda":
            settings = settings.model_copy(update={"schedules": tuple(one for one in settings.schedules if one != OWN)})
        run = run_experiment(
            load_workload(settings), settings, on_progress=progress, on_partial=lambda r: save_run(r, path)
        )
        save_run(run, path)
        release_cached_memory(device)  # This process lives on while the others are timed, and they need the room.
        exit_status, error = int(run.status != "complete"), run.error
    except (LaneworkError, RuntimeError) as failure:
        exit_status, error = getattr(failure, "exit_status", 1), explain(failure)
    except KeyboardInterrupt:
        exit_status = 130
    finally:
        if error:
            terminal.say(f"{settings.network}: {error}", style="red", stderr=True)
        phases.end()
    sys.exit(exit_status)
