"""A conclusion drawn from a run or a trace, with advice on what to do about it."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Finding:
    title: str
    text: str
    advice: str
    # The fields of Settings to change in order to follow the advice, if it is that definite.
    changes: Mapping[str, object] = field(default_factory=dict, kw_only=True)
