import re
from itertools import pairwise

from lanework.engine.tape.printer import format_tape
from tests.training import compile_for, make_trainer, two_branches


def test_each_line_gives_the_lane_waits_and_layer_of_an_operation():
    trainer, settings = make_trainer(two_branches(), "cpu")
    compiled = compile_for(trainer, "branch-parallel", settings)
    title, headings, *lines, outputs = format_tape(compiled.tape, compiled.plan).splitlines()
    assert title == f"{len(lines)} operations on 3 lanes. Rewrites: split_weight_gradients, update_early."
    starts = [found.start() for found in re.finditer(r"\S+( \S+)?", headings)]
    columns = [slice(start, stop) for start, stop in pairwise([*starts, None])]
    rows = [[line[column].strip() for column in columns] for line in lines]
    for launch, (number, lane, waits, _, _, layer, _) in zip(compiled.plan.launches, rows, strict=True):
        assert (int(number), int(lane), tuple(map(int, re.findall(r"\d+", waits)))) == (
            launch.operation,
            launch.lane,
            launch.waits,
        )
        assert layer == compiled.tape.operations[launch.operation].origin.layer
    assert rows[0][4:] == ["forward", "stem", "b4[8,4,6,6] = convolution(b0[8,2,6,6], b2[4,2,3,3], b3[4])"]
    assert outputs.startswith("Outputs: loss 'loss' in b")
