"""One resource, live: the lower half of the dashboard and the body of a card."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from dataclasses import replace

from tpukit._clock import Clock
from tpukit._core.handle import Handle, card_data, resource_of
from tpukit._core.resource import Resource
from tpukit._lifecycle import races
from tpukit._lifecycle.poller import Reading
from tpukit._model.events import Progress
from tpukit._model.snapshots import Phase, Ref, Snapshot
from tpukit._render import resource_card
from tpukit._widgets.actions import Actions, Task
from tpukit._widgets.activity import Activity
from tpukit._widgets.canvas import Canvas
from tpukit._widgets.chips import Charts
from tpukit._widgets.feed import RECOMPUTE_SECONDS
from tpukit._widgets.inspection import Inspection


class _Watch:
    """Redraws after every read. The tracker reports only changes, but the age needs every read."""

    def __init__(self, resource: Resource, draw: Callable[[], None]) -> None:
        self._tracker = resource.tracker
        self._poller = resource.context.poller
        self._draw = draw
        self._stopped = False
        self._unlisten = self._tracker.listen(None, lambda _: self._redraw())
        self._poller.follow(self)
        self._poller.background.watch(self, self.snapshot.phase is not Phase.GONE)

    @property
    def snapshot(self) -> Snapshot:
        return self._tracker.snapshot

    @property
    def missing(self) -> bool:
        return self._tracker.missing

    def receive(self, reading: Reading) -> None:
        if not self._stopped:
            # Followers are called in any order, so update the tracker first. A repeat is harmless.
            self._tracker.receive(reading)
            self._redraw()

    def stop(self) -> None:
        self._stopped = True
        self._unlisten()
        self._poller.background.watch(self, False)

    def _redraw(self) -> None:
        if self.snapshot.phase is Phase.GONE:
            self.stop()
        self._draw()


class Detail:
    """Each resource that is opened gets new buttons, so a late click cannot reach the next one."""

    def __init__(self, canvas: Canvas, activity: Activity, clock: Clock) -> None:
        self._canvas = canvas
        self._activity = activity
        self._clock = clock
        self._watch: _Watch | None = None
        self._computed: tuple[Snapshot | None, float] = (None, 0)
        self._busy: set[Task] = set()
        self._summary, self._alerts, self._timeline = canvas.html(), canvas.html(), canvas.html()
        self.handle: Handle | None = None
        self.resource: Resource | None = None
        self.widget = canvas.box("tk-column")
        self._make_controls()

    def _make_controls(self) -> None:
        canvas = self._canvas
        with canvas.group() as self._controls:
            self._actions = Actions(canvas, self._activity, self._is_mine, self._busy)
            self.charts = Charts(canvas, self._activity, self._is_mine)
            self._inspection = Inspection(canvas, self._activity, self._clock)
            columns = canvas.box("tk-columns", self._inspection.hosts, self._timeline)
        top = (self._summary, self._actions.widget, self._activity.near_actions)
        rest = (self._alerts, self.charts.widget, columns, self._inspection.tail)
        canvas.set(self.widget, children=(*top, *rest))

    def switch_to(self, handle: Handle | None) -> None:
        with self._canvas.lock:
            if self.resource:
                self.stop()
                last, ref = self._controls, self.resource.snapshot.ref
                self._make_controls()
                self._canvas.retire(last, functools.partial(self._refuse, ref))
            self.handle = handle
            self.resource = resource_of(handle) if handle else None
            if handle and self.resource:
                self._watch = _Watch(self.resource, self._canvas.draw)
                self._actions.bind(handle)
                self.charts.bind(handle)
                self._inspection.bind(handle)

    def stop(self) -> None:
        """Stop following the resource, its chips and its job."""
        if self._watch:
            self._watch.stop()
        self.charts.stop()
        self._inspection.stop()

    def draw(self, listed: Iterable[Snapshot] = ()) -> None:
        """`listed` may hold the other zones of a race that another handle or process runs."""
        if self.resource is None:
            return
        canvas, snapshot, now = self._canvas, self.resource.snapshot, self._clock.now()
        if self._computed[0] != snapshot or now - self._computed[1] >= RECOMPUTE_SECONDS:
            self._computed = (snapshot, now)
        data = card_data(self.resource, self._computed[1])
        rivals = races.rivals_among(snapshot, listed)
        if rivals and not data.standings:
            zones = sorted([snapshot, *rivals], key=lambda each: each.ref.zone)
            data = replace(data, standings=[Progress(each.ref, each.state) for each in zones])
        canvas.write(self._summary, resource_card.summary(data))
        canvas.write(self._alerts, resource_card.alerts(data.snapshot))
        canvas.write(self._timeline, resource_card.race_and_timeline(data))
        self.charts.draw(data)
        self._inspection.draw(data.snapshot, self.charts.use)
        self._actions.draw(data, rivals)

    def _refuse(self, ref: Ref, label: str) -> None:
        message = f"Nothing was done: you pressed {label} for {ref}, which is no longer open."
        self._activity.warn(message, self.handle)

    def _is_mine(self) -> bool:
        # Unlike `owns`, this never calls Google: an account that is not known yet owns nothing.
        account = self.resource and self.resource.backend.connection.known_account
        return bool(self.handle and account and self.handle.owner == account)
