import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from lanework.engine.device.cuda_driver import Driver
from lanework.engine.device.streams import capture_stream, capturing, work_stream

pytestmark = pytest.mark.gpu

GPU = torch.device("cuda", 0)


def pooled_streams():
    return {torch.cuda.Stream(GPU, priority=priority).cuda_stream for priority in (0, -1, -2, -3) for _ in range(32)}


def test_the_streams_are_distinct_and_outside_the_shared_pool():
    streams = [capture_stream(GPU), work_stream(GPU), work_stream(GPU, 1), work_stream(GPU, priority=-1)]
    handles = {stream.cuda_stream for stream in streams}
    assert len(handles) == len(streams) and handles.isdisjoint(pooled_streams())
    assert capture_stream(torch.device("cuda")) is capture_stream(GPU)


def test_a_thread_that_has_not_used_cuda_gets_a_stream_with_its_priority():
    with ThreadPoolExecutor(1) as pool:
        stream = pool.submit(work_stream, GPU, 1000, priority=-2).result()
    torch.cuda.synchronize(GPU)
    assert Driver("read a priority").call("cuStreamGetPriority", stream.cuda_stream) == [-2]


def test_resetting_a_graph_frees_no_workspace_that_another_graph_uses():
    """The user's graph is captured on a pooled stream, and more graphs are reset than the pool has streams."""
    matrix = torch.randn(256, 256, device=GPU)
    user_stream, user_graph, live_graph = torch.cuda.Stream(GPU), torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
    for stream in (user_stream, work_stream(GPU)):
        torch.cuda.synchronize(GPU)
        with torch.cuda.stream(stream):
            expected = matrix @ matrix  # This allocates the stream's workspace.
    with torch.cuda.graph(user_graph, stream=user_stream):
        user_result = matrix @ matrix
    with capturing(live_graph, GPU):
        live_result = matrix @ matrix
    allocated = torch.cuda.memory_allocated(GPU)
    for _ in range(40):
        graph = torch.cuda.CUDAGraph()
        with capturing(graph, GPU):
            matrix @ matrix
        graph.reset()
    assert torch.cuda.memory_allocated(GPU) >= allocated
    torch.cuda.empty_cache()
    user_graph.replay()
    live_graph.replay()
    torch.testing.assert_close((user_result, live_result), (expected, expected))


def test_a_failed_capture_leaves_the_streams_usable():
    counter, before = torch.zeros(1, device=GPU), torch.cuda.current_stream(GPU)
    with pytest.raises(ZeroDivisionError), capturing(torch.cuda.CUDAGraph(), GPU):
        counter += 1
        raise ZeroDivisionError
    assert torch.cuda.current_stream(GPU) == before
    graph = torch.cuda.CUDAGraph()
    with capturing(graph, GPU):
        counter += 1
    graph.replay()
    assert counter.item() == 1


def test_a_dropped_graph_in_a_reference_cycle_outlasts_a_capture():
    counter = torch.zeros((), device=GPU)

    class Owner:
        def __init__(self):
            self.itself, self.graph = self, torch.cuda.CUDAGraph()
            with capturing(self.graph, GPU):
                counter.add_(1)

    graph, owners = torch.cuda.CUDAGraph(), [Owner()]
    dropped = weakref.ref(owners[0])
    with capturing(graph, GPU):
        owners.clear()
        many_objects = [[] for _ in range(1_000_000)]  # Enough to start collections of every generation.
        counter.add_(len(many_objects))
        assert dropped()
    gc.collect()
    graph.replay()
    assert dropped() is None and counter.item() == 1_000_000
