"""The server's jobs. They belong to the process, not to a browser tab, so a reloaded page finds them."""

import secrets
import threading

from lanework.engine.errors import InputError
from lanework.engine.runs import folders
from lanework.engine.spec.settings import Settings

from ..jobs.job import Job, Order
from . import hosting

_jobs: dict[str, Job] = {}
_lock = threading.Lock()


def submit(settings: Settings) -> str:
    """Gives the job's id. On a shared server, only who knows it can cancel the job."""
    hosted = hosting.is_hosted()
    with _lock:
        if hosted and len(running()) >= hosting.MOST_JOBS:
            raise InputError(f"{hosting.MOST_JOBS} runs are waiting already. Try again shortly.")
        job_id = secrets.token_hex(8)
        order = Order(settings=settings, path=folders.new_run_path(settings.network))
        _jobs[job_id] = Job([order], hosting.LIMITS if hosted else None)
    return job_id


def find(job_id: str | None) -> Job | None:
    return _jobs.get(job_id or "")


def running() -> dict[str, Job]:
    return {job_id: job for job_id, job in list(_jobs.items()) if job.running}
