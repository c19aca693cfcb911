"""Loops as people write them: each is measured, or refused with its lines."""

import pytest

from lanework.engine.analysis.speedup import verdict
from lanework.engine.capture.program import Program
from lanework.engine.errors import InputError
from tests.profiling import graph_break_lines

GAN = """
generator, critic = nn.Linear(3, 8).to(device), nn.Sequential(nn.Linear(8, 1), nn.Sigmoid()).to(device)
for_generator, for_critic = (torch.optim.SGD(net.parameters(), 0.01) for net in (generator, critic))
loss_of = lambda x, label: nn.functional.binary_cross_entropy(critic(x), torch.full((6, 1), label, device=device))
for step in range(14):
    for _ in range(3):
        for_critic.zero_grad()
        loss_of(torch.randn(6, 8, device=device), 1.0).backward()
        loss_of(generator(torch.randn(6, 3, device=device)).detach(), 0.0).backward()
        for_critic.step()
    for_generator.zero_grad()
    loss_of(generator(torch.randn(6, 3, device=device)), 1.0).backward()
    for_generator.step()
"""
BY_HAND = {
    "through data": """
for step in range(12):
    model.zero_grad()
    model(torch.randn(4, 8, device=device)).square().mean().backward()
    for weight in model.parameters():
        weight.data.sub_(weight.grad, alpha=0.1)
""",
    "accumulating": """
for step in range(13):
    for micro in range(2):
        model(torch.randn(2, 8, device=device)).square().mean().backward()
    with torch.no_grad():
        for weight in model.parameters():
            weight -= 0.1 * weight.grad
            weight.grad.zero_()
""",
    "with autograd.grad": """
for step in range(12):
    gradients = torch.autograd.grad(model(torch.randn(4, 8, device=device)).square().mean(), list(model.parameters()))
    for weight, gradient in zip(model.parameters(), gradients):
        weight.data.sub_(gradient, alpha=0.1)
""",
}
LOOP = """
{before}
for step in range(16):
    optimizer.zero_grad()
    y = model(torch.randn({batch}, 8, device=device))
    {loss}
    loss.backward()
    optimizer.step()
{after}
"""


def loop(loss="loss = y.square().mean()", batch=4, before="", after=""):
    return LOOP.format(loss=loss, batch=batch, before=before, after=after)


def findings(run):
    return " ".join(run.script.findings)


def test_a_step_is_the_whole_cycle_of_updates(profile, device):
    run = profile(GAN, device, schedules=("eager", "intra-layer"), fuse=True)
    assert run.error is None and run.settings.batch == 6
    assert "a cycle of 4 updates" in findings(run) and "7 backward passes" in findings(run)
    assert "other optimizers (AdamW)" in findings(run)
    assert sum(node.name == "binary_cross_entropy" for node in run.baseline.operations) == 7


def test_a_script_that_keeps_making_optimizers_is_refused(profile):
    body = """
while True:
    optimizer = torch.optim.SGD([model[0].bias], 0.1)
    optimizer.step()
"""
    with pytest.raises(InputError, match="no steady cycle"):
        profile(body)


@pytest.mark.parametrize("style", BY_HAND)
def test_a_hand_written_update_is_measured(profile, device, style):
    run = profile("for _ in range(2):\n" + BY_HAND[style].replace("\n", "\n    "), device)
    assert run.error is None and run.baseline.check.passed and run.settings.batch == 4
    assert sum(node.name == "sub_" for node in run.baseline.operations) == 6
    (line,) = graph_break_lines(run)
    assert line.startswith("weight")


@pytest.mark.parametrize(
    "loss",
    [
        "loss = y[y > y.median()].square().mean()",
        "loss = y[torch.rand(4, device=device).argsort() < step % 3 + 1, 1:].square().mean()",
        "loss = y.flatten()[(y.flatten() > 0).nonzero()].sum()",
        "loss = y[:, torch.randint(4, (4,), device=device).unique()].square().mean()",
    ],
)
def test_shapes_that_depend_on_values_are_held_fixed(profile, device, loss):
    run = profile(loop(loss), device, schedules=("eager", "branch-parallel"))
    assert run.error is None and run.baseline.check.passed
    assert loss in graph_break_lines(run)


def test_augmentation_on_the_host_is_not_timed_as_the_devices_work(profile, device, monkeypatch):
    body = """
model.eval()  # On a CPU, dropout's masks are drawn together with the augmentation.
for step in range(16):
    images = torch.ones(4, 8) + torch.randn(4, 8)
    if torch.rand([]) < 2:
        images = images.flip(1)
    optimizer.zero_grad()
    model(images.to(device)).square().mean().backward()
    optimizer.step()
"""
    programs = []
    initialise = Program.__init__
    monkeypatch.setattr(Program, "__init__", lambda *args, **kw: programs.append(args[0]) or initialise(*args, **kw))
    run = profile(body, device)
    assert run.error is None and run.baseline.check.passed
    assert programs and not any(program.reads.draws for program in programs)


