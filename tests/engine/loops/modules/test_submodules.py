"""A module that cannot be replayed leaves its calls to its submodules, and the script is never stopped."""

import gc
import random
import weakref

import pytest
import torch
from torch import nn

from lanework.engine import accelerate_module, replays_of
from lanework.engine.capture.passes import capturer, recording
from lanework.engine.compiler import entry_builder
from lanework.engine.compiler.passes import cache, entry, timings
from tests.gpu_memory import memory_cap
from tests.module_loops import WIDTH, assert_same_as_eager, block, mlp, plain_step, replayed_modules, train
from tests.simulated_gpu import with_simulated_gpu


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.value, self.gate = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return self.value(x) * self.gate(x).sigmoid() * x


class Outer(nn.Module):
    """Does something unreplayable between two submodules, whose argument it also uses itself."""

    def __init__(self, between):
        super().__init__()
        self.first, self.second, self.between = mlp(), Gated(), between
        self.calls, self.log = 0, []

    def forward(self, x):
        hidden = self.between(self, self.first(x))
        return self.second(hidden) + hidden


def counts(self, hidden):
    self.calls += 1
    return hidden / self.calls


def masks(self, hidden):
    return hidden + hidden[hidden > 0].mean()


def reads(self, hidden):
    return hidden / hidden.max().item()


def collects(self, hidden):
    self.log.append(hidden)
    return hidden


def prints(self, hidden):
    print("called")
    return hidden


def draws_in_python(self, hidden):
    return hidden * random.random()


def logs_gradients(self, hidden):
    hidden.register_hook(lambda gradient: self.log.append(1))
    return hidden


@pytest.mark.parametrize("between", [counts, masks, reads, collects, prints, draws_in_python, logs_gradients])
def test_submodules_take_over_from_a_module_with_a_graph_break(between, device, capsys):
    def make_model():
        random.seed(0)
        return nn.Sequential(nn.Linear(WIDTH, WIDTH), Outer(between))

    def step(model, x, number):
        output = model(x)
        logged = [item for item in model[1].log[-1:] if isinstance(item, torch.Tensor)]
        (output.square().mean() + sum(item.abs().mean() for item in logged)).backward()
        return len(model[1].log), len(capsys.readouterr().out)

    replays = assert_same_as_eager(make_model, step, device, steps=18)
    assert replayed_modules(replays) == {"0", "1.first", "1.second"}, replays.explain()
    assert any(line.path == __file__ for item in replays.reports()[0].graph_breaks for line in item.lines)


def test_a_value_that_changes_in_every_call_costs_only_its_module(device):
    def step(model, x, number):
        model.calls = number + 1
        plain_step(model, x, number)

    replays = assert_same_as_eager(lambda: Outer(lambda self, hidden: hidden / self.calls), step, device, steps=14)
    assert replayed_modules(replays) == {"first", "second"}
    assert "calls' changes from call to call" in replays.explain()


def test_state_that_first_changes_in_a_recorded_call_still_gets_its_gradient(device):
    def collects_late(self, hidden):
        return collects(self, hidden) if hidden.shape[0] == 5 else hidden

    def step(model, x, number):
        x.requires_grad_()
        output = model(x[:5] * 1 if number > 6 else x * 1)
        (output.square().mean() + sum(item.abs().mean() for item in model.log)).backward()
        model.log.clear()
        return x.grad

    assert_same_as_eager(lambda: Outer(collects_late), step, device, steps=12, exact=False)


def test_a_hook_that_logs_keeps_running(device):
    def make_model():
        model, calls = nn.Sequential(mlp(), block()), []
        model[0].register_forward_hook(lambda *_: calls.append(1))
        model.count = lambda: len(calls)
        return model

    replays = assert_same_as_eager(make_model, lambda *args: plain_step(*args) or args[0].count(), device)
    assert "1" in replayed_modules(replays)


class WithFeatures(nn.Sequential):
    def forward(self, x):
        features = self[0](x)
        return features, self[1](features)


def test_the_hook_of_a_parameter_without_a_gradient_is_not_called(device):
    def step(model, x, number):
        for parameter in model.parameters() if number == 0 else ():
            parameter.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
        model(x)[0].square().mean().backward()

    assert replayed_modules(assert_same_as_eager(lambda: WithFeatures(mlp(), block()), step, device)) == {"0"}


def test_the_gradient_of_an_output_that_feeds_another_is_complete(device):
    def step(model, x, number):
        features, output = model(x)
        features.retain_grad()
        output.square().mean().backward()
        return features.grad

    replays = assert_same_as_eager(lambda: WithFeatures(mlp(), block()), step, device)
    assert replayed_modules(replays) == {"0", "1"}


