"""The command line, the web pages and the reports. The public API is the `lanework` command and `show`."""

import os

from lanework.engine import Run

__all__ = ["show"]


def show(run: Run | str | os.PathLike[str], *, height: int = 900) -> None:
    """Draw a Run's interactive report in a Jupyter or Colab cell, in a frame `height` pixels high.

    `run` may also be the path of a saved Run. The report needs no server and no network.
    """
    from .reports.notebook import show_report

    show_report(run, height)
