import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_the_wheel_holds_every_package():
    """An editable install finds a folder that pyproject.toml leaves out; a wheel silently lacks it."""
    setup = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
    folders = {file.parent for top in setup["package-dir"].values() for file in (ROOT / top).rglob("*.py")}
    assert set(setup["packages"]) == {".".join(("lanework", *folder.relative_to(ROOT).parts)) for folder in folders}
