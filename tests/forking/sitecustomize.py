"""Python runs this at its start when this folder is on PYTHONPATH, which makes a server fork its workers."""

from forked_workers import ForkedWorker

from lanework.workbench.jobs import job

job.start_worker = ForkedWorker
