"""`lanework bench --suite peers`: Lanework, unfused and fused, beside eager, a plain CUDA graph and torch.compile.

Each network has its own process. Several of them load, compile and check side by side, and are timed one at a time.
"""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from lanework.engine.activity import Activity, observing
from lanework.engine.runs import folders
from lanework.engine.runs.run import Run
from lanework.engine.runs.run_file import load_run, save_run
from lanework.engine.spec.settings import Settings

from ..present import terminal
from .baseline_tables import AUTO_FUSED, AUTO_OWN_KERNELS, print_comparison, print_summary, with_earlier_runs
from .gpu_sharing import EXCLUSIVE_ACTIVITIES, GpuSharing
from .phases import Phases, max_parallel_jobs, run_in_phases
from .training import ADAMW, LANGUAGE_MODEL, TEXT, bench_settings, file_name

CNNS = tuple(f"torchvision:{name}" for name in ("googlenet", "squeezenet1_1", "inception_v3", "resnet50"))
# The suite's networks, each with the settings in which it differs from batch 32 and SGD.
NETWORKS: dict[str, dict[str, Any]] = {
    **{name: {} for name in CNNS},
    "torchvision:efficientnet_b0": {},
    "torchvision:convnext_tiny": ADAMW,
    "timm:vit_small_patch16_224": ADAMW,
    "hf:bert-base-classifier": TEXT | {"batch": 16, "input_shape": (128,)},
    "hf:gpt2-small": LANGUAGE_MODEL | {"batch": 4},
    "hf:llama-small": LANGUAGE_MODEL | {"batch": 4},
}
_SCHEDULES = ("eager", "serial", "branch-parallel", "auto", AUTO_OWN_KERNELS, AUTO_FUSED)
# A process holds its baselines' graphs on the GPU, and compiles on the host.
_MIB_PER_NETWORK = 13_000
_CORES_PER_NETWORK = 1.5


def settings_for(network: str, batch: int | None, **changes: Any) -> Settings:
    """Return the suite's settings for a network, with its usual batch size unless one is given."""
    values = {"batch": 32} | NETWORKS.get(network, {})
    if batch:
        values["batch"] = batch
    return bench_settings(network, **values | changes)


def run_baselines(
    networks: Sequence[str], batch: int | None, device: str, out: Path | None, schedules: str | None = None
) -> int:
    """Run the suite, and return the exit status. The summary includes the Runs that earlier calls left in `out`."""
    all_settings = [
        settings_for(
            network,
            batch,
            device=device,
            schedules=schedules.split(",") if schedules else _SCHEDULES,
            plain_graph=True,
            compiled_peers=True,
            profile=False,
            steps=3,
        )
        for network in networks or NETWORKS
    ]
    group_size = max_parallel_jobs(device, _MIB_PER_NETWORK, _CORES_PER_NETWORK)
    runs = []
    exit_status = 0
    for start in range(0, len(all_settings), group_size):
        group = [(settings, folders.new_run_path(settings.network)) for settings in all_settings[start:][:group_size]]
        outcome = run_in_phases(
            [(settings.network, partial(measure_network, settings, path)) for settings, path in group]
        )
        exit_status = max(exit_status, outcome.exit_status)
        for run in [load_run(path) for _, path in group if path.exists()]:
            runs.append(run)
            if out:
                save_run(run, out / file_name(run.settings))
        if outcome.abort_message:
            break
    if runs:
        print_comparison(runs)
        print_summary(with_earlier_runs(runs, out), list(NETWORKS))
    if outcome.abort_message:
        terminal.say(outcome.abort_message, style="red", stderr=True)
    return exit_status


def measure_network(settings: Settings, path: Path, phases: Phases) -> int:
    """Measure one network in a worker process, save its Run at `path`, and return the exit status."""
    from lanework.engine.device.hardware import choose_device, release_cached_memory
    from lanework.engine.experiment.experiment import run_experiment

    from ..jobs.networks import load_workload

    sharing = GpuSharing(phases.share)

    def show_progress(activity: Activity, description: str) -> None:
        if activity in EXCLUSIVE_ACTIVITIES:
            terminal.say(f"{settings.network}: {description}", stderr=True)

    def save(run: Run) -> None:
        save_run(sharing.without_waits(run), path)

    device = choose_device(settings.device)
    if device.type != "cuda":
        schedules = tuple(name for name in settings.schedules if name != AUTO_OWN_KERNELS)
        settings = settings.model_copy(update={"schedules": schedules})
    with observing(sharing), observing(show_progress):
        run = run_experiment(load_workload(settings), settings, on_partial=save)
    save(run)
    release_cached_memory(device)  # This process lives on while the others are timed, and they need the memory.
    if run.error:
        terminal.say(f"{settings.network}: {run.error}", style="red", stderr=True)
    return 0 if run.status == "complete" else 1
