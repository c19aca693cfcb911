import gc
import weakref
from contextlib import closing
from textwrap import dedent

import pytest
import torch

from lanework.engine.analysis.figures import three_digits
from lanework.engine.analysis.script_training import training_summary
from lanework.engine.loops.train import module_finder, step_trace
from lanework.engine.loops.train import session as session_module
from lanework.engine.loops.train.script_replays import ScriptReplays
from lanework.engine.loops.train.session import TrainingSession
from lanework.engine.spec.settings import Settings

START = """
import copy, io, torch
from torch import nn

torch.manual_seed(0)
def mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.1), nn.Tanh(), nn.Linear(8, 4)).to(device)
def batch():
    return torch.randn(3, 4, device=device)
def fit(loss_of, optimizer, steps=16):
    for _ in range(steps):
        optimizer.zero_grad()
        loss_of(batch()).square().mean().backward()
        optimizer.step()
model = mlp()
optimizer = torch.optim.AdamW(model.parameters())
"""
# Each script, with how many of its forward passes need gradients.
SCRIPTS = {
    "plain": ("fit(model, optimizer)", 16),
    "exported and traced first": (
        """
        torch.export.export(model, (batch(),), strict=True)
        torch.jit.trace(model, batch(), check_trace=False)
        fit(model, optimizer)
        """,
        16,
    ),
    "forward called directly": ("fit(model.forward, optimizer)", 32),
    "slices": ("fit(lambda x: model[2:](model[:2](x)), optimizer)", 32),
    "loss module around the model": (
        """
        class Loss(nn.Module):
            def forward(self, network, x):
                return network(x) + network(x).sum().item()
        loss = Loss()
        fit(lambda x: loss(model, x), optimizer)
        """,
        32,
    ),
    "actor and critic": (
        """
        class Agent(nn.ModuleDict):
            def act(self, x):
                return self["actor"](x) * self["critic"](x)
        model = Agent({"actor": mlp(), "critic": mlp()})
        optimizer = torch.optim.Adam(model.parameters())
        with torch.no_grad():
            model.act(batch())
        fit(model.act, optimizer)
        """,
        32,
    ),
    "critic that steps three times": (
        """
        critic = mlp()
        critic_optimizer = torch.optim.SGD(critic.parameters(), 0.1, momentum=0.9)
        for _ in range(16):
            fit(critic, critic_optimizer, steps=3)
            fit(lambda x: critic(model(x)), optimizer, steps=1)
        """,
        80,
    ),
    "update by hand": (
        """
        del optimizer
        for _ in range(16):
            model.zero_grad()
            model(batch()).square().mean().backward()
            for weight in model.parameters():
                weight.data.add_(weight.grad, alpha=-0.1)
        """,
        16,
    ),
    "closure that once raises": (
        """
        def closure():
            optimizer.zero_grad()
            1 / (step - 1)
            model(batch()).square().mean().backward()
        for step in range(17):
            try:
                optimizer.step(closure)
            except ZeroDivisionError:
                pass
        """,
        16,
    ),
    "weights moved between two backward passes": (
        """
        for _ in range(12):
            model(batch()).square().mean().backward()
            model[0].weight.data.add_(0.01)
            fit(model, optimizer, steps=1)
        """,
        24,
    ),
    "lazy layer that is never called": (
        """
        model[0].spare = nn.LazyLinear(2)
        optimizer.add_param_group({"params": model[0].spare.parameters()})
        fit(model, optimizer)
        del model[0].spare
        """,
        16,
    ),
    "copy of a model with its optimizer": (
        """
        fit(model, optimizer)
        model, optimizer = copy.deepcopy((model, optimizer))
        fit(model, optimizer)
        """,
        32,
    ),
    "a second model": (
        """
        fit(model, optimizer)
        model = copy.deepcopy(model)
        fit(model, torch.optim.RMSprop(model.parameters()))
        """,
        32,
    ),
    "whole model saved": (
        """
        model = nn.LSTM(4, 4).to(device)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        fit(lambda x: model(x)[0], optimizer)
        torch.save(model, file := io.BytesIO())
        with torch.serialization.safe_globals([nn.LSTM]):
            model = torch.load(io.BytesIO(file.getvalue()))
        """,
        16,
    ),
    "resuming": (
        """
        fit(model, optimizer, steps=8)
        torch.save([model, optimizer.state_dict()], file := io.BytesIO())
        assert b"lanework" not in file.getvalue()
        fit(model, optimizer, steps=2)
        saved, state = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
        model.load_state_dict(saved.state_dict())
        optimizer.load_state_dict(state)
        fit(model, optimizer, steps=8)
        """,
        18,
    ),
}
BACKEND = """
graphs = []
def backend(graph, _):
    graphs.append(graph)
    return graph
"""
COMPILED = {
    "module": "model = torch.compile(model, backend=backend); fit(model, optimizer)",
    "in place": "model.compile(backend=backend); fit(model, optimizer)",
    "function": "fit(torch.compile(lambda x: model(x) + 1, backend=backend), optimizer)",
    "decorator": """
        class Net(nn.Sequential):
            @torch.compile(backend=backend)
            def forward(self, x):
                return self[0](x) + 1
        model = Net(model)
        fit(model, optimizer)
        """,
    "whole step": """
        @torch.compile(backend=backend)
        def step(x):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
        for _ in range(16):
            step(batch())
        """,
}


