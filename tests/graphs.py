"""Random operation graphs for the planner, which needs no torch."""

from hypothesis import strategies as st

from lanework.engine.planning.graph import Access, Task, build_graph


@st.composite
def graphs(draw, max_tasks=25):
    """Task n allocates buffer n, and reads or overwrites parts of earlier ones."""
    tasks = []
    for index in range(draw(st.integers(2, max_tasks))):
        accesses = [Access(index, 0, 8, True)]
        for _ in range(draw(st.integers(0, 3)) if index else 0):
            start, stop = draw(st.sampled_from([(0, 8), (0, 4), (4, 8)]))
            accesses.append(Access(draw(st.integers(0, index - 1)), start, stop, draw(st.integers(0, 4)) == 0))
        cost_us, random = draw(st.integers(1, 50)), draw(st.integers(0, 5)) == 0
        tasks.append(Task(f"task {index}", cost_us, tuple(accesses), (index,), random, site=index // 2))
    return build_graph(tasks, kept=[len(tasks) - 1])


def diamond(costs_us=(1, 10, 4, 1)):
    """0 feeds 1 and 2, and both feed 3."""
    reads = [(), (0,), (0,), (1, 2)]
    return build_graph(
        [
            Task(f"task {n}", cost, (Access(n, 0, 8, True), *(Access(b, 0, 8, False) for b in reads[n])), (n,))
            for n, cost in enumerate(costs_us)
        ]
    )
