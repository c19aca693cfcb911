"""Checks the figures in each lesson's text against the timelines and charts on its page."""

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
    correct_choice: str
    panels: list
    charts: list

    def says(self, pattern):
        """Find `pattern` in the text, and return the numbers that appear in place of each #."""
        match = re.search(r"([\d,]*\.?\d+)".join(map(re.escape, pattern.split("#"))), self.text)
        assert match, pattern
        numbers = [float(number.replace(",", "")) for number in match.groups()]
        return numbers if len(numbers) > 1 else numbers[0]

    def answer_is_about(self, gain):
        """Return whether the correct choice is a speedup within 20% of `gain`."""
        return float(re.fullmatch(r"About ([\d.]+)×", self.correct_choice)[1]) == pytest.approx(gain, rel=0.2)


@cache
def page(title):
    html = lessons.lesson_html(title, False)
    widgets = [
        (kind, json.loads(text)) for kind, text in re.findall(r'data-widget="(\w+)".*?json">(.*?)</', html, re.S)
    ]
    timelines = [payload for kind, payload in widgets if kind == "timeline"]
    choices = re.findall(r"<button>(.*?)</button>", html)
    return Page(
        text=unescape(re.sub(r"<script.*?</script>|</?span[^>]*>", "", html, flags=re.S)).replace("\xa0", " "),
        correct_choice=choices[dict(widgets)["guess"]["answer"]],
        panels=[panel_of(panel, timeline["strings"]) for timeline in timelines for panel in timeline["panels"]],
        charts=[payload["data"] for kind, payload in widgets if kind == "figure"],
    )


def panel_of(panel, strings):
    bars = [
        SimpleNamespace(
            start_us=start,
            end_us=start + panel["duration"][k],
            us=panel["duration"][k],
            critical=operation in panel["operations"]["critical"],
            operation_name=operation is not None and strings[panel["operations"]["name"][operation]],
            **{name: panel[name][k] for name in ("lane", "fragment", "alone")},
            **{name: strings[panel[name][k]] for name in ("layer", "phase")},
        )
        for k, (start, operation) in enumerate(zip(panel["start"], panel["operation"], strict=True))
    ]
    step_ms = float(re.match(r"[\d.]+", panel["detail"])[0])
    return SimpleNamespace(bars=bars, lanes=panel["lanes"], step_ms=step_ms, detail=panel["detail"])


def total_ms(bars):
    return sum(bar.us for bar in bars) / 1e3


def about(value):
    """Match a value that was rounded to three digits."""
    return pytest.approx(value, rel=0.006)


def ratio(first, second):
    """Match the ratio of two values that were each rounded to three digits."""
    return pytest.approx(first / second, rel=0.015)


def bar_labels(chart):
    return dict(zip(chart[0]["x"], (float(text[:-1]) for text in chart[0]["text"]), strict=True))


def test_the_streams_lesson_matches_its_timelines():
    lesson = page("Streams and events")
    serial, parallel = lesson.panels
    assert lesson.says("spread over # streams") == len(parallel.lanes) == len({bar.lane for bar in parallel.bars})
    forward = [bar for bar in parallel.bars if bar.phase == "forward"]
    branches = {(bar.layer, bar.lane) for bar in forward if bar.operation_name == "convolution" and bar.layer != "stem"}
    assert len(branches) == len({lane for _, lane in branches}) == lesson.says("The forward pass uses # streams") == 3
    assert lesson.says("#×: # ms") == [ratio(serial.step_ms, parallel.step_ms), parallel.step_ms]
    timed = [bar for bar in parallel.bars if bar.alone]
    slowdown = total_ms(timed) * 1e3 / sum(bar.alone for bar in timed)
    assert lesson.says("add up to #% more") == pytest.approx(100 * (slowdown - 1), abs=0.6)
    assert lesson.answer_is_about(serial.step_ms / parallel.step_ms)