@pytest.fixture
def train(tmp_path, monkeypatch):
    """Run a script as it is, and under a session. Their weights must be equal, and the Run is returned."""
    monkeypatch.setenv("TEARDOWN_CUPTI", "0")  # Other tests in this process use the profiler.

    def call(body, device="cpu", schedule="branch-parallel", fuse=False, exact=True):
        (path := tmp_path / "train.py").write_text(START + BACKEND + dedent(body))
        code = compile(path.read_text(), str(path), "exec")
        torch.compiler.reset()
        exec(code, plain := {"device": device})
        torch.compiler.reset()
        settings = Settings.parse(network=str(path), schedules=(schedule,), fuse=fuse)
        with closing(TrainingSession(settings, ["--flag"])) as session:
            session.start()
            exec(code, trained := {"device": device})
            run = session.finish()
        tolerance = 0 if exact else 1e-2
        torch.testing.assert_close(trained["model"].state_dict(), plain["model"].state_dict(), rtol=0, atol=tolerance)
        return run, plain, trained

    return call


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script_trains_the_same_weights_with_its_modules_replayed(train, name):
    body, passes = SCRIPTS[name]
    run, *_ = train(body)
    assert run.training.passes == passes
    assert run.training.replayed_passes >= passes / 2, training_summary(run)


@pytest.mark.parametrize("steps", [9, 12, 13, 14, 16, 65, 70])
def test_a_new_model_is_found_at_once_after_a_trace_or_a_routine_watch(train, steps):
    run, *_ = train(f"""
        fit(model, optimizer, steps={steps})
        model, optimizer = copy.deepcopy((model, optimizer))
        fit(model, optimizer, steps=10)
    """)
    assert run.training.passes == steps + 10
    # A busy machine can make any step unusually slow. No other finding is allowed.
    assert [finding for finding in run.training.findings if "the step time leaves out" not in finding] == []


def test_a_model_that_joins_late_is_found_after_its_optimizers_first_step(train):
    run, *_ = train("""
        critic = mlp()
        critic_optimizer = torch.optim.Adam(critic.parameters())
        fit(model, optimizer, steps=80)
        fit(critic, critic_optimizer, steps=20)
    """)
    assert [part.calls for part in run.training.modules] == [80, 19] and run.training.modules[1].replays > 10


def test_weights_made_in_every_step_are_watched_ever_more_rarely(train, monkeypatch):
    watches = []
    stop = module_finder.ModuleFinder.stop
    monkeypatch.setattr(module_finder.ModuleFinder, "stop", lambda finder: watches.append(1) or stop(finder))
    run, *_ = train("""
        for _ in range(120):
            nn.Linear(1, 1)
            fit(model, optimizer, steps=1)
        fit(model := mlp(), torch.optim.Adam(model.parameters()), steps=30)
    """)
    assert len(watches) < 45 and run.training.modules[1].replays and "was not counted" in training_summary(run)


def test_the_run_has_both_step_times_and_the_scripts_timeline(train, device):
    run, *_ = train("fit(model, optimizer, steps=40)", device)
    before, after = run.results
    assert (before.schedule, after.schedule, run.training.steps) == ("eager", "branch-parallel", 40)
    labels = {(kernel.layer, kernel.phase) for kernel in after.timeline}
    assert labels >= {("Sequential", "forward"), ("Sequential", "backward"), ("(optimizer)", "update")}
    assert ("(not replayed)", "backward") in labels
    assert run.training.optimizers[0].replays > 20
    first_line, times, *_ = training_summary(run).splitlines()
    assert first_line.startswith(f"Replayed {run.training.replayed_passes} of 40 forward passes")
    assert f"{three_digits(before.step_ms)} ms (mean" in times and f"{three_digits(after.step_ms)} ms (mean" in times


def test_steps_and_models_are_still_counted_while_the_hooks_sleep(train, monkeypatch):
    monkeypatch.setattr(session_module, "_STEPS_TIMED_IN_A_ROW", 3)
    monkeypatch.setattr(session_module.ScriptReplays, "can_afford_setup", lambda _: True)
    body = """
        import time
        fit(model, optimizer, steps=40)
        time.sleep(0.2)
        fit(model, optimizer, steps=40)
        fit(mlp(), torch.optim.SGD(model.parameters()), steps=10)
    """
    run, *_ = train(body)
    assert (run.training.steps, run.training.passes, len(run.training.modules)) == (90, 90, 2)
    assert len(run.results[1].rounds_ms) < 10 and max(run.results[1].rounds_ms) < 200


