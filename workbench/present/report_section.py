"""One optional section of a report, in a form that the terminal, the pages and the files can all show."""

from dataclasses import dataclass

from lanework.engine.analysis.ablation import AblationGain
from lanework.engine.analysis.scaling import Scaling
from lanework.engine.analysis.sweep_estimates import EstimatedSweep

from .tables import Table

ChartData = EstimatedSweep | Scaling | list[AblationGain]


@dataclass(frozen=True)
class ReportSection:
    """A heading, a paragraph and tables. charts/techniques.py draws `chart_data` beside them."""

    title: str
    text: str
    tables: tuple[Table, ...]
    chart_data: ChartData | None = None
    swept_name: str = ""  # For the axis of a sweep's chart.
