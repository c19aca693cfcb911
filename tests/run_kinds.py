"""One Run of each kind that pages and reports must handle, made from small recorded runs."""

from lanework.engine.analysis.script_gain import script_notes, split_step
from lanework.engine.runs.run import LineToChange, QuotedLine, ReplayedPart, ScriptFacts, TrainingFacts
from lanework.workbench.store import recorded_run

SOUND = recorded_run("branchy-depth-1-branches-3-b512")
EAGER, SERIAL, PARALLEL = SOUND.results


def changed(record, **changes):
    return record.model_copy(update=changes)


def slowed(run, factor):
    """Return the run with every step time multiplied by `factor`."""
    results = [
        changed(result, step_ms=factor * result.step_ms, rounds_ms=tuple(factor * ms for ms in result.rounds_ms))
        for result in run.results
    ]
    return changed(run, results=tuple(results))


def with_speed(result, speedup):
    step_ms = SERIAL.step_ms / speedup
    return changed(result, step_ms=step_ms, speedup=speedup, speedup_interval=(0.99 * speedup, 1.01 * speedup))


def untimed(result):
    return changed(result, speedup=None, speedup_interval=None, rounds_ms=(), one_lane_step_ms=None, timeline=None)


def profiled(step_ms, data_ms):
    eager = changed(with_speed(EAGER, SERIAL.step_ms / step_ms), data_wait_ms=data_ms, timeline=None)
    results = tuple(changed(result, losses=()) for result in (eager, SERIAL, PARALLEL))
    run = changed(SOUND, network="train.py", wrapped=True, profiled=True, results=results)
    run = changed(run, script=ScriptFacts(split=split_step(run, 0.1), output="epoch 1\n" * 80))
    return changed(run, notes=script_notes(run))


def trained(replayed_passes, timed=2):
    timeline = tuple(changed(kernel, operation=None, alone_us=None) for kernel in PARALLEL.timeline)
    after = changed(untimed(PARALLEL), schedule="auto", timeline=timeline, operations=(), plan=(), losses=())
    before = changed(untimed(EAGER), operations=(), plan=(), losses=())
    before, after = changed(before, rounds_ms=EAGER.rounds_ms), changed(after, rounds_ms=PARALLEL.rounds_ms)
    line = QuotedLine(path="/home/me/train.py", number=7, text="x = x[mask]")
    facts = TrainingFacts(
        steps=900,
        passes=900,
        replayed_passes=replayed_passes,
        setup_s=2.5,
        modules=(ReplayedPart(name="Net", calls=900, replays=replayed_passes, eager_reasons={"it was recorded": 9}),),
        lines_to_change=() if replayed_passes else (LineToChange(cause="It selects.", subject="Net", lines=(line,)),),
    )
    return changed(SOUND, network="train.py", wrapped=True, results=(before, after)[:timed], training=facts)


_CPU = changed(SOUND.device, type="cpu", name="Some CPU", cores=4)
_EAGER_ALONE = changed(EAGER, speedup=None, speedup_interval=None)
KINDS = {
    "sound": SOUND,
    "overlap loses": changed(SOUND, device=_CPU, results=(EAGER, SERIAL, with_speed(PARALLEL, 0.8))),
    "eager wins": changed(SOUND, device=_CPU, results=(with_speed(EAGER, 1.2), SERIAL, with_speed(PARALLEL, 1.1))),
    "eager only": changed(SOUND, status="failed", error="It reads a tensor's value.", results=(_EAGER_ALONE,)),
    "failed at once": changed(SOUND, status="failed", error="Out of memory. " * 100, results=()),
    "cancelled": changed(SOUND, status="cancelled", results=(untimed(EAGER), untimed(SERIAL))),
    "disturbed": changed(SOUND, disturbed=True),
    "check failed": changed(
        SOUND, results=(EAGER, SERIAL, changed(PARALLEL, check=changed(PARALLEL.check, passed=False)))
    ),
    "accelerate": changed(SOUND, wrapped=True, results=(changed(SERIAL, losses=()), changed(PARALLEL, losses=()))),
    "script": profiled(step_ms=3.0, data_ms=1.0),
    "trained script": trained(891),
    "trained without replays": trained(0),
    "trained untimed": trained(891, timed=0),
    "fast script": profiled(step_ms=1.3, data_ms=1.0),
}
