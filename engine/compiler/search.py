"""auto: try schedules one change at a time, keep what measures faster, and remember the choice."""

import hashlib
import time
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from importlib.util import find_spec

import torch
from pydantic import ValidationError

from ..device import ranks
from ..device.hardware import MIB, describe_device, versions
from ..errors import LaneworkError, UnavailableError
from ..measure.timing import speedup_interval, steps_in, time_block_ms, time_rounds
from ..runs.folders import home
from ..runs.run import Attempt, Search
from ..runs.run_file import write_atomically
from ..schedules.recipe import Options, recipe_for
from ..spec.schedules import BASELINE
from ..tape.tape import Tape
from ..tape.work import CONVOLUTIONS
from .compiled_step import Prepared, Preparer

BUDGET_S, FUSED_BUDGET_S = 5.0, 15.0
MEMORY_OVER_SERIAL, FREE_MEMORY_MIB = 1.25, 512  # A candidate may use the larger of the two.
_WORTH_KEEPING = 1.005
_BLOCK_MS = 12.0
_ENGINE_TRIALS_S = 0.04  # About what choosing an algorithm takes, for one convolution.


@dataclass(frozen=True)
class _Candidate:
    base: str
    modifiers: tuple[str, ...] = ()
    lanes: int | None = None

    @property
    def name(self) -> str:
        return "+".join((self.base, *self.modifiers))

    def plus(self, modifier: str, instead_of: str = "") -> "_Candidate":
        return replace(self, modifiers=(*(other for other in self.modifiers if other != instead_of), modifier))


