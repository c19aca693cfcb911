"""auto: try schedules one change at a time, keep what measures faster, and remember the choice.

The leader starts as branch-parallel. Each entry in the registry's list of tries changes it in one way, and the result
becomes the leader if it is faster. At the end, the best must beat serial again, in paired rounds.

By itself, auto keeps to eager's kernels and those that give the same bits. With +fused or +own-kernels, the leader
starts with those kernels, and since the rounding differs anyway, convolutions may get other algorithms too.
"""

import hashlib
import math
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.util import find_spec

import torch
from pydantic import ValidationError

from ..analysis.simulator import rough_step_ms
from ..device import ranks
from ..device.hardware import describe_device, memory_limit_bytes, release_cached_memory, versions
from ..errors import LaneworkError, UnavailableError
from ..measure.timing import speedup_interval, steps_in, time_block_ms, time_rounds
from ..runs.folders import home
from ..runs.output_files import write_atomically
from ..runs.run import Attempt, Search
from ..runtime.executor import Executor
from ..schedules.recipe import Options, Recipe, recipe_for
from ..spec.schedules import (
    BASELINE,
    BRANCH_PARALLEL,
    FUSED,
    OWN_KERNELS,
    ScheduleComponent,
    ScheduleSpec,
    SearchCandidate,
    search_candidates_in_order,
)
from ..tape.tape import Tape
from ..tape.work import CONVOLUTIONS
from .compiled_segment import CompiledSegment
from .memory_limits import (
    ALWAYS_ALLOWED_MIB,
    MemoryLimits,
    OverMemoryCeiling,
    available_memory_mib,
    describe_memory_choice,
    memory_watch,
    needs_more_than,
    reserved_memory_mib,
)

BUDGET_S = 5.0
OWN_KERNELS_BUDGET_S = 10.0
FUSED_BUDGET_S = 15.0

_BRIEF_LANES = 2
_BRIEF_MIN_STEP_MS = 1.5
_BRIEF_MAX_MEMORY_OVER_SERIAL = 1.15

_MIN_SPEEDUP = 1.005  # A smaller gain is within the noise of one timing.
_CLEAR_SPEEDUP = 1.1
_PREDICTED_SPEEDUP_ABOVE_CEILING = 1.2  # Well above the usual error of the prediction.
_TIMED_BLOCK_MS = 12.0
_ALGORITHM_CHOICE_S = 0.04  # What choosing an algorithm costs, for one pass of one convolution.
_GPU_LANE_COUNTS = (4, 3, 8, 2)
_CPU_LANE_COUNTS = (2, 3)


@dataclass(frozen=True)
class _ScheduleCandidate:
    spec: ScheduleSpec
    lanes: int | None = None

    def with_part(self, name: str, composed_with: str | None = None) -> "_ScheduleCandidate":
        return replace(self, spec=self.spec.plus(name, composed_with))


_Change = Callable[[_ScheduleCandidate], _ScheduleCandidate]


@dataclass(frozen=True)
class _TimedCandidate:
    compiled: CompiledSegment
    attempt: Attempt


@dataclass
class _Standings:
    """What a search has found so far."""

    limits: MemoryLimits
    best: _TimedCandidate
    attempts: list[Attempt]
    abandoned: list[tuple[_ScheduleCandidate, CompiledSegment]] = field(default_factory=list)  # At the ceiling.

    def add(self, timed: _TimedCandidate) -> None:
        attempt, limits = timed.attempt, self.limits
        if not limits.allows(attempt):
            attempt = attempt.model_copy(update={"ruled_out": needs_more_than(limits.max_mib), "exceeded_memory": True})
        elif limits.cost(attempt) * _MIN_SPEEDUP < limits.cost(self.best.attempt):
            self.best = timed
        self.attempts.append(attempt)


