"""The names that README.md and the user docs show must keep working. Anything else is free to change."""

import inspect
from typing import get_args

import pytest
import typer

from lanework import engine, workbench
from lanework.engine.runs.run import Kernel, ScheduleResult
from lanework.engine.spec.schedules import MODIFIERS, SCHEDULES
from lanework.sample_nets import SAMPLES
from lanework.workbench.cli.commands import app

SETTINGS = """
    schedules fuse data batch steps accumulate in_flight input_shape lanes fragments parts workers plan sm_share
    workspace budget precision optimizer lr weight_decay weights save_weights device seed deterministic trimmed
"""
TRAINING_FLAGS = " ".join(f"--{name.replace('_', '-')}" for name in SETTINGS.split()) + " --no-profile --json --out"
FLAGS = {
    "lanework": "--host --port --public-url --no-browser --new-links",
    "ui": "--host --port --public-url --no-browser --new-links",
    "run": f"{TRAINING_FLAGS} --ablate",
    "predict": f"{TRAINING_FLAGS} --ablate --over --values",
    "sweep": f"{TRAINING_FLAGS} --over --values",
    "profile": "--schedules --fuse --out",
    "train": "--schedule --fuse",
    "inspect": "--input-shape --json --tape --schedule",
    "report": "--out",
    "compare": "--fail-above",
    "trace": "--step --json --out",
    "bench": "--suite --batch --device --data --schedules --out",
}
# For each callable: the parameters that the docs pass by position, in order, and those that they pass by name.
CALLS = [
    (engine.Workload, "model", "data loss held_out input_shape turns"),
    (engine.Settings, "", f"network profile over values {SETTINGS}"),
    (engine.load_network, "settings", ""),
    (engine.run_experiment, "workload settings", "on_progress on_partial"),
    (engine.accelerate, "step", "optimizer schedule fuse lanes budget_s fallback"),
    (engine.accelerate_module, "module optimizer", "schedule fuse lanes budget_s"),
    (engine.AcceleratedStep.explain, "self", ""),
    (engine.AcceleratedStep.save_run, "self", "path"),
    (engine.Run.result, "self schedule", ""),
    (engine.load_run, "path", ""),
    (engine.save_run, "run path", ""),
    (workbench.show, "run", ""),
    (workbench.launch, "", "port public_url height"),
]
RUN_FILE_KEYS = {
    engine.Run: """
        format network title created status error notes device settings versions workload results disturbed peers
        sweeps peaks ranks wrapped profiled training warning_notes loss_notes
    """,
    ScheduleResult: """
        schedule lanes fragments urgent_lanes processes partition_sms fused fusion_note algorithms search step_ms
        speedup speedup_interval rounds_ms one_lane_step_ms setup_s load_ms data_wait_ms peak_memory_mib losses accuracy
        held_out_loss check same_maths maths_note timeline timeline_note overlap_share nvml operations plan
    """,
    Kernel: "name start_us duration_us layer phase lane operation fragment alone_us grid block registers shared_bytes",
}


def missing(documented, actual):
    return sorted(set(documented.split()) - set(actual))


def test_the_engine_exports_exactly_the_documented_names():
    documented = """
        Workload load_network Settings run_experiment accelerate AcceleratedStep Run load_run save_run
        accelerate_module replays_of LaneworkError InputError RunError
    """
    assert sorted(engine.__all__) == sorted(documented.split())
    assert issubclass(engine.InputError, engine.LaneworkError)
    assert issubclass(engine.RunError, engine.LaneworkError)
    assert callable(engine.Settings.parse)
    assert hasattr(engine.AcceleratedStep, "schedule") and hasattr(engine.AcceleratedStep, "replays")


@pytest.mark.parametrize(("function", "by_position", "by_name"), CALLS, ids=[call[0].__qualname__ for call in CALLS])
def test_the_documented_calls_are_accepted(function, by_position, by_name):
    positional = by_position.split()
    keywords = dict.fromkeys(by_name.split())
    bound = inspect.signature(function).bind(*positional, **keywords)
    assert [bound.arguments[name] for name in positional] == positional
    assert missing(by_name, bound.arguments) == []


@pytest.mark.parametrize("name", FLAGS)
def test_each_command_has_its_documented_flags(name):
    root = typer.main.get_command(app)
    command = root if name == "lanework" else root.commands[name]
    flags = [flag for option in command.params for flag in (*option.opts, *option.secondary_opts)]
    assert missing(FLAGS[name], flags) == []


def test_the_documented_defaults_and_choices():
    defaults = {
        "schedules": ("eager", "serial", "branch-parallel", "pipelined"),
        "batch": 32,
        "steps": 100,
        "accumulate": 1,
        "in_flight": 2,
        "fragments": 2,
        "sm_share": 0.7,
        "workspace": 256,
        "precision": "fp32",
        "optimizer": "sgd",
        "device": "auto",
        "seed": 0,
        "fuse": False,
        "deterministic": False,
        "trimmed": False,
        "profile": True,
    }
    assert engine.Settings(network="lenet").model_dump(include=set(defaults)) == defaults
    assert missing("fp32 bf16 fp16", get_args(engine.Settings.model_fields["precision"].annotation)) == []
    assert missing("sgd adamw", get_args(engine.Settings.model_fields["optimizer"].annotation)) == []
    parameters = inspect.signature(engine.accelerate).parameters
    assert [parameters[name].default for name in ("schedule", "fuse", "fallback")] == ["auto", False, False]


def test_the_documented_schedules_and_samples_exist():
    schedules = "eager serial branch-parallel pipelined intra-layer batch-parallel resource-aware auto"
    modifiers = """
        no-priority no-split late-updates barriers fused own-pooling own-kernels bucketed-casts partitioned
        fastest-alone fastest-together by-hand
    """
    samples = """
        branchy cifar-quick gan graph-conv lenet mini-inception mini-resnet mini-transformer pathnet tree-net
        two-tower-lstm unet mini-gpt puzzle
    """
    assert missing(schedules, SCHEDULES) == []
    assert missing(modifiers, MODIFIERS) == []
    assert missing(samples, SAMPLES) == []


@pytest.mark.parametrize("record", RUN_FILE_KEYS)
def test_the_run_file_has_its_documented_keys(record):
    assert missing(RUN_FILE_KEYS[record], record.model_fields) == []