def test_the_factors_of_launch_overhead_multiply_to_its_total():
    lesson = page("Launch overhead")
    eager, serial, parallel = lesson.panels
    launch, overlap, total = map(lesson.says, ("already gains #×", "gains #× on top", "multiply to the #×"))
    assert (launch, overlap) == (ratio(eager.step_ms, serial.step_ms), ratio(serial.step_ms, parallel.step_ms))
    assert ratio(launch, 1 / overlap) == total == lesson.says("streams: #× as fast")
    assert lesson.says("its # kernels") == len(serial.bars)
    traced = overlap_of(eager.bars)
    assert lesson.says("sat idle #%") == round(100 * (1 - traced.busy_us / traced.span_us))
    assert launch > overlap and lesson.correct_choice == "Not launching from Python"


def test_the_highlighted_bars_are_the_critical_path():
    lesson = page("The critical path")
    alone, parallel = lesson.panels
    critical = [bar for bar in alone.bars if bar.critical]
    assert lesson.says("# operations, which take # ms") == [len(alone.bars), about(total_ms(alone.bars))]
    assert lesson.says("#×. The critical path, highlighted in the first timeline, takes # ms") == [
        about(total_ms(alone.bars) / total_ms(critical)),
        about(total_ms(critical)),
    ]
    assert lesson.says("the highlighted kernels to # ms") == about(
        total_ms(bar for bar in parallel.bars if bar.critical)
    )
    final_updates = [bar for bar in critical if bar.phase == "update" or "weight gradient" in bar.operation_name]
    assert critical[-1] in final_updates and all(bar in critical[-len(final_updates) - 1 :] for bar in final_updates)
    assert len({bar.layer for bar in final_updates if bar.phase == "backward"}) <= 1
    for bar in (bar for bar in alone.bars if not bar.critical and "downsample" not in bar.layer):
        gradient = "weight gradient" in bar.operation_name or (bar.layer, bar.phase) == ("fc", "backward")
        assert gradient or bar.phase == "update" or bar.operation_name in ("_to_copy", "add_")
    assert lesson.answer_is_about(total_ms(alone.bars) / total_ms(critical))


def idle_percent(panel):
    stages = [lane for lane, name in enumerate(panel.lanes) if name != "unmatched"]
    busy_us = [overlap_of(bar for bar in panel.bars if bar.lane == lane).busy_us for lane in stages]
    return round(100 * (1 - sum(busy_us) / len(busy_us) / overlap_of(panel.bars).span_us))


def test_the_pipeline_lesson_names_the_fastest_fragment_count():
    lesson = page("Pipelines and bubbles")
    speedups, (serial, one, four) = bar_labels(lesson.charts[0]), lesson.panels[:3]
    assert list(speedups) == ["1", "2", "4", "8"]
    fastest = max(speedups, key=speedups.get)
    assert (
        lesson.correct_choice.split()[0] == fastest
        and lesson.says(f"{lesson.correct_choice}, at #×") == speedups[fastest]
    )
    assert one.step_ms < min(serial.step_ms, four.step_ms) and speedups["4"] == ratio(serial.step_ms, four.step_ms)
    total, overlap, cost = map(lesson.says, ("reach only #×", "overlap gains #× there", "takes #× as long"))
    assert total == speedups["8"] == ratio(overlap, cost)
    assert lesson.says("into # stages") == len(set(four.lanes) - {"unmatched"})
    assert [{bar.fragment for bar in panel.bars} - {None} for panel in (one, four)] == [{0}, {0, 1, 2, 3}]
    bubbles = lesson.says("idle #% of the time with one fragment, and #% with four")
    assert bubbles == [idle_percent(one), idle_percent(four)] and bubbles[0] > bubbles[1]


