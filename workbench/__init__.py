"""The command line, the web pages and the reports. The public API is the `lanework` command, `launch` and `show`."""

import os
from typing import TYPE_CHECKING

from lanework.engine import Run

if TYPE_CHECKING:
    from .server.launcher import LaunchedWorkbench

__all__ = ["launch", "show"]


def launch(*, port: int | None = None, public_url: str | None = None, height: int = 900) -> "LaunchedWorkbench":
    """Start the workbench from a Jupyter or Colab cell, and show its link. Colab shows it `height` pixels high.

    The server runs until the kernel stops, or until `stop()` is called on the result. Calling this again shows the same
    server. `public_url` is for a proxy other than Jupyter's or Colab's.
    """
    from .server.launcher import launch_workbench

    return launch_workbench(port, public_url, height)


def show(run: Run | str | os.PathLike[str], *, height: int = 900) -> None:
    """Draw a Run's interactive report in a Jupyter or Colab cell, in a frame `height` pixels high.

    `run` may also be the path of a saved Run. The report needs no server and no network.
    """
    from .reports.notebook import show_report

    show_report(run, height)
