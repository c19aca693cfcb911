import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from lanework.engine import InputError, Settings
from lanework.workbench.jobs.messages import Status
from lanework.workbench.server import job_board
from lanework.workbench.server.access import Visitor
from lanework.workbench.server.job_board import Board
from tests.waiting import until

ADA, BO = Visitor("ada", manages_all=False), Visitor("bo", manages_all=False)


@pytest.fixture
def started(monkeypatch):
    """The list of jobs, in the order that they started. Each runs until the test ends it."""
    jobs = []

    class HeldJob:
        def __init__(self, orders, limits, worker):
            self.batch = orders[0].settings.batch
            self.limits = limits
            self._ended = threading.Event()
            jobs.append(self)

        def end(self, state="complete", message="done"):
            self.status = Status(state=state, message=message)
            self._ended.set()

        def cancel(self, message):
            self.end("cancelled", message)

        def outcome(self):
            self._ended.wait()
            return self.status

    monkeypatch.setattr(job_board, "Job", HeldJob)
    monkeypatch.setattr(job_board, "start_worker", lambda: None)
    return jobs


def with_batch(batch):
    return Settings(network="lenet", batch=batch)


def test_twenty_runs_are_served_in_order(started):
    board = Board()
    for number in range(1, 21):
        board.submit(with_batch(number), Visitor(f"student {number}", manages_all=False))
    for number in range(1, 21):
        until(lambda count=number: len(started) == count)
        started[-1].end()
    assert [job.batch for job in started] == list(range(1, 21))


def test_a_double_click_is_one_run_and_a_visitor_may_have_two_waiting(started):
    board = Board()
    with ThreadPoolExecutor(2) as threads:
        first, again = threads.map(board.submit, [with_batch(1)] * 2, [ADA] * 2)
    assert first is again
    second, _ = board.submit(with_batch(2), ADA), board.submit(with_batch(3), ADA)
    with pytest.raises(InputError, match="2 runs waiting"):
        board.submit(with_batch(4), ADA)
    with pytest.raises(InputError, match="Only its owner"):
        board.cancel(second, BO)
    board.cancel(second, ADA)
    board.cancel(first, ADA)
    assert [job.batch for job in started] == [1, 3]


def test_a_guest_is_limited_and_sees_only_their_own_runs(started):
    board = Board()
    owner = Visitor("owner", manages_all=True)
    owners, guests = board.submit(with_batch(1), owner), board.submit(with_batch(2), ADA)
    board.cancel(owners, owner)
    assert [job.limits for job in started] == [None, job_board.VISITOR_LIMITS]
    assert [board.may_see(run_id, ADA) for run_id in (owners.id, "saved-by-cli", guests.id)] == [False, False, True]
    assert board.may_see(guests.id, owner)


def test_owners_and_failures_outlive_the_server(started):
    board = Board()
    failed, cut_short = board.submit(with_batch(1), ADA), board.submit(with_batch(2), BO)
    started[0].end("failed", "Out of memory.")
    until(lambda: len(started) == 2)
    board.tickets()  # Waits until the board has finished with the change.
    after = Board()
    assert [after.find(ticket.id).message for ticket in (failed, cut_short)] == [
        "Out of memory.",
        "The server stopped before this run had finished.",
    ]
    assert after.may_change(failed.id, ADA) and not after.may_change(failed.id, BO)
    after.find(failed.id).update(dismissed=True)
    assert [ticket.id for ticket in Board().tickets()] == [cut_short.id]
