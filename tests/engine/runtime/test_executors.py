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


def test_lanes_are_threads_and_the_core_count_is_restored():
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
    roles = [operation.role for operation in compiled.tape.operations]

    def delay_weight_gradients(launch):
        if roles[launch.operation] == "weight gradient":
            spin(5_000_000)

    def after_one_step(plan):
        with trainer.snapshot(), CudaGraphExecutor(compiled.tape, plan, delay_weight_gradients) as executor:
            executor.step()
            return torch.cat([parameter.detach().flatten() for parameter in trainer.parameters.values()])

    phases = [operation.origin.phase for operation in compiled.tape.operations]
    extra_lane = compiled.plan.lanes
    racy_launches = [
        replace(launch, lane=extra_lane, waits=(), frees=()) if phases[launch.operation] == "update" else launch
        for launch in compiled.plan.launches
    ]
    assert not torch.allclose(
        after_one_step(compiled.plan),
        after_one_step(replace(compiled.plan, launches=tuple(racy_launches), lanes=extra_lane + 1)),
    )
