"""The zoo suite. Most tests give it made-up outcomes in place of worker processes."""

import re
import time
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from lanework.engine import InputError
from lanework.engine.analysis.kernel_times import totals_by_name
from lanework.engine.device.torch_private import watching_host_only_compiles
from lanework.engine.runs.run import COMPILED_IN_GRAPH, REDUCE_OVERHEAD
from lanework.workbench.bench import run_bench
from lanework.workbench.bench.zoo import results, suite
from lanework.workbench.bench.zoo.catalogue import GROUPS, NETWORKS, TINY_MEMBERS, Family, Group, select_networks
from lanework.workbench.bench.zoo.networks.sequences import linear_scan
from lanework.workbench.bench.zoo.process_pool import Death, EndedJob, PoolLimits
from lanework.workbench.bench.zoo.results import COMPILED, FailureKind, Machine, Trial, TrialFailure, TrialFigures
from lanework.workbench.bench.zoo.turns import JobState, Turns
from lanework.workbench.bench.zoo.worker import measure_trial
from lanework.workbench.store import recorded_run

FUSED = "auto+fused"
CARD = Machine(device="A card", is_gpu=True, versions={"torch": "2.11"})


def figures(step_ms, **others):
    values = {"setup_s": 1.0, "setup_s_by_activity": {}, "first_loss": 2.0} | others
    return TrialFigures(step_ms=step_ms, **values)


@pytest.fixture
def zoo(monkeypatch, tmp_path, capsys):
    """Return a function that runs the suite. Lanework takes 2 ms and a baseline 3, but for the given outcomes."""

    def run(*names, outcomes=None, machine=CARD, name="zoo", **options):
        ran = []

        class Pool(list):
            submit = list.append

            def run(self, on_end):
                for job in self:
                    trial = job.function.trial
                    ran.append((trial.network.name, trial.method))
                    outcome = (outcomes or {}).get(ran[-1], figures(3.0 if trial.method in results.BASELINES else 2.0))
                    if outcome is KeyboardInterrupt:
                        raise outcome
                    on_end(EndedJob(job, outcome, most_neighbours=int(job.memory_gib < 80)))

        monkeypatch.setattr(suite, "ProcessPool", lambda limits: Pool())
        monkeypatch.setattr(suite, "_inspect_machine", lambda device: (machine, PoolLimits(4, 80)))
        status = run_bench(name, names, None, "auto", (), tmp_path, **options)
        return SimpleNamespace(status=status, ran=ran, text=re.sub(" +", " ", capsys.readouterr().out))

    return run


def test_the_catalogue_has_the_groups_and_a_tiny_member_of_each_family():
    assert [len(members) for members in GROUPS.values()] == [10, 8, 4, 10, 10] and len(NETWORKS) == 42
    assert [NETWORKS[TINY_MEMBERS[family]].family for family in Family] == list(Family)
    assert not set(select_networks(list(TINY_MEMBERS.values()))) & set(GROUPS[Group.SET_ASIDE])
    assert [item.name for item in select_networks(["s4", "state-space"])] == ["s4", "mamba"]


def test_the_summary_judges_each_group_against_its_target(zoo):
    result = zoo(
        "tuned", "full-size", "mamba", outcomes={("llama", FUSED): figures(3.0, notes=("A part is unfused.",))}
    )
    assert result.status == 0
    assert f"tuned, geometric mean missed 10 of 10 {1.5**0.9:.2f}× 1.60×" in result.text
    assert "full-size, geometric mean met 4 of 4 1.50× 1.35×" in result.text
    assert "set-aside, geometric mean incomplete 1 of 10 1.50× 1.30×" in result.text
    assert "worst: llama incomplete 15 of 42 1.00× 1.05×" in result.text
    assert "llama: A part is unfused." in result.text


def test_a_failure_is_shown_and_fails_its_group_and_is_tried_again_last(zoo):
    result = zoo("full-size", outcomes={("resnet50@256", FUSED): Death("Its process was ended by SIGSEGV.", "")})
    assert result.status == 1 and len(result.ran) == 8
    assert "full-size, geometric mean 1 failed 3 of 4" in result.text and "worst: resnet50@256" in result.text
    assert "resnet50@256: auto+fused failed. Its process was ended by SIGSEGV." in result.text
    assert zoo("full-size", "s4").ran == [("s4", FUSED), ("s4", COMPILED_IN_GRAPH), ("resnet50@256", FUSED)]


def test_running_out_of_memory_beside_others_gets_one_more_try_alone(zoo):
    result = zoo("s4", outcomes={("s4", FUSED): TrialFailure(kind=FailureKind.OUT_OF_MEMORY, message="No room.")})
    assert result.status == 1 and Counter(result.ran)["s4", FUSED] == 2


def test_a_cancelled_run_keeps_its_results_and_resumes(zoo):
    result = zoo("bert", "unet", outcomes={("unet", FUSED): KeyboardInterrupt})
    assert result.status == 130 and "Not run: unet." in result.text
    assert zoo("bert", "unet").ran == [("unet", FUSED), ("unet", COMPILED_IN_GRAPH)]


