import copy
import multiprocessing
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import combinations

import pytest

from lanework.workbench.bench.phases import Phases


@pytest.mark.parametrize("phases", [(5, 5, 5), (1, 5, 5), (2, 5, 5), (3, 5, 4)])
def test_no_one_is_timed_beside_another_however_early_one_ends(phases):
    """When one network failed, the others were once timed while their neighbours compiled."""
    shared_plan, spans = Phases(multiprocessing.get_context("spawn"), len(phases)), []

    def work(number):
        own = copy.copy(shared_plan)
        own.begin()
        for phase in range(phases[number]):
            own.share(shared := phase % 2 == 1)
            started = time.perf_counter()
            time.sleep(0.03 * number if shared else 0.005)
            spans.append((started, time.perf_counter(), shared))
        own.end()

    with ThreadPoolExecutor(len(phases)) as threads:
        list(threads.map(work, range(len(phases))))
    overlapping = [(a[2], b[2]) for a, b in combinations(sorted(spans), 2) if b[0] < a[1]]
    assert len(spans) == sum(phases) and set(overlapping) == {(True, True)}