@dataclass
class Searcher:
    """The tape really runs: the caller restores the weights afterwards."""

    preparer: Preparer
    options: Options
    fused: bool = False  # Have the preparer compile first, or that comes out of the budget.
    keeps_maths: Callable[[Prepared], bool] | None = None  # Without it, no schedule may cut the batch.
    tidy: Callable[[], None] = torch.cuda.empty_cache  # Gives back what the last candidate left cached.

    def choose(self) -> Prepared:
        budget_s = self.options.settings.budget or (FUSED_BUDGET_S if self.fused else BUDGET_S)
        path = home() / "cache" / f"auto-{self._key(self.preparer.tape(1, fused=False), budget_s)}.json"
        if ranks.count() == 1:  # Ranks must all search, or none.
            with suppress(OSError, ValidationError, LaneworkError):
                known = Search.model_validate_json(path.read_bytes())
                return replace(
                    self._prepare(known.chosen, known.lanes), search=known.model_copy(update={"cached": True})
                )
        prepared = self._search(budget_s)
        with suppress(LaneworkError):  # A cache that cannot be written only costs time.
            write_atomically(path, prepared.search.model_dump_json().encode() if prepared.search else b"")
        return prepared

    def _search(self, budget_s: float) -> Prepared:
        started = time.perf_counter()

        def left_s() -> float:
            return budget_s - ranks.agreed(time.perf_counter() - started)

        serial = self._prepare(BASELINE, None)
        attempts = [self._measure(BASELINE, None, serial)]
        most_mib = max(MEMORY_OVER_SERIAL * (attempts[0].memory_mib or 0), FREE_MEMORY_MIB)

        def cost(attempt: Attempt) -> float:
            """Too much memory counts as slowness, so that the search can find its way back."""
            return (attempt.step_ms or float("inf")) * max((attempt.memory_mib or 0) / most_mib, 1.0) ** 4

        leader = _Candidate("branch-parallel", ("fused",) * self.fused, self.options.settings.lanes)
        leading, best, best_attempt = float("inf"), serial, attempts[0]
        seen: set[object] = set()
        for change in self._changes(serial.tape, left_s):
            if len(attempts) > 1 and left_s() <= 0:
                break
            candidate = change(leader)
            try:
                prepared = self._prepare(candidate.name, candidate.lanes)
                shape = prepared.plan, prepared.algorithms, tuple(op.name for op in prepared.tape.operations)
                if not ranks.agreed(shape not in seen):  # The change changed nothing.
                    continue
                seen.add(shape)
                if prepared.fragments > 1 and not (self.keeps_maths and self.keeps_maths(prepared)):
                    raise UnavailableError("it would change the maths")
                attempt = self._measure(candidate.name, candidate.lanes, prepared)
            except (LaneworkError, torch.OutOfMemoryError) as error:
                reason = str(error) if isinstance(error, LaneworkError) else "it ran out of memory"
                attempts.append(Attempt(schedule=candidate.name, lanes=candidate.lanes, ruled_out=reason))
                continue
            if cost(attempt) * _WORTH_KEEPING < leading:
                leader, leading = candidate, cost(attempt)
            if (attempt.memory_mib or 0) > most_mib:
                attempt = attempt.model_copy(update={"ruled_out": f"it needs more than {most_mib:,.0f} MiB"})
            elif cost(attempt) * _WORTH_KEEPING < cost(best_attempt):
                best, best_attempt = prepared, attempt
            attempts.append(attempt)
        if best is not serial and not self._beats(best, serial):
            best, best_attempt = serial, attempts[0]
        facts = {"budget_s": budget_s, "took_s": time.perf_counter() - started, "attempts": attempts}
        search = Search.model_validate(facts | {"chosen": best_attempt.schedule, "lanes": best_attempt.lanes})
        return replace(best, search=search)

    def _changes(self, tape: Tape, left_s: Callable[[], float]) -> Iterator[Callable[[_Candidate], _Candidate]]:
        """Each is made to the leader so far. The likeliest gains come first, as the budget may end at any point."""
        on_gpu, settings = tape.device.type == "cuda", self.options.settings
        most_pieces = max(settings.fragments, self.options.workers, 2)
        cuts = self.keeps_maths is not None and settings.batch // ranks.count() >= most_pieces

        def plus(modifier: str, instead_of: str = "") -> Callable[[_Candidate], _Candidate]:
            return lambda leader: leader.plus(modifier, instead_of)

        def becomes(**changes: object) -> Callable[[_Candidate], _Candidate]:
            return lambda leader: replace(leader, **changes)  # type: ignore[arg-type]

        def affords_algorithms() -> bool:
            passes = sum(1 + (op.kind != "convolution") for op in tape.operations if op.kind in CONVOLUTIONS)
            return on_gpu and find_spec("cudnn") is not None and 0 < passes * _ENGINE_TRIALS_S < left_s()

        yield becomes()
        if on_gpu and not self.fused:
            yield plus("own-pooling")
        if cuts and not on_gpu:
            yield becomes(base="batch-parallel")
        if settings.lanes is None:
            yield from (becomes(lanes=lanes) for lanes in ((4, 3, 8, 2) if on_gpu else (2, 3)))
        yield from map(plus, ("bucketed-casts", "no-priority", "no-split"))
        if affords_algorithms():
            yield plus("fastest-alone")
        yield plus("late-updates")
        yield from (becomes(base=base) for base in ("resource-aware", "intra-layer+branch-parallel"))
        if cuts and not self.fused:  # Fused, each would be compiled anew.
            yield from (becomes(base=base) for base in ("pipelined", "batch-parallel", "pipelined+branch-parallel"))
        if affords_algorithms():
            yield plus("fastest-together", instead_of="fastest-alone")
        yield from map(plus, ("barriers", "partitioned") if on_gpu else ("barriers",))
        if self.fused:
            yield becomes(base="branch-parallel", lanes=1)

    def _prepare(self, name: str, lanes: int | None) -> Prepared:
        settings = self.options.settings.model_copy(update={"lanes": lanes})
        return self.preparer.follow(recipe_for(name, replace(self.options, settings=settings)))

    def _measure(self, name: str, lanes: int | None, prepared: Prepared) -> Attempt:
        device = prepared.tape.device
        self.tidy()
        with closing(prepared.start()) as executor:
            count = steps_in(_BLOCK_MS, executor.step, device)
            step_ms = ranks.agreed(min(time_block_ms(executor.step, count, device) for _ in range(2)))
            memory_mib = ranks.agreed(torch.cuda.memory_reserved(device) / MIB) if device.type == "cuda" else None
        return Attempt(
            schedule=name, lanes=lanes, lanes_used=prepared.plan.lanes, step_ms=step_ms, memory_mib=memory_mib
        )

    def _beats(self, best: Prepared, serial: Prepared) -> bool:
        """The best of many timings flatters the winner, so it must win again, in paired rounds."""
        self.tidy()
        with closing(serial.start()) as baseline, closing(best.start()) as executor:
            rounds_ms = time_rounds(
                {0: baseline.step, 1: executor.step}, best.tape.device, lambda done: None, brief=True
            )
        return not ranks.agreed(speedup_interval(rounds_ms[0], rounds_ms[1])[0] <= 1)

    def _key(self, tape: Tape, budget_s: float) -> str:
        """The network and its shapes are in the tape."""
        device, settings = tape.device, self.options.settings
        step = [(op.name, [(v.sizes, v.strides, v.dtype) for v in op.views()]) for op in tape.operations]
        asked = settings.model_dump(include={"lanes", "fragments", "parts", "workers", "sm_share", "workspace"})
        allowed = self.fused, self.keeps_maths is None, find_spec("cudnn") is None, torch.backends.cudnn.deterministic
        facts = step, describe_device(device), versions(device), asked, allowed, budget_s
        return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]
