"""`accelerate` against the same function, called as it is on a twin of the model."""

import copy
import csv
import io
import json
import random
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.optim import lr_scheduler

from lanework.engine import InputError, RunError, accelerate, load_run
from lanework.engine.analysis.speedup import matched_share
from lanework.workbench import store
from lanework.workbench.reports import RUN_FORMATS
from tests.training import SHAPE, Net, conv, head

pytestmark = pytest.mark.usefixtures("repeatable_kernels")

OPTIMIZERS = {
    "sgd": lambda parameters: torch.optim.SGD(parameters, 0.05, 0.9, weight_decay=0.01, nesterov=True),
    "adamw": lambda parameters: torch.optim.AdamW(parameters, 0.01),
    "fused adam": lambda parameters: torch.optim.Adam(parameters, 0.01, fused=True),
}


def program(device, optimizer="sgd"):
    torch.manual_seed(0)
    model = Net(
        lambda m, x: m.head(m.drop(m.left(y := m.norm(m.stem(x))).relu() + m.right(y))),
        stem=conv(2),
        norm=nn.BatchNorm2d(4),
        left=conv(),
        right=conv(size=1),
        drop=nn.Dropout(0.2),
        head=head(),
    ).to(device)
    own = OPTIMIZERS[optimizer](model.parameters())
    schedule = lr_scheduler.OneCycleLR(own, 0.05, total_steps=40)
    return SimpleNamespace(model=model, optimizer=own, scheduler=schedule, weight=1.0)


def usual(p):
    def step(images, labels):
        p.optimizer.zero_grad()
        scores = p.model(images)
        loss = p.weight * functional.cross_entropy(scores, labels)
        loss.backward()
        norm = nn.utils.clip_grad_norm_(p.model.parameters(), 0.5)
        p.optimizer.step()
        return {"loss": loss.detach(), "more": (scores.detach(), norm)}

    return step


def batch(number, device, size=8):
    generator = torch.Generator().manual_seed(number)
    return torch.randn(size, *SHAPE, generator=generator).to(device), torch.randint(3, (size,), generator=generator).to(
        device
    )


def assert_alike(device, make_step=usual, between=None, optimizer="sgd", sizes=(8,) * 8, data_on=None, **options):
    """Gives the wrapped step, and how many of its calls ran the model's own Python."""
    outcomes = []
    for wrap in (False, True):
        p, calls, results = program(device, optimizer), [], []
        p.model.register_forward_hook(lambda *_, calls=calls: calls.append(1) if torch.is_grad_enabled() else None)
        step = make_step(p)
        if wrap:
            step = accelerate(step, optimizer=p.optimizer, **{"schedule": "branch-parallel"} | options)
        for number, size in enumerate(sizes):
            results.append(step(*batch(number, data_on or device, size)))
            if between:
                between(p, number)
        gradients = [parameter.grad for parameter in p.model.parameters()]
        outcomes.append(
            (results, p.model.state_dict(), p.optimizer.state_dict()["state"], gradients, torch.rand(3, device=device))
        )
    torch.testing.assert_close(outcomes[1], outcomes[0], rtol=0, atol=0)
    return step, len(calls)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_it_follows_a_scheduler_clips_and_takes_no_extra_step(device, optimizer):
    _, calls = assert_alike(device, between=lambda p, _: p.scheduler.step(), optimizer=optimizer)
    assert calls == 3


def test_auto_chooses_a_whole_batch_schedule(device):
    step, calls = assert_alike(device, schedule="auto", budget_s=0.3)
    assert calls == 3 and "pipelined" not in step.schedule and step.schedule != "auto"


@pytest.mark.gpu
def test_it_works_with_cudnn_benchmark():
    """cuDNN times a convolution once on each thread, and must not first meet one inside a capture."""
    losses = []
    with torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=False):
        for wrap in (False, True):
            p = program("cuda")
            step = accelerate(usual(p), optimizer=p.optimizer, schedule="branch-parallel") if wrap else usual(p)
            losses.append([step(*batch(number, "cuda", 13))["loss"].item() for number in range(8)])
    assert step.schedule == "branch-parallel" and losses[1] == pytest.approx(losses[0], rel=1e-4)


def test_an_odd_last_batch_gets_a_replay_after_two_epochs(device):
    assert assert_alike(device, sizes=(8, 8, 8, 8, 3) * 4)[1] == 3 + 2


def test_evaluation_and_checkpoints_between_steps(device):
    def between(p, number):
        p.model.eval()
        with torch.no_grad():
            p.model(batch(99, device, 5)[0])
        p.model.train()
        if number == 3:
            p.saved = copy.deepcopy((p.model.state_dict(), p.optimizer.state_dict()))
        if number == 5:
            p.model.load_state_dict(p.saved[0])
            p.optimizer.load_state_dict(p.saved[1])

    assert assert_alike(device, between=between, optimizer="adamw")[1] == 3


