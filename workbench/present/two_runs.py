"""The text and the table that compare two runs, called A and B, for the Runs page and `lanework compare`."""

from lanework.engine.analysis.best_choice import best_choice
from lanework.engine.analysis.speedup import noise_name, reasons_to_distrust, samples_per_second, title_of
from lanework.engine.analysis.two_runs import Change, change_between, changes
from lanework.engine.runs.run import Run, ScheduleResult

from . import prediction_wording, wording
from .caveats import result_caveats
from .tables import Table
from .wording import DASH, number, times

_MIN_RATIO_AS_FACTOR = 1.1  # A smaller gain reads better as a percentage.
_MARK_EXPLANATIONS = {
    "disturbed": "unreliable: other programs were using the CPU while it was timed",
    "cancelled": "cancelled: it was stopped before it finished",
    "incomplete": "incomplete: it has not finished",
    "failed": "marked as failed",
}
# These choose what a run measures, and do not affect any one schedule's time.
_IGNORED_SETTINGS = {"schedules", "plain_graph", "compiled_peers", "over", "values"}
_IGNORED_BY_PREDICTIONS = {"steps", "lr", "weight_decay", "seed", "device", "profile", "weights", "save_weights"}


def verdict(first: Run, second: Run) -> str:
    """Return one sentence on which run trains faster, each under its best schedule."""
    runs = {"A": first, "B": second}
    for letter, run in runs.items():
        if any(result.failed_check for result in run.results):
            return f"No verdict: {letter} failed its numerical check."
    before, after = best_choice(first), best_choice(second)
    if before is None or after is None:
        return f"No verdict: {'A' if before is None else 'B'} ended before any schedule was timed."
    figures = _throughputs(first, before, second, after)
    for letter, run in runs.items():
        if run.status != "complete":
            return f"No verdict, because {letter} is marked as {run.status}: {figures}."
        if run.disturbed:
            return f"No verdict, because the machine was busy during {letter}: {figures}."

    if checks_prediction(first, second):
        return _prediction_verdict(first, second)
    if bool(first.predicted) != bool(second.predicted):
        return (
            f"No verdict, because A is {wording.figures_are(first)} and B is {wording.figures_are(second)}: {figures}."
        )
    change = change_between(first, before, second, after)
    if change.interval is None:
        return f"No verdict, because there are too few timing rounds: {figures}."
    trains = "is predicted to train" if first.predicted else "trains"
    if change.clearly_faster:
        answer = f"B {trains} {_how_much_faster(1 / change.ratio)} A"
    elif change.slower_by_more_than(0):
        answer = f"A {trains} {_how_much_faster(change.ratio)} B"
    else:
        answer = f"A and B train equally fast, within {noise_name(first)}"
    if not same_network(first, second):
        answer += ", but the networks differ"
    elif _machine(first) != _machine(second):
        answer += ", on other hardware"
    for letter, result in (("A", before), ("B", after)):
        if not result.same_maths:
            answer += f", and {letter}'s schedule changes the result"
    return f"{answer}: {figures}."


def checks_prediction(first: Run, second: Run) -> bool:
    """Return whether one run predicts what the other measured on a GPU, so that their difference is its error."""
    if bool(first.predicted) == bool(second.predicted) or not (first.baseline and second.baseline):
        return False
    on_one_gpu = first.device.type == second.device.type and first.ranks == second.ranks
    return on_one_gpu and same_network(first, second) and not _differences(first, second)


def fastest_in_both(run: Run, other: Run) -> str:
    """Return the fastest of a run's schedules that the other has too."""
    shared = [result for result in run.results if other.result(result.schedule)]
    return min(shared, key=lambda result: result.step_ms).schedule


