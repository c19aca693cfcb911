"""Published prototxt files, against the parameter counts and shapes that Caffe gives them."""

import math

import pytest
import torch

from lanework.engine import InputError, Settings
from lanework.engine.tape.tape import LOSS_KEY
from lanework.engine.workloads.trainer import Trainer
from lanework.workbench.jobs.networks import load_workload
from tests.shared import expectations


@pytest.mark.parametrize(("path", "expected"), expectations("prototxt"))
def test_a_published_file_has_the_expected_shapes_and_trains(path, expected):
    settings = Settings.parse(network=str(path), batch=2)
    if "refused_naming" in expected:
        lines = path.read_text().splitlines()
        line = next(number for number, text in enumerate(lines, 1) if expected["refused_naming"] + "'" in text)
        with pytest.raises(InputError, match=f"line {line}: .*unsupported type '{expected['refused_naming']}'"):
            load_workload(settings)
        return
    workload = load_workload(settings)
    assert list(workload.input_shape) == expected["input_shape"]
    assert sum(parameter.numel() for parameter in workload.model.parameters()) == expected["parameters"]
    assert {name: list(workload.blob_shapes[name]) for name in expected["blob_shapes"]} == expected["blob_shapes"]
    assert not [note for note in workload.notes if note.startswith("Warning")]

    trainer = Trainer(workload, settings, torch.device("cpu"))
    first = next(iter(trainer.parameters.values()))
    before = first.clone()
    outputs = trainer.run()
    assert 0 < outputs.pop(LOSS_KEY).item() < math.inf and len(outputs) == len(trainer.parameters)
    assert all(gradient.isfinite().all() for gradient in outputs.values())
    assert not torch.equal(first, before)
