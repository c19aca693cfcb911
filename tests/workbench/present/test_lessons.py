"""Checks each lesson's sentences against the timelines, charts and predictions on its slides."""

import json
import re
from dataclasses import dataclass
from functools import cache
from html import unescape
from itertools import pairwise
from types import SimpleNamespace

import pytest

from lanework.engine.analysis.overlap import overlap_of, running_counts
from lanework.workbench.present.lessons import deck
from lanework.workbench.present.lessons.diagrams import Diagram
from lanework.workbench.present.lessons.knobs import KNOBS, KnobFigure, shipped_predictions
from lanework.workbench.present.lessons.slides import Recap, RecordedTrace
from lanework.workbench.present.lessons.two_streams import FINAL_WAIT, module_source
from lanework.workbench.present.puzzles import PUZZLE_TEXTS
from lanework.workbench.store import recorded_run

LESSONS = {lesson.title: lesson for lesson in deck.LESSONS}


@dataclass
class Page:
    text: str
    correct_choice: str
    traces: list  # The panels of each recorded timeline.
    graphs: list  # The boxes above each.
    diagrams: list
    charts: list  # Each bar chart's values, by label.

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
    html = deck.page_html(LESSONS[title], large=False, downloads={}).partition("<article")[2]

    def payloads(kind):
        return [json.loads(text) for text in re.findall(rf'data-widget="{kind}".*?json">(.*?)</', html, re.S)]

    charts = [
        {label: float(value) for label, value in re.findall(r"<span>(.*?)</span>.*?<b>([\d.]+)", chart, re.S)}
        for chart in re.findall(r'class="lw-bars">(.*?)<footer', html, re.S)
    ]
    return Page(
        text=unescape(re.sub(r"<script.*?</script>|<[^>]*>", "", html, flags=re.S)).replace("\xa0", " "),
        correct_choice=re.findall(r"<button>(.*?)</button>", html)[payloads("guess")[0]["answer"]],
        traces=[[panel_of(panel, each["strings"]) for panel in each["panels"]] for each in payloads("timeline")],
        graphs=payloads("layer-boxes"),
        diagrams=payloads("diagram"),
        charts=charts,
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


def speedups(knob):
    return {value: each.serial.step_ms / each.parallel.step_ms for value, each in predictions(knob).items()}


def predictions(knob):
    return shipped_predictions().knobs[knob]


@pytest.mark.parametrize("title", LESSONS)
def test_a_lesson_shows_a_schematic_and_a_trace_before_its_question_and_ends_with_a_knob_and_a_link(title):
    slides = LESSONS[title].slides()
    (asked,) = (index for index, slide in enumerate(slides) if slide.question)
    schematic, *others = (slide.figure for slide in slides[:asked])
    assert isinstance(schematic, Diagram) and schematic.graph and not schematic.recorded
    assert any(isinstance(figure, RecordedTrace) or getattr(figure, "recorded", None) for figure in others)
    knob, recap = (slide.figure for slide in slides[-2:])
    assert isinstance(knob, KnobFigure) and isinstance(recap, Recap)
    assert {knob.start, *knob.measured} <= set(predictions(knob.name)) == set(KNOBS[knob.name].settings)
    assert "Predicted for NVIDIA H200" in page(title).text
    puzzles = {f"schedule-it-yourself?puzzle={name}" for name in PUZZLE_TEXTS}
    assert recap.exercise.address.removesuffix("&waits=mine") in {"caffe", *puzzles}


@pytest.mark.parametrize(
    ("title", "subject"),
    [
        ("How a GPU runs your code", "queue"),
        ("Streams and events", "slow each other"),
        ("Streams by hand", r"\brace\b|wrong"),
        ("Launch overhead", "waiting for (Python|the next launch)|faster than Python"),
        ("Why a transformer gains", "weight gradient|gradients? of (its|the) weight"),
        ("The critical path", "ResNet-50.s critical path"),
        ("Pipelines and bubbles", "adds work|more work in all"),
        ("Large batches", "fills? the GPU|[Bb]atch 128 they"),
        ("Why utilization misleads", "SM activity|HRNet.*×"),
    ],
)
def test_nothing_gives_an_answer_away_before_its_question(title, subject):
    lesson = LESSONS[title]
    (question,) = (slide.question for slide in lesson.slides() if slide.question)
    own, _, rest = page(title).text.partition("Guess first")
    earlier = "\n".join([*(page(each.title).text for each in deck.LESSONS[: lesson.number - 1]), own])
    assert re.search(subject, rest, re.S) and not re.search(subject, earlier)
    assert not [figure for figure in re.findall(r"[\d.]+×", question.feedback) if figure in earlier]


def test_the_earlier_addresses_of_lessons_still_name_them():
    assert {lesson.slug for lesson in deck.LESSONS} >= {
        *("streams-and-events", "launch-overhead", "the-critical-path", "pipelines-and-bubbles", "large-batches"),
        *("why-utilization-misleads", "why-a-transformer-gains"),
    }


def test_the_opening_lesson_matches_its_figures():
    lesson = page("How a GPU runs your code")
    ((step,),) = lesson.traces
    assert lesson.says("is # kernels, and takes # ms") == [len(step.bars), step.step_ms]
    cpu, gpu = ([bar for bar in lesson.diagrams[1]["panels"][0]["bars"] if bar["row"] == row] for row in (0, 1))
    *launches, waiting = cpu
    assert len(launches) == len(gpu) == 4 and launches[-1]["end"] < gpu[0]["end"] and waiting["end"] == gpu[-1]["end"]
    assert len({each.serial.operations for each in predictions("chain-batch").values()}) == 1


def test_the_streams_lesson_matches_its_timelines():
    lesson = page("Streams and events")
    serial, parallel = lesson.traces[1]
    assert [(box["name"], box["inputs"]) for box in lesson.graphs[0]] == [
        *[("stem", []), ("block1.0", [0]), ("block1.1", [0]), ("block1.2", [0])],
        *[("add", [1, 2, 3]), ("classifier", [4]), ("loss", [5])],
    ]
    assert lesson.says("spread over # streams") == len(parallel.lanes) == len({bar.lane for bar in parallel.bars})
    forward = [bar for bar in parallel.bars if bar.phase == "forward"]
    branches = {(bar.layer, bar.lane) for bar in forward if bar.operation_name == "convolution" and bar.layer != "stem"}
    assert len(branches) == len({lane for _, lane in branches}) == 3
    assert lesson.charts == [{"One stream": serial.step_ms, "8 streams": parallel.step_ms}]
    assert lesson.says("It is #× as fast") == ratio(serial.step_ms, parallel.step_ms)
    timed = [bar for bar in parallel.bars if bar.alone]
    assert lesson.says("add up to #×") == about(total_ms(timed) * 1e3 / sum(bar.alone for bar in timed))
    assert lesson.answer_is_about(serial.step_ms / parallel.step_ms)


def test_the_hand_written_lesson_shows_the_code_that_was_run_and_its_race():
    lesson = page("Streams by hand")
    shown = next(slide.figure.code for slide in LESSONS["Streams by hand"].slides() if slide.question)
    assert module_source().rstrip().endswith(shown) and len(shown.splitlines()) == 12 and shown.count(FINAL_WAIT) == 1
    one, two = (max(bar["end"] for bar in panel["bars"]) for panel in lesson.diagrams[1]["panels"])
    assert lesson.says("the call is #× as fast") == about(one / two) and one / two > 1.3
    _, makes_b, left, add = lesson.diagrams[2]["panels"][1]["bars"]
    assert left["end"] <= add["start"] < makes_b["end"]
    assert lesson.charts == [{"With the wait": 0, "No wait, new inputs": 5, "No wait, same input": 0}]
    waits = [each.parallel.waits for each in predictions("branchy-streams").values()]
    assert waits[0] == 0 and min(waits[1:]) > 4


def test_the_factors_of_launch_overhead_multiply_to_its_total():
    lesson = page("Launch overhead")
    eager, serial, parallel = lesson.traces[1]
    launch, overlap = lesson.says("alone gains #×, and overlap gains #× on top")
    assert (launch, overlap) == (ratio(eager.step_ms, serial.step_ms), ratio(serial.step_ms, parallel.step_ms))
    assert ratio(launch, 1 / overlap) == lesson.says("the step is #× as fast")
    assert lesson.says("the same # kernels") == len(serial.bars) == len(eager.bars)
    traced = overlap_of(eager.bars)
    assert lesson.says("sat idle #%") == round(100 * (1 - traced.busy_us / traced.span_us))
    assert launch > max(overlap, *speedups("googlenet-streams").values())
    assert lesson.correct_choice == "Not launching from Python"


def test_a_transformer_overlaps_only_in_the_backward_pass():
    lesson = page("Why a transformer gains")
    (serial,), (parallel,) = lesson.traces
    assert all(box["inputs"] == [index] for index, box in enumerate(lesson.graphs[0][1:]))
    assert lesson.says("on # streams it is #×") == [len(parallel.lanes), ratio(serial.step_ms, parallel.step_ms)]
    backward = overlap_of(bar for bar in parallel.bars if bar.phase == "backward")
    assert lesson.charts == [{"Forward pass": 0, "Backward pass": round(100 * backward.share)}]
    assert lesson.correct_choice == "In the backward pass"
    assert {bar.lane for bar in parallel.bars if bar.critical or bar.phase == "forward"} == {0}
    moved = [bar for bar in parallel.bars if bar.lane > 0]
    gradients = [bar for bar in moved if bar.operation_name in ("mm", "sum")]
    work_us, moved_us, gradients_us = (
        sum(bar.alone or 0 for bar in bars) for bars in (parallel.bars, moved, gradients)
    )
    assert lesson.says("take #% of the work off it, and #% of that") == pytest.approx(
        [100 * moved_us / work_us, 100 * gradients_us / moved_us], abs=0.6
    )
    for each in predictions("transformer-streams").values():
        assert {span.lane for span in each.parallel.spans if span.phase == "forward"} == {0}


def test_the_highlighted_bars_are_the_critical_path():
    lesson = page("The critical path")
    alone, parallel = lesson.traces[1]
    critical = [bar for bar in alone.bars if bar.critical]
    limit = total_ms(alone.bars) / total_ms(critical)
    assert lesson.says("has # operations") == len(alone.bars)
    assert lesson.says("they take # ms") == about(total_ms(alone.bars))
    assert lesson.says("are the critical path: # ms") == about(total_ms(critical))
    assert lesson.says("by the critical path: #×") == about(limit) and lesson.answer_is_about(limit)
    assert lesson.says("the path's kernels to # ms") == about(total_ms(bar for bar in parallel.bars if bar.critical))
    gain, serial_ms = lesson.says("gains #× over serial's # ms")
    assert gain == about(serial_ms / parallel.step_ms)
    faint = [bar for bar in alone.bars if not bar.critical]
    named = [bar for bar in faint if "weight gradient" in bar.operation_name or "downsample" in bar.layer]
    assert total_ms(named) > total_ms(faint) / 2
    resnet_limit, resnet, googlenet_limit, googlenet = lesson.charts[1].values()
    assert resnet < resnet_limit == about(limit) and googlenet < googlenet_limit > resnet_limit
    assert all(
        each.parallel.step_ms > each.parallel.critical_path_ms for each in predictions("resnet-streams").values()
    )


def idle_percent(panel):
    stages = [lane for lane, name in enumerate(panel.lanes) if name != "unmatched"]
    busy_us = [overlap_of(bar for bar in panel.bars if bar.lane == lane).busy_us for lane in stages]
    return round(100 * (1 - sum(busy_us) / len(busy_us) / overlap_of(panel.bars).span_us))


def test_the_pipeline_lesson_names_the_fastest_fragment_count():
    lesson = page("Pipelines and bubbles")
    (serial,), (one, four), _ = lesson.traces
    gains, one_stream_ms = lesson.charts
    assert lesson.correct_choice == max(gains, key=gains.get)
    assert one.step_ms < four.step_ms and gains["4 fragments"] == ratio(serial.step_ms, four.step_ms)
    cost, overlap = lesson.says("there is #× as much to do, and overlap wins back only #×")
    assert cost == ratio(one_stream_ms["8 fragments"], one_stream_ms["1 fragment"])
    assert gains["8 fragments"] == ratio(overlap, cost)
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
    serial, pipelined = lesson.traces[2]
    micro_batches, speedup, held = lesson.says("in # micro-batches, the pipeline is #× as fast. It holds # at once")
    assert [in_flight(serial), in_flight(pipelined)] == [(micro_batches, 1), (micro_batches, held)]
    assert speedup == ratio(serial.step_ms, pipelined.step_ms) and speedup > 1
    memory = lesson.says("needs # MiB instead of # MiB")
    assert memory[0] > memory[1]
    assert all(a.parallel.step_ms < b.parallel.step_ms for a, b in pairwise(predictions("micro-batches").values()))


def test_a_larger_batch_has_the_same_graph_and_a_smaller_speedup():
    lesson = page("Large batches")
    (gains,) = lesson.charts
    small, large = (recorded_run(f"googlenet-b{batch}").result("branch-parallel").operations for batch in (8, 128))
    assert [(node.name, node.after) for node in small] == [(node.name, node.after) for node in large]
    assert lesson.says("the same # operations") == len(large)
    assert [gains["Batch 8"], gains["Batch 128"]] == [ratio(a.step_ms, b.step_ms) for a, b in lesson.traces]
    assert lesson.says("still run side by side #%") == round(100 * overlap_of(lesson.traces[1][1].bars).share)
    assert lesson.says("by themselves take #%") < lesson.says("they take #%")
    assert lesson.says("It gains #×") == gains["Batch 128"] < gains["Batch 8"] and lesson.correct_choice == "Less"
    predicted = speedups("googlenet-batch")
    assert predicted[8] > predicted[32] > predicted[128]


def test_the_utilization_lesson_matches_its_chart():
    lesson = page("Why utilization misleads")
    serial, parallel = lesson.traces[1]
    lanes = [name for name in parallel.lanes if name != "unmatched"]
    assert lesson.says("#× as fast on # streams") == [ratio(serial.step_ms, parallel.step_ms), len(lanes)]
    *utilization, activity_before, activity_after = lesson.charts[1].values()
    assert [lesson.says("shows #% GPU"), lesson.says("now reads #%")] == utilization and min(utilization) > 99
    assert activity_after > 3 * activity_before
    assert lesson.says("the predictor says #×") == about(speedups("hrnet-streams")[len(lanes)])
    error = speedups("hrnet-streams")[len(lanes)] * parallel.step_ms / serial.step_ms - 1
    assert lesson.says(f"is #% too {'low' if error < 0 else 'high'}") == pytest.approx(100 * abs(error), abs=1)
    assert ("worse than the worst" in lesson.text) == (abs(error) > shipped_predictions().speedup_error.worst)
    watts, joules = lesson.says("rose from # W to # W"), lesson.says("from # J to # J")
    assert watts[0] < watts[1] and joules[0] > joules[1]
    assert lesson.answer_is_about(serial.step_ms / parallel.step_ms)
