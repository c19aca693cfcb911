import re
from pathlib import Path

import pytest
import torch

from lanework.engine.analysis.speedup import factors
from lanework.engine.errors import InputError
from tests.profiling import graph_break_lines

PLAIN = """
class Data:
    def __len__(self):
        return 12
    def __getitem__(self, index):
        time.sleep(0.001)
        return torch.randn(8) * random.random(), index % 4

print('starting')
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
for epoch in range(1000):
    for x, y in DataLoader(Data(), batch_size=4, shuffle=True):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x.to(device)), y.to(device))
        seen = loss.item()
        if not loss.isfinite():  # This is no graph break.
            continue
        (loss * scheduler.get_last_lr()[0]).backward()
        optimizer.step()
        scheduler.step()
raise AssertionError("it was not ended")
"""
NANO = """
data = np.random.rand(100, 8).astype(np.float32)
def get_batch():
    return torch.stack([torch.from_numpy(data[i]) for i in torch.randint(100, (4,))]).to(device)

x = get_batch()
for step in range(14):
    for group in optimizer.param_groups:
        group["lr"] = 0.01 / (step + 1)
    if step == 5:
        with torch.no_grad():
            model(get_batch())
    for micro in range(3):
        loss = model(x).square().mean() / 3
        x = get_batch()
        loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad(set_to_none=True)
    seen = loss.item()
sys.exit(0)
"""
CLOSURE_AND_TWO_OPTIMIZERS = """
head = nn.Linear(4, 1).to(device)
second = torch.optim.SGD(head.parameters(), lr=0.1, momentum=0.9)
def closure():
    optimizer.zero_grad()
    second.zero_grad()
    head(model(torch.randn(4, 8, device=device))).square().mean().backward()
for step in range(12):
    optimizer.step(closure=closure)
    second.step()
"""
SCALED = """
scaler = torch.amp.GradScaler(device, init_scale=8.0)
for step in range(12):
    optimizer.zero_grad()
    with torch.autocast(device, torch.float16):
        loss = model(torch.randn(4, 8, device=device)).float().square().mean()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
"""
LOOP = """
for step in range({steps}):
    optimizer.zero_grad()
    model(torch.randn(4, 8, device=device)).square().mean().backward()
    {more}
    optimizer.step()
"""


def test_a_plain_loop_is_checked_timed_and_ended(profile, device):
    run = profile(PLAIN, device, schedules=("eager", "branch-parallel"), fuse=True)
    assert run.error is None
    eager, serial, parallel = run.results
    assert serial.check.passed and parallel.check.passed and serial.check.reference == "the script's real step"
    assert 4 <= eager.data_wait_ms < eager.step_ms
    assert sum(run.script.split.model_dump().values()) == pytest.approx(eager.step_ms)
    assert (run.script.arguments, run.script.output) == ((device,), "starting")
    assert factors(run, parallel).launch == pytest.approx((eager.step_ms - eager.data_wait_ms) / serial.step_ms)
    assert {node.phase for node in serial.operations} == {"forward", "loss", "backward"}
    assert any("AdamW steps on the host" in note for note in run.notes)  # As under accelerate, since it may be skipped.
    assert graph_break_lines(run) == {"seen = loss.item()", "(loss * scheduler.get_last_lr()[0]).backward()"}
    assert parallel.fused if device == "cuda" else any("ran unfused" in note for note in run.notes)
    assert (run.settings.batch, run.workload.input_shapes) == (4, ((8,),))


def test_a_step_has_all_its_micro_batches_and_no_evaluation(profile, device):
    run = profile(NANO, device, schedules=("eager", "branch-parallel"), fuse=True)
    assert run.error is None and run.baseline.check.passed
    for result in run.results[1:]:  # The update is the one that accelerate would record.
        updates = {node.name for node in result.operations if node.phase == "update"}
        assert updates == {"adam_update" if device == "cuda" else "adam_step"}
    assert sum(node.name == "addmm" and node.layer == "0" for node in run.baseline.operations) == 3
    assert run.settings.batch == 12 and run.result("eager").data_wait_ms is None
    assert "seen = loss.item()" in graph_break_lines(run)


