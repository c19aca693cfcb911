"""The process that `launch` starts. It reads its options from standard input, and stops when that is closed."""

import os
import signal
import sys
import threading

from pydantic import BaseModel

from lanework.engine.errors import LaneworkError

from ..jobs.logs import configure_logging


class NotebookServerOptions(BaseModel):
    """Sent through a pipe, because every account can read a process's command line."""

    port: int
    token: str
    public_url: str | None
    frame_ancestors: tuple[str, ...]


def _stop_with_the_notebook() -> None:
    """Wait for the pipe to close, which happens however the notebook's kernel ends."""
    os.read(sys.stdin.fileno(), 1)  # A buffered read would hold a lock that the interpreter needs in order to exit.
    signal.raise_signal(signal.SIGTERM)


def _main() -> None:
    from .serve import serve  # The notebook imports this module for its options, and has no use for Streamlit.

    options = NotebookServerOptions.model_validate_json(sys.stdin.readline())
    threading.Thread(target=_stop_with_the_notebook, daemon=True).start()
    try:
        configure_logging()
        serve(None, options.port, options.public_url, token=options.token, frame_ancestors=options.frame_ancestors)
    except LaneworkError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    _main()
