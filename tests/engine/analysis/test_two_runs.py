import numpy as np
import pytest
from scipy import stats

from lanework.engine.analysis.two_runs import changes
from lanework.workbench.store import recorded_run


def with_rounds(rounds_ms, batch=32):
    run = recorded_run("branchy-depth-1-branches-3-b512")
    result = run.baseline.model_copy(update={"rounds_ms": rounds_ms, "step_ms": stats.gmean(rounds_ms)})
    return run.model_copy(update={"results": (result,), "settings": run.settings.model_copy(update={"batch": batch})})


def test_the_interval_is_welchs():
    a, b = (1.0, 1.1, 0.9, 1.05), (1.2, 1.9, 1.3, 1.25, 1.6, 1.1)
    expected = stats.ttest_ind(np.log(b), np.log(a), equal_var=False).confidence_interval()
    assert changes(with_rounds(a), with_rounds(b))[0].interval == pytest.approx(np.exp(expected))


def test_twice_the_batch_in_twice_the_time_is_no_change():
    (change,) = changes(with_rounds((1.0, 1.0)), with_rounds((2.0, 2.0), batch=64))
    assert change.ratio == pytest.approx(1) and not change.slower_by_more_than(0)
