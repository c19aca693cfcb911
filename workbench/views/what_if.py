"""What if: change the streams, the batch or a layer's speed, and see the timeline that the simulator predicts."""

from collections.abc import Sequence
from functools import lru_cache

import streamlit as st
from streamlit.delta_generator import DeltaGenerator

from lanework.engine.analysis import calibration, simulator
from lanework.engine.analysis.layers import module_costs_us
from lanework.engine.analysis.speedup import title_of
from lanework.engine.errors import InputError
from lanework.engine.runs.run import Run, ScheduleResult
from lanework.engine.spec.predictable import why_unpredictable
from lanework.engine.spec.schedules import BASELINE, BRANCH_PARALLEL, BY_HAND, ScheduleSpec
from lanework.engine.spec.settings import MAX_LANES, Settings

from ..present import wording
from ..present.render import render
from ..present.simulator_errors import error_sentences, error_table
from ..present.what_if_view import PlannedStep, Scenario, what_if_html
from ..server import hosting
from ..server.session import visitor
from ..store import Entry
from . import display, picker, predicting, rebuilding
from .display import plain, showing_errors

_SCENARIO_PARAMETERS = ("lanes", "batch", "micro-batches", "layer", "speed")  # In the URL.
_BATCHES = tuple(2**power for power in range(13))
_MICRO_BATCHES = (1, 2, 3, 4, 6, 8, 12, 16)
_comparisons_by_run: dict[Entry, list[calibration.SimulatedCase]] = {}


def show() -> None:
    display.introduce(
        "What would more streams, another batch or a faster layer gain?", "A simulator predicts it, without a GPU."
    )
    entry = picker.pick(resets=("schedule", *_SCENARIO_PARAMETERS))
    notice, controls, status = st.container(), st.container(), st.empty()
    run = entry.load()
    if not simulator.simulatable_results(run):
        with notice:
            prediction = _predict_instead(entry, status)
        if prediction is None:
            return
        run = prediction

    results = {result.schedule: result for result in simulator.simulatable_results(run)}
    columns = controls.columns([6, 4, 4, 4, 7, 4])
    with columns[0]:
        fastest = min(results, key=lambda name: results[name].step_ms)
        hint = "The schedule to start from."
        schedule = display.url_control(
            st.selectbox, "Schedule", "schedule", list(results), fastest, resets=_SCENARIO_PARAMETERS, help=hint
        )
    start = PlannedStep.of(run, schedule)
    why_fixed = _why_batch_is_fixed(entry, start.result)
    scenario = _controls(start, columns[1:], can_resize=why_fixed is None)
    if why_fixed:
        notice.caption(plain(f"The batch and the micro-batches are fixed. {display.visible_text(why_fixed)}"))

    unchanged = resized = start
    if scenario.resizes(run):
        with notice:
            if not _may_run_its_code(rebuilding.settings_of(entry)):
                return
        unchanged, resized = _resize(entry, start, scenario, status)
    recorded, key = entry.recorded and not run.predicted, f"{entry.id}-{schedule}-what-if"
    display.show(what_if_html(start, scenario, unchanged=unchanged, resized=resized, recorded=recorded, key=key))
    if not resized.run.predicted:
        _show_simulator_error()


def _predict_instead(entry: Entry, status: DeltaGenerator) -> Run | None:
    """Predict the network of a run that the simulator cannot use, such as a CPU's, or say why that is not possible."""
    run = entry.load()
    schedules = [name for name in run.settings.schedules if name != BASELINE and _can_predict(name)]
    with showing_errors():
        settings = _settings(entry, schedules or [BRANCH_PARALLEL])
        if not _may_run_its_code(settings):
            return None
        (prediction,) = predicting.predictions_of([settings], status)
        lack = "trained on a CPU" if run.device.type == "cpu" else "has no parallel schedule that can be simulated"
        st.caption(f"This run {lack}, so the page starts from a prediction of the same network.")
        return prediction
    st.button("Open a recorded GPU run", on_click=picker.choose, args=(picker.DEFAULT_RUN,))
    return None


def _can_predict(schedule: str) -> bool:
    """Return whether a schedule can be predicted at any size. A plan by hand numbers the operations of one size."""
    return why_unpredictable(schedule) is None and BY_HAND not in ScheduleSpec.parse(schedule)


def _settings(entry: Entry, schedules: Sequence[str], **changes: object) -> Settings:
    """Return the settings that predict some schedules of a run's network."""
    return rebuilding.settings_of(
        entry, schedules=tuple(schedules), over=(), values=(), plan=None, weights=None, **changes
    )


def _may_run_its_code(settings: Settings) -> bool:
    """Return whether the network may be built. Opening a link or moving a slider must not run a Python file."""
    path = rebuilding.python_file(settings)
    allowed: set[str] = st.session_state.setdefault("files that may run", set())
    if path is None or path in allowed:
        return True
    st.info(plain(f"To predict this network, Lanework has to run the code in {path}."))
    st.button("Run that file, and predict", type="primary", on_click=allowed.add, args=(path,))
    return False


