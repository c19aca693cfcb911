"""What a button in a rendered view does. A report has no buttons, and shows only the advice beside them."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class FillForm:
    """Put the run's settings in the sidebar's form, with `changes` to some fields of Settings."""

    label: str
    changes: Mapping[str, object] = field(default_factory=dict)


@dataclass(frozen=True)
class OpenPage:
    """Go to the page with this title."""

    label: str
    title: str


@dataclass(frozen=True)
class OpenRecordedRun:
    """Show a recorded GPU run."""

    label: str


@dataclass(frozen=True)
class PredictRun:
    """Predict the run's network, with its settings, for a GPU."""

    label: str


@dataclass(frozen=True)
class MeasurePrediction:
    """Run a prediction's settings on this machine's GPU, and show the two side by side."""

    label: str


@dataclass(frozen=True)
class ShowSection:
    """Scroll to a section of the same view."""

    label: str
    section: str


Action = FillForm | OpenPage | OpenRecordedRun | PredictRun | MeasurePrediction | ShowSection
RUN_AGAIN = FillForm("Run again with these settings")
PREDICT_RUN = PredictRun("Predict it for an H200")
MEASURE_PREDICTION = MeasurePrediction("Run it for real")
