from lanework.engine.analysis.script_timeline import STEP_MARKER, step_timeline
from lanework.engine.analysis.traces.events import DeviceEvent, HostEvent, TimeWindow, Trace


def kernel(name, launch_us, stream, call="cudaGraphLaunch"):
    launch = HostEvent(call, launch_us, launch_us + 1, "main")
    return DeviceEvent(name, "kernel", launch_us + 100, 1.0, stream, correlation=launch_us, launch=launch)


def test_kernels_are_labelled_by_what_launched_them_even_inside_a_closure():
    ranges = {
        STEP_MARKER: (5, 6),
        "Optimizer.step#Adam.step": (7, 60),
        "Lanework forward: Net": (10, 15),
        "autograd::engine::evaluate_function: Replay": (29, 40),
        "Lanework backward: Net": (30, 35),
    }
    events = [
        kernel("warm-up", 1, "7"),
        kernel("left", 11, "13"),
        kernel("right", 11, "14"),
        kernel("loss", 20, "7", "cudaLaunchKernel"),
        kernel("prefetch", 21, "9", "cudaMemcpyAsync"),
        kernel("gradient", 31, "21"),
        kernel("accumulate", 38, "7", "cudaLaunchKernel"),
        kernel("adam", 50, "7"),
    ]
    activities = [HostEvent(name, *span, "main") for name, span in ranges.items()]
    timeline = step_timeline(Trace(events, TimeWindow(0, 200), {}, activities=activities), on_gpu=True)
    assert timeline[0].start_us == 0
    assert [(item.name, item.layer, item.phase, item.lane) for item in timeline] == [
        ("left", "Net", "forward", 0),
        ("right", "Net", "forward", 1),
        ("loss", "(not replayed)", "forward", 0),
        ("prefetch", "(not replayed)", "forward", 2),
        ("gradient", "Net", "backward", 0),
        ("accumulate", "(not replayed)", "backward", 0),
        ("adam", "(optimizer)", "update", 0),
    ]