def test_a_baseline_is_kept_until_the_machine_or_the_network_changes(zoo, monkeypatch):
    both = [("gpt2", FUSED), ("gpt2", COMPILED_IN_GRAPH)]
    assert zoo("gpt2").ran == both and zoo("gpt2").ran == []
    own_kernels = zoo("gpt2", schedules="auto+own-kernels")
    assert own_kernels.ran == [("gpt2", "auto+own-kernels")] and "gpt2 met 1 of 1 1.50× 1.20×" in own_kernels.text
    monkeypatch.setattr(results, "_engine_digest", lambda: "changed")
    assert "The code has changed since these were measured: gpt2." in zoo(name="zoo-report").text
    assert zoo("gpt2").ran == zoo("gpt2", budget_s=15).ran == both[:1]
    assert zoo("gpt2", machine=CARD.model_copy(update={"versions": {"torch": "2.14"}})).ran == both
    monkeypatch.setitem(NETWORKS, "gpt2", replace(NETWORKS["gpt2"], batch=8))
    assert zoo("gpt2").ran == both


def test_a_networks_fingerprint_covers_the_modules_that_its_builder_imports():
    names = {path.name for path in results._with_relative_imports(results._ZOO / "networks" / "speech.py")}
    assert names == {"speech.py", "language.py", "task.py", "own_networks.py"}


def test_a_step_that_cannot_be_captured_gets_the_faster_of_the_other_baselines(zoo):
    uncapturable = TrialFailure(kind=FailureKind.UNCAPTURABLE, message="It reads a value.")
    outcomes = {("moe", COMPILED_IN_GRAPH): uncapturable, ("moe", COMPILED): figures(9.0)}
    assert "not run" in zoo("moe", outcomes=outcomes | {("moe", REDUCE_OVERHEAD): KeyboardInterrupt}).text
    result = zoo("moe", outcomes={("moe", REDUCE_OVERHEAD): figures(5.0)})
    assert result.status == 0 and result.ran == [("moe", REDUCE_OVERHEAD)]
    assert "5.00 2.00 2.50×" in result.text
    assert f"The baseline is {REDUCE_OVERHEAD}" in result.text and "It reads a value." in result.text


def test_the_report_compares_recorded_kernels_but_not_those_of_the_networks_set_aside(zoo):
    run = recorded_run("hf-gpt2-small-b4")
    timelines = {COMPILED_IN_GRAPH: run.baseline.timeline, FUSED: run.result("branch-parallel+fused").timeline}
    traced = {method: figures(1.0, kernels=totals_by_name(timeline)) for method, timeline in timelines.items()}
    zoo("gpt2", "gemma", outcomes={(name, method): traced[method] for name in ("gpt2", "gemma") for method in traced})
    text = zoo(name="zoo-report").text
    assert "gpt2: kernel time" in text and "gemma: kernel time" not in text
    assert re.search(rf"all .* {len(timelines[COMPILED_IN_GRAPH])} {len(timelines[FUSED])}\b", text)
    assert "multi_tensor_adam [optimizer]" in text
    assert "gemma: kernel time" in zoo("gemma", name="zoo-report").text


def test_bad_input_is_refused(zoo, tmp_path):
    with pytest.raises(InputError, match="Did you mean resnet50"):
        zoo("resnet5")
    with pytest.raises(InputError, match="has no results"):
        zoo(name="zoo-report")
    with pytest.raises(InputError, match="needs a GPU"):
        zoo(machine=CARD.model_copy(update={"is_gpu": False}), schedules="auto+own-kernels")
    (tmp_path / "zoo.json").write_text("[]")
    with pytest.raises(InputError, match="does not hold the zoo's results"):
        zoo("s4")
    assert (tmp_path / "zoo.json").read_text() == "[]"


def measure(method, device):
    """Run a real trial in this process. Return its outcome, and how many turns it took."""
    messages = []
    turns = Turns(SimpleNamespace(send=messages.append, recv=lambda: None), JobState())
    return measure_trial(Trial(NETWORKS["unet"], method, 0.1), device, turns, 2), len(messages) // 2


def test_a_trial_plans_and_is_timed_in_turns_of_its_own(monkeypatch):
    monkeypatch.setattr("lanework.workbench.bench.user_steps._ROUND_S", 0.001)
    started = time.perf_counter()
    outcome, turns = measure("branch-parallel", "cpu")
    assert outcome.schedule == "branch-parallel" and turns == 2
    assert 0 < outcome.setup_s_by_activity["planning"] < outcome.setup_s < time.perf_counter() - started
    failure, _ = measure("pipelined", "cpu")
    assert "whole batch" in failure.message and "Traceback" in failure.details


def test_compiling_counts_as_host_only_but_for_inductor_s_benchmarks(monkeypatch):
    from torch._inductor.runtime.benchmarking import benchmarker

    turns = Turns(None, state := JobState())
    seen = []
    monkeypatch.setattr(type(benchmarker), "benchmark_gpu", lambda *_: seen.append(state.is_host_only))

    def backend(graph, _):
        seen.append(state.is_host_only)
        benchmarker.benchmark_gpu(None)
        seen.append(state.is_host_only)
        return graph

    with watching_host_only_compiles(turns.set_host_only):
        torch.compile(lambda x: x + 1, backend=backend)(torch.ones(1))
    assert seen == [True, False, True] and not state.is_host_only


@pytest.mark.gpu
def test_both_sides_start_alike_and_are_traced():
    ours, theirs = (measure(method, "cuda")[0] for method in ("branch-parallel", COMPILED_IN_GRAPH))
    assert ours.first_loss == pytest.approx(theirs.first_loss, rel=0.02)
    assert ours.kernels and theirs.kernels


def test_the_parallel_scan_matches_the_recurrence():
    decays, inputs = torch.rand(2, 3, 16, 5)
    states = [inputs[:, 0]]
    for step in range(1, 16):
        states.append(decays[:, step] * states[-1] + inputs[:, step])
    torch.testing.assert_close(linear_scan(decays, inputs), torch.stack(states, 1))
