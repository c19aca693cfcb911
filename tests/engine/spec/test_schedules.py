import pytest

from lanework.engine import InputError
from lanework.engine.spec.schedules import ScheduleSpec, order_schedules


def test_serial_always_runs_and_references_come_first():
    assert order_schedules(["pipelined", " eager", "pipelined", ""]) == ("eager", "serial", "pipelined")


@pytest.mark.parametrize("name", ["fast", "pipelined+fast", "eager+pipelined", "pipelined+pipelined"])
def test_bad_names_are_refused(name):
    with pytest.raises(InputError, match=r"fast|Cannot combine"):
        order_schedules([name])


def test_a_name_is_parsed_into_its_parts():
    spec = ScheduleSpec.parse("fastest-alone+pipelined+intra-layer")
    assert (str(spec), str(spec.base), spec.modifiers) == (
        "fastest-alone+pipelined+intra-layer",
        "pipelined+intra-layer",
        ("fastest-alone",),
    )
    assert spec.splits_batch_by == "fragments" and "intra-layer" in spec and "layer" not in spec
    assert str(spec.plus("fastest-together")) == "pipelined+intra-layer+fastest-together"


def test_a_saved_run_may_name_a_schedule_that_this_version_lacks():
    assert str(ScheduleSpec.parse("pipelined+tomorrow").known) == "pipelined"
