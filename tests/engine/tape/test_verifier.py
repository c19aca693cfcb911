"""The verifier must name each way in which a rewrite could leave a tape malformed."""

from dataclasses import replace

import pytest

from lanework.engine.errors import TapeError
from lanework.engine.tape.tape import Key
from lanework.engine.tape.verifier import verify
from tests.training import make_trainer, tape_of, two_branches


@pytest.fixture(scope="module")
def tape():
    return tape_of(make_trainer(two_branches(), "cpu")[0])


def first_changed(tape, **changes):
    return replace(tape, operations=(replace(tape.operations[0], **changes), *tape.operations[1:]))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda t: replace(t, operations=t.operations[1:]), "operation 0, .*'left'.* which nothing has allocated"),
        (lambda t: replace(t, operations=(t.operations[0], *t.operations)), "operation 1, .* exists already"),
        (lambda t: first_changed(t, results=()), "none of its results"),
        (lambda t: first_changed(t, args=(*t.operations[0].args, 1)), "more arguments"),
        (lambda t: first_changed(t, results=(replace(t.operations[0].results[0], offset=1),)), "reaches byte 4612"),
        (
            lambda t: replace(t, outputs={Key("result", "x"): replace(t.operations[0].results[0], buffer=999)}),
            "the result 'x' uses buffer 999",
        ),
    ],
)
def test_a_malformed_tape_is_refused(tape, damage, message):
    verify(tape)
    with pytest.raises(TapeError, match=message):
        verify(damage(tape))
