import json
from itertools import islice

import pytest
import torch
from torch import nn

from lanework.engine import InputError, RunError, Settings, Workload, load_run, run_experiment, save_run
from lanework.engine.analysis.ablation import ablation_of
from lanework.engine.analysis.diagnosis import diagnose
from lanework.engine.analysis.overlap import overlap_of
from lanework.engine.analysis.scaling import scaling_of
from lanework.engine.analysis.speedup import matched_share
from lanework.engine.compiler.compiler import Compiler
from lanework.engine.errors import UnavailableError
from lanework.engine.experiment import training
from lanework.engine.measure import cpu_timeline, cuda_timeline
from lanework.engine.rewrites.early_updates import update_early
from lanework.engine.rewrites.rewrite import rewrite
from lanework.engine.schedules import branch_parallel
from lanework.workbench.jobs.networks import load_workload
from tests.training import Net, conv, head, make_trainer, make_workload, two_branches


def experiment(model, device, **changes):
    values = {"network": "test", "batch": 8, "steps": 4, "device": device, "profile": False} | changes
    return run_experiment(make_workload(model), Settings.parse(**values))


@pytest.fixture(scope="module")
def run(device):
    torch.manual_seed(0)
    return experiment(two_branches(), device, profile=True, lanes=3, plain_graph=True)


def test_every_schedule_trains_alike(run):
    assert (run.status, run.error) == ("complete", None)
    assert [result.schedule for result in run.results] == ["eager", "serial", "branch-parallel", "pipelined"]
    for result in run.results:
        assert result.check.passed and result.same_maths
        assert result.losses == pytest.approx(run.results[0].losses, rel=2e-3)
        assert len(set(result.losses)) == 4 and result.accuracy is not None


def test_speedups_are_ratios_to_serial(run):
    assert run.baseline.speedup == 1
    for result in run.results:
        low, high = result.speedup_interval
        assert low <= result.speedup <= high
        assert result.speedup == pytest.approx(run.baseline.step_ms / result.step_ms)


def test_timelines_name_layers_and_lanes(run):
    for result in run.results:
        assert matched_share(result) >= 0.99, [k for k in result.timeline if k.lane is None]
        assert {"stem", "left", "right", "head.1"} <= {kernel.layer for kernel in result.timeline}
        assert {kernel.lane for kernel in result.timeline} == set(range(result.lanes))
    assert {kernel.fragment for kernel in run.result("pipelined").timeline} == {0, 1, None}


def test_what_was_not_measured_is_null(run, tmp_path):
    save_run(run, tmp_path / "run.json")
    assert load_run(tmp_path / "run.json") == run
    serial = json.loads((tmp_path / "run.json").read_text())["results"][1]
    if run.device.type == "cpu":
        assert serial["peak_memory_mib"] is None and serial["nvml"]["power_w"] is None
        assert "no GPU" in serial["nvml"]["unavailable"]["power_w"]
    else:
        assert serial["peak_memory_mib"] > 0 and serial["nvml"]["power_w"] > 0
        assert [peer.name for peer in run.peers] == ["plain graph"]


@pytest.mark.parametrize(("layer", "reason"), [(nn.BatchNorm2d(4), "BatchNorm"), (nn.Dropout(), "dropout")])
def test_fragments_that_change_the_maths_say_so(device, layer, reason):
    run = experiment(nn.Sequential(conv(2), layer, head()), device, schedules=("pipelined",))
    result = run.result("pipelined")
    assert run.baseline.same_maths and not result.same_maths and reason in result.maths_note
    assert result.check.passed and "accumulating 2 fragments" in result.check.reference


def test_a_mismatch_fails_the_run(device, monkeypatch):
    @rewrite(changes_rounding=False)
    def lossy(tape):
        tape = update_early(tape)
        return type(tape)(**vars(tape) | {"operations": tape.operations[:-1]})

    monkeypatch.setattr(branch_parallel, "update_early", lossy)
    run = experiment(two_branches(), device, schedules=("branch-parallel",))
    assert run.status == "failed" and "branch-parallel: The numerical check failed" in run.error
    assert run.baseline.check.passed


def test_a_value_branch_fails_the_run_and_keeps_eager(device):
    net = Net(
        lambda m, x: m.head(m.gate(m.stem(x))),
        stem=conv(2),
        gate=Net(lambda m, x: x if x.sum() > 0 else -x),
        head=head(),
    )
    run = experiment(net, device)
    assert run.status == "failed" and "layer 'gate'" in run.error
    assert [(result.schedule, result.speedup) for result in run.results] == [("eager", None)]


def test_a_missing_profiler_leaves_the_timings(device, monkeypatch):
    def missing(*_):
        raise UnavailableError("no profiler here")

    monkeypatch.setattr(cpu_timeline, "planned_timeline", missing)
    monkeypatch.setattr(cuda_timeline, "trace_events", missing)
    run = experiment(two_branches(), device, schedules=(), profile=True)
    assert run.status == "complete" and run.baseline.speedup == 1
    assert (run.baseline.timeline, run.baseline.overlap_share) == (None, None)
    assert run.baseline.timeline_note == "no profiler here"


def test_a_diverging_loss_is_named(device):
    run = experiment(two_branches(), device, schedules=(), lr=1e6, steps=50)
    assert run.status == "failed" and "diverged" in run.error
    assert len(run.baseline.losses) < 50 and run.baseline.accuracy is None


def test_running_out_of_memory_keeps_the_other_schedules(device, monkeypatch):
    real = Compiler.compile

    def greedy(compiler, spec, *rest):
        if str(spec) == "branch-parallel":
            torch.empty(2**46, device=device)
        return real(compiler, spec, *rest)

    monkeypatch.setattr(Compiler, "compile", greedy)
    run = experiment(two_branches(), device, schedules=("branch-parallel", "pipelined"))
    assert "branch-parallel: The device ran out of memory" in run.error
    assert [result.schedule for result in run.results if result.speedup] == ["serial", "pipelined"]


