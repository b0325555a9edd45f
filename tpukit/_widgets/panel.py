"""What the dashboard and the live card share: a header, a banner, Refresh, and their reuse."""

from __future__ import annotations

import threading
from abc import abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import ipywidgets

from tpukit._core.backend import Backend
from tpukit._locks import new_lock
from tpukit._model.durations import moment
from tpukit._render import usage_charts
from tpukit._render.ipython import running_shell
from tpukit._render.markup import ROOT_CLASSES, Html, callout, join, stylesheet, tag
from tpukit._render.status import failure
from tpukit._widgets.activity import Activity
from tpukit._widgets.canvas import Canvas, Widget
from tpukit.errors import AuthenticationError

P = TypeVar("P", bound="Panel")

_lock = new_lock()
# Each open panel, with the cells that asked for it and the id of each cell's latest such run.
_open_panels: dict[Panel, dict[str | None, str | None]] = {}
# An answer this quick goes out with the reply to the click, which no front end drops.
_FETCH_WAIT_SECONDS = 1.0
# The kernel cannot send these when they apply, so they are there from the start, hidden.
_WAITING = callout(
    "busy",
    "Your click is waiting for the kernel",
    "It takes effect when the running cell ends or is interrupted. Actions are off until then.",
)
_DISCONNECTED = callout(
    "warn",
    "This is no longer live",
    "Its kernel has restarted or stopped, so what it shows is old. Run its cell again.",
)


def reused(panel_class: type[P], fits: Callable[[P], bool], make: Callable[[], P]) -> P:
    """Return an open panel that fits, or make one, so that rerunning a cell adds no widgets.

    Panels that only an earlier run of this cell asked for are closed.
    """
    cell, run = _running_cell()
    with _lock:
        found = (each for each in _open_panels if isinstance(each, panel_class) and fits(each))
        panel = next(found, None) or make()
        _open_panels.setdefault(panel, {})[cell] = run
        for other, cells in list(_open_panels.items()):
            if cell and isinstance(other, panel_class) and cells.get(cell, run) != run:
                del cells[cell]
                if not cells:
                    other.close()
    return panel


def _script() -> Html:
    """An HTML widget runs no script element, but does run an element's handler."""
    code = Path(__file__).with_name("panel.js").read_text(encoding="utf-8")
    return tag("style", onload=f"(panel => {{\n{code}}})(this.closest('.tk-panel'))")


def _running_cell() -> tuple[str | None, str | None]:
    request = getattr(running_shell(), "parent_header", None) or {}
    metadata = request.get("metadata") or {}
    cell = metadata.get("cellId") or metadata.get("colab", {}).get("cell_id")
    return cell, request.get("msg_id")


class Panel(ipywidgets.Box):  # type: ignore[misc]
    """A subclass says how to `_fetch` and `_paint`, and ends its set-up with `_open`."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._canvas = canvas = Canvas(self._paint_all, lambda *why: self._activity.fail(*why))
        self._activity: Activity = Activity(canvas, self._fetch)
        self._fetching: threading.Thread | None = None
        self._title, self._stamp = canvas.html("tk-grow"), canvas.html()
        self._banner = canvas.html()
        self._refresh = canvas.button("Refresh", self._fetch_soon, tooltip="Ask Google now")
        self._header = canvas.box("tk-row", self._title, self._stamp, self._refresh)
        super().__init__(layout=canvas.layout, _dom_classes=(*ROOT_CLASSES, "tk-panel"))

    def refresh(self) -> None:
        """Read from Google now, and wait until the result or the error is shown."""
        self._canvas.respond(self._fetch)

    def close(self) -> None:
        """Stop polling, and remove the widget from the notebook. Nothing in the cloud changes."""
        with _lock:
            _open_panels.pop(self, None)
        super().close()
        self._canvas.close()

    def __del__(self) -> None:
        """Do nothing, since only a closed panel is collected.

        ipywidgets would close it again. That takes locks, on a thread that may hold any other.
        """

    def _open(self, *children: Widget) -> None:
        own = stylesheet(Path(__file__).with_name("widgets.css"))
        sheets = join([stylesheet(), stylesheet(usage_charts.STYLES), own])
        self.children = (
            self._canvas.html("tk-hidden", join([sheets, _script()])),
            self._canvas.receipt,
            self._canvas.html("tk-hidden tk-disconnected", _DISCONNECTED),
            self._canvas.html("tk-hidden tk-waiting", _WAITING),
            *children,
        )
        self._canvas.live = True
        self._canvas.respond(self._fetch_soon)

    @abstractmethod
    def _fetch(self) -> None:
        """Read from Google and draw. This blocks, and shows any error in the panel."""

    @abstractmethod
    def _paint(self) -> None: ...

    def _paint_all(self) -> None:
        try:
            self._paint()
        finally:
            self._activity.draw()

    def _fetch_soon(self) -> None:
        if not (self._fetching and self._fetching.is_alive()):
            self._fetching = self._activity.start(self._fetch)
            self._fetching.join(_FETCH_WAIT_SECONDS)

    def _paint_freshness(
        self, seen_at: float | None, error: Exception | None, warning: str = ""
    ) -> None:
        age = 0 if seen_at is None else round(max(self._backend.clock.now() - seen_at, 0))
        if seen_at is None:
            stamp, kept = tag("span.tk-sub", "No data yet"), None
        else:
            time = f"{moment(seen_at):%H:%M:%S} UTC"
            # panel.js counts on from this age, so the age grows even if no update arrives.
            stamp = tag("span.tk-sub", f"Updated {time}", tag("span.tk-age", data_age=age))
            kept = f"Below is the last good data, from {time}. tpukit keeps trying."
        self._canvas.write(self._stamp, stamp)
        login = isinstance(error, AuthenticationError)
        title = "Your login is missing or has expired" if login else "The cloud could not be read"
        self._canvas.write(self._banner, failure(title, error, kept) if error else warning)
