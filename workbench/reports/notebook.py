"""Shows the HTML report as the output of a notebook cell."""

import os
from html import escape

from lanework.engine.analysis.speedup import verdict
from lanework.engine.errors import InputError
from lanework.engine.runs.run import Run
from lanework.engine.runs.run_file import load_run

from ..present import prediction_wording, wording
from .html_page import html_page


def show_report(run: Run | str | os.PathLike[str], height: int) -> None:
    """Display a Run, or the Run saved at a path, in a frame that is `height` pixels high."""
    if not isinstance(run, Run | str | os.PathLike):
        raise InputError(f"show takes a Run, or the path of a saved one, not a {type(run).__name__}.")
    try:
        from IPython.display import display
    except ImportError as error:
        raise InputError(
            "show needs Jupyter or Colab. Elsewhere, use `lanework report RUN.json --out r.html`."
        ) from error
    run = run if isinstance(run, Run) else load_run(run)
    # An iframe isolates the report's styles and scripts from the notebook and from other reports.
    page = html_page(run).decode().replace("&", "&amp;").replace("'", "&#39;")
    frame = (
        f"<iframe title='Lanework: {escape(wording.name(run))}' sandbox='allow-scripts allow-downloads' "
        f"style='width: 100%; height: {int(height)}px; border: 0' srcdoc='{page}'></iframe>"
    )
    text = f"{wording.subject(run)}: {verdict(run)} {prediction_wording.accuracy(run)}".rstrip()
    display({"text/html": frame, "text/plain": text}, raw=True)
