import copy
import multiprocessing
import time
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor
from itertools import combinations

import pytest

from lanework.workbench.bench.phases import Phases

Span = namedtuple("Span", "start end is_shared")


@pytest.mark.parametrize("phase_counts", [(5, 5, 5), (1, 5, 5), (2, 5, 5), (3, 5, 4)])
def test_no_worker_is_timed_beside_another_even_if_one_ends_early(phase_counts):
    original = Phases(multiprocessing.get_context("spawn"), len(phase_counts))
    spans = []

    def work(worker):
        phases = copy.copy(original)
        phases.begin()
        for phase in range(phase_counts[worker]):
            is_shared = phase % 2 == 1
            phases.share(is_shared)
            started = time.perf_counter()
            time.sleep(0.03 * worker if is_shared else 0.005)
            spans.append(Span(started, time.perf_counter(), is_shared))
        phases.end()

    with ThreadPoolExecutor(len(phase_counts)) as threads:
        list(threads.map(work, range(len(phase_counts))))
    overlapping = [(first, second) for first, second in combinations(sorted(spans), 2) if second.start < first.end]
    assert len(spans) == sum(phase_counts)
    assert {(first.is_shared, second.is_shared) for first, second in overlapping} == {(True, True)}
