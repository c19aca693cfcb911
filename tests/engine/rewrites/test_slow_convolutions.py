"""Which convolutions are benchmarked, and that a step with benchmarked ones still trains as eager's does."""

import threading
from dataclasses import replace

import pytest
import torch
from torch import nn

from lanework.engine.kernels import speed_trial
from lanework.engine.rewrites import slow_convolutions
from lanework.engine.rewrites.slow_convolutions import benchmark_slow_convolutions
from lanework.engine.tape.tape import ExternKernel, map_leaves
from lanework.engine.tape.work import CONVOLUTIONS, flops
from tests.training import compile_for, conv, head, make_trainer


def compiled_with_times(device, monkeypatch, time_us):
    """`time_us` gets a layer's name, and whether it is benchmarked. The real timing still runs on a GPU."""
    measure = speed_trial._measure_us

    def pretend(operations, on):
        is_benchmarked = isinstance(operations[0].operator, ExternKernel)
        assert torch.backends.cudnn.benchmark == is_benchmarked
        if device == "cuda":
            measure(operations, on)
        return time_us(operations[0].origin.layer, is_benchmarked)

    monkeypatch.setattr(speed_trial, "_known_times_us", {})
    monkeypatch.setattr(speed_trial, "_measure_us", pretend)
    monkeypatch.setattr(slow_convolutions, "_can_benchmark", lambda device: True)
    torch.manual_seed(0)
    trainer, settings = make_trainer(nn.Sequential(conv(2, 8), conv(8, 6), conv(6, 4), head()), device)
    compiled = compile_for(trainer, "branch-parallel", settings)
    return compiled, replace(compiled, tape=benchmark_slow_convolutions(compiled.tape), changes_rounding=True)


def test_only_a_slow_convolution_that_gains_is_replaced_and_the_step_passes_its_check(device, monkeypatch):
    times_us = {"0": (1000, 50), "1": (1000, 950), "2": (10, 1)}
    before, after = compiled_with_times(device, monkeypatch, lambda layer, benchmarked: times_us[layer][benchmarked])
    convolutions = [operation for operation in after.tape.operations if operation.kind in CONVOLUTIONS]
    assert all(isinstance(op.operator, ExternKernel) == (op.origin.layer == "0") for op in convolutions)
    assert [(op.name, flops(op)) for op in before.tape.operations] == [
        (op.name, flops(op)) for op in after.tape.operations
    ]
    assert not torch.backends.cudnn.benchmark
    with after.start() as executor:
        check = after.check(executor)
    assert check.passed, check.message
    assert any(thread.name.startswith("lanework-cudnn") for thread in threading.enumerate())


def test_a_coarser_algorithm_is_not_taken(monkeypatch):
    on_own_thread = slow_convolutions._on_own_thread

    def coarser(convolution, device):
        operation = on_own_thread(convolution, device)

        def run(*args):
            return map_leaves(operation.operator(*args), torch.Tensor, lambda result: 1.002 * result)

        return replace(operation, operator=replace(operation.operator, run=run))

    monkeypatch.setattr(slow_convolutions, "_on_own_thread", coarser)
    before, after = compiled_with_times("cpu", monkeypatch, lambda layer, benchmarked: 50 if benchmarked else 1000)
    assert after.tape.operations == before.tape.operations


@pytest.mark.parametrize("flag", ["benchmark", "deterministic"])
def test_the_user_s_flags_turn_it_off(flag, monkeypatch):
    gpu = torch.device("cuda", 0)
    assert slow_convolutions._can_benchmark(gpu)
    monkeypatch.setattr(torch.backends.cudnn, flag, True)
    assert not slow_convolutions._can_benchmark(gpu)
