import numpy as np
import pytest
import torch

from lanework.engine import InputError, Settings
from lanework.engine.prediction.accuracy import held_out_accuracy
from lanework.engine.prediction.cost_model import signature_costs
from lanework.engine.prediction.fitted_model import FittedCostModel, shipped_model
from lanework.engine.prediction.signatures import OperationSignature, TensorLayout
from lanework.workbench.bench import run_bench
from lanework.workbench.bench.costs.cases import CostCase, fitted_cases, held_out_cases
from lanework.workbench.bench.costs.evaluation import prediction_errors, recorded_measurements
from lanework.workbench.bench.costs.fit import fit_model, timed_operations
from lanework.workbench.bench.costs.networks import FITTED, HELD_OUT
from lanework.workbench.bench.costs.random_layers import IndependentLayers, RandomLayer
from lanework.workbench.bench.costs.records import CaseRecord, TracedOperation, read_records
from lanework.workbench.bench.costs.workers import collect


def relu(elements):
    layout = TensorLayout((elements,), (1,), "float32", 4, is_aligned=True)
    return OperationSignature("relu", (("self", layout),), (), (layout,), 0, 8 * elements, is_pointwise=True)


def convolution(batch, channels):
    images = TensorLayout((batch, channels, 8, 8), (64 * channels, 64, 8, 1), "float32", 4, is_aligned=True)
    weight = TensorLayout((channels, channels, 1, 1), (channels, 1, 1, 1), "float32", 4, is_aligned=True)
    scalars = ("stride", (1, 1)), ("dilation", (1, 1)), ("transposed", False), ("groups", 1)
    return OperationSignature("convolution", (("input", images), ("weight", weight)), scalars, (images,), 0, 0, False)


def traced_record(network, signatures, times_us):
    use = {"repeats": 1, "names": (), "kernels": 1, "fill": 0.5, "active_sms": 1, "workspace_bytes": 0}
    return CaseRecord(
        case=CostCase(purpose="kernels", settings=Settings(network=network)),
        device="test",
        versions={},
        took_s=0,
        signatures=tuple(signatures),
        traced=[TracedOperation(signature=index, time_us=time_us, **use) for index, time_us in enumerate(times_us)],
    )


def test_a_random_convolution_of_a_held_out_shape_is_not_fitted_at_any_batch():
    layers = traced_record("layers:unaligned-convolution", [convolution(4, 6), convolution(4, 7), relu(8)], [1, 2, 3])
    held_out = traced_record("own:vae", [convolution(32, 6), relu(8)], [4, 5])
    assert [operation.time_us for operation in timed_operations([layers], [held_out])] == [2]


@pytest.mark.parametrize("channels_last", [False, True])
def test_a_random_layers_gradient_has_the_layout_of_its_output(channels_last):
    """Otherwise its backward pass includes a copy, and the fit cannot use its time."""
    memory_format = torch.channels_last if channels_last else torch.contiguous_format
    gradients = []

    def layer(noise):
        output = noise.contiguous(memory_format=memory_format)
        output.register_hook(gradients.append)
        return output

    IndependentLayers([RandomLayer(layer, ((2, 3, 4, 4),))])(torch.zeros(2)).backward()
    assert gradients[0].is_contiguous(memory_format=memory_format)


def test_no_held_out_network_is_fitted():
    held_out = {network.name for network in HELD_OUT}
    accuracy = held_out_accuracy()
    assert len(held_out) == 20
    assert held_out == set(accuracy.held_out_networks) == {case.settings.network for case in recorded_measurements()}
    assert accuracy.fitted_networks == shipped_model().header.networks
    assert held_out.isdisjoint([*accuracy.fitted_networks, *(case.settings.network for case in fitted_cases(0))])
    assert len({network.family for network in HELD_OUT} - {network.family for network in FITTED}) == 10


def test_every_case_has_valid_settings_and_a_file_of_its_own():
    cases = [*held_out_cases(), *fitted_cases(0), *fitted_cases(1)]
    assert len({case.name for case in cases}) == len(cases)
    assert all(case.settings.checked().schedules[0] == "serial" for case in cases if case.purpose != "kernels")


def test_a_held_out_network_is_predicted_within_the_quoted_errors():
    case = next(case for case in recorded_measurements() if case.settings.network == "own:vae" and len(case.steps) == 2)
    accuracy = held_out_accuracy()
    serial, parallel = prediction_errors(case)
    assert max(abs(serial.step_time), abs(parallel.step_time)) <= accuracy.step_time.worst
    assert serial.speedup is None and abs(parallel.speedup) <= accuracy.speedup.worst


def test_the_fit_learns_a_planted_law_and_extrapolates_it(tmp_path):
    def true_us(elements):
        return (3 + elements / 1e5) * (2 if 1e5 < elements < 1e6 else 1)  # Only the trees can learn the step.

    sizes = np.geomspace(1e2, 1e8, 300).astype(int).tolist()
    traced_record("lenet", map(relu, sizes), map(true_us, sizes)).save(tmp_path)
    model = FittedCostModel.from_bytes(fit_model(timed_operations(read_records(tmp_path)), ["lenet"]).to_bytes())
    unseen = [30_000, 400_000, 10**10]
    costs = signature_costs([relu(size) for size in unseen], model)
    assert [cost.time_us for cost in costs] == pytest.approx([true_us(size) for size in unseen], rel=0.15)
    assert [cost.fill for cost in costs] == pytest.approx([0.5] * 3, abs=0.01)


@pytest.mark.parametrize(
    ("suite", "networks", "has_folder", "message"),
    [
        ("costs", [], False, "needs --out"),
        ("costs", [], True, "no measurements"),
        ("costs", ["nonesuch"], True, "nonesuch"),
        ("predictions", ["lenet"], False, "held-out network"),
    ],
)
def test_the_suites_refuse_what_they_cannot_do(tmp_path, suite, networks, has_folder, message):
    with pytest.raises(InputError, match=message):
        run_bench(suite, networks, None, "cpu", (), tmp_path if has_folder else None)


@pytest.mark.gpu
def test_workers_trace_kernels_and_time_steps(tmp_path):
    settings = Settings(network="own:tiny-mlp", schedules=("serial", "branch-parallel"))
    cases = [CostCase(purpose=purpose, settings=settings) for purpose in ("kernels", "steps")]
    collect(cases, tmp_path, torch.device("cuda", 0), workers=2, seconds=120)
    kernels, steps = read_records(tmp_path)
    assert (kernels.error, steps.error) == (None, None)
    products = [traced for traced in kernels.traced if kernels.signatures[traced.signature].kind == "mm"]
    assert products and all(traced.time_us > 0 and 0 < traced.fill <= 1 for traced in products)
    serial, parallel = steps.schedules
    assert set(serial.lanes) == {0} and max(parallel.lanes) > 0 and parallel.peak_memory_mib > 0
