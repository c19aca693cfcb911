"""Runs a module's own code exactly once, whatever happens to the code of Lanework's that surrounds it."""

from collections.abc import Callable
from typing import Any


class RealCall:
    """Stands in for the module's own code, and notes how that ended."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._results: list[Any] | None = None  # While this is a list, the call's result is added to it.
        self._has_raised = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._has_raised = True
        result = self._function(*args, **kwargs)
        self._has_raised = False
        if self._results is not None:
            self._results.append(result)
        return result

    def within(
        self, work: Callable[[], Any], on_failure: Callable[[Exception], None], instead: Callable[[], Any]
    ) -> Any:
        """Return `work()`, which makes the call. If anything else in it fails, return the call's result all the same.

        That is `instead()`, if the call has not been made by then.
        """
        results = self._results = []
        self._has_raised = False
        try:
            return work()
        except Exception as error:
            if self._has_raised:
                raise
            on_failure(error)
        finally:
            self._results = None
        return results[0] if results else instead()