@pytest.mark.parametrize(
    "change",
    [
        lambda p: setattr(p, "weight", 0.5),
        lambda p: setattr(p.model.drop, "p", 0.6),
        lambda p: p.model.norm.eval(),
        lambda p: p.model.stem.requires_grad_(False),
        lambda p: setattr(p.model.left.weight, "data", p.model.left.weight.data * 2),
    ],
)
def test_a_change_between_calls_is_recorded_anew(device, change):
    assert assert_alike(device, between=lambda p, number: number == 3 and change(p), sizes=(8,) * 9)[1] == 6


@pytest.mark.parametrize("set_to_none", [True, False])
def test_work_after_the_update_and_a_scheduler_inside_the_step(device, set_to_none):
    def make_step(p):
        average = p.model.left.weight.detach().clone()

        def step(images, labels):
            with torch.autocast(device, torch.bfloat16):
                loss = functional.cross_entropy(p.model(images.to(device)), labels.to(device))
            loss.backward()
            p.optimizer.step()
            p.scheduler.step()
            size = p.model.left.weight.grad.norm()
            p.optimizer.zero_grad(set_to_none)
            average.lerp_(p.model.left.weight.detach(), 0.1)
            return loss.detach() * 2, size, average.clone()

        return step

    assert assert_alike(device, make_step, data_on="cpu")[1] == 3


def test_a_step_that_changes_its_argument_changes_the_caller_s(device):
    p = program(device)
    inner = usual(p)
    step = accelerate(lambda images, labels: inner(images.mul_(2), labels), optimizer=p.optimizer, schedule="serial")
    for number in range(5):
        images, labels = batch(number, device)
        step(images, labels)
        assert torch.equal(images, 2 * batch(number, device)[0])


def by_hand(p, loss):
    p.optimizer.param_groups[0]["lr"] *= 0.9


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        (lambda p, loss: loss.item(), r"\.item\(\).*outside the step"),
        (lambda p, loss: random.random(), "random"),
        (lambda p, loss: p.log.append(loss.detach()), "changes 'p.log'"),
        (lambda p, loss: setattr(p, "weight", p.weight + 1), "changes 'p.weight'"),
        (lambda p, loss: p.optimizer.step(lambda: loss), "closure"),
        (lambda p, loss: 0.5, "returns a float"),
        (by_hand, "by hand"),
    ],
)
def test_what_cannot_be_replayed_is_named(device, extra, cause):
    p = program(device)
    p.log, inner = [], usual(p)
    step = accelerate(lambda *given: extra(p, inner(*given)["loss"]), optimizer=p.optimizer)
    with pytest.raises(RunError, match=cause):
        for number in range(3):
            step(*batch(number, device))


def test_an_opaque_argument_is_refused():
    p = program("cpu")
    step = accelerate(usual(p), optimizer=p.optimizer)
    with pytest.raises(RunError, match="an argument is a SimpleNamespace"):
        step(p, None)


def test_a_value_that_changes_on_every_call_gets_a_warning_and_right_results():
    with pytest.warns(UserWarning, match="'p.weight' changes from call to call"):
        assert assert_alike("cpu", between=lambda p, n: setattr(p, "weight", 1 / (n + 2)), sizes=(8,) * 20)[1] == 20


@pytest.mark.parametrize("schedule", ["pipelined", "batch-parallel", "eager", "auto+fused", "quick"])
def test_only_whole_batch_schedules_are_taken(schedule):
    with pytest.raises(InputError, match=schedule.partition("+")[0]):
        accelerate(print, optimizer=program("cpu").optimizer, schedule=schedule)


def test_it_saves_a_run_for_the_workbench_without_training(device):
    p = program(device)
    step = accelerate(usual(p), optimizer=p.optimizer, schedule="branch-parallel")
    with pytest.raises(RunError, match="no replay to measure yet"):
        step.save_run()
    losses = [step(*batch(number, device))["loss"].item() for number in range(5)]
    before = copy.deepcopy(p.model.state_dict())
    run = load_run(step.save_run())
    torch.testing.assert_close(p.model.state_dict(), before, rtol=0, atol=0)
    assert [entry.header.network for entry in store.saved_entries()] == ["step"]
    result = run.result("branch-parallel")
    assert result.losses == tuple(losses) and result.check.passed and result.speedup and matched_share(result) >= 0.99
    assert {"stem", "left", "head.1"} <= {kernel.layer for kernel in result.timeline}
    reports = {ending: form.write(run).decode() for ending, form in RUN_FORMATS.items()}
    rows = {row["schedule"]: row for row in csv.DictReader(io.StringIO(reports[".csv"]))}
    assert list(rows) == ["eager", "serial", "branch-parallel"]
    shown = [float(rows["branch-parallel"][column]) for column in ("step_ms", "speedup", "last_loss")]
    assert shown == [result.step_ms, result.speedup, losses[-1]]
    for report in (reports[".html"], reports[".md"]):
        assert "wrapped by Lanework" in report and f"{result.speedup:.2f}×" in report and "lanework run" not in report
    events = [event for event in json.loads(reports[".trace.json"])["traceEvents"] if event["ph"] == "X"]
    assert len(events) == sum(len(one.timeline) for one in run.results)
