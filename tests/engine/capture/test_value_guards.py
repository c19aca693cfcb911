"""Values that Python reads from the batch: each value gets its own replay, and never another value's."""

import re

import pytest
import torch
from torch import nn

from lanework.engine import RunError, Settings, Workload, accelerate, run_experiment
from lanework.engine.analysis.diagnosis import diagnose
from lanework.engine.capture import capturer
from lanework.engine.capture.from_batches import capture_on_batches
from lanework.engine.errors import UnreplayableError
from tests.training import Net, compile_for, compile_program, make_trainer


def workload(forward, rare_every=7):
    """The second input is 1 for most samples."""
    torch.manual_seed(0)
    marks = (torch.arange(60) % rare_every > 0).float()[:, None]
    model = Net(forward, inner=nn.Linear(4, 4), drop=nn.Dropout(0.2), out=nn.Linear(4, 3))
    return Workload(model, data=(torch.randn(60, 4), marks, torch.arange(60) % 3))


def run(work, device, **changes):
    values = {"batch": 4, "steps": 12, "device": device, "profile": False, "schedules": ("eager", "branch-parallel")}
    return run_experiment(work, Settings.parse(network="test", **values | changes))


def branches(m, x, marks):
    return m.out(m.drop(m.inner(x)) if marks.bool().all() else x * marks)


def counts(m, x, marks):
    return m.out(m.inner(x) * (1 + marks.sum().item()))


def lists(m, x, marks):
    return m.out(m.inner(x) * (1 + sum(marks[:2, 0].tolist()) + marks[2].cpu().numpy().item()))


def reads_again(m, x, marks):
    """The second guard would index out of range, if it were computed after the first had failed."""
    if marks.all():
        return m.out(m.inner(x)) * torch.ones(1, device=x.device)[(1 - marks).sum().long()[None]].item()
    return m.out(x)


@pytest.mark.parametrize(
    ("forward", "changes"),
    [
        (branches, {"profile": True}),
        (branches, {"accumulate": 2, "schedules": ("eager", "pipelined")}),
        (counts, {}),
        (lists, {"steps": 6}),
        (reads_again, {}),
    ],
)
def test_every_step_is_eager_s_whatever_the_value(forward, changes, device):
    done = run(workload(forward), device, **changes)
    assert done.status == "complete", done.error
    eager, *replayed = done.results
    assert sum(note.startswith("Python reads the batch") for note in done.notes) == 1
    for result in replayed:
        assert result.losses == pytest.approx(eager.losses, rel=1e-5) and result.check.passed
        assert bool(result.timeline) == done.settings.profile


def test_a_replay_refuses_a_batch_with_another_value_and_changes_nothing(device):
    trainer, settings = make_trainer(workload(branches, rare_every=30), device, batch=4)
    compiled = compile_program(trainer, "serial", settings)
    with compiled.start() as executor:
        trainer.load(next(compiled.program.batches()))
        executor.step()
        trainer.inputs[1][0] = 0
        before = {key: tensor.clone() for key, tensor in trainer.state().items()}
        with pytest.raises(RunError, match="other values"):
            executor.step()
    torch.testing.assert_close(trainer.state(), before, rtol=0, atol=0)


def test_a_rare_value_gets_a_replay_of_its_own_during_training(device):
    done = run(workload(branches), device, schedules=("eager",), steps=40)
    assert done.baseline.losses == pytest.approx(done.results[0].losses, rel=1e-5)
    timed, other, eager = map(int, re.findall(r"(\d+) (?:used|ran)", done.notes[0]))
    assert timed + other + eager == 40 and timed > other > 0 and eager == 2


def test_values_beyond_the_limit_run_eagerly(monkeypatch):
    trainer, _ = make_trainer(workload(counts, rare_every=2), "cpu", batch=4)
    step = accelerate(trainer.train_step, optimizer=trainer.turns[0].optimizer, schedule="serial")
    monkeypatch.setattr(capturer, "MAX_VALUE_COMBINATIONS", 2)
    x, _, labels = trainer.inputs
    for total in (0, 0, 0, 1, 2, 3, 3, 3, 3, 0):
        step(x, (torch.arange(4) < total).float()[:, None], labels)
    assert step.explain().startswith("1 of 10 calls") and "4 ran eagerly, because Python read another" in step.explain()


def test_the_commonest_value_is_the_one_that_is_timed():
    """The first batches all take the rare path."""
    trainer, _ = make_trainer(workload(branches), "cpu", batch=4)
    x, marks, labels = trainer.inputs
    batches = [(x, torch.full_like(marks, float(number >= 5)), labels) for number in range(24)]
    program = capture_on_batches(trainer.step_function(), lambda: iter(batches)).program
    assert program.reads.values == ("True",) and all(batch[1].all() for batch in program.context.sample_batches)


@pytest.mark.parametrize(
    ("forward", "cause"),
    [
        (lambda m, x, marks: m.out(x / x.abs().sum().item()), "more than 16 values"),
        (lambda m, x, marks: m.out(x if marks.all() and m.out(x).sum() < 1e9 else -x), "change from step to step"),
        (lambda m, x, marks: m.out(x if m.drop(marks).sum() < 1e9 else -x), "change from step to step"),
        (lambda m, x, marks: m.out(x if marks.add_(1).sum() > 0 else -x), "change from step to step"),
        (lambda m, x, marks: m.out(x + x[marks[:, 0] > 0].sum()), "shape depends on values"),
    ],
)
def test_what_the_batch_alone_does_not_decide_stays_refused(forward, cause):
    trainer, settings = make_trainer(workload(forward, rare_every=60), "cpu", batch=4)
    with pytest.raises(UnreplayableError, match=cause) as refusal:
        compile_for(trainer, "serial", settings)
    assert {graph_break.lines[0].path for graph_break in refusal.value.graph_breaks} == {__file__}


def routed(m, x, marks):
    hidden = m.inner(x)
    chosen = (hidden[:, 0] > 0).nonzero()[:, 0]
    return m.out(hidden.index_add(0, chosen, m.inner(hidden[chosen])))


def test_routed_experts_get_eager_s_timeline_a_diagnosis_and_the_blocking_line(device):
    done = run(workload(routed), device, schedules=("pipelined",), profile=True)
    (eager,) = done.results
    assert done.status == "failed" and "chosen = (hidden[:, 0] > 0).nonzero()" in done.error
    assert {("inner", "forward"), ("out", "backward")} <= {(kernel.layer, kernel.phase) for kernel in eager.timeline}
    titles = [finding.title for finding in diagnose(done)]
    assert any(title.startswith("Eager keeps the") for title in titles)
    assert ("Python waits for the GPU" in titles) == (device == "cuda")
