"""Packing the ES modules for pages and for files that have no server."""

import re
from pathlib import Path

from lanework.workbench.present import web

FOLDER = Path(web.__file__).parent


def test_every_module_in_a_subfolder_is_packed_after_those_that_it_imports():
    """An import that the packer fails to recognise would only break in the browser."""
    packed = re.findall(r'"path": "([^"]+)"', web.widgets_script())
    with_code = {file.relative_to(FOLDER).as_posix() for file in FOLDER.glob("*/*.js") if file.name != "payload.js"}
    assert set(packed) == with_code | {"main.js", "netron/dagre.js"} and packed[-1] == "main.js"
    for path in with_code | {"main.js"}:
        code = re.sub(r"/\*.*?\*/", "", web.read(path), flags=re.DOTALL)
        for specifier in re.findall(r'"(\.[^"]+\.js)"', code):
            imported = (FOLDER / path).parent.joinpath(specifier).resolve().relative_to(FOLDER.resolve())
            assert imported.as_posix() in packed[: packed.index(path)]


def test_inlined_scripts_hold_nothing_that_html_would_parse():
    assert "<" not in web.widgets_script()
    assert not re.search(r"<[/\w!]", web.read("page.js"))