def test_the_accumulation_example_has_the_stated_speedup_and_micro_batches_in_flight():
    def in_flight(panel):
        """Count the micro-batches, and the most that are between their first and last convolution at once."""
        spans = []
        for micro_batch in {bar.fragment for bar in panel.bars} - {None}:
            bars = [
                bar
                for bar in panel.bars
                if bar.fragment == micro_batch and str(bar.operation_name).startswith("convolution")
            ]
            spans.append(SimpleNamespace(start_us=bars[0].start_us, end_us=max(bar.end_us for bar in bars)))
        return len(spans), max(running for _, running in running_counts(spans))

    lesson = page("Pipelines and bubbles")
    serial, pipelined = lesson.panels[3:]
    micro_batches, _ = lesson.says("in # micro-batches of #")
    assert [in_flight(serial), in_flight(pipelined)] == [
        (micro_batches, 1),
        (micro_batches, lesson.says("only # in flight at once")),
    ]
    assert lesson.says("takes # ms on one stream, and # ms on # stages: #× as fast") == [
        serial.step_ms,
        pipelined.step_ms,
        len(set(pipelined.lanes) - {"unmatched"}),
        ratio(serial.step_ms, pipelined.step_ms),
    ]
    memory = lesson.says("peaks at # MiB against serial's # MiB")
    assert pipelined.step_ms < serial.step_ms and memory[0] > memory[1]


def test_a_larger_batch_has_the_same_graph_and_a_smaller_speedup():
    lesson = page("Large batches")
    speedups, (serial, parallel) = bar_labels(lesson.charts[0]), lesson.panels
    small, large = (recorded_run(f"googlenet-b{batch}").result("branch-parallel").operations for batch in (8, 128))
    assert [(node.name, node.after) for node in small] == [(node.name, node.after) for node in large]
    assert lesson.says("the same # operations") == len(large) and "same critical path" not in lesson.text
    assert lesson.says("side by side gains #×") == speedups["8"]
    assert lesson.says("#×. Overlap can only") == speedups["128"] == ratio(serial.step_ms, parallel.step_ms)
    assert lesson.says("still run side by side #%") == round(100 * overlap_of(parallel.bars).share)
    assert speedups["128"] < speedups["8"] and lesson.correct_choice == "Less"


def test_the_utilization_lesson_matches_its_chart():
    lesson = page("Why utilization misleads")
    (serial, parallel), (before, after) = lesson.panels, [bar_labels([trace]) for trace in lesson.charts[0]]
    lanes = [name for name in parallel.lanes if name != "unmatched"]
    assert lesson.says("#×, on # streams") == [ratio(serial.step_ms, parallel.step_ms), len(lanes)]
    assert [lesson.says("shows #% GPU"), lesson.says("reads #% now")] == [before["utilization"], after["utilization"]]
    assert lesson.says("apart: #% and #%") == [before["SM activity"], after["SM activity"]]
    watts, joules = lesson.says("rose from # W to # W"), lesson.says("from # J to # J")
    assert watts[0] < watts[1] and joules[0] > joules[1]
    assert lesson.answer_is_about(serial.step_ms / parallel.step_ms)


def test_a_transformer_overlaps_only_in_the_backward_pass():
    lesson = page("Why a transformer gains")
    alone, parallel = lesson.panels
    faint = [bar for bar in alone.bars if not bar.critical]
    assert {bar.phase for bar in faint} == {"backward", "update"}
    assert overlap_of(bar for bar in parallel.bars if bar.phase == "forward").share < 0.01
    share, gradients = lesson.says("off the path: #% of the work, and #% of that")
    assert share == round(100 * total_ms(faint) / total_ms(alone.bars))
    assert gradients == round(
        100 * total_ms(bar for bar in faint if bar.operation_name in ("mm", "sum")) / total_ms(faint)
    )
    assert lesson.says("#×. The forward pass") == ratio(lesson.says("a step takes # ms"), parallel.step_ms)
    assert lesson.says("on # streams") == len(parallel.lanes) and lesson.answer_is_about(
        lesson.says("#×. The forward pass")
    )
