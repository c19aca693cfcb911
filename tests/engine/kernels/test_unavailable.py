"""What happens when a kernel does not fit the GPU, or Triton cannot build any."""

import subprocess

import pytest
import torch
from torch import nn

from lanework.engine.errors import UnavailableError
from lanework.engine.kernels import availability, rule
from lanework.engine.rewrites.own_kernels import use_own_kernels
from tests.engine.kernels.own_steps import (
    TinyStep,
    branching,
    count_kinds,
    pretending_a_gpu,
    residual,
    stem,
    transformer,
)

pytest.importorskip("triton")

from tests.engine.kernels.fake_gpu import Gpu, compiling_for


def test_a_kernel_that_needs_too_much_shared_memory_leaves_pytorchs_in_place():
    step = TinyStep(lambda: nn.Sequential(stem(7, 2, False), nn.MaxPool2d(2)), dtype=torch.half, size=(2, 3, 16, 16))
    with pretending_a_gpu():
        assert {"stem_convolution", "stem_weight_gradient"} <= set(count_kinds(step.rewritten(use_own_kernels)))
        with compiling_for(Gpu(capability=86, sm_count=28, shared_kib=8)):
            for _ in range(2):  # The second time, Triton has the kernels already.
                kinds = set(count_kinds(step.rewritten(use_own_kernels)))
                assert {"convolution", "convolution_backward", "max_pool", "max_pool_backward"} <= kinds
                assert not {"stem_convolution", "stem_weight_gradient", "pad_images"} & kinds


@pytest.mark.parametrize("build", [residual, branching, transformer])
def test_any_kernel_can_be_left_out(build, monkeypatch):
    step = TinyStep(build, dtype=torch.half, momentum=0.9)
    with pretending_a_gpu(inexact_updates=True):
        for kind in {operation.kind for operation in step.rewritten().operations if rule.is_own(operation)}:
            monkeypatch.setattr(rule, "load_kernels", lambda added, _, k=kind: [op for op in added if op.kind == k])
            assert kind not in count_kinds(step.rewritten())
        monkeypatch.setattr(rule, "load_kernels", lambda added, _: added)
        step.assert_replays(step.rewritten(), rtol=0, atol=0)


def test_only_the_operation_that_does_not_fit_is_left_out(monkeypatch):
    def load_kernels(operations, device):
        return [op for op in operations if (op.kind, op.origin.layer) == ("batch_norm", "swish.1")]

    monkeypatch.setattr(rule, "load_kernels", load_kernels)
    with pretending_a_gpu():
        kinds = count_kinds(TinyStep(residual).rewritten(use_own_kernels))
    assert (kinds["native_batch_norm"], kinds["batch_norm"], kinds["batch_norm_backward"]) == (1, 4, 5)


@pytest.mark.parametrize(
    ("files", "compiler", "advice"),
    [
        (["gcc"], None, "Python.h is missing; install python3-dev"),
        (["Python.h"], None, "no C compiler; install gcc$"),
        ([], None, "install gcc and python3-dev"),
        (["gcc", "Python.h"], "gcc-99", "CC names gcc-99"),
        (["clang", "Python.h"], None, "returned non-zero exit status 1"),
    ],
)
def test_a_missing_build_tool_is_named(files, compiler, advice, tmp_path, monkeypatch):
    def fail_to_build(*_):
        raise subprocess.CalledProcessError(1, ["cc", "launcher.c"])

    for name in files:
        (tmp_path / name).touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    if compiler:
        monkeypatch.setenv("CC", compiler)
    monkeypatch.setattr(availability, "_python_include_dir", lambda: tmp_path)
    monkeypatch.setattr(availability, "max_pool", fail_to_build)
    with pytest.raises(UnavailableError, match=advice) as raised:
        availability.require_triton(torch.device("cpu"))
    assert len(str(raised.value)) < 120
