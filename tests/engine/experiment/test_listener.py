import pytest
import torch
from torch import nn

from lanework.engine import Settings, Workload, run_experiment
from lanework.engine.analysis.speedup import verdict


def settings(**changes):
    return Settings.parse(network="tiny", device="cpu", steps=2, batch=4, profile=False, **changes)


def tiny(model):
    return Workload(model, data=(torch.randn(33, 3), torch.arange(33) % 2))


def test_a_sweep_that_is_cut_short_has_given_the_values_that_it_measured():
    partial = []

    def stop_at_the_second_value(run):
        partial.append(run)
        if run.sweeps and len(run.sweeps[0].points) == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        swept = settings(schedules=(), over=("lanes",), values=(1, 2, 3))
        run_experiment(tiny(nn.Linear(3, 2)), swept, on_partial=stop_at_the_second_value)
    assert [[point.value for sweep in run.sweeps for point in sweep.points] for run in partial] == [[], [1], [1, 2]]


def test_an_error_in_the_accuracy_pass_says_so_once_and_keeps_the_timings():
    class WholeBatchesOnly(nn.Linear):
        def forward(self, inputs):
            return super().forward(inputs.view(4, 3))

    run = run_experiment(tiny(WholeBatchesOnly(3, 2)), settings(schedules=("eager",)))
    assert run.status == "failed" and run.error.count("The accuracy pass") == 1 and "view(4, 3)" in run.error
    assert [(result.accuracy, len(result.losses), bool(result.speedup)) for result in run.results] == [
        (None, 2, True)
    ] * 2
    slow = run.model_copy(update={"results": (run.baseline.model_copy(update={"step_ms": 2890.4}),)})
    assert "2,890 ms per step" in verdict(slow)
