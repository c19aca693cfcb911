import pytest

from lanework.workbench.jobs.time_left import TimeLeft
from lanework.workbench.present.wording import time_left


def test_waiting_for_the_device_is_not_extrapolated():
    estimate = TimeLeft(total_steps=0)
    estimate.on_progress(0.0, now_s=0)
    assert estimate.estimate_s(now_s=500) is None
    estimate.on_progress(0.01, now_s=500)
    estimate.on_progress(0.25, now_s=510)
    assert estimate.estimate_s(now_s=510) == pytest.approx(30)


def test_a_long_training_is_priced_by_its_steps_although_the_bar_hardly_moves():
    estimate = TimeLeft(total_steps=2 * 10_000)
    estimate.on_progress(0.1, now_s=0)
    for step in range(100):
        estimate.on_step("serial", now_s=1 + step / 10)
    assert estimate.estimate_s(now_s=11) == pytest.approx(19_900 / 10, rel=0.01)


def test_the_time_left_is_rounded():
    shown = [time_left(seconds) for seconds in (0.2, 43, 58, 1000, 9000)]
    assert shown == [f"about {time} left" for time in ("5 s", "45 s", "1 min", "17 min", "2.5 h")]
