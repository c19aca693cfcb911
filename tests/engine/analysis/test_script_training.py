import pytest

from lanework.engine.analysis.script_training import merged_siblings, training_summary
from lanework.engine.analysis.speedup import verdict
from lanework.engine.runs.run import ReplayedPart
from tests.run_kinds import KINDS, changed

TRAINED = KINDS["trained script"]


def timed(before, after):
    results = tuple(changed(result, **fields) for result, fields in zip(TRAINED.results, (before, after), strict=True))
    return training_summary(changed(TRAINED, results=results))


def test_the_summary_gives_the_count_the_speedup_and_when_the_set_up_is_repaid():
    count, times, setup, *_ = timed({"step_ms": 30.0}, {"step_ms": 10.0}).splitlines()
    assert count == "Replayed 891 of 900 forward passes (99%)."
    assert times.endswith("after: 3.00× as fast.")
    assert setup.startswith("Set-up took 2.50 s, which was repaid after about 125 of the script's 900 steps.")


def test_a_run_that_did_not_repay_its_set_up_is_not_called_faster():
    before, after = changed(TRAINED.results[0], step_ms=3.0), changed(TRAINED.results[1], step_ms=2.0)
    run = changed(TRAINED, results=(before, after))
    assert "1.50× as fast with replays, but set-up made this run about 1.60 s slower overall" in verdict(run)
    assert "repaid after about 2,500 steps, and the script took only 900 steps" in training_summary(run)


@pytest.mark.parametrize(
    ("before", "after", "reason"),
    [
        ({"step_ms": 900.0, "rounds_ms": (900.0,)}, {"step_ms": 10.0}, "Too few steps"),
        ({"step_ms": 10.0, "data_wait_ms": 0.1}, {"step_ms": 50.0, "data_wait_ms": 45.0}, "had read ahead"),
    ],
)
def test_no_speedup_is_claimed_from_steps_that_cannot_be_compared(before, after, reason):
    summary = timed(before, after)
    assert reason in summary and "×" not in summary and "repaid" not in summary


def test_numbered_siblings_share_a_line():
    names = ("Net.blocks.0.mlp", "Net.blocks.11.mlp", "Net.stem.0")
    parts = [ReplayedPart(name=name, calls=5, replays=3, eager_reasons={"it was recorded": 2}) for name in names]
    blocks, stem = merged_siblings(parts)
    assert (blocks.name, blocks.calls, blocks.replays, stem.name) == ("Net.blocks.*.mlp", 10, 6, "Net.stem.0")
    assert blocks.eager_reasons == {"it was recorded": 4}
