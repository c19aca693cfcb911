import gc
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from hypothesis import HealthCheck, settings

from lanework.engine.measure import timing
from lanework.engine.rewrites.rewrite import Rewrite
from lanework.engine.tape.verifier import verify
from lanework.workbench.jobs import job
from lanework.workbench.server import job_board, predictions
from tests.forking import forked_workers

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# Two test processes share the machine, and threads that spin in one would starve the other.
_CORES = max(torch.get_num_threads() // 2, 1)
torch.set_num_threads(_CORES)
os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = str(_CORES)

# Page faults are slow in a virtual machine. With this, glibc asks for huge pages, and keeps more of what is freed.
os.environ.setdefault(
    "GLIBC_TUNABLES", f"glibc.malloc.hugetlb=1:glibc.malloc.top_pad={2**26}:glibc.malloc.mmap_threshold={2**25}"
)

os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Or each process that a test starts would compile Lanework again.

# Chromium and Triton's interpreter are slow to warm up, so the tests of each stay in one process.
_INTERPRETER_FILES = {
    "test_activations", "test_attention", "test_chains", "test_group_norm", "test_layouts", "test_matmul",
    "test_networks", "test_normalised_biases", "test_optimizers", "test_pointwise", "test_pooling", "test_recorder",
    "test_repeated_blocks", "test_rules", "test_selections", "test_stages", "test_submodules", "test_unavailable",
    "test_zoo_fusion",
}  # fmt: skip
# These groups start first, so that both processes end together.
_LONGEST = [
    "browser", "interpreter", "test_compile_for_gpus", "test_agree_with_eager", "test_experiment", "test_ranks",
    "test_jobs", "test_cli", "test_train", "test_public_files", "test_app",
]  # fmt: skip


def _group_of(item):
    if item.get_closest_marker("browser"):
        return "browser"
    return "interpreter" if item.path.stem in _INTERPRETER_FILES else item.path.stem


@pytest.hookimpl(tryfirst=True)  # xdist reads the groups in the same hook.
def pytest_collection_modifyitems(items):
    for item in items:
        item.add_marker(pytest.mark.xdist_group(_group_of(item)))
    places = {group: place for place, group in enumerate(_LONGEST)}
    items.sort(key=lambda item: places.get(_group_of(item), len(places)))
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


def pytest_configure():
    """The garbage collector would otherwise spend its time on what PyTorch and transformers import."""
    gc.set_threshold(50_000)


def pytest_collection_finish():
    gc.freeze()


@pytest.fixture(scope="session")
def forking():
    """The environment in which a server forks its workers. It is empty beside a GPU, which a fork may not inherit."""
    if sys.platform != "linux" or torch.cuda.is_available():
        yield {}
        return
    with tempfile.TemporaryDirectory() as folder:  # A socket's path must be short.
        command = [sys.executable, "-P", forked_workers.__file__, address := f"{folder}/template"]
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, env=job._openmp_spin_environment() | os.environ
        ) as template:
            template.stdout.readline()
            path = filter(None, [str(Path(forked_workers.__file__).parent), os.environ.get("PYTHONPATH")])
            yield {forked_workers.ADDRESS: address, "PYTHONPATH": os.pathsep.join(path)}
            template.kill()


@pytest.fixture
def forked(forking, monkeypatch):
    """This process forks its workers too."""
    if forking:
        monkeypatch.setenv(forked_workers.ADDRESS, forking[forked_workers.ADDRESS])
        for module in (job, job_board):
            monkeypatch.setattr(module, "start_worker", forked_workers.ForkedWorker)
        monkeypatch.setattr(predictions, "start_prediction_worker", forked_workers.ForkedPredictionWorker)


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
    with patch.multiple(timing, **forked_workers.SHORT_ROUNDS):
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
