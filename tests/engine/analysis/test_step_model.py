import pytest

from lanework.engine.analysis import step_model
from lanework.engine.analysis.sweep_estimates import fastest_point, quality_of
from lanework.engine.runs.run import Check, OperationNode, Sweep, SweepPoint


def chain(pieces):
    """Two layers that each cost 10 + 80 × their share of the batch, and 3 to add a further piece's gradient."""
    nodes = []
    for piece in range(pieces):
        for site in range(2):
            after = (len(nodes) - 1,) if site else ()
            nodes.append(
                OperationNode(name="f", layer="", phase="forward", site=site, cost_us=10 + 80 / pieces, after=after)
            )
        if piece:
            nodes.append(OperationNode(name="add_", layer="", phase="backward", site=0, cost_us=3))
    return nodes


TERMS = step_model.terms_from(chain(1), chain(8), 8, stages=2)


def test_two_batch_sizes_separate_work_from_overhead():
    assert step_model.Terms(160, 20, 160, 20, 80, 13, 3) == TERMS


def test_fragments_pay_only_where_a_lane_has_part_of_the_device():
    def best(confinement):
        return min(range(1, 9), key=lambda count: step_model.pipelined_us(TERMS, count, confinement))

    assert step_model.pipelined_us(TERMS, 1) == 180
    assert (best(1), best(2)) == (1, 4)


def test_lanes_divide_all_but_the_critical_path():
    terms = step_model.Terms(100, 50, 60, 10, 0, 0, 0)
    assert [step_model.branch_parallel_us(terms, lanes) for lanes in (1, 2, 4)] == [150, 130, 120]


def test_workers_divide_the_work_among_cores_and_not_on_a_gpu():
    assert step_model.batch_parallel_us(TERMS, 4, cores=16) == (160 + 9) / 4 + 20
    assert step_model.batch_parallel_us(TERMS, 4) == 160 + 9 + 20


@pytest.mark.parametrize(("over", "best", "predicted_best", "regret"), [("lanes", 1, 2, 0.5), ("batch", 2, 2, 0)])
def test_the_best_batch_is_the_one_with_most_samples_per_second(over, best, predicted_best, regret):
    points = [
        SweepPoint(value=value, step_ms=measured, predicted_ms=predicted, serial_ms=1, check=Check(passed=True))
        for value, measured, predicted in [(1, 2, 2), (2, 3, 1)]
    ]
    sweep = Sweep(over=over, schedule="", points=points)
    quality = quality_of(sweep, {point.value: point.predicted_ms for point in sweep.points})
    assert (fastest_point(sweep).value, quality.choice.value, quality.regret) == (best, predicted_best, regret)
