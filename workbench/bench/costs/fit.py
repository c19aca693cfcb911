"""Fits the cost model: first the weights of each class's terms, and then trees that correct their weighted sum."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, median
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares

from lanework.engine.errors import UnavailableError
from lanework.engine.prediction.features import CostInputs, CostTerms, cost_inputs
from lanework.engine.prediction.fitted_model import (
    ClassFit,
    CostColumns,
    FittedCostModel,
    ModelHeader,
    by_group,
    tree_inputs,
)
from lanework.engine.prediction.library_calls import library_calls
from lanework.engine.prediction.signatures import OperationSignature
from lanework.engine.prediction.trees import BoostedTrees
from lanework.engine.tape.work import CONVOLUTIONS

from .networks import FITTED
from .random_layers import RANDOM_LAYERS_PREFIX, UNALIGNED_CONVOLUTIONS
from .records import CaseRecord, TracedOperation

_Floats = NDArray[np.float64]

_PRIOR_WEIGHTS = CostTerms(memory=1.2, compute=1.0, blocks=0.5, sequential=0.5, reduction=0.5, launch=2.0)
_PRIOR_STRENGTH = 0.3  # How firmly a class's weights are held to those of the broader class.


@dataclass(frozen=True)
class TreeBudget:
    trees: int
    leaves: int  # At most 128, so that a node's offset to its right child fits in a byte.
    learning_rate: float


_TIME_BUDGETS = {
    "convolution": TreeBudget(trees=1000, leaves=96, learning_rate=0.06),
    "general": TreeBudget(trees=600, leaves=64, learning_rate=0.06),
}
_USUAL_TIME_BUDGET = TreeBudget(trees=300, leaves=32, learning_rate=0.06)
_OTHER_BUDGET = TreeBudget(trees=60, leaves=48, learning_rate=0.2)


@dataclass(frozen=True)
class TimedOperation:
    """All the measurements of one signature."""

    inputs: CostInputs
    time_us: float
    traced: TracedOperation | None
    repeats: int  # How often it occurs in the networks. The random layers do not count.


def timed_operations(records: Iterable[CaseRecord], held_out: Iterable[CaseRecord] = ()) -> list[TimedOperation]:
    """Merge the records' measurements by signature. Leave out random convolutions of a held-out network's shapes."""
    names = {network.name for network in FITTED}
    held_out_shapes = {
        _convolution_shape(signature)
        for record in held_out
        for signature in record.signatures
        if signature.kind in CONVOLUTIONS
    }
    times_us: dict[OperationSignature, list[float]] = defaultdict(list)
    traced: dict[OperationSignature, TracedOperation] = {}
    repeats: dict[OperationSignature, int] = defaultdict(int)
    for record in records:
        is_network = record.case.settings.network in names
        for operation in record.traced:
            signature = record.signatures[operation.signature]
            if signature.kind in CONVOLUTIONS:
                if not is_network and _convolution_shape(signature) in held_out_shapes:
                    continue
            elif record.case.settings.network == RANDOM_LAYERS_PREFIX + UNALIGNED_CONVOLUTIONS:
                continue  # The noise and losses of so many layers would outnumber the networks' own operations.
            times_us[signature].append(operation.time_us)
            traced[signature] = operation
            repeats[signature] += operation.repeats if is_network else 0
        for schedule in record.schedules:
            for index, cost_us in zip(schedule.signatures, schedule.costs_us, strict=True):
                times_us[record.signatures[index]].append(cost_us)
                repeats[record.signatures[index]] += 1
    return [
        TimedOperation(cost_inputs(signature), median(times), traced.get(signature), repeats[signature])
        for signature, times in times_us.items()
        if len(library_calls(signature)) == 1
    ]


def _convolution_shape(convolution: OperationSignature) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return the sizes of the weight, and of one sample of the input."""
    return convolution.required("weight").sizes, convolution.required("input").sizes[1:]


def fit_model(operations: Sequence[TimedOperation], networks: Sequence[str]) -> FittedCostModel:
    classes = _fit_classes(operations)
    trees = {}
    for group, indices in by_group([operation.inputs for operation in operations]).items():
        members = [operations[index] for index in indices]
        rows, estimates = tree_inputs([member.inputs for member in members], classes)
        measured = _measured_columns(members)
        # A step's time depends most on its long and its frequent operations.
        importance = (1 + measured.time_us.clip(max=1000)) ** 0.25 * [
            (1 + member.repeats) ** 0.25 for member in members
        ]
        for target, values in measured.as_targets(estimates).items():
            budget = _TIME_BUDGETS.get(group, _USUAL_TIME_BUDGET) if target == "time" else _OTHER_BUDGET
            known = ~np.isnan(values)
            trees[f"{group} {target}"] = _fit_trees(rows[known], values[known], importance[known], budget)
    return FittedCostModel(ModelHeader(classes=classes, networks=tuple(networks), operations=len(operations)), trees)


