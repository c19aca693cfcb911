"""The code of sample_nets/two_streams.py as text, and the record of what it did on a GPU."""

import gzip
from datetime import date
from importlib.resources import files

from lanework.engine.runs.run import Kernel, Record
from lanework.sample_nets import RECORDED_LESSONS

RECORDING_FILE = "two-streams.json.gz"
FINAL_WAIT = "main.wait_event(b_ready)"


class HandWrittenVariant(Record):
    """What one version of the code did. Lane 0 is the main stream, and a kernel's layer is left, right or add."""

    kernels: tuple[Kernel, ...]
    wrong_results: int  # Each trial had a new input.
    wrong_results_on_same_input: int  # Each trial repeated the input of a correct call.


class TwoStreamsRecording(Record):
    """The output of `lanework bench --suite two-streams`."""

    gpu: str
    created: date
    trials: int
    one_stream: HandWrittenVariant
    two_streams: HandWrittenVariant
    without_wait: HandWrittenVariant


def module_source() -> str:
    """Return the text of sample_nets/two_streams.py. Importing it would load torch."""
    return (files("lanework.sample_nets") / "two_streams.py").read_text(encoding="utf-8")


def shipped_recording() -> TwoStreamsRecording:
    return TwoStreamsRecording.model_validate_json(gzip.decompress((RECORDED_LESSONS / RECORDING_FILE).read_bytes()))
