"""Each lesson's sentences, held against the bars that its page draws."""

import json
import re
from dataclasses import dataclass
from functools import cache
from html import unescape
from types import SimpleNamespace

import pytest

from lanework.engine.analysis.overlap import overlap_of, running_counts
from lanework.workbench.present import lessons
from lanework.workbench.store import recorded_run


@dataclass
class Page:
    text: str
    right: str  # The choice that it takes for right.
    panels: list
    charts: list

    def says(self, pattern):
        """The numbers that stand for each # in the pattern."""
        found = re.search(r"([\d,]*\.?\d+)".join(map(re.escape, pattern.split("#"))), self.text)
        assert found, pattern
        numbers = [float(number.replace(",", "")) for number in found.groups()]
        return numbers if len(numbers) > 1 else numbers[0]

    def guesses(self, gain):
        """Its right answer is a figure, and a fair rounding of `gain`."""
        return float(re.fullmatch(r"About ([\d.]+)×", self.right)[1]) == pytest.approx(gain, rel=0.2)


@cache
def page(title):
    html = lessons.lesson_html(title, False)
    widgets = [
        (kind, json.loads(text)) for kind, text in re.findall(r'data-widget="(\w+)".*?json">(.*?)</', html, re.S)
    ]
    timelines = [payload for kind, payload in widgets if kind == "timeline"]
    choices = re.findall(r"<button>(.*?)</button>", html)
    return Page(
        text=unescape(re.sub(r"<script.*?</script>", "", html, flags=re.S)).replace("\xa0", " "),
        right=choices[dict(widgets)["guess"]["answer"]],
        panels=[panel_of(panel, timeline["strings"]) for timeline in timelines for panel in timeline["panels"]],
        charts=[payload["data"] for kind, payload in widgets if kind == "figure"],
    )


def panel_of(panel, strings):
    bars = [
        SimpleNamespace(
            start_us=start,
            end_us=start + panel["duration"][k],
            us=panel["duration"][k],
            lit=operation in panel["operations"]["critical"],
            does=operation is not None and strings[panel["operations"]["name"][operation]],
            **{name: panel[name][k] for name in ("lane", "fragment", "alone")},
            **{name: strings[panel[name][k]] for name in ("layer", "phase")},
        )
        for k, (start, operation) in enumerate(zip(panel["start"], panel["operation"], strict=True))
    ]
    step_ms = float(re.match(r"[\d.]+", panel["detail"])[0])
    return SimpleNamespace(bars=bars, lanes=panel["lanes"], step_ms=step_ms, detail=panel["detail"])


def ms(bars):
    return sum(bar.us for bar in bars) / 1e3


def about(value):
    """To the three digits that sentences and charts give."""
    return pytest.approx(value, rel=0.006)


def ratio(first, second):
    """Of two figures that are each given to three digits."""
    return pytest.approx(first / second, rel=0.015)


def labelled(chart):
    return dict(zip(chart[0]["x"], (float(text[:-1]) for text in chart[0]["text"]), strict=True))


def test_streams():
    lesson = page("Streams and events")
    serial, parallel = lesson.panels
    assert lesson.says("spread over # lanes") == len(parallel.lanes) == len({bar.lane for bar in parallel.bars})
    forward = [bar for bar in parallel.bars if bar.phase == "forward"]
    branches = {(bar.layer, bar.lane) for bar in forward if bar.does == "convolution" and bar.layer != "stem"}
    assert len(branches) == len({lane for _, lane in branches}) == lesson.says("Going forward, # lanes") == 3
    assert lesson.says("#×: # ms") == [ratio(serial.step_ms, parallel.step_ms), parallel.step_ms]
    timed = [bar for bar in parallel.bars if bar.alone]
    stretch = ms(timed) * 1e3 / sum(bar.alone for bar in timed)
    assert lesson.says("add up to #% more") == pytest.approx(100 * (stretch - 1), abs=0.6)
    assert lesson.guesses(serial.step_ms / parallel.step_ms)


def test_the_factors_of_launch_overhead_multiply_to_its_total():
    lesson = page("Launch overhead")
    eager, serial, parallel = lesson.panels
    launch, overlap, total = map(lesson.says, ("already gains #×", "gains #× on top", "multiply to the #×"))
    assert (launch, overlap) == (ratio(eager.step_ms, serial.step_ms), ratio(serial.step_ms, parallel.step_ms))
    assert ratio(launch, 1 / overlap) == total == lesson.says("lanes: #× as fast")
    assert lesson.says("its # kernels") == len(serial.bars)
    traced = overlap_of(eager.bars)
    assert lesson.says("sat idle #%") == round(100 * (1 - traced.busy_us / traced.span_us))
    assert launch > overlap and lesson.right == "Not launching from Python"


def test_the_lit_bars_are_the_critical_path():
    lesson = page("The critical path")
    alone, parallel = lesson.panels
    lit = [bar for bar in alone.bars if bar.lit]
    assert lesson.says("# operations, which take # ms") == [len(alone.bars), about(ms(alone.bars))]
    assert lesson.says("#×. The critical path, lit in the first timeline, takes # ms") == [
        about(ms(alone.bars) / ms(lit)),
        about(ms(lit)),
    ]
    assert lesson.says("the lit kernels to # ms") == about(ms(bar for bar in parallel.bars if bar.lit))
    spare = [bar for bar in lit if bar.phase == "update" or "weight gradient" in bar.does]
    assert lit[-1] in spare and all(bar in lit[-len(spare) - 1 :] for bar in spare)
    assert len({bar.layer for bar in spare if bar.phase == "backward"}) <= 1
    for bar in (bar for bar in alone.bars if not bar.lit and "downsample" not in bar.layer):
        gradient = "weight gradient" in bar.does or (bar.layer, bar.phase) == ("fc", "backward")
        assert gradient or bar.phase == "update" or bar.does in ("_to_copy", "add_")
    assert lesson.guesses(ms(alone.bars) / ms(lit))


