"""auto: try schedules one change at a time, keep what measures faster, and remember the choice.

The leader starts as branch-parallel. Each `Try` in the registry changes it in one way, and the result
becomes the leader if it is faster. In the end the best must beat serial again, in paired rounds.

Alone, auto keeps to eager's kernels and those with the same bits. With +fused or +own-kernels, the leader starts
with those kernels, and since the rounding differs anyway, convolutions may get other algorithms too.
"""

import hashlib
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec

import torch
from pydantic import ValidationError

from ..capture.step import Step
from ..device import ranks
from ..device.hardware import MIB, describe_device, release_cached_memory, versions
from ..errors import LaneworkError, UnavailableError
from ..measure.timing import speedup_interval, steps_in, time_block_ms, time_rounds
from ..runs.folders import home
from ..runs.run import Attempt, Search
from ..runs.run_file import write_atomically
from ..schedules.recipe import Options, Recipe, recipe_for
from ..spec.schedules import BASELINE, BRANCH_PARALLEL, FUSED, OWN_KERNELS, Part, ScheduleSpec, Try, tries_in_order
from ..tape.tape import Tape
from ..tape.work import CONVOLUTIONS
from .compiled_step import CompiledStep

BUDGET_S, OWN_KERNELS_BUDGET_S, FUSED_BUDGET_S = 5.0, 10.0, 15.0
MEMORY_OVER_SERIAL, FREE_MEMORY_MIB = 1.25, 512  # A candidate may use the larger of the two.
_WORTH_KEEPING = 1.005
_BLOCK_MS = 12.0
_CHOOSING_AN_ALGORITHM_S = 0.04  # For one pass of one convolution.


@dataclass(frozen=True)
class _Candidate:
    spec: ScheduleSpec
    lanes: int | None = None

    def with_part(self, name: str, placed_by: str | None = None) -> "_Candidate":
        return replace(self, spec=self.spec.plus(name, placed_by))


