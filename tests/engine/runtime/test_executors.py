import threading
from contextlib import closing
from dataclasses import replace

import pytest
import torch

from lanework.engine.device.torch_private import spin
from lanework.engine.errors import RaceError
from lanework.engine.runtime.cuda_graph import CudaGraphExecutor
from tests.training import compile_for, make_trainer, two_branches


def compiled_on(device):
    trainer, settings = make_trainer(two_branches(), device)
    return trainer, compile_for(trainer, "branch-parallel", settings)


def without_waits(plan):
    return replace(plan, launches=tuple(replace(launch, waits=(), frees=()) for launch in plan.launches))


def test_a_racy_plan_never_starts(device):
    _, compiled = compiled_on(device)
    with pytest.raises(RaceError):
        replace(compiled, plan=without_waits(compiled.plan)).start()


def test_lanes_are_threads_and_leave_the_core_count_alone():
    cores, seen = torch.get_num_threads(), set()
    _, compiled = compiled_on("cpu")
    with closing(compiled.start(lambda launch: seen.add((launch.lane, threading.get_ident())))) as executor:
        executor.step()
    assert len(seen) == len({thread for _, thread in seen}) == compiled.plan.lanes > 1
    assert torch.get_num_threads() == cores


def test_a_failing_lane_wakes_the_others():
    def fail(launch):
        if launch.lane == 1:
            raise ZeroDivisionError

    with closing(compiled_on("cpu")[1].start(fail)) as executor, pytest.raises(ZeroDivisionError):
        executor.step()


@pytest.mark.gpu
def test_delays_do_expose_a_missing_wait():
    """Without this, the delays in the other GPU tests would prove nothing."""
    trainer, compiled = compiled_on("cuda")
    names = [operation.role for operation in compiled.tape.operations]

    def late_gradients(launch):
        if names[launch.operation] == "weight gradient":
            spin(5_000_000)

    def after_one_step(plan):
        with trainer.preserved(), CudaGraphExecutor(compiled.tape, plan, late_gradients) as executor:
            executor.step()
            return torch.cat([parameter.detach().flatten() for parameter in trainer.parameters.values()])

    phases = [operation.origin.phase for operation in compiled.tape.operations]
    spare = compiled.plan.lanes
    hasty = [
        replace(x, lane=spare, waits=(), frees=()) if phases[x.operation] == "update" else x
        for x in compiled.plan.launches
    ]
    assert not torch.allclose(
        after_one_step(compiled.plan),
        after_one_step(replace(compiled.plan, launches=tuple(hasty), lanes=spare + 1)),
    )