def test_auto_trains_the_same_weights_around_the_scripts_own_hooks(train, device):
    body = """
        fit(model, optimizer, steps=1)
        optimizer.register_step_post_hook(lambda *_: model[0].weight.data.clamp_(-0.3, 0.3))
        fit(model, optimizer, steps=30)
    """
    run, *_ = train(body, device, schedule="auto")
    assert run.training.passes == 31 and "Lanework stopped" not in training_summary(run)
    assert len(run.result("eager").rounds_ms) > 1


def test_a_graph_break_is_named_by_its_line_and_costs_only_its_module(train):
    run, *_ = train("""
        class Net(nn.Sequential):
            def forward(self, x):
                return self[0](x[self[0](x)[:, 0] < 100])
        model = Net(model)
        fit(model, optimizer, steps=16)
    """)
    assert "return self[0](x[self[0](x)[:, 0] < 100])" in training_summary(run)
    assert any(part.replays for part in run.training.modules)


def test_a_call_of_which_no_part_can_be_replayed_is_one_pass_with_one_cause(train):
    run, *_ = train("""
        def penalty(x):
            return torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)[0]
        fit(penalty, optimizer, steps=30)
    """)
    assert 30 <= run.training.passes <= 32  # Each layer is watched once.
    assert training_summary(run).count("\nIn ") == 1


@pytest.mark.parametrize("form", COMPILED)
def test_compiled_code_runs_as_written_without_fuse(train, form):
    run, plain, trained = train(COMPILED[form])
    assert [graph.code for graph in trained["graphs"][:1]] == [graph.code for graph in plain["graphs"][:1]] != []
    assert len(trained["graphs"]) <= len(plain["graphs"])
    assert (run.training.replayed_passes, run.training.passes) == (0, 16)
    assert "With --fuse" in training_summary(run) and "backend=backend" in training_summary(run)


@pytest.mark.parametrize("form", COMPILED)
def test_fuse_stands_in_for_compile(train, form):
    run, _, trained = train(COMPILED[form], fuse=True, exact=form != "whole step")
    assert trained["graphs"] == [] and run.training.replayed_passes >= 6, training_summary(run)
    assert "--fuse stood in for the torch.compile at line" in training_summary(run)


def test_fuse_leaves_compiled_what_no_replay_covers(train):
    body = """
        teacher = torch.compile(mlp().requires_grad_(False), backend=backend)
        scale = torch.compile(lambda x: x * 2, backend=backend)
        fit(lambda x: scale(model(x) - teacher(x)), optimizer)
    """
    run, _, trained = train(body, fuse=True)
    assert len(trained["graphs"]) == 2 and run.training.replayed_passes >= 6


def test_a_failure_of_lanework_leaves_the_script_running(train, monkeypatch):
    monkeypatch.setattr(step_trace.StepTracer, "_start", lambda *_, **__: 1 / 0)
    run, *_ = train("fit(model, optimizer, steps=20)")
    assert "because Lanework failed with ZeroDivisionError" in training_summary(run)


def test_the_scripts_own_profiler_and_accelerate_come_first(train):
    run, *_ = train("""
        with torch.profiler.profile() as profiler:
            fit(model, optimizer, steps=16)
        assert len(profiler.events()) > 100
    """)
    assert run.results[1].timeline_note == "the script runs a profiler of its own"
    run, _, trained = train("""
        from lanework.engine import accelerate
        def step(x):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
        step = accelerate(step, optimizer=optimizer, schedule="serial")
        for _ in range(8):
            step(batch())
    """)
    assert trained["step"].replays >= 4 and "calls Lanework's accelerate() itself" in training_summary(run)


def test_hooks_and_the_profiler_do_not_stay_through_a_long_evaluation(train, monkeypatch):
    monkeypatch.setattr(module_finder, "_MAX_CALLS_WITHOUT_PASS", 20)
    monkeypatch.setattr(step_trace, "_MAX_SLOWDOWN", -1e9)
    run, *_ = train("""
        for _ in range(16):
            with torch.no_grad():
                for _ in range(5):
                    model(batch())
            assert not (torch.autograd.profiler._is_profiler_enabled or nn.modules.module._global_forward_hooks)
            fit(model, optimizer, steps=2)
    """)
    assert run.training.replayed_passes > 20


def test_short_lived_copies_of_a_model_get_no_more_set_up_than_replays_repay(train, monkeypatch):
    monkeypatch.setattr(ScriptReplays, "setup_s", 100.0)
    body = """
        fit(model, optimizer, steps=12)
        for _ in range(10):
            model = copy.deepcopy(model)
            fit(model, torch.optim.SGD(model.parameters(), 0.1), steps=4)
    """
    run, *_ = train(body, schedule="auto")
    assert len(run.training.modules) <= 3 and "was not counted" in training_summary(run)


def test_a_model_that_the_script_drops_is_freed():
    with closing(TrainingSession(Settings.parse(network="train.py", schedules=("serial",)), [])) as session:
        session.start()
        exec(START + "fit(model, optimizer)", script := {"device": "cpu"})
        weight = weakref.ref(script["model"][0].weight)
        script.clear()
        gc.collect()
        assert weight() is None
        assert session.finish().training.replayed_passes