def test_a_closure_keeps_its_layers_and_a_step_has_every_optimizer(profile, device):
    run = profile(CLOSURE_AND_TWO_OPTIMIZERS, device)
    assert run.error is None
    assert sum(node.name == "addmm" and node.phase == "forward" for node in run.baseline.operations) == 3
    assert graph_break_lines(run) == {"optimizer.step(closure=closure)"}


@pytest.mark.parametrize("optimizer", ["RMSprop(model.parameters())", "LBFGS(model.parameters(), max_iter=2)"])
def test_other_optimizers_are_measured_too(profile, device, optimizer):
    body = f"""
optimizer, x = torch.optim.{optimizer}, torch.randn(4, 8, device=device)
def closure():
    optimizer.zero_grad()
    (loss := model(x).square().mean()).backward()
    return loss
for step in range(14):
    optimizer.step(closure)
"""
    run = profile(body, device)
    assert run.error is None and run.baseline.check.passed


def test_a_step_with_a_loss_scaler_is_repeated(profile, device):
    run = profile(SCALED, device)
    assert run.error is None and run.settings.precision == "fp16"
    assert not graph_break_lines(run)


@pytest.mark.parametrize("steps", [12, 40])
def test_train_is_predicted_from_a_trial_if_the_script_lasts(profile, device, steps):
    run = profile(LOOP.format(steps=steps, more=""), device, try_train=True)
    assert run.error is None and run.baseline.check.passed
    assert bool(run.script.train.trial_steps) == (steps == 40)


def test_no_gain_is_predicted_where_nothing_is_replayed(profile):
    run = profile("model = model[0]\n" + LOOP.format(steps=40, more=""), try_train=True)
    assert not run.script.train.has_replays and run.script.train.step_ms == run.result("eager").step_ms


def test_a_recording_that_misses_part_of_the_step_is_not_timed(profile):
    run = profile(LOOP.format(steps=12, more="model[0].weight.grad.numpy()[:] *= 2"))
    assert run.status == "failed" and "differs from the script's real step" in run.error
    assert [result.schedule for result in run.results] == ["eager"]
    assert graph_break_lines(run) == {"model[0].weight.grad.numpy()[:] *= 2"}


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("", "ended without stepping"),
        ("sys.exit(3)", "train.py exited with status 3.$"),
        ("sys.exit('no data')", "train.py exited: no data$"),
        ("import argparse; argparse.ArgumentParser().parse_args()", "(?s)status 2.*unrecognized arguments: cpu"),
        ("print('\\x1b[1m10%\\r99%'); 1 / 0", "(?s)ZeroDivisionError.*Its output ended with:\n  99%$"),
        (LOOP.format(steps=5, more=""), "ended too soon, after optimizer step 5. Let it take at least 12"),
        (LOOP.format(steps=9, more="1 / (5 - step)"), r"(?s)failed: ZeroDivisionError.*line \d+: 1 / \(5 - step\)"),
    ],
)
def test_a_script_that_gives_nothing_to_measure_is_explained(profile, body, message):
    backward = torch.autograd.backward
    with pytest.raises(InputError, match=message):
        profile(body)
    assert torch.autograd.backward is backward


def test_the_walk_in_the_docs(profile):
    page = (Path(__file__).parents[4] / "docs/profile.md").read_text()
    script, new_loop = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert graph_break_lines(profile(script, start="")) == {"total += loss.item()"}
    plain, faster = {}, {}
    exec(script, plain)
    exec(script[: script.index("for inputs")] + new_loop, faster)
    assert faster["train_step"].schedule == "branch-parallel"
    assert faster["total"] == pytest.approx(plain["total"], rel=1e-5)
