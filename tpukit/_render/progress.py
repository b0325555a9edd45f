"""Progress while a caller waits: a line per change, and a live clock in a cell or a terminal."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, ClassVar

from tpukit._clock import Clock
from tpukit._model import advice
from tpukit._model.durations import format_duration
from tpukit._model.events import Progress
from tpukit._model.notices import listener
from tpukit._model.snapshots import Ref
from tpukit._render.ipython import CellRun, running_cell, running_shell
from tpukit._render.markup import preformatted

_LINES_IN_A_CELL = 30
_NOTICED_SECONDS = 2


def say(message: str) -> None:
    """A notice for the user, which no warning filter hides or turns into an exception."""
    if listen := listener.get():
        listen(message)
        return
    with contextlib.suppress(OSError, ValueError):  # The terminal may be gone.
        print(f"tpukit: {message}", file=sys.stderr, flush=True)


class _PlainProgress:
    def heading(self, text: str) -> None:
        self.line(text)

    def line(self, text: str) -> None:
        say(text)

    def tick(self, text: str) -> None:
        pass

    def close(self) -> None:
        pass


class _TerminalProgress(_PlainProgress):
    def __init__(self) -> None:
        from rich.console import Console

        self._console = Console(stderr=True, highlight=False, markup=False)
        self._status = self._console.status("")
        self._status.start()

    def line(self, text: str) -> None:
        self._console.print(f"tpukit: {text}", soft_wrap=True)

    def tick(self, text: str) -> None:
        self._status.update(text)

    def close(self) -> None:
        self._status.stop()


class _CellProgress(_PlainProgress):
    """One output that is rewritten, so that days of waiting do not fill the notebook."""

    _last_named: ClassVar[tuple[CellRun | None, str] | None] = None

    def __init__(self) -> None:
        self._lines: deque[str] = deque(maxlen=_LINES_IN_A_CELL)
        self._display: Any = None
        self._heading = self._shown = ""

    def heading(self, text: str) -> None:
        """One run of a cell names a place once, however many waits it has."""
        named = (running_cell(), text)
        if named != _CellProgress._last_named or named[0] is None:
            self._heading, _CellProgress._last_named = text, named

    def line(self, text: str) -> None:
        self._lines.append(text)

    def tick(self, text: str) -> None:
        from IPython.display import display

        plain = "\n".join([self._heading, *self._lines, text]).strip()
        if plain == self._shown:
            return
        self._shown = plain
        bundle = {"text/plain": plain, "text/html": str(preformatted(plain))}
        if self._display is None:
            self._display = display(bundle, raw=True, display_id=True)  # type: ignore[no-untyped-call]
        else:
            self._display.update(bundle, raw=True)

    def close(self) -> None:
        self.tick("")


def _choose_display() -> _PlainProgress:
    if threading.current_thread() is not threading.main_thread():
        return _PlainProgress()
    if hasattr(running_shell(), "kernel"):
        return _CellProgress()
    return _TerminalProgress() if sys.stderr and sys.stderr.isatty() else _PlainProgress()


class Story:
    """Lines on one clock. They name the place once, each state once, and explain each term once.

    Attributes:
        is_retrying: The same requests are sent again and again, so only news is shown.
        standings: The latest progress of each request.
    """

    _last_place: ClassVar[str | None] = None

    def __init__(self, clock: Clock, place: str, *, enabled: bool) -> None:
        self.clock = clock
        self.place = place
        self.is_retrying = False
        self._enabled = enabled
        self._started = clock.monotonic()
        self.standings: dict[Ref, Progress] = {}
        self._explained: set[str] = set()
        self._has_heading = False
        self._surface: _PlainProgress | None = None
        self._in_output: set[Progress] = set()

    @contextlib.contextmanager
    def ongoing(self) -> Iterator[None]:
        """Make every wait in this block continue the story."""
        token = _story.set(self)
        try:
            yield
        finally:
            _story.reset(token)

    @contextlib.contextmanager
    def one_output(self) -> Iterator[None]:
        """In a cell, this block's lines share one output, below what was printed before it."""
        if self._surface or not self._enabled or listener.get():
            yield
            return
        self._surface = surface = _choose_display()
        try:
            yield
        finally:
            self._surface, self._in_output = None, set()
            with contextlib.suppress(OSError):
                surface.close()

    def tell(self, text: str) -> None:
        """Add a line, which shows even if progress is off."""
        is_waiting = self._surface is not None
        with self.one_output():
            self._show(text)
            if is_waiting:
                self._tick()

    @contextlib.contextmanager
    def waiting(self) -> Iterator[Callable[[Progress], None]]:
        began = self.clock.monotonic()

        def report(progress: Progress) -> None:
            is_old = self.is_retrying and progress in self._in_output
            has_changed = self.standings.get(progress.ref) != progress and not is_old
            self.standings[progress.ref] = progress
            if has_changed and (self._surface or progress.alarming):
                self._in_output.add(progress)
                # A delete names the place only if that is news. A create always names it.
                if progress.state in ("DELETING", "DELETED") and self.place == Story._last_place:
                    self._has_heading = True
                self._show(self._text_of(progress))
            if self._in_output or self.clock.monotonic() - began >= _NOTICED_SECONDS:
                self._tick()

        with self.one_output():
            yield report

    def _show(self, text: str) -> None:
        if self._surface is None:
            say(text)
            return
        with contextlib.suppress(OSError):  # A closed terminal must not stop a teardown.
            if not self._has_heading:
                self._has_heading, Story._last_place = True, self.place
                self._surface.heading(f"Using {self.place}.")
            self._surface.line(self._stamped(text))

    def _tick(self) -> None:
        if self._surface:
            with contextlib.suppress(OSError):
                self._surface.tick(self._stamped("waiting"))

    def _stamped(self, text: str) -> str:
        return f"[{format_duration(self.clock.monotonic() - self._started):>6}] {text}"

    def _text_of(self, progress: Progress) -> str:
        term = progress.note or progress.state
        meaning = None if term in self._explained else advice.meaning_of(term)
        self._explained.add(term)
        note = progress.note.removeprefix(f"Could not create {progress.ref}: ")
        text = f"{progress.ref}: {progress.state}" + (f" ({note})" if note else "")
        return f"{text}. {meaning}" if meaning else text


_story: ContextVar[Story | None] = ContextVar("story", default=None)


def showing_progress(
    clock: Clock, place: str, *, enabled: bool
) -> contextlib.AbstractContextManager[Callable[[Progress], None]]:
    story = _story.get()
    if not (story and story.clock is clock and story.place == place):
        story = Story(clock, place, enabled=enabled)
    return story.waiting()