def test_packed_sequences_are_measured_or_refused_with_their_line(profile, device):
    body = """
rnn = nn.GRU(8, 3).to(device)
optimizer = torch.optim.SGD(rnn.parameters(), 0.1)
for lengths in [torch.randint(2, 6, (3,)) for _ in range(14)]:
    packed = nn.utils.rnn.pack_padded_sequence(torch.randn(5, 3, 8, device=device), lengths, enforce_sorted=False)
    rnn(packed)[1].sum().backward()
    optimizer.step()
"""
    run = profile(body, device)
    assert run.error is None if device == "cpu" else "pack_padded_sequence(" in run.error
    assert "should be a 1D CPU" not in (run.error or "")
    assert any("pack_padded_sequence" in line for line in graph_break_lines(run))


@pytest.mark.parametrize(
    ("before", "loss"),
    [
        ("links = torch.eye(4, device=device).to_sparse()", "loss = torch.sparse.mm(links, y).sum()"),
        (
            "table = nn.Embedding(4, 4, sparse=True).to(device); optimizer = torch.optim.SGD(table.parameters(), 0.1)",
            "loss = (y * table(torch.arange(4, device=device))).sum()",
        ),
    ],
)
def test_work_that_cannot_be_recorded_is_refused_and_not_left_out_of_the_times(profile, device, before, loss):
    run = profile(loop(loss, before=before), device)
    assert [result.schedule for result in run.results] == ["eager"]
    assert "sparse" in run.error and "train.py, line" in run.error


def test_ctc_lengths_may_stay_on_the_cpu(profile, device):
    before = "text, lengths = torch.ones(2, 1, dtype=torch.long, device=device), torch.tensor([2, 2])"
    loss = "loss = nn.functional.ctc_loss(y.view(2, 2, 4).log_softmax(2), text, lengths, lengths - 1)"
    run = profile(loop(loss, before=before), device)
    assert run.error is None or loss in run.error


def test_what_the_script_later_does_to_the_steps_tensors_is_undone(profile, device):
    after = "rows.fill_(99); model.double(); optimizer.state.clear()"
    run = profile(loop("loss = y[rows].sum()", before="rows = torch.arange(2, device=device)", after=after), device)
    assert run.error is None and run.baseline.check.passed


@pytest.mark.filterwarnings("ignore:.*not writable")
def test_data_in_a_read_only_file_is_not_written(profile, tmp_path):
    path = str(tmp_path / "targets.npy")
    before = f"np.save({path!r}, np.ones(4, 'float32')); targets = torch.from_numpy(np.load({path!r}, mmap_mode='r'))"
    assert profile(loop("loss = (y - targets).square().mean()", before=before)).error is None


def test_varying_shapes_are_reported(profile):
    assert "shape varies" not in findings(profile(loop()))
    run = profile(loop(batch="2 + step % 3"))
    assert "had 3 different shapes" in findings(run) and not graph_break_lines(run)


def test_acting_in_an_environment_is_not_the_batch(profile):
    acting = "model.eval(); model(torch.randn(1, 8)).detach(); model.train(); optimizer.zero_grad()"
    run = profile(loop(batch=5).replace("optimizer.zero_grad()", acting))
    assert run.settings.batch == 5 and not run.script.lines_to_change


def test_a_loop_inside_a_library_cannot_be_wrapped(profile, tmp_path):
    (packages := tmp_path / "site-packages").mkdir()
    (packages / "tiny_trainer.py").write_text("""
def step(model, optimizer, x):
    model(x).square().mean().backward()
    optimizer.step()
def fit(*args):
    for _ in range(12):
        step(*args)
""")
    start = f"import runpy; library = runpy.run_path({str(packages / 'tiny_trainer.py')!r})\n"
    fit = 'library["fit"](model, optimizer, torch.randn(4, 8))'
    assert graph_break_lines(profile(start + fit)) == {fit}
    assert not graph_break_lines(profile(f"{start}for _ in range(12): {fit.replace('fit', 'step')}"))


def test_time_may_be_the_first_dimension(profile):
    body = """
rnn = nn.LSTM(8, 3)
optimizer = torch.optim.SGD(rnn.parameters(), 0.1)
for step in range(12):
    rnn(torch.randn(5, 2, 8))[0].sum().backward()
    optimizer.step()
"""
    run = profile(body)
    assert (run.settings.batch, run.workload.input_shapes) == (2, ((5, 8),))


def test_the_verdict_compares_with_the_script(profile):
    run = profile(loop()).model_copy(update={"disturbed": False})

    def with_times(eager_ms, serial_ms):
        times = zip(run.results, (eager_ms, serial_ms), strict=True)
        return run.model_copy(update={"results": [result.model_copy(update={"step_ms": ms}) for result, ms in times]})

    faster = verdict(with_times(6.0, 2.0))
    assert faster == "serial runs the step 3.00× as fast: 2.00 ms per step against the script's 6.00 ms."
    assert verdict(with_times(2.0, 6.0)).startswith("No schedule is clearly faster")


def test_random_branches_are_no_graph_break(profile, device):
    run = profile(
        loop("loss = (y.sin() if torch.rand([]) < 0.5 else y + torch.randn(y.shape).to(device)).mean()"), device
    )
    assert run.error is None and run.baseline.check.passed and not graph_break_lines(run)
