"""What happens when a kernel does not fit the GPU, or is slower there, or Triton cannot build any."""

import subprocess
import time
from contextlib import ExitStack
from unittest.mock import patch

import pytest
import torch
from torch import nn

from lanework.engine.device import ranks
from lanework.engine.errors import UnavailableError
from lanework.engine.kernels import availability, rule, speed_trial
from lanework.engine.kernels.chains import grouping
from lanework.engine.kernels.convolution import pointwise
from lanework.engine.kernels.convolution import stem as stem_rules
from lanework.engine.rewrites.own_kernels import use_own_kernels
from tests.engine.kernels.chain_steps import on
from tests.engine.kernels.own_steps import (
    TinyStep,
    branching,
    count_kinds,
    pretending_a_gpu,
    residual,
    stem,
    transformer,
    unit,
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


@pytest.mark.parametrize(
    ("forward_us", "backward_us", "other_ranks_ratio", "chosen"),
    [
        (50, 50, 0.5, {"stem_convolution", "stem_weight_gradient"}),
        (50, 99, 0.5, {"stem_convolution", "convolution_backward"}),
        (120, 50, 0.5, {"convolution", "stem_weight_gradient"}),
        (50, 50, 1.5, {"convolution", "convolution_backward"}),
    ],
)
def test_on_an_unmeasured_gpu_a_timing_decides_each_pass_of_the_stem(
    forward_us, backward_us, other_ranks_ratio, chosen, monkeypatch
):
    own_us = {"stem_convolution": forward_us, "stem_weight_gradient": backward_us}
    monkeypatch.setattr(stem_rules, "needs_trial", lambda device: True)
    monkeypatch.setattr(speed_trial, "_known_times_us", {})
    monkeypatch.setattr(speed_trial, "_measure_us", lambda operations, _: own_us.get(operations[-1].kind, 100))
    monkeypatch.setattr(ranks, "max_over_ranks", lambda ratio: max(ratio, other_ranks_ratio))
    with pretending_a_gpu():
        kinds = count_kinds(
            TinyStep(lambda: stem(7, 2, True), dtype=torch.half, size=(2, 3, 9, 9)).rewritten(use_own_kernels)
        )
    assert {kind for kind in kinds if kind.startswith(("stem", "convolution"))} == chosen
    assert kinds["pad_images"] == any(kind.startswith("stem") for kind in chosen)


def check_speed_trial(device, network):
    """On a CPU, the host's clock stands in for CUDA's events."""

    class HostEvent:
        def __init__(self, enable_timing):
            self.synchronize = lambda: None

        def record(self):
            self.time_ms = time.perf_counter() * 1e3

        def elapsed_time(self, end):
            return end.time_ms - self.time_ms

    if network == "stem":
        step = TinyStep(lambda: stem(3, 2, True), device, dtype=torch.half, size=(1, 3, 5, 5))
    else:  # The two forward passes have the same shapes, so they are timed once.
        step = TinyStep(lambda: unit(8) + unit(8), device, dtype=torch.half, size=(2, 8, 3, 3))
    random_state = torch.get_rng_state()
    with ExitStack() as stack:
        if device == "cpu":
            stack.enter_context(pretending_a_gpu())
            stack.enter_context(patch.object(torch.cuda, "Event", HostEvent))
            stack.enter_context(patch.multiple(speed_trial, spin=lambda _: None, _TIMINGS=1, _CALLS_PER_TIMING=1))
        stack.enter_context(patch.object(stem_rules, "needs_trial", lambda device: True))
        at_any_size = {"_MIN_ELEMENTS": 0, "_MIN_BACKWARD_CHANNELS": 0}
        stack.enter_context(patch.multiple(pointwise, needs_trial=lambda device: True, **at_any_size))
        times_us = stack.enter_context(patch.object(speed_trial, "_known_times_us", {}))
        step.assert_replays(step.rewritten(use_own_kernels), steps=1, rtol=1e-2, atol=1e-3)
    assert len(times_us) == 4 and min(times_us.values()) > 0 and torch.equal(random_state, torch.get_rng_state())


@pytest.mark.parametrize("network", ["stem", "pointwise"])
def test_the_timing_runs_both_sides_and_leaves_a_correct_step(device, network):
    on(device, check_speed_trial, network)


@pytest.mark.parametrize("build", [residual, branching, transformer])
def test_any_kernel_can_be_left_out(build, monkeypatch):
    step = TinyStep(build, dtype=torch.half, momentum=0.9)

    def refuse(choose):
        for module in (rule, grouping):
            monkeypatch.setattr(module, "load_kernels", lambda added, _: list(filter(choose, added)))

    with pretending_a_gpu(inexact_updates=True):
        for kind in {operation.kind for operation in step.rewritten().operations if rule.is_own(operation)}:
            refuse(lambda operation, kind=kind: operation.kind == kind)
            assert kind not in count_kinds(step.rewritten())
        refuse(lambda operation: True)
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
