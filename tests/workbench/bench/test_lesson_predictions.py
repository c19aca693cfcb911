"""The predictions that ship with the lessons."""

import pytest

from lanework.workbench.bench.lessons import knob_prediction
from lanework.workbench.jobs.networks import predict_network
from lanework.workbench.present.lessons.knobs import KNOBS, shipped_predictions

STALE = "Run `lanework bench --suite lessons --out sample_nets/recorded/lessons`."


@pytest.mark.parametrize(("knob", "value"), [("branches", 3), ("transformer-streams", 2)])
def test_the_shipped_predictions_are_those_of_the_current_predictor(knob, value):
    run = predict_network(KNOBS[knob].settings[value])
    shipped = shipped_predictions()
    fresh, stored = knob_prediction(run), shipped.knobs[knob][value]
    # Another version of PyTorch may record a few small operations differently.
    assert (stored.serial.step_ms, stored.parallel.step_ms) == pytest.approx(
        (fresh.serial.step_ms, fresh.parallel.step_ms), rel=0.03
    ), STALE
    errors = (run.predicted.speedup_error, run.predicted.step_time_error)
    assert (shipped.speedup_error, shipped.step_time_error) == errors, STALE
