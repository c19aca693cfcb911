import os
from unittest.mock import patch

import pytest
import torch
from hypothesis import HealthCheck, settings

from lanework.engine.measure import timing
from lanework.engine.rewrites.rewrite import Rewrite
from lanework.engine.tape.verifier import verify

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# Two test processes share the machine, and threads that spin in one would starve the other.
_CORES = max(torch.get_num_threads() // 2, 1)
torch.set_num_threads(_CORES)
os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = str(_CORES)

# These files start first, so that both processes end together.
_LONGEST = [
    "test_browser", "test_classroom", "test_teaching_pages", "test_experiment", "test_cli", "test_jobs", "test_ranks",
    "test_app", "test_pooling",
]  # fmt: skip


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: _LONGEST.index(item.path.stem) if item.path.stem in _LONGEST else len(_LONGEST))
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)], scope="session")
def device(request):
    """A test that takes this runs on CPU threads, and again on CUDA streams."""
    return request.param


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("LANEWORK_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture(autouse=True, scope="session")
def short_rounds():
    """No test judges a speed, so none needs to measure one well."""
    with patch.multiple(timing, _BLOCK_MS=2.0, _BUDGET_S=0.1):
        yield


@pytest.fixture(autouse=True, scope="session")
def verified_rewrites():
    """Every tape that a rewrite takes or gives, in any test, must be well formed."""
    apply = Rewrite.__call__

    def verified(rewrite, tape):
        verify(tape)
        verify(rewritten := apply(rewrite, tape))
        return rewritten

    with patch.object(Rewrite, "__call__", verified):
        yield


@pytest.fixture
def repeatable_kernels():
    """cuDNN may add in any order. Without that, a GPU test can be as strict as a CPU one."""
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        yield


@pytest.fixture
def without_tf32(monkeypatch, repeatable_kernels):
    """Other kernels then round as fp32 does, and can be held to the same tolerance."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