def idle_percent(panel):
    stages = [lane for lane, name in enumerate(panel.lanes) if name != "unmatched"]
    busy_us = [overlap_of(bar for bar in panel.bars if bar.lane == lane).busy_us for lane in stages]
    return round(100 * (1 - sum(busy_us) / len(busy_us) / overlap_of(panel.bars).span_us))


def test_pipelines_offer_and_draw_the_fastest_case():
    lesson = page("Pipelines and bubbles")
    speedups, (serial, one, four) = labelled(lesson.charts[0]), lesson.panels[:3]
    assert list(speedups) == ["1", "2", "4", "8"]
    fastest = max(speedups, key=speedups.get)
    assert lesson.right.split()[0] == fastest and lesson.says(f"{lesson.right}, at #×") == speedups[fastest]
    assert one.step_ms < min(serial.step_ms, four.step_ms) and speedups["4"] == ratio(serial.step_ms, four.step_ms)
    total, overlap, cost = map(lesson.says, ("reach only #×", "overlap gains #× there", "takes #× as long"))
    assert total == speedups["8"] == ratio(overlap, cost)
    assert lesson.says("into # stages") == len(set(four.lanes) - {"unmatched"})
    assert [{bar.fragment for bar in panel.bars} - {None} for panel in (one, four)] == [{0}, {0, 1, 2, 3}]
    bubbles = lesson.says("idle #% of the time with one fragment, and #% with four")
    assert bubbles == [idle_percent(one), idle_percent(four)] and bubbles[0] > bubbles[1]


def test_accumulation_pays_and_lets_in_as_many_micro_batches_as_it_says():
    def under_way(panel):
        """From each micro-batch's first convolution to its last."""
        spans = []
        for piece in {bar.fragment for bar in panel.bars} - {None}:
            own = [bar for bar in panel.bars if bar.fragment == piece and str(bar.does).startswith("convolution")]
            spans.append(SimpleNamespace(start_us=own[0].start_us, end_us=max(bar.end_us for bar in own)))
        return len(spans), max(running for _, running in running_counts(spans))

    lesson = page("Pipelines and bubbles")
    serial, piped = lesson.panels[3:]
    pieces, _ = lesson.says("in # micro-batches of #")
    assert [under_way(serial), under_way(piped)] == [(pieces, 1), (pieces, lesson.says("only # in at once"))]
    assert lesson.says("takes # ms on one lane, and # ms on # stages: #× as fast") == [
        serial.step_ms,
        piped.step_ms,
        len(set(piped.lanes) - {"unmatched"}),
        ratio(serial.step_ms, piped.step_ms),
    ]
    memory = lesson.says("peaks at # MiB against serial's # MiB")
    assert piped.step_ms < serial.step_ms and memory[0] > memory[1]


def test_a_larger_batch_keeps_the_graph_but_not_the_path():
    lesson = page("Large batches")
    speedups, (serial, parallel) = labelled(lesson.charts[0]), lesson.panels
    small, large = (recorded_run(f"googlenet-b{batch}").result("branch-parallel").operations for batch in (8, 128))
    assert [(node.name, node.after) for node in small] == [(node.name, node.after) for node in large]
    assert lesson.says("the same # operations") == len(large) and "same critical path" not in lesson.text
    assert lesson.says("side by side gains #×") == speedups["8"]
    assert lesson.says("#×. Overlap only") == speedups["128"] == ratio(serial.step_ms, parallel.step_ms)
    assert lesson.says("still run side by side #%") == round(100 * overlap_of(parallel.bars).share)
    assert speedups["128"] < speedups["8"] and lesson.right == "Less"


def test_utilization():
    lesson = page("Why utilization misleads")
    (serial, parallel), (before, after) = lesson.panels, [labelled([trace]) for trace in lesson.charts[0]]
    lanes = [name for name in parallel.lanes if name != "unmatched"]
    assert lesson.says("#×, on # lanes") == [ratio(serial.step_ms, parallel.step_ms), len(lanes)]
    assert [lesson.says("shows #% GPU"), lesson.says("reads #% now")] == [before["utilization"], after["utilization"]]
    assert lesson.says("apart: #% and #%") == [before["SM activity"], after["SM activity"]]
    watts, joules = lesson.says("rose from # W to # W"), lesson.says("from # J to # J")
    assert watts[0] < watts[1] and joules[0] > joules[1]
    assert lesson.guesses(serial.step_ms / parallel.step_ms)


def test_a_transformer_overlaps_only_going_back():
    lesson = page("Why a transformer gains")
    alone, parallel = lesson.panels
    faint = [bar for bar in alone.bars if not bar.lit]
    assert {bar.phase for bar in faint} == {"backward", "update"}
    assert overlap_of(bar for bar in parallel.bars if bar.phase == "forward").share < 0.01
    share, gradients = lesson.says("off the path: #% of the work, and #% of that")
    assert share == round(100 * ms(faint) / ms(alone.bars))
    assert gradients == round(100 * ms(bar for bar in faint if bar.does in ("mm", "sum")) / ms(faint))
    assert lesson.says("#×. Going forward") == ratio(lesson.says("a step takes # ms"), parallel.step_ms)
    assert lesson.says("on # lanes") == len(parallel.lanes) and lesson.guesses(lesson.says("#×. Going forward"))
