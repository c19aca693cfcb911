"""A conclusion drawn from a run or a trace, with advice on what to do about it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    title: str
    text: str
    advice: str