def _prediction_verdict(first: Run, second: Run) -> str:
    """Say how far a prediction is from the measurement, under the fastest schedule that both have."""
    predicted, measured = (first, second) if first.predicted else (second, first)
    schedule = fastest_in_both(measured, predicted)
    estimate, actual = predicted.result(schedule), measured.result(schedule)
    assert estimate and actual
    error = estimate.step_ms / actual.step_ms - 1
    answer = f"The predicted step is {abs(error):.0%} {'longer' if error > 0 else 'shorter'} than the measured one"
    if predicted.device.name != measured.device.name:
        answer += ", which ran on another GPU"
    figures = f"{number(estimate.step_ms, 'ms')} against {number(actual.step_ms, 'ms')} under {actual.schedule}"
    if actual is not measured.baseline:
        figures += f", and a speedup of {times(estimate.speedup)} against {times(actual.speedup)}"
    return f"{answer}: {figures}."


def accuracies(first: Run, second: Run) -> list[str]:
    """Return the error ranges of whichever runs are predicted."""
    return list(dict.fromkeys(prediction_wording.accuracy(run) for run in (first, second) if run.predicted))


def table_note(first: Run, second: Run) -> str:
    """Return how to read the table of `side_by_side`."""
    if checks_prediction(first, second):
        return "A positive error means that the predicted step is too long."
    note = "The change is in time per sample, so a positive change means that B is slower."
    if first.predicted or second.predicted:
        return note
    return (
        f"{note} Its interval comes from each run's own timing rounds, and does not allow for the machine's speed "
        "drifting between the runs."
    )


def same_network(first: Run, second: Run) -> bool:
    """Return whether two runs trained the same network. Its file may have been renamed, or edited under one name."""
    one, other = first.workload, second.workload
    return one.parameters == other.parameters and one.input_shapes == other.input_shapes


def warnings(first: Run, second: Run) -> list[str]:
    """Return the reasons why comparing these runs may mislead."""
    messages = []
    for letter, run in (("A", first), ("B", second)):
        for mark in reasons_to_distrust(run):
            message = f"{letter} is {_MARK_EXPLANATIONS[mark]}."
            if mark == "failed" and run.error:
                message += f" {run.error}"
            messages.append(message)
        if warning := prediction_wording.unfamiliar_warning(run):
            messages.append(f"In {letter}: {warning}")
        choice = best_choice(run)
        relevant = [result for result in run.results if result is choice or result.failed_check]
        messages += [f"In {letter}: {caveat}" for caveat in result_caveats(relevant)]
    if _machine(first) != _machine(second):
        messages.append(
            f"The hardware differs: A {_where(first)}, and B {_where(second)}. "
            "Their step times say more about the machines than about the settings."
        )
    if not same_network(first, second):
        messages.append(f"The networks differ: A is {_network(first)}, and B is {_network(second)}.")
    missing = [result.schedule for result in first.results if not second.result(result.schedule)]
    if missing and not checks_prediction(first, second):
        messages.append(f"B did not {'predict' if second.predicted else 'run'} {', '.join(missing)}.")
    return messages


def setting(first: Run, second: Run) -> str:
    """Say which settings and library versions differ, and name the machine if the runs shared one."""
    machine = ""
    if first.predicted or second.predicted:
        machine = f"A {_where(first)}, and B {_where(second)}. "
    elif _machine(first) == _machine(second):
        machine = f"Both ran on {_machine(first)}. "
    differences = _differences(first, second)
    if not differences:
        return f"{machine}A and B have the same settings."
    return f"{machine}A and B differ in: {'; '.join(differences)}."


def side_by_side(first: Run, second: Run) -> Table:
    """Return a row for each schedule in either run, with its two step times and the change between them."""
    change_by_schedule = {change.schedule: change for change in changes(first, second)}
    reliable = not (reasons_to_distrust(first) or reasons_to_distrust(second))
    show_memory = "cuda" in (first.device.type, second.device.type)
    change_header = "Change" if first.settings.batch == second.settings.batch else "Change per sample"
    if checks_prediction(first, second):
        change_header = "Prediction's error"
        if first.predicted:
            change_by_schedule = {change.schedule: change for change in changes(second, first)}

    headers = [
        "Schedule",
        _step_header("A", first),
        _step_header("B", second),
        change_header,
    ]
    is_measured = not (first.predicted or second.predicted)
    if is_measured:
        headers += ["95% interval", "B is"]
    headers.append("Speedup over serial (A;\xa0B)")
    if show_memory:
        headers.append("Memory in MiB (A;\xa0B)")

    rows = []
    for schedule in dict.fromkeys(result.schedule for result in (*first.results, *second.results)):
        results = [first.result(schedule), second.result(schedule)]
        row = [schedule]
        row += [number(result.step_ms) if result else DASH for result in results]
        change = change_by_schedule.get(schedule)
        row.append(signed(change.ratio) if change else DASH)
        if is_measured:
            row += _judgement_cells(change, reliable)
        row.append("; ".join(times(result.speedup) if result else DASH for result in results))
        if show_memory:
            row.append("; ".join(number(result.peak_memory_mib) if result else DASH for result in results))
        rows.append(row)
    return Table(headers, rows)