@dataclass(frozen=True)
class Searcher:
    step: Step
    recorded: Tape  # Of the whole batch, unfused.
    follow: Callable[[Recipe], CompiledStep]
    options: Options
    own_kernels: bool = False

    def choose(self) -> CompiledStep:
        usual_s = FUSED_BUDGET_S if self.options.fuse else OWN_KERNELS_BUDGET_S if self.own_kernels else BUDGET_S
        budget_s = self.options.budget_s or usual_s
        path = home() / "cache" / f"auto-{self._key(budget_s)}.json"
        if ranks.count() == 1:  # Ranks must all search, or none.
            with suppress(OSError, ValidationError, LaneworkError):
                known = Search.model_validate_json(path.read_bytes())
                compiled = self._compile(_Candidate(ScheduleSpec.parse(known.chosen).checked(), known.lanes))
                # The key holds shapes alone, and the same shapes may now mix their samples.
                if not (compiled.fragments > 1 and compiled.maths_note):
                    return replace(compiled, search=known.model_copy(update={"cached": True}))
        compiled = self._search(budget_s)
        with suppress(LaneworkError):  # A cache that cannot be written only costs time.
            write_atomically(path, compiled.search.model_dump_json().encode() if compiled.search else b"")
        return compiled

    def _search(self, budget_s: float) -> CompiledStep:
        started = time.perf_counter()

        def left_s() -> float:
            return budget_s - ranks.agreed(time.perf_counter() - started)

        baseline = _Candidate(ScheduleSpec((BASELINE,)))
        serial = self._compile(baseline)
        attempts = [self._measure(baseline, serial)]
        at_once = min(self.options.in_flight, self.options.accumulate)
        most_mib = max(MEMORY_OVER_SERIAL * at_once * (attempts[0].memory_mib or 0), FREE_MEMORY_MIB)

        def cost(attempt: Attempt) -> float:
            """Too much memory counts as slowness, so that the search can find its way back."""
            return (attempt.step_ms or float("inf")) * max((attempt.memory_mib or 0) / most_mib, 1.0) ** 4

        leader = _Candidate(ScheduleSpec((BRANCH_PARALLEL, *self._kernels[:1])), self.options.asked_lanes)
        leading, best, best_attempt = float("inf"), serial, attempts[0]
        seen: set[object] = set()
        for change in self._changes(left_s):
            if len(attempts) > 1 and left_s() <= 0:
                break
            candidate = change(leader)
            try:
                compiled = self._compile(candidate)
                shape = compiled.plan, compiled.algorithms, tuple(op.name for op in compiled.tape.operations)
                if not ranks.agreed(shape not in seen):  # The change changed nothing.
                    continue
                seen.add(shape)
                if compiled.fragments > 1 and compiled.maths_note:
                    raise UnavailableError("it would change the maths")
                attempt = self._measure(candidate, compiled)
            except (LaneworkError, torch.OutOfMemoryError) as error:
                reason = str(error) if isinstance(error, LaneworkError) else "it ran out of memory"
                attempts.append(Attempt(schedule=str(candidate.spec), lanes=candidate.lanes, ruled_out=reason))
                continue
            if cost(attempt) * _WORTH_KEEPING < leading:
                leader, leading = candidate, cost(attempt)
            if (attempt.memory_mib or 0) > most_mib:
                attempt = attempt.model_copy(update={"ruled_out": f"it needs more than {most_mib:,.0f} MiB"})
            elif cost(attempt) * _WORTH_KEEPING < cost(best_attempt):
                best, best_attempt = compiled, attempt
            attempts.append(attempt)
        if best is not serial and not self._beats(best, serial):
            best, best_attempt = serial, attempts[0]
        facts = {"budget_s": budget_s, "took_s": time.perf_counter() - started, "attempts": attempts}
        search = Search.model_validate(facts | {"chosen": best_attempt.schedule, "lanes": best_attempt.lanes})
        return replace(best, search=search)

    def _changes(self, left_s: Callable[[], float]) -> Iterator[Callable[[_Candidate], _Candidate]]:
        """Each is made to the leader so far."""
        yield lambda leader: leader
        if self.options.fuse:  # Where the rules leave Inductor little, its layouts and copies only cost time.
            yield lambda leader: replace(leader, spec=leader.spec.without(FUSED).plus(OWN_KERNELS))
        for one, name, part in tries_in_order():
            if part and self._allows(one, part, left_s):
                yield partial(_Candidate.with_part, name=name, placed_by=one.placed_by)
            elif not part and self.options.asked_lanes is None:
                yield from (partial(replace, lanes=n) for n in ((4, 3, 8, 2) if self._on_gpu else (2, 3)))
        if self._kernels:  # Those may gain where overlap does not.
            yield lambda leader: replace(leader.with_part(BRANCH_PARALLEL), lanes=1)

    @property
    def _kernels(self) -> list[str]:
        """The modifiers that were asked for, which bring other kernels than eager's."""
        return [FUSED] * self.options.fuse + [OWN_KERNELS] * self.own_kernels

    @property
    def _on_gpu(self) -> bool:
        return self.step.device.type == "cuda"

    def _allows(self, one: Try, part: Part, left_s: Callable[[], float]) -> bool:
        options = self.options
        if (one.cpu_only if self._on_gpu else part.needs_gpu) or (part.within_own_kernels and self._kernels):
            return False
        if part.cuts_batch_by and options.accumulate == 1:  # Fused, each count of fragments would be compiled anew.
            whole = options.fuse or self.step.reads_batch  # Fragments would give Python answers of their own.
            return not whole and (self.step.samples or 0) >= max(options.fragments, options.workers, 2)
        if part.chooses_algorithms:
            passes = sum(1 + (op.kind != "convolution") for op in self.recorded.operations if op.kind in CONVOLUTIONS)
            allowed = bool(self._kernels) and find_spec("cudnn") is not None
            return allowed and 0 < passes * _CHOOSING_AN_ALGORITHM_S < left_s()
        return True

    def _compile(self, candidate: _Candidate) -> CompiledStep:
        return self.follow(recipe_for(candidate.spec, replace(self.options, asked_lanes=candidate.lanes)))

    def _measure(self, candidate: _Candidate, compiled: CompiledStep) -> Attempt:
        device = self.step.device
        self._empty_caches()
        with compiled.start() as executor:
            count = steps_in(_BLOCK_MS, executor.step, device)
            step_ms = ranks.agreed(min(time_block_ms(executor.step, count, device) for _ in range(2)))
            memory_mib = _memory_mib(device)
        facts = {"lanes_used": compiled.plan.lanes, "step_ms": step_ms, "memory_mib": memory_mib}
        return Attempt.model_validate({"schedule": str(candidate.spec), "lanes": candidate.lanes} | facts)

    def _beats(self, best: CompiledStep, serial: CompiledStep) -> bool:
        """The best of many timings flatters the winner, so it must win again, in paired rounds."""
        self._empty_caches()
        with serial.start() as baseline, best.start() as executor:
            rounds_ms = time_rounds({0: baseline.step, 1: executor.step}, self.step.device, brief=True)
        return not ranks.agreed(speedup_interval(rounds_ms[0], rounds_ms[1])[0] <= 1)

    def _empty_caches(self) -> None:
        """What the last candidate left cached is not the next one's memory."""
        release_cached_memory(self.step.device) if self.step.owns_device else torch.cuda.empty_cache()

    def _key(self, budget_s: float) -> str:
        """The network and its shapes are in the tape."""
        device = self.step.device
        step = [(op.name, [(v.sizes, v.strides, v.dtype) for v in op.views()]) for op in self.recorded.operations]
        allowed = self.step.samples, self._kernels, find_spec("cudnn") is None, torch.backends.cudnn.deterministic
        facts = step, describe_device(device), versions(device), self.options, allowed, budget_s
        return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


def _memory_mib(device: torch.device) -> float | None:
    return ranks.agreed(torch.cuda.memory_reserved(device) / MIB) if device.type == "cuda" else None
