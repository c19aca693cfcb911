"""What a rewrite is: a named function from a Tape to a Tape, which can be compared and hashed."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from ..tape.tape import Tape


@dataclass(frozen=True)
class Rewrite:
    function: Callable[..., Tape]
    changes_rounding: bool  # Its tape runs other kernels than eager does, so the bits may differ.
    arguments: tuple[int, ...] = ()

    def given(self, *arguments: int) -> "Rewrite":
        return replace(self, arguments=arguments)

    def __call__(self, tape: Tape) -> Tape:
        exact = tape.exact or (tape if self.changes_rounding else None)
        rewrites = *tape.rewrites, self.function.__name__
        return replace(self.function(tape, *self.arguments), exact=exact, rewrites=rewrites)


def rewrite(*, changes_rounding: bool) -> Callable[[Callable[..., Tape]], Rewrite]:
    return lambda function: Rewrite(function, changes_rounding)
