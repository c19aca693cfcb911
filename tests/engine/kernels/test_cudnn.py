import pytest
from torch import nn

from lanework.engine.kernels.cudnn import budget
from lanework.engine.planning.plan import Slot
from lanework.engine.runs.run import TimedEngine
from tests.training import Net, compile_for, conv, head, make_trainer


def engine(alone_us, workspace_bytes):
    return TimedEngine(name=f"{alone_us}", alone_us=alone_us, workspace_bytes=workspace_bytes)


OPTIONS = {0: [engine(10, 60), engine(50, 0)], 1: [engine(10, 60), engine(20, 0)]}


@pytest.mark.parametrize(
    ("lanes", "budget_bytes", "times_us"),
    [((0, 1), 120, [10, 10]), ((0, 1), 100, [10, 20]), ((0, 0), 100, [10, 10]), ((0, 1), 0, [50, 20])],
)
def test_lanes_share_the_budget_and_it_goes_where_it_saves_most(lanes, budget_bytes, times_us):
    choice = budget.fastest_alone(OPTIONS, dict(enumerate(lanes)), budget_bytes)
    assert [choice[operation].alone_us for operation in (0, 1)] == times_us


def test_a_slower_engine_wins_if_the_pair_is_faster_with_it():
    alone = {operation: engines[0] for operation, engines in OPTIONS.items()}

    def time_us(pair):
        times = [chosen.alone_us for chosen in pair.values()]
        return 30 if times == [10, 10] else max(times)

    assert budget.fastest_together(alone, (0, 1), OPTIONS, lambda _: True, time_us) == {
        0: OPTIONS[0][0],
        1: OPTIONS[1][1],
    }
    assert budget.fastest_together(alone, (0, 1), OPTIONS, lambda _: False, time_us) == alone


def test_each_convolution_is_paired_with_the_one_that_it_overlaps_longest():
    slots = [Slot(0, 0, 0, 10), Slot(1, 1, 0, 3), Slot(2, 1, 3, 12), Slot(3, 0, 20, 30)]
    assert budget.overlapping_pairs(slots) == [(0, 2)]


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(("modifier", "workspace"), [("fastest-alone", 0), ("fastest-together", 64)])
def test_chosen_engines_keep_the_result_and_the_budget(precision, modifier, workspace):
    pytest.importorskip("cudnn")
    net = Net(
        lambda m, x: m.head(m.left(y := m.stem(x)).relu() + m.right(y).tanh()),
        stem=conv(2, 32),
        left=conv(32, 32),
        right=nn.Conv2d(32, 32, 1, bias=False),
        head=head(32),
    )
    trainer, settings = make_trainer(net, "cuda", precision=precision, workspace=workspace)
    compiled = compile_for(trainer, f"branch-parallel+{modifier}", settings)
    with compiled.start() as executor:
        check = compiled.check(executor)
    assert check.passed, check.message
    found = compiled.algorithms
    assert len(found.choices) == 8 and found.workspace_mib <= workspace
    assert bool(found.pairs) == (modifier == "fastest-together")
