"""The strip that names one's own leftovers, and asks before they are reaped."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tpukit._render.fleet_table import Entry
from tpukit._render.markup import callout, tag
from tpukit._render.text import counted
from tpukit._widgets.canvas import Canvas
from tpukit._widgets.feed import identity

_NAMED = 5


class Leftovers:
    """The strip can be stale when it is clicked, so the reply lists what would really go."""

    def __init__(self, canvas: Canvas, reap: Callable[[Sequence[Entry]], None]) -> None:
        self._canvas = canvas
        self._reap = reap
        self._present: Sequence[Entry] = ()
        self._asked: Sequence[Entry] = ()
        self._names, self._question = canvas.html("tk-grow"), canvas.html()
        self._button = canvas.button("Reap", self._ask, "tk-danger")
        confirm = canvas.button("Confirm reap", self._confirmed, "tk-danger tk-solid")
        answers = canvas.box("tk-row", confirm, canvas.button("Keep them", self._dismiss))
        self._dialog = canvas.box("tk-column", self._question, answers)
        summary = canvas.box("tk-row", self._names, self._button)
        self.widget = canvas.box("tk-column tk-strip tk-bad", summary, self._dialog)

    def take(self, entries: Sequence[Entry]) -> None:
        """An open question loses what is no longer a leftover, and never gains anything."""
        self._present = [entry for entry in entries if entry.leftover]
        asked = {identity(entry.snapshot) for entry in self._asked}
        self._asked = [entry for entry in self._present if identity(entry.snapshot) in asked]

    def draw(self, reaping: bool) -> None:
        canvas, present = self._canvas, self._present
        lines = [f"{each.snapshot.ref}: {each.leftover}." for each in present[:_NAMED]]
        if (more := len(present) - len(lines)) > 0:
            lines.append(f"And {more:,} more, each marked in the table.")
        how_many = counted(len(present), "leftover")
        canvas.write(self._names, callout("bad", f"{how_many} of yours", *lines) if lines else "")
        canvas.set(self._button, description=f"Reap {how_many}", disabled=reaping)
        if self._asked:
            question = f"Delete {counted(len(self._asked), 'leftover')}? This cannot be undone."
            doomed = ", ".join(str(each.snapshot.ref) for each in self._asked)
            canvas.write(self._question, callout("bad", question, tag("div.tk-scroll", doomed)))
        canvas.show(self._dialog, self._asked)
        canvas.show(self.widget, present)

    def _ask(self) -> None:
        with self._canvas.lock:
            self._asked = self._present

    def _dismiss(self) -> None:
        with self._canvas.lock:
            self._asked = ()

    def _confirmed(self) -> None:
        with self._canvas.lock:
            asked, self._asked = self._asked, ()
            self._reap(asked)
