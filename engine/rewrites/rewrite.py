"""A rewrite is a named function from a Tape to a Tape. It can be compared and hashed, so its result can be cached."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from ..tape.tape import Tape


@dataclass(frozen=True)
class Rewrite:
    function: Callable[..., Tape]
    changes_rounding: bool  # Its tape runs other kernels than eager does, so it may round differently.
    arguments: tuple[int, ...] = ()

    def given(self, *arguments: int) -> "Rewrite":
        """Return the rewrite with the arguments that its function takes after the tape."""
        return replace(self, arguments=arguments)

    def __call__(self, tape: Tape) -> Tape:
        """Return the rewritten tape, which notes this rewrite's name and the last tape that rounded as eager does."""
        exact = tape.exact
        if exact is None and self.changes_rounding:
            exact = tape
        rewritten = self.function(tape, *self.arguments)
        return replace(rewritten, exact=exact, rewrites=(*tape.rewrites, self.function.__name__))


def rewrite(*, changes_rounding: bool) -> Callable[[Callable[..., Tape]], Rewrite]:
    """Return a decorator that makes a Rewrite of a function."""
    return lambda function: Rewrite(function, changes_rounding)
