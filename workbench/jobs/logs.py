"""Shows the engine's log records on standard error when LANEWORK_LOG asks for them."""

import logging
import os

from lanework.engine.errors import InputError

_LEVELS = {"debug": logging.DEBUG, "info": logging.INFO, "warning": logging.WARNING, "error": logging.ERROR}


def configure_logging() -> None:
    """Apply LANEWORK_LOG to the `lanework` logger. Workers inherit the variable, and call this too."""
    name = os.environ.get("LANEWORK_LOG", "").strip().lower()
    if not name:
        return
    if name not in _LEVELS:
        raise InputError(f"Bad LANEWORK_LOG {name!r}: expected one of {', '.join(_LEVELS)}.")
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s", datefmt="%H:%M:%S"))
    logger = logging.getLogger("lanework")
    logger.handlers = [handler]
    logger.setLevel(_LEVELS[name])
    logger.propagate = False  # A user's script may give the root logger a handler, which would print each record again.