def test_the_gradient_of_features_that_a_hook_stores_can_be_taken(device):
    def make_model():
        model = nn.Sequential(mlp(), block())
        model[0].register_forward_hook(lambda module, _, output: setattr(module, "features", output))
        return model

    replays = assert_same_as_eager(
        make_model, lambda model, x, _: torch.autograd.grad(model(x).sum(), model[0].features), device
    )
    assert "from which another is computed" in replays.explain()


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (capturer, "WatchedForward"),
        (recording, "MaskRecorder"),
        (recording, "classify_reads"),
        (recording, "note_written_state"),
        (entry_builder, "compile_and_check"),
        (entry, "PassExecutor"),
        (cache, "Probe"),
    ],
)
def test_a_failure_of_laneworks_own_never_reaches_the_script(owner, name, monkeypatch):
    def fail(*args, **kwargs):
        raise KeyError("planted")

    monkeypatch.setattr(owner, name, fail)
    _, expected = train(mlp, accelerated=False)
    model, actual = train(mlp, accelerated=True)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert "planted" in replays_of(model).explain()


def test_the_modules_own_error_is_raised_at_every_stage_of_a_capture():
    def step(model, x, number):
        with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
            model(x[:, :3])
        plain_step(model, x, number)

    assert_same_as_eager(mlp, step)


@pytest.mark.parametrize(("replay_ms", "keeps_replaying"), [(0.5, True), (2.0, False)])
def test_auto_keeps_only_a_replay_that_is_faster(replay_ms, keeps_replaying, monkeypatch):
    result = timings.CallTimes(eager_ms=1.0, replay_ms=replay_ms)
    monkeypatch.setattr(timings, "CallTimes", lambda *_: result)
    replays = assert_same_as_eager(lambda: nn.Sequential(mlp(), block()), schedule="auto", steps=20)
    assert (replays.replays == 13) is keeps_replaying, replays.explain()
    assert ("no faster" in replays.explain()) is not keeps_replaying


def test_auto_does_not_capture_a_single_layer(monkeypatch):
    monkeypatch.setattr(cache, "_MIN_HOST_MS", 1000)  # However busy this machine is.
    assert "too few operations" in assert_same_as_eager(lambda: nn.Linear(WIDTH, 2), schedule="auto").explain()


def test_an_audit_finds_what_no_guard_sees(monkeypatch):
    monkeypatch.setattr(entry.AuditClock, "is_due", lambda clock, entry_count: clock.replays >= 2)
    replays = assert_same_as_eager(mlp)
    assert "being audited" in replays.explain() and not replays.reports()[0].graph_breaks

    model, _ = train(mlp, accelerated=True, steps=7)
    monkeypatch.setattr(type(replays_of(model).entries[0].specialization.guards), "hold", lambda guards: True)
    monkeypatch.setattr(type(replays_of(model).entries[0].specialization.guards), "changed", lambda guards: iter(()))
    model[3].p = 0.5
    plain_step(model, torch.randn(6, WIDTH), 0)
    assert "an audit found" in replays_of(model).explain()


def test_a_model_that_the_script_drops_is_freed(device):
    model, _ = train(mlp, device=device, accelerated=True)
    replays, weight = replays_of(model), weakref.ref(model[0].weight)
    del model
    gc.collect()
    assert weight() is None and replays.reports()[0].replays == 5


