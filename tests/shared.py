"""Public files kept outside the project. Tests that need them skip where they are absent."""

import json
from pathlib import Path

import pytest

DATA = Path(__file__).resolve().parents[2] / "shared" / "data"
needs_shared = pytest.mark.skipif(not DATA.is_dir(), reason="the public test files in ../shared/data are absent")


def expectations(folder):
    file = DATA / folder / "expected.json"
    cases = json.loads(file.read_text()).items() if file.exists() else [("absent", {})]
    return [pytest.param(DATA / folder / name, expected, id=name, marks=needs_shared) for name, expected in cases]
