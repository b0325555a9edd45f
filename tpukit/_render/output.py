"""The hosts' output and the progress of transfers, in a terminal or a cell."""

from __future__ import annotations

import itertools
import sys
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from tpukit._model.masking import Mask
from tpukit._model.results import byte_size, worker_ranges
from tpukit._model.screen import LastFrame, Screen, without_colours
from tpukit._render.bars import Bars, bars_for
from tpukit._render.rich_output import Display, RichOutput

_MOST_WAITING = 1 << 19
_LONGEST_LINE = 1 << 16
_LONGEST_BAR = 500
_SETTLE_SECONDS = 1.0
_PROGRESS_DELAY_SECONDS = 0.5
_MOST_REMEMBERED = 50_000
# A notebook stores all output, and its server cuts off a kernel that prints too fast.
_NOTEBOOK_BURST = 1 << 20
_NOTEBOOK_RATE = 1 << 14


def _in_notebook() -> bool:
    return type(sys.stdout).__module__.startswith("ipykernel")


def new_bars() -> Bars:
    return bars_for(_in_notebook())


@dataclass
class _Item:
    """A line or a rich display, and the hosts that gave it."""

    stream: str
    content: Any
    workers: list[int]
    since: float = field(default_factory=time.monotonic)
    shown: bool = False
    target: str | None = None
    ends_bar: bool = False


class Console:
    """Collects the hosts' output, and shows it with each worker's number.

    Any thread may add output. The waiting thread calls `drain` repeatedly, and `close` at the end.
    `prefix` stands before each worker's number.
    """

    def __init__(
        self,
        mask: Mask | None = None,
        *,
        hold_seconds: float = 0.5,
        prefix: str = "",
        bars: Bars | None = None,
    ) -> None:
        self._prefix = prefix
        self._hold_seconds = hold_seconds
        self._mask = mask or Mask()
        self._events: deque[tuple[int, str, Any]] = deque()
        self._added = self._taken = 0
        self._screens: dict[tuple[int, str], Screen] = defaultdict(Screen)
        self._settled = time.monotonic()
        self._bars = bars or new_bars()
        self._queue: deque[_Item] = deque()
        self._merging = 0
        self._seen: dict[tuple[int, int], _Item] = {}
        self._repeats: Counter[tuple[int, int]] = Counter()
        self._late: set[int] = set()
        self._allowance, self._refilled = float(_NOTEBOOK_BURST), time.monotonic()
        self._skipped = 0
        self._progress: TransferProgress | None = None
        self._rich = RichOutput(self._mask)
        self.is_closed = False

    @property
    def is_behind(self) -> bool:
        """Whether writers should pause, so that output does not pile up in memory."""
        return self._added - self._taken > _MOST_WAITING

    def merge(self, hosts: int) -> None:
        """From now on, show a line once if several hosts print it. `hosts` is their number."""
        self._merging = hosts

    def write(self, worker: int, stream: str, text: str) -> None:
        """Add a host's ``stdout`` or ``stderr``."""
        self._added += len(text)
        self._events.append((worker, stream, text))

    def display(self, worker: int, kind: str, content: dict[str, Any]) -> None:
        """Add a host's rich output, as the type and content of a Jupyter message."""
        self._events.append((worker, "display", Display(kind, content)))

    def note(self, text: str) -> None:
        """Add a message from tpukit itself."""
        self._events.append((-1, "note", text))

    def progress(self, label: str) -> TransferProgress:
        """Start to count the bytes of a transfer."""
        self._progress = TransferProgress(label)
        return self._progress

    def drain(self) -> bool:
        """Show what is ready. True if writers were kept waiting."""
        was_behind = self.is_behind
        for _ in range(len(self._events)):
            worker, stream, content = self._events.popleft()
            if stream == "note":
                self._queue.append(_Item("stderr", self._mask(f"tpukit: {content}"), []))
            elif stream == "display":
                if content.kind == "clear_output" and _in_notebook():
                    self._screens.pop((worker, "stdout"), None)
                self._settle(worker, but=stream)
                content.shown_as(content.target)
                self._enqueue(worker, stream, content.resolved())
            else:
                self._taken += len(content)
                self._split(worker, stream, content)
        if time.monotonic() - self._settled > _SETTLE_SECONDS:
            self._settled = time.monotonic()
            for (worker, stream), screen in self._screens.items():
                self._add_lines(worker, stream, screen.settle())
        self._show(time.monotonic() - self._hold_seconds)
        if self._bars.is_due and not self.is_closed:
            self._draw_bars()
        if self._progress:
            self._progress.draw()
        return was_behind

    def close(self) -> None:
        """Show all that is left."""
        self.is_closed = True
        self.drain()
        self._bars.remove()
        for (worker, stream), screen in self._screens.items():
            self._add_lines(worker, stream, screen.close())
        self._screens.clear()
        self._show(float("inf"))
        if self._late:
            late = worker_ranges(self._late)
            print(f"tpukit: worker {late} later gave some of the same output.", file=sys.stderr)
        if skipped := self._skipped + self._rich.skipped:
            print(f"tpukit: {byte_size(skipped)} of output is not shown.", file=sys.stderr)
        if self._progress:
            self._progress.close()

    def _split(self, worker: int, stream: str, text: str) -> None:
        screen = self._screens[worker, stream]
        if lines := screen.feed(text):
            self._settle(worker, but=stream)
            self._add_lines(worker, stream, lines)
        if len(screen.line) > _LONGEST_LINE:
            safe, screen.line = self._mask.split(screen.line)
            self._enqueue(worker, stream, safe)

    def _settle(self, worker: int, but: str) -> None:
        """Show a host's finished bars before its next output."""
        for stream in ("stdout", "stderr"):
            if stream != but and (screen := self._screens.get((worker, stream))):
                self._add_lines(worker, stream, screen.settle(recent_too=True))

    def _add_lines(self, worker: int, stream: str, lines: list[str]) -> None:
        for kind, group in itertools.groupby(lines, type):
            text = self._masked("\n".join(group))
            if kind is not LastFrame:
                self._enqueue(worker, stream, text)
            # Two hosts' bars are equal only by chance, so they are never merged.
            elif kept := self._within_budget(text):
                self._queue.append(
                    _Item(stream, kept, [worker], since=float("-inf"), ends_bar=True)
                )

    def _masked(self, text: str) -> str:
        """A line loses its colours if they split a secret, as grep's highlight can."""
        text = self._mask(text)
        if not (self._mask.lines and "\x1b" in text):
            return text
        lines = []
        for line in text.split("\n"):
            plain = without_colours(line)
            masked = self._mask(plain)
            lines.append(line if masked == plain else masked)
        return "\n".join(lines)

    def _draw_bars(self) -> None:
        self._bars.show(
            [
                f"{self._prefix}[{worker}] "
                + self._mask.split(without_colours(bar))[0][:_LONGEST_BAR]
                for worker, stream in sorted(self._screens)
                for bar in self._screens[worker, stream].bars
            ]
        )

    def _enqueue(self, worker: int, stream: str, content: Any) -> None:
        if stream != "display" and (content := self._within_budget(content)) is None:
            return
        if self._merging < 2:
            self._queue.append(_Item(stream, content, [worker]))
            return
        if len(self._repeats) > _MOST_REMEMBERED:
            self._seen.clear()
            self._repeats.clear()
        for each in [content] if stream == "display" else content.split("\n"):
            identity = hash((stream, each.comparison_key if stream == "display" else each))
            # Match a host's second "ok" with the others' second, so that all its own repeats show.
            self._repeats[worker, identity] += 1
            key = identity, self._repeats[worker, identity]
            if item := self._seen.get(key):
                item.workers.append(worker)
                if item.target:
                    each.shown_as(item.target)
                if item.shown:
                    self._late.add(worker)
            else:
                target = each.target if stream == "display" else None
                self._seen[key] = _Item(stream, each, [worker], target=target)
                self._queue.append(self._seen[key])

    def _within_budget(self, text: str) -> str | None:
        """The first lines of the text that fit the notebook's output budget."""
        if not _in_notebook():
            return text
        now, hosts = time.monotonic(), max(self._merging, 1)
        earned = (now - self._refilled) * _NOTEBOOK_RATE
        self._allowance, self._refilled = min(self._allowance + earned, _NOTEBOOK_BURST), now
        room = int(self._allowance * hosts)
        kept = text if len(text) <= room else text[:room].rpartition("\n")[0]
        self._allowance -= len(kept) / hosts
        self._skipped += len(text) - len(kept)
        return kept if kept or not text else None

    def _show(self, older_than: float) -> None:
        written = set()
        while self._queue:
            item = self._queue[0]
            if 0 < len(item.workers) < self._merging and item.since > older_than:
                break
            self._queue.popleft()
            is_clear = item.stream == "display" and item.content.kind == "clear_output"
            if item.ends_bar or is_clear:
                self._bars.remove()
            self._bars.make_way()
            label = f"{self._prefix}[{worker_ranges(item.workers)}] " if item.workers else ""
            if item.stream == "display":
                if self._merging:
                    item.content = self._rich.split_by_host(item.content, item.workers)
                self._rich.show(label, item.content, limited=_in_notebook())
            else:
                file = getattr(sys, item.stream)
                file.write(label + item.content.replace("\n", "\n" + label) + "\n")
                written.add(file)
            item.shown, item.content = True, None
        for file in written:
            file.flush()