def test_distributed_data_parallel_gets_every_gradient(device, tmp_path):
    def make_model():
        return nn.parallel.DistributedDataParallel(mlp().to(device), gradient_as_bucket_view=True)

    def step(model, x, number):
        with model.no_sync():
            plain_step(model, x + 1, number)
        plain_step(model, x, number)

    backend = "nccl" if device == "cuda" else "gloo"
    torch.distributed.init_process_group(backend, f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        assert replayed_modules(assert_same_as_eager(make_model, step, device)) == {"module"}
    finally:
        torch.distributed.destroy_process_group()


@with_simulated_gpu
def test_both_passes_fuse(device):
    def normed(*arguments):
        return nn.Conv2d(*arguments, bias=False), nn.BatchNorm2d(arguments[1]), nn.ReLU(True)

    def make_model():
        """Inductor gets the first BatchNorm, and Lanework's own kernel the second."""
        return nn.Sequential(nn.Unflatten(1, (2, 2, 2)), *normed(2, 4, 1), *normed(4, WIDTH, 2), nn.Flatten(), Gated())

    def step(model, x, number):
        (model(x) * model(x + 1).tanh()).mean().backward()

    replays = assert_same_as_eager(make_model, step, device, exact=False, fuse=True, steps=6)
    assert replays.replays and replays.reports()[0].is_fused, replays.explain()


def test_calls_of_another_size_that_get_no_backward_pass_do_not_hold_up_the_capture(device):
    def step(model, x, number):
        model(x[:2])
        plain_step(model, x, number)

    assert assert_same_as_eager(mlp, step, device, steps=12).replays >= 4


@pytest.mark.gpu
@pytest.mark.parametrize("fuse", [False, True])
def test_the_dropout_of_a_cudnn_rnn_is_replayed_until_it_is_seeded_again(fuse):
    def step(model, x, number):
        if number == 8:
            torch.manual_seed(1)
        model(x[:, None])[0].square().mean().backward()

    def make_model():
        return nn.LSTM(WIDTH, WIDTH, 2, dropout=0.3)

    assert assert_same_as_eager(make_model, step, "cuda", exact=not fuse, fuse=fuse, steps=18).replays >= 4


@pytest.mark.gpu
@pytest.mark.parametrize("optimizer_class", [torch.optim.AdamW, torch.optim.RMSprop])
@pytest.mark.parametrize(("share", "replays"), [(0.75, False), (0.25, True)])
def test_a_script_that_fits_the_gpu_still_fits(optimizer_class, share, replays):
    def script(accelerated):
        model = nn.Sequential(*(nn.Sequential(nn.Linear(2048, 2048), nn.GELU()) for _ in range(8))).cuda()
        optimizer = optimizer_class(model.parameters(), 1e-5)
        if accelerated:
            accelerate_module(model, optimizer, schedule="serial")
        for _ in range(9):
            optimizer.zero_grad()
            model(torch.randn(4096, 2048, device="cuda")).square().mean().backward()
            optimizer.step()
        with torch.no_grad():
            model(torch.randn(3 * 4096, 2048, device="cuda"))
        return replays_of(model) if accelerated else None

    with memory_cap(2**33):
        torch.cuda.reset_peak_memory_stats()
        others_bytes = torch.cuda.memory_allocated()
        script(accelerated=False)
    with memory_cap((torch.cuda.max_memory_allocated() - others_bytes) / share):
        torch.cuda.reset_peak_memory_stats()
        outcome = script(accelerated=True)
    assert outcome.replays if replays else "too little GPU memory" in outcome.explain(), outcome.explain()


def test_packed_sequences_of_new_lengths_are_a_graph_break_at_once():
    def step(model, x, number):
        packed = nn.utils.rnn.pack_sequence([x.repeat(number + 1, 1), x])
        model(packed)[0].data.sum().backward()

    (report,) = assert_same_as_eager(lambda: nn.GRU(WIDTH, WIDTH), step, steps=3).reports()
    assert report.eager_reasons == {"it has a graph break": 3}
    assert "packed sequences" in report.graph_breaks[0].cause


def test_shapes_that_never_repeat_are_named_as_the_reason():
    def step(model, x, number):
        model(x.repeat(number + 1, 1)).sum().backward()

    assert "4 ran eagerly, because its arguments had shapes" in assert_same_as_eager(block, step, steps=12).explain()


class Masked(nn.Sequential):
    def forward(self, x, ids):
        hidden = self[0](x)
        return self[1](hidden[ids[:, 0] > 0]).sum() + hidden[ids > 0].square().mean() + hidden[:, ids[0] > 0].mean()


def test_a_mask_that_keeps_its_count_is_replayed_with_its_current_positions(device):
    def step(model, x, number):
        ids = torch.ones(6, WIDTH, device=device)
        ids[1 + number % 5, 0] = ids[0, 1 + number % 7] = 0
        model(x, ids).backward()

    assert replayed_modules(assert_same_as_eager(lambda: Masked(mlp(), block()), step, device)) == {""}


@pytest.mark.parametrize("first_step", [0, 8])
def test_a_mask_whose_count_varies_soon_becomes_a_graph_break(first_step, device):
    def step(model, x, number):
        ids = torch.ones(6, WIDTH, device=device)
        ids[1, 1 : 1 + max(number - first_step, 0) % 7] = 0
        model(x, ids).backward()

    replays = assert_same_as_eager(lambda: Masked(mlp(), block()), step, device, steps=first_step + 12)
    assert {"0", "1"} <= replayed_modules(replays)
    assert "Keep the shape fixed" in replays.reports()[0].graph_breaks[0].cause
