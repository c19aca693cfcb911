"""A browser that does what a student does in a lab session, for `lanework bench --suite class`."""

import asyncio
import random
import time
from dataclasses import dataclass
from typing import Any
from urllib.parse import parse_qs, urlsplit

_THINKING_S = (3.0, 7.0)
_MOVES = 3
_MOVABLE_OPERATIONS = range(1, 18)
_TIMEOUT_MS = 60_000
_NAME_BOX = ".stForm input"
# Clicks an element or presses a key on it, and waits until another is painted. Playwright's own actions and waits would
# cost each browser more CPU time than many of the answers do.
_ACT_JS = """async ({ target, key, awaited, timeoutMs }) => {
  const deadline = performance.now() + timeoutMs;
  const found = async (selector) => {
    while (!document.querySelector(selector)) {
      if (performance.now() > deadline) throw new Error(`Nothing matches ${selector}`);
      await new Promise((later) => setTimeout(later, 50));
    }
    return document.querySelector(selector);
  };
  if (target && key) (await found(target)).dispatchEvent(new KeyboardEvent("keydown", { key, bubbles: true }));
  if (target && !key) (await found(target)).click();
  await found(awaited);
  await new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
}"""


@dataclass(frozen=True)
class PageAnswer:
    action: str
    time_s: float


class SimulatedStudent:
    """Joins, reads slides of two lessons, moves a puzzle's operations, queues the plan, and opens the Class page."""

    def __init__(self, number: int, page: Any) -> None:
        self.name = f"Student {number}"
        self.answers: list[PageAnswer] = []
        self.losses: list[str] = []
        self.page = page
        self._random = random.Random(number)

    async def attend(self, class_link: str, *, arrival_s: float, puzzle_s: float) -> None:
        """Open the link `arrival_s` from now, and turn to the puzzle no sooner than `puzzle_s` from now."""
        from playwright.async_api import Error

        puzzle_at_s = time.monotonic() + puzzle_s
        await asyncio.sleep(arrival_s)
        try:
            await self._join(class_link)
            await self._read_lessons()
            await asyncio.sleep(puzzle_at_s - time.monotonic())
            await self._work_on_puzzle()
        except Error as error:
            self.losses.append(f"{self.name} got no answer. {error.message.splitlines()[0]}")

    async def _join(self, class_link: str) -> None:
        started_s = time.perf_counter()
        await self.page.goto(class_link, wait_until="commit", timeout=_TIMEOUT_MS)
        await self._act(None, _NAME_BOX)
        self.answers.append(PageAnswer("opening the class's link", time.perf_counter() - started_s))
        await self.page.evaluate("(selector) => document.querySelector(selector).focus()", _NAME_BOX)
        await self.page.keyboard.insert_text(self.name)
        await self._timed("joining, until the first slide", _NAME_BOX, _drawn_slide(1), key="Enter")

    async def _read_lessons(self) -> None:
        await self._timed("turning a slide", ".lw [name=next]", _drawn_slide(2))
        slugs = await self.page.evaluate(
            "[...document.querySelectorAll('.lw-lesson-menu [data-action]')].map((button) => button.dataset.action)"
        )
        slug = self._random.choice(slugs[1:])
        await self._timed("opening a lesson", f"[data-action='{slug}']", f"[data-lesson='{slug}'] {_drawn_slide(1)}")
        for number in (2, 3):
            await self._timed("turning a slide", ".lw [name=next]", _drawn_slide(number))

    async def _work_on_puzzle(self) -> None:
        link = "a[href$=schedule-it-yourself]"
        await self._act("nav > :nth-child(5) [data-testid=stTopNavSection]", link)
        await self._timed("opening the puzzles", link, ".lw-board .lw-chip")
        moved = self._random.sample(_MOVABLE_OPERATIONS, _MOVES)
        for operation in moved:
            chip = f".lw-chip[data-operation='{operation}']"
            await self._timed("moving an operation", chip, ".lw-board[aria-busy=false]", key="ArrowDown")
        await self._timed("queueing a run", ".st-key-run-it button", "[class*=st-key-job-]")
        plan = parse_qs(urlsplit(self.page.url).query).get("plan", ["_"])[0]
        if set(plan.split("_")[1].split("-")) != set(map(str, moved)):
            self.losses.append(f"{self.name} moved operations {moved} to stream 1, but the server has the plan {plan}.")
        await self._timed("opening one's own work", "a[href$=class]", ".lw-students button")

    async def _timed(self, action: str, target: str, awaited: str, key: str | None = None) -> None:
        """Pause as a student would, and then time an action. One that gets no answer counts with its timeout."""
        await asyncio.sleep(self._random.uniform(*_THINKING_S))
        started_s = time.perf_counter()
        try:
            await self._act(target, awaited, key)
        finally:
            self.answers.append(PageAnswer(action, time.perf_counter() - started_s))

    async def _act(self, target: str | None, awaited: str, key: str | None = None) -> None:
        await self.page.evaluate(_ACT_JS, {"target": target, "key": key, "awaited": awaited, "timeoutMs": _TIMEOUT_MS})


def _drawn_slide(number: int) -> str:
    """Return a selector that matches a slide once it is shown, and all its figures are drawn."""
    return f".lw-slide:nth-of-type({number}):not([hidden], :has([data-widget]:not([data-drawn])))"