console_maker: ContextVar[Callable[..., Console]] = ContextVar("console_maker", default=Console)
"""Makes the console of each piece of work on hosts. Threads that share a display set their own."""


class TransferProgress:
    """A transfer's progress bar. Its total grows as hosts report. A quick transfer shows none."""

    def __init__(self, label: str) -> None:
        self.total = self.done = 0
        self._label = label
        self._next_draw = time.monotonic() + _PROGRESS_DELAY_SECONDS
        self._width = 0

    def finish(self) -> None:
        """Have the next `draw` remove the bar. Any thread may call this."""
        self.total = 0

    def draw(self) -> None:
        if self._width and not self.total:
            self.close()
        if not self.total or time.monotonic() < self._next_draw:
            return
        redraws = _in_notebook() or sys.stderr.isatty()
        self._next_draw = time.monotonic() + (0.2 if redraws else 10.0)
        share = min(self.done / (self.total or 1), 1.0)
        bar = "#" * int(share * 20)
        line = f"{self._label} [{bar:<20}] {byte_size(self.done)} of {byte_size(self.total)}"
        if redraws:
            self._width = max(self._width, len(line))
        sys.stderr.write(f"\r{line:<{self._width}}" if redraws else f"{line}\n")
        sys.stderr.flush()

    def close(self) -> None:
        if self._width:
            sys.stderr.write("\r" + " " * self._width + "\r")
        self.total = self._width = 0
