"""One operator call of a step that is being recorded."""

from collections.abc import Callable
from typing import Any


class OperatorCall:
    """A call that the step makes. It runs exactly once, even if recording fails before or after it."""

    def __init__(self, operator: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> None:
        self.operator = operator
        self.args = args
        self.kwargs = kwargs
        self.result: Any = None
        self.has_raised = False
        self._has_run = False

    def outcome(self) -> Any:
        """Return the result, running the operator if it has not run yet."""
        if not self._has_run:
            self._has_run = self.has_raised = True
            self.result = self.operator(*self.args, **self.kwargs)
            self.has_raised = False
        return self.result
