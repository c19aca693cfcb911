import psutil
import pytest
from filelock import FileLock

from lanework.engine import Settings
from lanework.engine.runs.folders import device_lock
from lanework.workbench.jobs.messages import Limits
from lanework.workbench.server import predictions
from tests.waiting import until

NETWORK = "from torch import nn\nfrom width import WIDTH\nnet = nn.Linear(64, WIDTH)\n"


@pytest.fixture
def submit(forked, tmp_path):
    def submit_file(text, width=10):
        (tmp_path / "net.py").write_text(text)
        (tmp_path / "width.py").write_text(f"WIDTH = {width}")
        settings = Settings.parse(network=f"{tmp_path}/net.py:net", schedules=())
        return predictions.predictor().submit(settings, limited=True)

    yield submit_file
    predictions.predictor().close()


def test_predictions_follow_edits_while_a_run_has_the_device(submit):
    device_lock().parent.mkdir(parents=True, exist_ok=True)
    with FileLock(device_lock()):
        for width in (10, 20):
            job = submit(NETWORK, width)
            assert job.wait().state == "complete", job.status.message
            assert job.run.predicted and job.run.workload.parameters == 65 * width
        status = submit(NETWORK + "net = nn.Linear()").wait()
    assert (status.state, status.line) == ("failed", 4) and "TypeError" in status.message


def test_a_network_that_hangs_or_crashes_harms_no_other(submit, monkeypatch, tmp_path):
    pid_file = tmp_path / "pid"
    hanging = f"import os\nos.symlink(str(os.getpid()), {str(pid_file)!r})\nwhile True: pass"
    job = submit(hanging)
    until(pid_file.is_symlink)
    assert "crashed" in submit("import os\nos._exit(3)").wait().message
    assert job.running and job.cancel().state == "cancelled"
    until(lambda: not psutil.pid_exists(int(pid_file.readlink().name)))

    for limits, limit in [
        (Limits(seconds=0.2, memory_mib=1e6), "0.2 seconds"),
        (Limits(seconds=60, memory_mib=1), "1 MiB"),
    ]:
        with monkeypatch.context() as patch:
            patch.setattr(predictions, "VISITOR_LIMITS", limits)
            assert f"limit of {limit}" in submit("import time\ntime.sleep(600)").wait().message

    predictions.predictor()._worker.kill()
    assert submit(NETWORK).wait().state == "complete"