def test_mini_inception_learns_the_digits_under_each_schedule(device):
    shape, steps = ((3, 8, 8), 150) if device == "cpu" else (None, 300)  # The digits' own size keeps CI short.
    settings = Settings.parse(network="mini-inception", steps=steps, input_shape=shape, device=device, profile=False)
    run = run_experiment(load_workload(settings), settings)
    assert run.status == "complete", run.error
    assert len(run.results) == 4 and min(result.accuracy for result in run.results) >= 0.95


@pytest.fixture(scope="module")
def techniques(device):
    torch.manual_seed(0)
    schedules = ("branch-parallel", "intra-layer", "batch-parallel", "resource-aware", "branch-parallel+barriers")
    schedules += ("branch-parallel+partitioned",) * (device == "cuda")
    return experiment(two_branches(), device, schedules=schedules, profile=True, over=("workers",), values=(1, 4))


def test_every_technique_is_checked_traced_and_explained(techniques):
    run = techniques
    assert (run.status, run.error) == ("complete", None)
    assert all(r.check.passed and r.same_maths and matched_share(r) >= 0.99 for r in run.results)
    assert [gain.of for gain in ablation_of(run)] == ["events, not barriers"]
    titles = " ".join(finding.title for finding in diagnose(run.model_copy(update={"disturbed": False})))
    assert "Splitting layers" in titles and "Pairing compute-bound" in titles
    assert ("SM partitions" in titles) == (run.device.type == "cuda") == (scaling_of(run) is None)
    if scaling := scaling_of(run):
        traced_us = overlap_of(run.result("batch-parallel").timeline).span_us
        assert sum(scaling.shares_us.values()) >= 0.999 * traced_us and "stem" in scaling.layers_us


def test_a_sweep_predicts_checks_and_times_each_value(techniques, tmp_path):
    (sweep,) = techniques.sweeps
    assert (sweep.over, sweep.schedule, [point.value for point in sweep.points]) == (
        "workers",
        "batch-parallel",
        [1, 4],
    )
    assert all(p.check.passed and p.predicted_ms and p.speedup == p.serial_ms / p.step_ms for p in sweep.points)
    save_run(techniques, tmp_path / "run.json")
    assert load_run(tmp_path / "run.json") == techniques


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"over": ("depth",)}, "Unknown setting to sweep"),
        ({"over": ("lanes",), "values": (99,)}, "Bad lanes 99"),
        ({"over": ("fragments",), "values": (9,)}, "cannot be cut into 9 fragments"),
        ({"values": (2,)}, "exactly one setting"),
        ({"schedules": ("batch-parallel",), "workers": 9}, "cannot be cut into 9 shards"),
        ({"schedules": ("branch-parallel+partitioned",)}, "needs a GPU"),
    ],
)
def test_bad_settings_are_refused_before_any_work(changes, message):
    with pytest.raises(InputError, match=message):
        experiment(two_branches(), "cpu", **changes)


def trained_classifier(tmp_path):
    torch.manual_seed(0)
    inputs = torch.randn(200, 4)
    workload = Workload(
        nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 2)), data=(inputs, (inputs[:, 0] > 0).long())
    )
    values = {"network": "test", "device": "cpu", "profile": False, "schedules": ("eager",), "batch": 16}
    values["save_weights"] = str(tmp_path / "weights.safetensors")
    assert run_experiment(workload, Settings.parse(**values, steps=40, lr=0.1)).status == "complete"
    return workload, values | {"weights": values["save_weights"]}


@pytest.mark.parametrize("steps", [1, 2, 20])
def test_a_loss_that_explodes_but_stays_finite_fails_the_run_and_keeps_the_weights(tmp_path, steps):
    """After one step, only a further forward pass shows what the update has done."""
    workload, values = trained_classifier(tmp_path)
    before = (tmp_path / "weights.safetensors").read_bytes()
    run = run_experiment(workload, Settings.parse(**values, steps=steps, lr=1e5))
    assert (
        run.status == "failed" and "serial: The loss diverged" in run.error and "eager: The loss diverged" in run.error
    )
    assert (tmp_path / "weights.safetensors").read_bytes() == before


def test_the_run_is_kept_if_the_weights_cannot_be_saved(tmp_path, monkeypatch):
    def full_disk(model, path):
        raise RunError(f"Cannot write {path}: No space left on device.")

    workload, values = trained_classifier(tmp_path)
    monkeypatch.setattr(training, "save_weights", full_disk)
    run = run_experiment(workload, Settings.parse(**values, steps=2))
    assert (
        run.status == "failed" and "No space left" in run.error and not any("are saved" in note for note in run.notes)
    )
    assert all(result.speedup and result.accuracy for result in run.results) and len(run.results) == 2


def test_mixed_precision_losses_are_those_of_a_plain_loop(device, repeatable_kernels):
    """Autocast caches each weight's cast until its outermost region ends, so no such region may enclose two steps."""
    torch.manual_seed(0)
    model = two_branches()
    run = experiment(model, device, precision="bf16", schedules=("eager",))
    trainer, _ = make_trainer(model, device, precision="bf16")
    optimizer = torch.optim.SGD(model.parameters(), run.settings.learning_rate, 0.9, fused=True)
    losses = []
    for images, labels in islice(trainer.batches(), 4):
        optimizer.zero_grad()
        with torch.autocast(device, torch.bfloat16):
            loss = nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert [result.losses for result in run.results] == [tuple(losses)] * 2