def _measured_columns(operations: Sequence[TimedOperation]) -> CostColumns:
    def traced(field: str) -> _Floats:
        return np.array([getattr(operation.traced, field, np.nan) for operation in operations], dtype=float)

    times_us = np.array([operation.time_us for operation in operations])
    # cuBLAS's workspace belongs to a stream, whose first product allocates it. The model of the allocator counts it.
    has_own_workspace = [operation.inputs.group != "product" for operation in operations]
    workspace_bytes = np.where(has_own_workspace, traced("workspace_bytes"), 0)
    return CostColumns(times_us, traced("fill"), traced("active_sms"), traced("kernels"), workspace_bytes)


def _fit_classes(operations: Sequence[TimedOperation]) -> dict[str, ClassFit]:
    members: dict[tuple[str, ...], list[TimedOperation]] = defaultdict(list)
    for operation in operations:
        for depth in range(len(operation.inputs.classes)):
            members[operation.inputs.classes[: depth + 1]].append(operation)
    fits: dict[str, ClassFit] = {}
    for path in sorted(members, key=len):
        broader = fits[path[-2]] if len(path) > 1 else ClassFit(weights=_PRIOR_WEIGHTS, kernels=1.0)
        fits[path[-1]] = _fit_class(members[path], broader)
    return fits


def _fit_class(operations: Sequence[TimedOperation], broader: ClassFit) -> ClassFit:
    """Fit positive weights by their logarithms, to relative errors."""
    terms = np.array([operation.inputs.terms for operation in operations])
    log_times = np.log1p([operation.time_us for operation in operations])
    prior = np.log(broader.weights)

    def residuals(log_weights: _Floats) -> _Floats:
        errors = np.log1p(terms @ np.exp(log_weights)) - log_times
        return np.concatenate([errors, _PRIOR_STRENGTH * (log_weights - prior)])

    weights = np.exp(least_squares(residuals, prior, loss="soft_l1", f_scale=0.5).x)
    counts = [operation.traced.kernels for operation in operations if operation.traced]
    kernels = round(fmean(counts), 2) if counts else broader.kernels
    return ClassFit(weights=tuple(float(f"{weight:.4g}") for weight in weights), kernels=kernels)


def _fit_trees(rows: NDArray[np.float32], values: _Floats, importance: _Floats, budget: TreeBudget) -> BoostedTrees:
    try:
        import lightgbm
    except ImportError as error:
        raise UnavailableError("Fitting the cost model needs LightGBM: pip install lightgbm.") from error
    parameters = {
        "objective": "huber",
        "alpha": 0.7,
        "learning_rate": budget.learning_rate,
        "num_leaves": budget.leaves,
        "min_data_in_leaf": 5,
        "lambda_l2": 3.0,
        "feature_fraction": 0.5,
        "deterministic": True,
        "force_col_wise": True,
        "verbosity": -1,
    }
    data = lightgbm.Dataset(rows, values, weight=importance / importance.mean())
    dumped = lightgbm.train(parameters, data, budget.trees).dump_model()["tree_info"]
    trees = [list(_preorder(tree["tree_structure"])) for tree in dumped]
    features, node_values, right_offsets = zip(*(node for tree in trees for node in tree), strict=True)
    return BoostedTrees(
        roots=np.cumsum([0, *map(len, trees[:-1])], dtype=np.int32),
        features=np.array(features, np.int8),
        values=np.array(node_values, np.float32),
        right_offsets=np.array(right_offsets, np.uint8),
    )


def _preorder(node: Mapping[str, Any]) -> Iterator[tuple[int, float, int]]:
    """Yield the feature, value and right offset of each node of one of LightGBM's trees."""
    if "leaf_value" in node:
        yield -1, float(np.float16(node["leaf_value"])), 0  # Fewer digits compress better.
        return
    left = list(_preorder(node["left_child"]))
    yield node["split_feature"], node["threshold"], 1 + len(left)
    yield from left
    yield from _preorder(node["right_child"])
