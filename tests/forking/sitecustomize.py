"""Python runs this at its start when this folder is on PYTHONPATH, which makes a server fork its workers."""

from forked_workers import ForkedPredictionWorker, ForkedWorker

from lanework.workbench.jobs import job
from lanework.workbench.server import predictions

job.start_worker = ForkedWorker
predictions.start_prediction_worker = ForkedPredictionWorker
