"""The scripts and the style sheet that the pages and the HTML files share."""

from importlib.resources import files
from pathlib import Path

_FOLDER = Path(__file__).parent
_SCRIPTS = (
    "core",
    "export",
    "trace",
    "timeline_bars",
    "timeline",
    "layer_table",
    "graph_layout",
    "network",
    "lesson",
    "puzzle_charts",
    "puzzle",
)


def read(name: str) -> str:
    return (_FOLDER / name).read_text(encoding="utf-8")


def component_script(name: str) -> str:
    return read("loader.js") + read(name)


def widgets_script() -> str:
    """One scope for all the files, so that they see each other's names and the page sees none."""
    return "(() => {\n" + "\n".join(read(f"{name}.js") for name in _SCRIPTS) + "})();\n"


def plotly_script() -> bytes:
    return (files("plotly") / "package_data" / "plotly.min.js").read_bytes()