def _why_batch_is_fixed(entry: Entry, result: ScheduleResult) -> str | None:
    if result.fused or not _can_predict(str(result.effective_spec)):
        return f"The cost model cannot predict {title_of(result)}. Start from {BRANCH_PARALLEL} to change them."
    try:
        _settings(entry, [str(result.effective_spec)])
    except InputError as error:
        return str(error)
    return None


def _resize(
    entry: Entry, start: PlannedStep, scenario: Scenario, status: DeltaGenerator
) -> tuple[PlannedStep, PlannedStep]:
    """Return the step as the cost model predicts it: at the run's own size, and at the scenario's."""
    schedule = str(start.result.effective_spec)
    changes = {"batch": scenario.batch, "accumulate": scenario.accumulate}
    if scenario.accumulate != start.run.settings.accumulate:
        # Micro-batches take the place of pipelined's fragments, and without them none is in flight.
        setting = "fragments" if scenario.accumulate > 1 else "in_flight"
        changes[setting] = Settings.model_fields[setting].default
    requests = [_settings(entry, [schedule], **changes)]
    if not start.run.predicted:
        requests.append(_settings(entry, [schedule]))
    resized, *own_size = (PlannedStep.of(run, schedule) for run in predicting.predictions_of(requests, status))
    return own_size[0] if own_size else start, resized


def _show_simulator_error() -> None:
    """Show how far the simulator's predictions are from the measurements, over every GPU run."""
    readable = picker.readable_entries().values()
    headers = {entry: entry.header for entry in readable if entry.header}
    entries = [entry for entry, header in headers.items() if header.device.type == "cuda" and not header.predicted]
    placeholder = st.empty()
    for number, entry in enumerate(entries, 1):
        if entry not in _comparisons_by_run:
            # Reading them all takes seconds. Each update lets Streamlit interrupt the script if a control has moved.
            placeholder.caption(f"Checking the simulator against run {number} of {len(entries)}")
            _comparisons_by_run[entry] = _comparisons(entry)
    placeholder.empty()
    display.show(_simulator_error_html(tuple(entries)), key="errors")


def _controls(start: PlannedStep, columns: Sequence[DeltaGenerator], *, can_resize: bool) -> Scenario:
    result, settings = start.result, start.run.settings
    costs_us = module_costs_us(result)

    def slider(label: str, name: str, choices: Sequence[int], own: int, hint: str, is_enabled: bool) -> int:
        options = sorted({*choices, own})
        value = display.url_control(st.select_slider, label, name, options, own, help=hint, disabled=not is_enabled)
        return value if is_enabled else own

    with columns[0]:
        hint = "The step is planned again for this many CUDA streams."
        lanes = slider("Streams", "lanes", range(1, MAX_LANES + 1), result.lanes, hint, simulator.can_replan(result))
    with columns[1]:
        batches = [batch for batch in _BATCHES if visitor().is_owner or batch <= hosting.MAX_BATCH]
        hint = "Samples per step. The cost model predicts every operation's time at the new size."
        batch = slider("Batch", "batch", batches, settings.batch, hint, can_resize)
    with columns[2]:
        hint = "The batch is split into this many, whose gradients are added up for one update."
        accumulate = slider("Micro-batches", "micro-batches", _MICRO_BATCHES, settings.accumulate, hint, can_resize)
    with columns[3]:
        module = display.url_control(
            st.selectbox,
            "Layer or module",
            "layer",
            list(costs_us),
            next(iter(costs_us)),
            format_func=lambda name: f"{name} ({wording.number(costs_us[name] / 1e3, 'ms')})",
            help="Sorted by kernel time, longest first. Both its forward and its backward pass change.",
        )
    with columns[4]:
        hint = "How many times as fast that layer's kernels become. The plan stays as it is."
        speed = display.url_control(
            st.select_slider, "Its speed", "speed", simulator.SPEEDS, 1.0, format_func="{:g}×".format, help=hint
        )
    return Scenario(lanes=lanes, batch=batch, accumulate=accumulate, module=module, speed=speed)


def _comparisons(entry: Entry) -> list[calibration.SimulatedCase]:
    try:
        return calibration.compare([entry.load()])
    except InputError:  # The file is damaged after its header. The visitor is told if they choose that run.
        return []


@lru_cache(maxsize=1)
def _simulator_error_html(entries: tuple[Entry, ...]) -> str:
    comparisons = [comparison for entry in entries for comparison in _comparisons_by_run[entry]]
    card = next(entry.header.device.name for entry in entries if entry.recorded and entry.header)
    return render("simulator_error", sentences=error_sentences(comparisons), errors=error_table(comparisons), card=card)
