import os
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from lanework.engine import InputError, Settings
from lanework.workbench.jobs.messages import Status
from lanework.workbench.privacy import HOSTED_VARIABLE
from lanework.workbench.server import class_settings, job_board
from lanework.workbench.server.access import LECTURER, Visitor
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

        def time_left_s(self):
            return 7.0

        def outcome(self):
            self._ended.wait()
            return self.status

    monkeypatch.setattr(job_board, "Job", HeldJob)
    monkeypatch.setattr(job_board, "start_worker", lambda: SimpleNamespace(pid=None))
    monkeypatch.setattr(job_board, "lower_priority", lambda pid: None)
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


@pytest.mark.parametrize(
    ("in_class", "gpus", "device", "yields"),
    [(True, [], "auto", True), (True, ["T4"], "cpu", True), (True, ["T4"], "auto", False), (False, [], "auto", False)],
)
def test_only_a_classs_cpu_runs_yield_to_the_pages(started, monkeypatch, in_class, gpus, device, yields):
    lowered = []
    monkeypatch.setattr(job_board, "is_hosted", lambda: in_class)
    monkeypatch.setattr(job_board, "gpu_names", lambda: gpus)
    monkeypatch.setattr(job_board, "lower_priority", lowered.append)
    Board().submit(Settings(network="lenet", device=device), ADA)
    assert bool(lowered) == yields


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


@pytest.fixture
def in_class(monkeypatch):
    monkeypatch.setenv(HOSTED_VARIABLE, "1")


def test_a_classs_queue_survives_restarts_in_order(started, in_class, monkeypatch):
    board = Board()
    tickets = [board.submit(with_batch(number), Visitor(str(number), manages_all=False)) for number in range(1, 9)]
    with monkeypatch.context() as local_server:
        local_server.delenv(HOSTED_VARIABLE)
        assert Board().tickets() == []
    Board()
    after = Board()  # The first run has now been cut short twice.
    assert [job.batch for job in started] == [1, 1, 2]
    assert after.find(tickets[0].id).state == "failed"
    assert [ticket.id for ticket in after.waiting()] == [ticket.id for ticket in tickets[2:]]


def test_a_run_is_resumed_although_a_newer_process_has_its_servers_pid(started, in_class, home):
    Board().submit(with_batch(1), ADA).update(server_pid=os.getppid())
    assert Board().tickets() == []
    os.utime(next(home.glob("tickets/*.json")), (0, 0))
    assert [ticket.state for ticket in Board().tickets()] == ["running"]


def test_a_paused_queue_stays_paused_and_the_wait_follows_recent_runs(started, in_class):
    board = Board()
    board.set_paused(paused=True)
    for number in range(1, 5):
        board.submit(with_batch(number), Visitor(str(number), manages_all=False))
    class_settings._settings_by_path.clear()
    board = Board()
    assert started == []
    board.set_paused(paused=False)
    started[0].end()
    until(lambda: len(started) == 2)
    first, *_, last = board.tickets()
    first.update(duration_s=100.0)
    assert board.wait_s(last) == 100.0 + started[1].time_left_s()


def test_a_student_sees_own_and_shared_runs_and_is_told_of_a_deletion(started, in_class):
    board = Board()
    ticket = board.submit(with_batch(1), ADA)
    board.cancel(ticket, ADA)
    for shared in (True, False):
        class_settings.set_shared(ticket.id, shared=shared)
        assert board.may_see(ticket.id, BO) == (ticket.id in board.visible_run_ids(BO)) == shared
        assert not board.may_change(ticket.id, BO)
    board.register_deletion(ticket.id, LECTURER)
    after = Board().find(ticket.id)
    assert (after.message, after.dismissed) == ("The lecturer deleted this run.", False)