def _step_header(letter: str, run: Run) -> str:
    return f"{marked_letter(letter, run)} {'predicted ' if run.predicted else ''}step (ms)"


def signed(ratio: float) -> str:
    """Format a ratio as a change: 1.05 becomes `+5.0%`."""
    change = round(ratio - 1, 3) + 0  # Adding 0 turns -0.0 into 0.0.
    return f"{change:+.1%}" if change < 1 else f"{change:+,.0%}"


def _how_much_faster(ratio: float) -> str:
    return f"{ratio - 1:.1%} faster than" if ratio < _MIN_RATIO_AS_FACTOR else f"{number(ratio)}× as fast as"


def _throughputs(first: Run, before: ScheduleResult, second: Run, after: ScheduleResult) -> str:
    noun = wording.samples_noun(first) if same_network(first, second) else "samples"
    rate_a, rate_b = number(samples_per_second(first, before)), number(samples_per_second(second, after))
    if title_of(before) == title_of(after):
        return f"{rate_a} {noun} per second in A and {rate_b} in B, under {title_of(before)}"
    return f"{rate_a} {noun} per second in A under {title_of(before)}, and {rate_b} in B under {title_of(after)}"


def _differences(first: Run, second: Run) -> list[str]:
    """Return a phrase such as `batch 32 and 64` for each setting or version that both runs have and that differs."""
    has_prediction = bool(first.predicted or second.predicted)
    in_second = _settings_and_versions(second, has_prediction)
    return [
        f"{name.replace('_', ' ')} {value} and {in_second[name]}"
        for name, value in _settings_and_versions(first, has_prediction).items()
        if name in in_second and in_second[name] != value
    ]


def _settings_and_versions(run: Run, has_prediction: bool) -> dict[str, str]:
    ignored = _IGNORED_SETTINGS | _IGNORED_BY_PREDICTIONS if has_prediction else _IGNORED_SETTINGS
    settings = {name: _describe_value(value) for name, value in run.settings.model_dump(exclude=ignored).items()}
    return settings if has_prediction else settings | run.versions


def _describe_value(value: object) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return "default" if value is None else str(value)


def _judgement_cells(change: Change | None, reliable: bool) -> list[str]:
    """Return the cells for the interval of a change, and the verdict on B."""
    if change is None:
        return [DASH, DASH]
    if change.interval is None:
        return [DASH, "not judged"]
    if not reliable:
        verdict = "not judged"
    elif change.slower_by_more_than(0):
        verdict = "slower"
    elif change.clearly_faster:
        verdict = "faster"
    else:
        verdict = "within noise"
    return [" to ".join(map(signed, change.interval)), verdict]


def marked_letter(letter: str, run: Run) -> str:
    """Return a run's letter with any reasons to distrust it, such as `B (cancelled)`."""
    marks = wording.marks(run)
    return f"{letter} ({', '.join(marks)})" if marks else letter


def _machine(run: Run) -> str:
    if run.ranks:
        return f"{wording.hardware(run)}, on {wording.count(run.ranks, 'rank')}"
    return wording.hardware(run)


def _where(run: Run) -> str:
    return f"{'is predicted for' if run.predicted else 'ran on'} {_machine(run)}"


def _network(run: Run) -> str:
    inputs = " and ".join(map(wording.shape, run.workload.input_shapes))
    return f"{wording.name(run)} ({run.workload.parameters:,} parameters, input {inputs})"
