import os
from datetime import UTC, datetime, timedelta

import pytest
from filelock import FileLock

from lanework.engine import save_run
from lanework.engine.errors import InputError
from lanework.engine.runs import folders
from lanework.workbench import store
from lanework.workbench.present.run_table import run_row
from tests.run_kinds import KINDS, PARALLEL, SOUND, changed


@pytest.mark.parametrize(
    ("kind", "best_schedule", "speedup", "status"),
    [
        ("sound", "branch-parallel", PARALLEL.speedup, "complete"),
        ("overlap loses", "serial", 1.0, "complete"),
        ("eager wins", "eager", 1.2, "complete"),
        ("eager only", "eager", None, "failed"),
        ("failed at once", "", None, "failed"),
        ("cancelled", "", None, "cancelled"),
        ("disturbed", "", None, "finished, timing unreliable"),
        ("check failed", "", None, "check failed"),
        ("accelerate", "branch-parallel", PARALLEL.speedup, "complete"),
        ("script", "branch-parallel", 2.0 / PARALLEL.step_ms, "complete"),
        ("fast script", "the script as it is", 1.0, "complete"),
    ],
)
def test_a_row_claims_no_more_than_the_run_shows(kind, best_schedule, speedup, status):
    row = run_row("id", KINDS[kind], recorded=False)
    assert (row.best_schedule, row.speedup, row.status) == (best_schedule, pytest.approx(speedup), status)


def test_a_row_needs_no_timelines():
    entries = {entry.id: entry for entry in store.recorded_entries()}
    rows = {run_id: run_row(run_id, entry.load_figures(), recorded=True) for run_id, entry in entries.items()}
    assert all(row.best_schedule and row.speedup >= 1 for row in rows.values())
    fused = "recorded-fusion-and-auto-googlenet"
    assert rows[fused] == run_row(fused, entries[fused].load(), recorded=True)
    assert rows[fused].best_schedule == "auto+fused" and rows[fused].schedule_note.startswith("chose branch-parallel")


def test_a_file_that_is_cut_short_after_its_header_is_named_as_damaged():
    entry = store.add(SOUND.model_dump_json().encode(), "upload")
    entry.path.write_bytes(entry.path.read_bytes()[:-100])
    with pytest.raises(InputError, match="damaged"):
        entry.load_figures()


def test_a_run_whose_process_died_is_not_in_progress_while_a_later_one_is():
    now = datetime.now(UTC)
    for name, age in (("dead", timedelta(hours=1)), ("live", timedelta(minutes=1))):
        path = folders.runs_folder() / f"{name}.json.gz"
        save_run(changed(SOUND, status="incomplete", created=now - age), path)
        os.utime(path, (0, (now - age / 2).timestamp()))
    live, dead = store.saved_entries()
    with FileLock(folders.device_lock()):
        assert store.is_being_written(live) and not store.is_being_written(dead)
    assert not store.is_being_written(live)