@dataclass(frozen=True)
class Searcher:
    recorded: Tape  # Of the whole batch, unfused.
    follow: Callable[[Recipe], CompiledSegment]
    options: Options
    max_fragments: int = 1
    own_kernels: bool = False
    loop_peak_mib: float | None = None  # What the process had reserved on the GPU at most, before any compiling.

    def choose(self) -> CompiledSegment:
        """Return the fastest schedule: the remembered one if this very step has been searched before."""
        if self.options.searches_briefly:
            return self._search_briefly()
        budget_s = self.options.budget_s or self._default_budget_s
        path = home() / "cache" / f"auto-{self._cache_key(budget_s)}.json"
        if ranks.world_size() == 1:  # Either all ranks search, or none.
            with suppress(OSError, ValidationError, LaneworkError):
                search = Search.model_validate_json(path.read_bytes())
                compiled = self._compile(_ScheduleCandidate(ScheduleSpec.parse(search.chosen).checked(), search.lanes))
                # The key holds only operators and shapes, and a step with the same ones may now mix its samples.
                if not _changes_result(compiled) and self._still_fits(search):
                    return replace(compiled, search=search.model_copy(update={"cached": True}))
        compiled, search = self._search(budget_s)
        with suppress(LaneworkError):  # A cache that cannot be written only costs time.
            write_atomically(path, search.model_dump_json().encode())
        return replace(compiled, search=search)

    def _search_briefly(self) -> CompiledSegment:
        """Time one lane, and then a few lanes if those could gain much for little more memory."""
        started = time.perf_counter()
        parallel = ScheduleSpec((BRANCH_PARALLEL, *self._kernel_modifiers[:1]))
        first = (
            _ScheduleCandidate(parallel, 1) if self._kernel_modifiers else _ScheduleCandidate(ScheduleSpec((BASELINE,)))
        )
        best = self._compile(first)
        chosen = self._measure(first, best)
        attempts = [chosen]
        ceiling_mib = chosen.memory_mib and _BRIEF_MAX_MEMORY_OVER_SERIAL * chosen.memory_mib
        # The host's own work hides most of a short graph, and each lane would cost a cuBLAS workspace.
        is_long = not self._on_gpu or (chosen.step_ms or 0) >= _BRIEF_MIN_STEP_MS
        if is_long or self.options.asked_lanes:
            candidate = _ScheduleCandidate(parallel, self.options.asked_lanes or _BRIEF_LANES)
            try:
                compiled = self._compile(candidate)
                attempts.append(self._measure(candidate, compiled, None if self.options.asked_lanes else ceiling_mib))
            except (LaneworkError, torch.OutOfMemoryError) as error:
                attempts.append(_ruled_out(candidate, error))
            if (attempts[-1].step_ms or math.inf) * _MIN_SPEEDUP < (chosen.step_ms or math.inf):
                best, chosen = compiled, attempts[-1]
        took_s = time.perf_counter() - started
        search = Search(
            chosen=chosen.schedule,
            lanes=chosen.lanes,
            budget_s=took_s,
            took_s=took_s,
            attempts=tuple(attempts),
            memory_note=describe_memory_choice(chosen, attempts, usual_mib=math.inf),
        )
        return replace(best, search=search)

    def _search(self, budget_s: float) -> tuple[CompiledSegment, Search]:
        started = time.perf_counter()

        def remaining_s() -> float:
            return budget_s - ranks.max_over_ranks(time.perf_counter() - started)

        baseline = _ScheduleCandidate(ScheduleSpec((BASELINE,)))
        compiled = self._compile(baseline)
        serial = _TimedCandidate(compiled, self._measure(baseline, compiled))
        limits = self._memory_limits(serial.attempt)
        standings = _Standings(limits, best=serial, attempts=[serial.attempt])
        self._try_changes(standings, remaining_s)
        self._try_above_ceiling(standings)
        best = standings.best
        if best is not serial and not self._wins_again(best, serial):
            best = serial
        search = Search(
            chosen=best.attempt.schedule,
            lanes=best.attempt.lanes,
            budget_s=budget_s,
            took_s=time.perf_counter() - started,
            attempts=tuple(standings.attempts),
            memory_note=describe_memory_choice(best.attempt, standings.attempts, limits.usual_mib),
        )
        return best.compiled, search

    def _try_changes(self, standings: _Standings, remaining_s: Callable[[], float]) -> None:
        """Change the leader in one way after another, and keep each change that helps."""
        first_spec = ScheduleSpec((BRANCH_PARALLEL, *self._kernel_modifiers[:1]))
        leader = _ScheduleCandidate(first_spec, self.options.asked_lanes)
        leader_cost = math.inf
        seen: set[object] = set()
        changes = self._changes(remaining_s)
        retry: _Change | None = None
        while change := retry or next(changes, None):
            if not retry and len(standings.attempts) > 1 and remaining_s() <= 0:
                break
            retry = None
            candidate = change(leader)
            try:
                compiled = self._compile(candidate)
                fingerprint = compiled.plan, compiled.algorithms, tuple(op.name for op in compiled.tape.operations)
                if not ranks.max_over_ranks(fingerprint not in seen):
                    continue
                seen.add(fingerprint)
                if _changes_result(compiled):
                    raise UnavailableError("it would change the result")
                attempt = self._measure(candidate, compiled, standings.limits.ceiling_mib)
            except (LaneworkError, torch.OutOfMemoryError) as error:
                standings.attempts.append(attempt := _ruled_out(candidate, error))
                if isinstance(error, OverMemoryCeiling):
                    standings.abandoned.append((candidate, compiled))
                can_narrow = not self.options.asked_lanes and candidate.lanes != 1
                if attempt.exceeded_memory and leader_cost == math.inf and can_narrow:
                    # Each lane keeps memory of its own.
                    leader = replace(candidate, lanes=1 if candidate.lanes == 2 else 2)
                    retry = _unchanged
                continue
            standings.add(_TimedCandidate(compiled, attempt))
            if (cost := standings.limits.cost(attempt)) * _MIN_SPEEDUP < leader_cost:
                leader, leader_cost = candidate, cost

    def _try_above_ceiling(self, standings: _Standings) -> None:
        """Where the GPU has ample room, time the most promising abandoned candidate, if it should be much faster.

        Even an attempt raises the peak memory, so this goes by a prediction.
        """
        limits = standings.limits
        if not standings.abandoned or limits.ample_mib <= (limits.ceiling_mib or math.inf):
            return
        candidate, compiled = min(standings.abandoned, key=lambda pair: _predicted_ms(pair[1]))
        if _predicted_ms(compiled) * _PREDICTED_SPEEDUP_ABOVE_CEILING > _predicted_ms(standings.best.compiled):
            return
        name = str(candidate.spec), candidate.lanes
        standings.attempts = [attempt for attempt in standings.attempts if (attempt.schedule, attempt.lanes) != name]
        try:
            standings.add(_TimedCandidate(compiled, self._measure(candidate, compiled, limits.ample_mib)))
        except (LaneworkError, torch.OutOfMemoryError) as error:
            standings.attempts.append(_ruled_out(candidate, error))

    def _changes(self, remaining_s: Callable[[], float]) -> Iterator[_Change]:
        """Yield the changes to try on the leader, the likeliest gains first."""
        yield _unchanged
        if self.options.fuse:  # Where Lanework's kernels leave Inductor little, its layouts and copies only cost time.
            yield lambda leader: replace(leader, spec=leader.spec.without(FUSED).plus(OWN_KERNELS))
        for entry, name, part in search_candidates_in_order():
            if part and self._may_try(entry, part, remaining_s):
                yield partial(_ScheduleCandidate.with_part, name=name, composed_with=entry.composed_with)
            elif not part and self.options.asked_lanes is None:
                for lanes in _GPU_LANE_COUNTS if self._on_gpu else _CPU_LANE_COUNTS:
                    yield partial(replace, lanes=lanes)
        if self._kernel_modifiers:  # Those may gain even where overlap does not.
            yield lambda leader: replace(leader.with_part(BRANCH_PARALLEL), lanes=1)

    @property
    def _default_budget_s(self) -> float:
        if self.options.fuse:
            return FUSED_BUDGET_S
        return OWN_KERNELS_BUDGET_S if self.own_kernels else BUDGET_S

    @property
    def _kernel_modifiers(self) -> list[str]:
        """The requested modifiers that replace eager's kernels."""
        return [name for name, wanted in ((FUSED, self.options.fuse), (OWN_KERNELS, self.own_kernels)) if wanted]

    @property
    def _on_gpu(self) -> bool:
        return self.recorded.device.type == "cuda"

    def _may_try(self, entry: SearchCandidate, part: ScheduleComponent, remaining_s: Callable[[], float]) -> bool:
        options = self.options
        wrong_device = entry.cpu_only if self._on_gpu else part.needs_gpu
        if wrong_device or (part.included_in_own_kernels and self._kernel_modifiers):
            return False
        if part.splits_batch_by and options.accumulate == 1:
            # With fusion, each number of fragments would be compiled anew.
            return not options.fuse and self.max_fragments >= max(options.fragments, options.workers, 2)
        if part.chooses_algorithms:
            if not self._kernel_modifiers or find_spec("cudnn") is None:
                return False
            convolutions = [op for op in self.recorded.operations if op.kind in CONVOLUTIONS]
            passes = sum(1 if op.kind == "convolution" else 2 for op in convolutions)
            return 0 < passes * _ALGORITHM_CHOICE_S < remaining_s()
        return True

    def _compile(self, candidate: _ScheduleCandidate) -> CompiledSegment:
        return self.follow(recipe_for(candidate.spec, replace(self.options, asked_lanes=candidate.lanes)))

    def _memory_limits(self, serial: Attempt) -> MemoryLimits:
        options = self.options
        return MemoryLimits.of(
            serial_mib=serial.memory_mib or 0,
            available_mib=available_memory_mib(self.recorded.device),
            in_flight=min(options.in_flight, options.accumulate),
            loop_peak_mib=None if options.exclusive_device else self.loop_peak_mib,
        )

    def _still_fits(self, search: Search) -> bool:
        """Return whether a remembered choice is within the limits now, when other programs may be using the GPU."""
        name = search.chosen, search.lanes
        chosen = [attempt for attempt in search.attempts if (attempt.schedule, attempt.lanes) == name]
        return bool(chosen) and self._memory_limits(search.attempts[0]).allows(chosen[-1])

    def _measure(
        self, candidate: _ScheduleCandidate, compiled: CompiledSegment, ceiling_mib: float | None = None
    ) -> Attempt:
        device = self.recorded.device
        self._empty_caches()
        with compiled.start(memory_watch(ceiling_mib, device) if ceiling_mib else None) as executor:
            step_ms = self._step_ms(executor)
            memory_mib = reserved_memory_mib(device)
        return Attempt(
            schedule=str(candidate.spec),
            lanes=candidate.lanes,
            lanes_used=compiled.plan.lanes,
            step_ms=step_ms,
            memory_mib=memory_mib,
        )

    def _step_ms(self, executor: Executor) -> float:
        device = self.recorded.device
        count = steps_in(_TIMED_BLOCK_MS, executor.step, device)
        return ranks.max_over_ranks(min(time_block_ms(executor.step, count, device) for _ in range(2)))

    def _wins_again(self, best: _TimedCandidate, serial: _TimedCandidate) -> bool:
        """Time the winner against serial in paired rounds, since the best of many timings flatters it.

        Where a second graph would add much to the GPU's peak memory, a new timing must beat serial's first. Another
        program can disturb that one timing, so it is left out for a gain that is too large to be luck.
        """
        self._empty_caches()
        if self._on_gpu and (serial.attempt.memory_mib or 0) > ALWAYS_ALLOWED_MIB:
            serial_ms = serial.attempt.step_ms or math.inf
            if (best.attempt.step_ms or math.inf) * _CLEAR_SPEEDUP < serial_ms:
                return True
            with best.compiled.start() as executor:
                return self._step_ms(executor) * _MIN_SPEEDUP < serial_ms
        with serial.compiled.start() as baseline, best.compiled.start() as executor:
            steps = {"serial": baseline.step, "best": executor.step}
            rounds_ms = time_rounds(steps, self.recorded.device, brief=True)
        lowest_speedup, _ = speedup_interval(rounds_ms["serial"], rounds_ms["best"])
        return not ranks.max_over_ranks(lowest_speedup <= 1)

    def _empty_caches(self) -> None:
        """Free what the last candidate left cached, so that it does not count as the next one's memory."""
        if self.options.exclusive_device:
            release_cached_memory(self.recorded.device)
        else:
            torch.cuda.empty_cache()

    def _cache_key(self, budget_s: float) -> str:
        device = self.recorded.device
        operations = [
            (operation.name, [(view.sizes, view.strides, view.dtype) for view in operation.views()])
            for operation in self.recorded.operations
        ]
        allowed = self.max_fragments, self._kernel_modifiers, find_spec("cudnn") is None
        machine = describe_device(device), versions(device), torch.backends.cudnn.deterministic
        memory_limit = memory_limit_bytes(device) if device.type == "cuda" else None
        key = operations, allowed, machine, memory_limit, self.options, budget_s
        return hashlib.sha256(repr(key).encode()).hexdigest()[:32]


def _ruled_out(candidate: _ScheduleCandidate, error: Exception) -> Attempt:
    reason = str(error) if isinstance(error, LaneworkError) else "it ran out of memory"
    exceeded_memory = isinstance(error, OverMemoryCeiling | torch.OutOfMemoryError)
    return Attempt(
        schedule=str(candidate.spec), lanes=candidate.lanes, ruled_out=reason, exceeded_memory=exceeded_memory
    )


def _predicted_ms(compiled: CompiledSegment) -> float:
    return rough_step_ms(compiled.nodes(), compiled.plan)


def _unchanged(leader: _ScheduleCandidate) -> _ScheduleCandidate:
    return leader


def _changes_result(compiled: CompiledSegment) -> bool:
    return compiled.fragments > 1 and compiled.result_note is not None
