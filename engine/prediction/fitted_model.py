"""The fitted cost model, and its file: NumPy arrays and JSON in one archive, with no pickle."""

import io
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ..runs.run import Record
from .features import CostInputs
from .trees import BoostedTrees

MODEL_FILE = Path(__file__).parent / "fitted" / "cost_model.npz"
TARGETS = ("time", "fill", "active", "kernels", "workspace")

_TIME_OFFSET_US = 0.5  # It keeps the logarithm finite for an operation that launches no kernel.
_MIN_TIME_US = 0.1
_WORKSPACE_BYTES_PER_US = 2**20  # About a quarter of what an operation moves in that time.
_WORKSPACE_NOISE = 0.2  # Most operations have no workspace, and the trees never predict exactly 0.

_Floats = NDArray[np.float64]


class ClassFit(Record):
    """What was fitted for one class of operations."""

    weights: tuple[float, ...]  # One for each of the CostTerms.
    kernels: float  # The mean number.


class ModelHeader(Record):
    classes: dict[str, ClassFit]
    networks: tuple[str, ...]  # Those that it was fitted on.
    operations: int  # The number of distinct operations that it was fitted on.


@dataclass(frozen=True)
class FirstEstimates:
    """The scales of several operations' costs. The trees predict relative to these, and so extrapolate with size."""

    time_us: _Floats
    workspace_bytes: _Floats


@dataclass(frozen=True)
class CostColumns:
    """The measured or predicted costs of several operations. NaN marks what was not measured."""

    time_us: _Floats
    fill: _Floats
    active_sms: _Floats
    kernels: _Floats
    workspace_bytes: _Floats

    def as_targets(self, estimates: FirstEstimates) -> dict[str, _Floats]:
        """Return what the trees learn: for the time, the logarithm of its ratio to the first estimate."""
        return {
            "time": np.log((self.time_us + _TIME_OFFSET_US) / (estimates.time_us + _TIME_OFFSET_US)),
            "fill": self.fill,
            "active": self.active_sms,
            "kernels": np.log1p(self.kernels),
            "workspace": np.log1p(self.workspace_bytes / estimates.workspace_bytes),
        }

    @classmethod
    def from_targets(cls, targets: Mapping[str, _Floats], estimates: FirstEstimates) -> "CostColumns":
        time_us = np.exp(targets["time"]) * (estimates.time_us + _TIME_OFFSET_US) - _TIME_OFFSET_US
        workspace_bytes = np.expm1(targets["workspace"]) * estimates.workspace_bytes
        return cls(
            time_us=np.maximum(time_us, _MIN_TIME_US),
            fill=np.clip(targets["fill"], 0, 1),
            active_sms=np.clip(targets["active"], 0, 1),
            kernels=np.maximum(np.expm1(targets["kernels"]), 0),
            workspace_bytes=np.where(targets["workspace"] > _WORKSPACE_NOISE, workspace_bytes, 0),
        )


@dataclass(frozen=True)
class FittedCostModel:
    header: ModelHeader
    trees: Mapping[str, BoostedTrees]  # By "GROUP TARGET".

    def predict(self, operations: Sequence[CostInputs]) -> CostColumns:
        estimates = FirstEstimates(np.zeros(len(operations)), np.zeros(len(operations)))
        targets = {target: np.zeros(len(operations)) for target in TARGETS}
        for group, members in by_group(operations).items():
            rows, own = tree_inputs([operations[index] for index in members], self.header.classes)
            estimates.time_us[members], estimates.workspace_bytes[members] = own.time_us, own.workspace_bytes
            for target, values in targets.items():
                values[members] = self.trees[f"{group} {target}"].predict(rows)
        costs = CostColumns.from_targets(targets, estimates)
        return replace(costs, time_us=np.maximum(costs.time_us, [operation.floor_us for operation in operations]))

    def to_bytes(self) -> bytes:
        arrays = {f"{name}/{part}": array for name, trees in self.trees.items() for part, array in vars(trees).items()}
        content = io.BytesIO()
        header = np.frombuffer(self.header.model_dump_json().encode(), np.uint8)
        np.savez_compressed(content, header=header, **arrays)
        return content.getvalue()

    @classmethod
    def from_bytes(cls, content: bytes) -> "FittedCostModel":
        with np.load(io.BytesIO(content), allow_pickle=False) as arrays:
            names = {key.partition("/")[0] for key in arrays if "/" in key}
            trees = {
                name: BoostedTrees(*(arrays[f"{name}/{part.name}"] for part in fields(BoostedTrees))) for name in names
            }
            return cls(ModelHeader.model_validate_json(arrays["header"].tobytes()), trees)


@cache
def shipped_model() -> FittedCostModel:
    return FittedCostModel.from_bytes(MODEL_FILE.read_bytes())


def by_group(operations: Sequence[CostInputs]) -> dict[str, list[int]]:
    """Return the indices of each group's operations."""
    members = defaultdict(list)
    for index, operation in enumerate(operations):
        members[operation.group].append(index)
    return members


def tree_inputs(
    operations: Sequence[CostInputs], classes: Mapping[str, ClassFit]
) -> tuple[NDArray[np.float32], FirstEstimates]:
    """Return a row for each operation of one group, and their first estimates."""
    fits = [next(classes[name] for name in operation.classes[::-1] if name in classes) for operation in operations]
    terms = np.array([operation.terms for operation in operations])
    weights = np.array([fit.weights for fit in fits])
    estimates_us = (terms * weights).sum(1)
    columns = [
        np.array([operation.features for operation in operations]),
        terms,
        weights,  # With the kernels, these tell the trees which operator it is.
        np.array([fit.kernels for fit in fits]),
        terms * weights / estimates_us[:, None],
        estimates_us,
    ]
    workspace_bytes = np.array([operation.terms.memory + 0.25 for operation in operations]) * _WORKSPACE_BYTES_PER_US
    return np.column_stack(columns).astype(np.float32), FirstEstimates(estimates_us, workspace_bytes)
