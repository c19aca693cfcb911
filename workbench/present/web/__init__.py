"""The JavaScript and CSS that the Streamlit pages, the HTML files and the notebook view share.

The scripts are plain ES modules, and need no build step. Start reading at main.js.

    core/       the Widget lifecycle, messages between widgets, view state, DOM and text functions
    widgets/    the small widgets; timeline/, network/, lesson/ and puzzle/ hold the large ones
    export/     saving a chart as a picture, and printing

An HTML file or a notebook has no server to import from, so `widgets_script` packs main.js and the modules that it
imports into one script, and bootstrap.js loads them from blob URLs. For that, imports must be static and must not
form a cycle. They are relative, except for "netron/dagre.js", the graph layout that the netron package installs.
The other scripts in this folder are entry points for Streamlit.
"""

import json
import posixpath
import re
from functools import cache
from graphlib import TopologicalSorter
from importlib.resources import files
from pathlib import Path
from urllib.parse import quote

_FOLDER = Path(__file__).parent
_MAIN_MODULE = "main.js"
_DAGRE_MODULE = "netron/dagre.js"
# Matches an import statement as Biome formats it, and captures the specifier.
_IMPORT = re.compile(r'^import [^;]+ from "([^"]+)";$', re.MULTILINE)


@cache
def read(name: str) -> str:
    """Return the text of a file, given its path from this folder."""
    return (_FOLDER / name).read_text(encoding="utf-8")


@cache
def stylesheet() -> str:
    """Return the CSS of every view: style.css, and then the files that build on it. Only the puzzles load theirs."""
    others = sorted(file.name for file in _FOLDER.glob("*.css") if file.name not in ("style.css", "puzzle.css"))
    return "\n".join(read(name) for name in ("style.css", *others))


@cache
def component_script(name: str) -> str:
    """Return a Streamlit component's module, with the modules that it imports inlined as data URLs."""
    source = read(name)
    for specifier, path in _imports(name).items():
        source = source.replace(f'"{specifier}"', f'"{_data_url(path)}"')
    return source


@cache
def widgets_script() -> str:
    """Return a classic script that sets `window.laneworkModules` to a promise of main.js's exports."""
    imports: dict[str, dict[str, str]] = {}
    pending = [_MAIN_MODULE]
    while pending:
        path = pending.pop()
        if path not in imports:
            imports[path] = _imports(path)
            pending.extend(imports[path].values())
    order = TopologicalSorter({path: imported.values() for path, imported in imports.items()}).static_order()
    modules = [{"path": path, "source": _module_source(path), "imports": imports[path]} for path in order]
    # Inside a <script> element, "</script" or "<!--" in a string would end the script or change how it is parsed.
    packed = json.dumps(modules).replace("<", r"\u003c")
    bootstrap = json.dumps(_data_url("bootstrap.js"))
    return f"window.laneworkModules = import({bootstrap}).then((bootstrap) => bootstrap.importPacked({packed}));\n"


@cache
def plotly_script() -> bytes:
    """Return the copy of plotly.js that ships with the plotly package."""
    return (files("plotly") / "package_data" / "plotly.min.js").read_bytes()


def _data_url(path: str) -> str:
    return f"data:text/javascript,{quote(component_script(path))}"


def _module_source(path: str) -> str:
    if path == _DAGRE_MODULE:
        return (files("netron") / "dagre.js").read_text(encoding="utf-8")
    return read(path)


def _imports(path: str) -> dict[str, str]:
    """Map each specifier that a module imports to the imported file's path from this folder, if it is relative."""
    folder = posixpath.dirname(path)
    return {
        specifier: posixpath.normpath(posixpath.join(folder, specifier)) if specifier.startswith(".") else specifier
        for specifier in _IMPORT.findall(_module_source(path))
    }
