"""The hand-written code that a lesson shows: on a GPU, and in the shipped record of it."""

import pytest
import torch

from lanework.engine.analysis.overlap import overlap_of
from lanework.workbench.bench.two_streams import record
from lanework.workbench.present.lessons.two_streams import shipped_recording


@pytest.mark.parametrize("get_recording", [shipped_recording, pytest.param(record, marks=pytest.mark.gpu)])
def test_the_branches_overlap_and_deleting_the_wait_gives_wrong_results(get_recording):
    recording = get_recording()
    one, two, racing = recording.one_stream, recording.two_streams, recording.without_wait
    assert [kernel.lane for kernel in one.kernels] == [0, 0, 0, 0] and overlap_of(one.kernels).share < 0.01
    assert [kernel.lane for kernel in two.kernels] == [1, 1, 0, 0] and overlap_of(two.kernels).share > 0.2
    assert one.wrong_results == two.wrong_results == 0
    _, makes_b, _, add = two.kernels
    assert add.start_us >= makes_b.end_us

    _, makes_b, _, add = racing.kernels
    assert add.end_us < makes_b.end_us
    assert (racing.wrong_results, racing.wrong_results_on_same_input) == (recording.trials, 0)


@pytest.mark.gpu
def test_a_launch_returns_before_its_kernel_has_finished():
    x = torch.randn(2, 2**24, device="cuda")
    x.cumsum(dim=1)
    torch.cuda.synchronize()
    y = x.cumsum(dim=1)
    assert not torch.cuda.current_stream().query()
    y[0, 0].item()
    assert torch.cuda.current_stream().query()
