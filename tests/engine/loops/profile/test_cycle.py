import pytest

from lanework.engine.loops.script.cycle import CycleFinder


def follow(updates):
    """Return the finder, and the updates of each step since its last change of cycle."""
    finder, steps, step = CycleFinder(), [], ""
    for update in updates:
        changes = finder.change_count
        finder.add(update)
        step += update
        if finder.change_count > changes:
            steps = []
        if finder.updates_in_step == 0:
            steps.append((step, finder.step_was_regular))
            step = ""
    return finder, steps[1:]


@pytest.mark.parametrize("cycle", ["a", "dg", "caaa", "ccca", "dddddg", "qqatat", "ababb", "d" * 20 + "g"])
@pytest.mark.parametrize("warm_up", ["", "w", "w" * 9])
def test_the_cycle_is_found_and_starts_where_the_loop_does(cycle, warm_up):
    finder, steps = follow(warm_up + cycle * 12)
    assert "".join(finder.cycle) == cycle
    assert len(steps) >= 9 and set(steps) == {(cycle, True)}


def test_a_warm_up_of_one_member_does_not_hide_the_cycle():
    assert follow("d" * 25 + "dddg" * 3)[0].cycle == tuple("dddg")


def test_a_rare_update_makes_one_irregular_step():
    finder, steps = follow("dg" * 6 + "drg" + "dg" * 3)
    assert finder.cycle == tuple("dg")
    assert [step for step, is_regular in steps if not is_regular] == ["drgdg"]


def test_runs_too_long_to_be_a_cycle_do_not_take_turns():
    assert follow(("p" * 40 + "v" * 40) * 5)[0].change_count == 2
